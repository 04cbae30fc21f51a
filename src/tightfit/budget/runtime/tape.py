"""Runs a forward under a plan, and records the operators that the backward will run again.

The plan only advises. The tape itself follows which value each call reads, and what each saved
tensor is needed for. So the result is right even if the forward differs from the planned one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.budget.runtime.batch_norm import batch_norm_again
from tightfit.budget.runtime.cursor import Cursor, is_extra
from tightfit.budget.runtime.follower import Follower, Use
from tightfit.budget.runtime.instructions import Footprint, Program, Treatment
from tightfit.budget.runtime.packing import exact_packer
from tightfit.budget.runtime.values import WRITTEN_ONCE_SAVED, Blank, Call, Dropped, Read, Value
from tightfit.core.module_calls import listen
from tightfit.core.torch_private import detach_below_autograd, has_call_hooks, version_of
from tightfit.core.views import View, byte_range, bytes_of, is_plain, is_weight, storage_id
from tightfit.formats.format import DTYPES
from tightfit.formats.layout import is_dense
from tightfit.replay.operators import Arguments, Keywords, Operator, outputs_of, tensors_of
from tightfit.replay.randomness import get_state
from tightfit.storage.compact import as_bits, as_lossy
from tightfit.storage.saved import Store, Stored

SMALL = 4096  # bytes


def is_copied(tensor: Tensor) -> bool:
    """Whether a call holds a copy of this input: it may be a buffer that a later forward moves."""
    small = tensor.untyped_storage().nbytes() <= SMALL
    return small and not tensor.requires_grad and not is_weight(tensor)


def fills_its_storage(tensor: Tensor) -> bool:
    return (
        is_plain(tensor)
        and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
        and is_dense(tensor)
    )


class Tape(Follower):
    def __init__(self, program: Program, lossy: str | None, may_pause: bool = False):
        """If it `may_pause`, it stands aside during module calls in which all is kept."""
        super().__init__(lossy)
        self.cursor = Cursor(program)
        self._has_calls, self._may_pause = len(program.calls) > 1, may_pause
        self._paused_in: nn.Module | None = None
        self._recursions = 0  # of that module, which may call itself
        # Both by the identity of a storage.
        self._followed: dict[int, Value] = {}
        self._held: dict[int, weakref.ref[Value]] = {}
        self._written_without_grad: set[int] = set()  # since the last operator that had it on
        self._unversioned: list[Value] = []
        self._to_mask: Value | None = None
        self._calls = 0
        self.footprint = Footprint(0, 0)

    def start(self) -> None:
        self.defer(self._finish)
        super().start()
        if self._has_calls:
            listen(self, until=self)

    def enter_module(self, module: nn.Module) -> None:
        if self._paused_in is not None:
            self._recursions += module is self._paused_in
            return
        call = self.cursor.enter(module)
        if call is None or not (call.keeps_all and self._may_pause):
            return
        # A step that has had extra operators may have more, whose outputs must be dropped. And a
        # module's own hooks may open a context that outlasts the pause.
        if self._has_live_drops() or self.cursor.has_extras or has_call_hooks(module):
            return
        self._settle_the_last()  # which may drop more
        if not self._has_live_drops() and self._pause():
            self._paused_in = module
            self.cursor.pass_over(call)
            self._take_versions()
            self._followed.clear()  # writes now go unseen, so later readers must hold these

    def _has_live_drops(self) -> bool:
        """While a dropped tensor is still alive, the tape must see every write to it."""
        return any(value.saved for value in self._followed.values())

    def leave_module(self, module: nn.Module) -> None:
        if self._paused_in is not None:
            if module is not self._paused_in:
                return
            if self._recursions:
                self._recursions -= 1
                return
            self._paused_in = None
            self._resume()
        self.cursor.leave(module)

    def _finish(self) -> None:
        self.footprint = self.cursor.finish()
        self._take_versions()
        self._followed.clear()
        self._held.clear()
        self._to_mask = self._paused_in = None

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        instruction = self.cursor.advance(operator, args, self._value_of)
        self._to_mask = None
        if (self._unversioned or self._written_without_grad) and torch.is_grad_enabled():
            self._take_versions()
        if operator.only_changes_shape and (held := self._held_value(storage_id(args[0]))):
            self._expect_new_version(held)
        if operator.is_batch_norm and args[5] and self._held:  # its schema hides these writes
            self._before_writes(tensors_of(args[3:5]))
        if instruction.treatments:
            result = self._record(operator, args, kwargs, instruction.treatments)
        else:
            if operator.written:
                self._before_writes(operator.written_tensors(args, kwargs))
            result = operator.call(*args, **kwargs)
        self.cursor.check(instruction, operator, args, result)
        return result

    def _record(
        self, operator: Operator, args: Arguments, kwargs: Keywords, treatments: Sequence[Treatment]
    ) -> Any:
        inputs = tensors_of((*args, *kwargs.values()) if kwargs else args)
        call = None
        is_recomputed = any(t.builds and not t.is_packed for t in treatments)
        if is_recomputed and operator.can_repeat(args, inputs):
            self._calls += 1
            read_settings = operator.read_settings
            call = Call(self._calls, operator.call_again(), read_settings, read_settings())
            if operator.is_random:
                generator = operator.generator(args, kwargs, inputs)
                call.random = generator, get_state(generator)
            if not operator.is_batch_norm:
                self._bind(call, operator, args, kwargs)
        written = operator.written_tensors(args, kwargs) if operator.written else []
        saved = self._before_writes(written) if written else []

        result = operator.call(*args, **kwargs)

        if call is not None and operator.is_batch_norm:
            call.function, again = batch_norm_again(operator, args, result)
            self._bind(call, operator, again, kwargs)
        outputs = written or outputs_of(result)
        for treatment in treatments:
            if treatment.position < len(outputs):
                self._treat(outputs[treatment.position], treatment, call, operator, args)
        if saved and len(written) == 1:
            self._drop_again(saved, written[0])
        return result

    def _drop_again(self, saved: list[Dropped], written: Tensor) -> None:
        """Lets tensors that were saved before a write be rebuilt as they are after it."""
        value = self._value_of(written)
        if value is not None and value.can_give(may_be_lossy=False):
            for dropped in saved:
                dropped.source = value
                value.add_saved(dropped, written)

    def _treat(
        self, output: Tensor, how: Treatment, call: Call | None, operator: Operator, args: Arguments
    ) -> None:
        is_whole = fills_its_storage(output)
        if not (is_whole or (call is not None and call.written is not None)):
            return
        storage = output.untyped_storage()
        if id(storage) in self._followed or self._held_value(id(storage)):  # an undeclared view
            return
        value = Value(None, how.builds)
        if how.is_packed and is_whole:
            if packer := exact_packer(operator, args, output):
                value.source = packer(output)
            elif self._lossy is not None and operator.may_pack_lossily and output.dtype in DTYPES:
                value.source, value.is_lossy = as_lossy(self._lossy, output), True
        elif how.builds and call is not None and not (operator.is_batch_norm and how.position):
            value.source, value.is_lossy = call, any(input.is_lossy for input in call.inputs)
            call.outputs.append((how.position, weakref.ref(value)))
        value.maker, value.is_extra = operator, is_extra(how)
        value.is_checked = not value.is_lossy and not (operator.leaves_gaps and how.position)
        value.watch = weakref.ref(storage, functools.partial(self._followed.pop, id(storage)))
        self._followed[id(storage)] = value
        if how.as_mask:
            self._to_mask = value

    def _value_of(self, tensor: Tensor) -> Value | None:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        storage = tensor.untyped_storage()
        value = self._followed.get(id(storage))
        # After `numpy()`, NumPy may write at any time. That call shows as an unresizable storage.
        if value is None or not storage.resizable() or tensor.is_conj() or tensor.is_neg():
            return None
        return value

    def _bind(self, call: Call, operator: Operator, args: Arguments, kwargs: Keywords) -> None:
        is_smooth = self._lossy is not None and operator.is_smooth(args)
        bound = [self._bound(argument, call.inputs, is_smooth) for argument in args]
        if operator.written:
            target = args[0]
            if operator.overwrites and fills_its_storage(target):
                blank = Value(Blank(target.nbytes, target.device))
                call.inputs[0], bound[0] = blank, Read(blank, bound[0].view)
            call.written = bound[0].value
        call.args = tuple(bound)
        call.kwargs = {k: self._bound(a, call.inputs, is_smooth) for k, a in kwargs.items()}

    def _bound(self, argument: Any, inputs: list[Value], may_be_lossy: bool) -> Any:
        if type(argument) is list:
            return [self._bound(item, inputs, may_be_lossy) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        value = self._value_of(argument)
        if value is None or not value.can_give(may_be_lossy):
            value = self._hold(argument)
        inputs.append(value)
        return Read(value, View.of(argument))

    def _hold(self, tensor: Tensor) -> Value:
        if is_copied(tensor):
            return Value(None).hold_a_copy(tensor)
        key = id(tensor.untyped_storage())
        value = self._held_value(key)
        if value is None:
            value = Value(None).hold(detach_below_autograd(tensor))
            self._held[key] = weakref.ref(value)
            if key in self._written_without_grad:  # perhaps by a Function that will mark it dirty
                self._expect_new_version(value)
        return value

    def _expect_new_version(self, held: Value) -> None:
        """Autograd is about to raise this tensor's version, though its bytes stay as they are.

        It does so after an in-place change of shape. And when a Function that called `mark_dirty`
        returns, it does so for a write that the tape has already seen.
        """
        held.version = None
        self._unversioned.append(held)

    def _take_versions(self) -> None:
        for held in self._unversioned:
            assert held.memory is not None
            held.version = version_of(held.memory)
        self._unversioned.clear()
        self._written_without_grad.clear()

    def _held_value(self, key: int) -> Value | None:
        return self._held[key]() if key in self._held else None

    def _before_writes(self, tensors: list[Tensor]) -> list[Dropped]:
        """Returns the saved tensors that were dropped, and now keep their storage after all."""
        saved = []
        for tensor in tensors:
            key = storage_id(tensor)
            if not torch.is_grad_enabled():
                self._written_without_grad.add(key)
            value = self._followed.pop(key, None)
            if value is not None and value.saved:
                kept = Value(None).hold(bytes_of(tensor.untyped_storage()))
                for dropped in filter(None, (reference() for reference in value.saved)):
                    dropped.expect_writes()
                    dropped.source = kept
                    saved.append(dropped)
            if held := self._held_value(key):
                held.hold_a_copy(tensor)
                del self._held[key]
        return saved

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        value = self._value_of(tensor)
        self.cursor.note_saved(tensor, value is not None and value.is_extra)
        if use is Use.SHAPE and is_plain(tensor):
            part = byte_range(tensor)
            return Dropped(tensor, View.of(tensor, part.start), Blank(len(part), tensor.device))
        if value is None:
            return beneath(tensor)
        source: Value | Stored = value
        wants_mask = use is Use.SIGN and (value is self._to_mask or value.is_lossy)
        if wants_mask and tensor.dtype in DTYPES and fills_its_storage(tensor):
            source = as_bits(tensor)
        elif not value.can_give(use is Use.LOSSY):
            return beneath(tensor)
        dropped = Dropped(tensor, View.of(tensor), source)
        value.add_saved(dropped, tensor)
        if value.builds_left == WRITTEN_ONCE_SAVED:
            dropped.expect_writes()
        return dropped
