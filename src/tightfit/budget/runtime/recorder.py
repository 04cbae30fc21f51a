"""Follows the values of a forward, and records operators so that the backward can run them again.

It follows which value each call really reads, so what it records is right whatever was expected.
A subclass chooses what to record, and what to do with each saved tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.budget.guard.guard import Guard
from tightfit.budget.guard.holdings import Held
from tightfit.budget.runtime.batch_norm import batch_norm_again, moved_statistics
from tightfit.budget.runtime.follower import Follower
from tightfit.budget.runtime.instructions import only_reads
from tightfit.budget.runtime.values import Blank, Call, Dropped, Read, Value
from tightfit.core.torch_private.modules import buffer_table
from tightfit.core.torch_private.tensors import detach_below_autograd
from tightfit.core.views import View, bytes_of, is_weight, storage_id
from tightfit.formats.layout import fills_its_storage
from tightfit.replay.generators import get_state
from tightfit.replay.operators import Arguments, Keywords, Operator

SMALL = 4096  # bytes


def is_copied(tensor: Tensor) -> bool:
    """Whether a call holds a copy of this input: it may be a buffer that a later forward moves."""
    if tensor.requires_grad:
        return False
    return tensor.untyped_storage().nbytes() <= SMALL and not is_weight(tensor)


class Recorder(Follower):
    def __init__(self, lossy: str | None, guard: Guard | None, is_first_step: bool):
        super().__init__(lossy, is_first_step)
        self.guard = guard
        # Both by the identity of a storage.
        self._followed: dict[int, Value] = {}
        self._held: dict[int, weakref.ref[Value]] = {}
        self._written_without_grad: set[int] = set()  # since the last operator that had it on
        self._unversioned: list[Held] = []
        self._calls = 0
        self._cut_at = 0  # no rebuild reaches back to the call of this number

    def start(self) -> None:
        self.defer(self._finish)
        super().start()

    def _finish(self) -> None:
        self._take_versions()
        self._followed.clear()
        self._held.clear()

    def _has_no_write_to_see_in(self, module: nn.Module) -> bool:
        """A batch norm leaves its input alone, but moves statistics that a call may have read."""
        if not only_reads(module):
            return False
        for buffer in buffer_table(module).values():
            if buffer is not None and storage_id(buffer) in self._held:
                return False
        return True

    def _before_running(self, operator: Operator, args: Arguments) -> None:
        if (self._unversioned or self._written_without_grad) and torch.is_grad_enabled():
            self._take_versions()
        if operator.only_changes_shape and (held := self._held_value(storage_id(args[0]))):
            self._expect_new_version(held)
        if operator.is_batch_norm and self._held:
            self._before_writes(moved_statistics(args))

    def _new_call(
        self, operator: Operator, args: Arguments, kwargs: Keywords, inputs: list[Tensor]
    ) -> Call:
        """Before the operator runs. Pass the call to `_complete` afterwards."""
        self._calls += 1
        read_settings = operator.read_settings
        call = Call(self._calls, operator.call_again(), read_settings, read_settings())
        if operator.is_random and operator.draws(args, kwargs):
            generator = operator.generator(args, kwargs, inputs)
            call.random = generator, get_state(generator)
        if not operator.is_batch_norm:
            self._bind(call, operator, args, kwargs)
        return call

    def _complete(
        self, call: Call, operator: Operator, args: Arguments, kwargs: Keywords, result: Any
    ) -> None:
        if operator.is_batch_norm:
            call.function, again = batch_norm_again(operator, args, result)
            self._bind(call, operator, again, kwargs)

    def _follow(self, output: Tensor, call: Call | None, builds: int) -> Value | None:
        """A value for an output, with no source yet. None if the output is only part of one."""
        is_written = call is not None and call.written is not None
        if not (is_written or fills_its_storage(output)):
            return None
        storage = output.untyped_storage()
        key = id(storage)
        if key in self._followed or self._held_value(key):  # an undeclared view
            return None
        value = self._followed[key] = Value(None, builds, guard=self.guard)
        value.watch = weakref.ref(storage, functools.partial(self._followed.pop, key))
        return value

    def _value_of(self, tensor: Tensor) -> Value | None:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        storage = tensor.untyped_storage()
        value = self._followed.get(id(storage))
        # After `numpy()`, NumPy may write at any time. That call shows as an unresizable storage.
        if value is None or not storage.resizable():
            return None
        if tensor.is_conj() or tensor.is_neg() or tensor.is_nested:
            return None
        is_cut_off = (
            self._cut_at and type(value.source) is Call and value.source.number <= self._cut_at
        )
        return None if is_cut_off else value

    def _bind(self, call: Call, operator: Operator, args: Arguments, kwargs: Keywords) -> None:
        is_smooth = self._lossy is not None and operator.is_smooth(args)
        call.args = bound = self._bound(args, call.inputs, is_smooth)
        if operator.written:
            target = args[0]
            if operator.overwrites and fills_its_storage(target):
                blank = Value(Blank(target.nbytes, target.device))
                call.inputs[0], bound[0] = blank, Read(blank, bound[0].view)
            call.written = bound[0].value
        if kwargs:
            keywords = self._bound(kwargs.values(), call.inputs, is_smooth)
            call.kwargs = dict(zip(kwargs, keywords, strict=True))

    def _bound(
        self, arguments: Iterable[Any], inputs: list[Value], may_be_lossy: bool
    ) -> list[Any]:
        """The arguments with a `Read` for each tensor, whose value is added to `inputs`."""
        bound: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                value = self._value_of(argument)
                if value is not None and value.can_give(may_be_lossy):
                    read = Read(value, View.of(argument))
                else:
                    read = self._read_from_outside(argument)
                inputs.append(read.value)
                bound.append(read)
            elif type(argument) is list:
                bound.append(self._bound(argument, inputs, may_be_lossy))
            else:
                bound.append(argument)
        return bound

    def _read_from_outside(self, tensor: Tensor) -> Read:
        return Read(self._hold(tensor), View.of(tensor))

    def _hold(self, tensor: Tensor) -> Value:
        if is_copied(tensor):
            return Value(None, guard=self.guard).hold_a_copy(tensor)
        storage = tensor.untyped_storage()
        key = id(storage)
        value = self._held_value(key)
        if value is None:
            value = Value(None, guard=self.guard).hold(detach_below_autograd(tensor))
            self._held[key] = weakref.ref(value)
            if key in self._written_without_grad:  # perhaps by a Function that will mark it dirty
                self._expect_new_version(value)
        return value

    def _expect_new_version(self, value: Value) -> None:
        """Autograd is about to raise this tensor's version, though its bytes stay as they are.

        It does so after an in-place change of shape. And when a Function that called `mark_dirty`
        returns, it does so for a write that the tape has already seen.
        """
        assert value.memory is not None
        value.memory.expect_a_new_version()
        self._unversioned.append(value.memory)

    def _take_versions(self) -> None:
        for held in self._unversioned:
            held.take_the_version()
        self._unversioned.clear()
        self._written_without_grad.clear()

    def _held_value(self, key: int) -> Value | None:
        return self._held[key]() if key in self._held else None

    def _unfollow(self, key: int) -> Value | None:
        """The storage no longer holds the value that it held."""
        value = self._followed.pop(key, None)
        if value is not None and value.holding is not None:
            if (holding := value.holding()) is not None:
                holding.source = None
            value.holding = None
        return value

    def _before_writes(self, tensors: list[Tensor]) -> list[Dropped]:
        """Returns the saved tensors that were dropped, and now keep their storage after all."""
        saved = []
        for tensor in tensors:
            key = storage_id(tensor)
            if not torch.is_grad_enabled():
                self._written_without_grad.add(key)
            value = self._unfollow(key)
            if value is not None and value.saved:
                kept = Value(None, guard=self.guard).hold(bytes_of(tensor.untyped_storage()))
                for reference in value.saved:
                    if (dropped := reference()) is not None:
                        dropped.expect_writes()
                        dropped.source, dropped.escape = kept, None
                        saved.append(dropped)
                value.escape = None
            if held := self._held_value(key):
                held.hold_a_copy(tensor)
                del self._held[key]
        return saved
