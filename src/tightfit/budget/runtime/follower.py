"""Follows a forward's operators and saved tensors, and works out what each tensor is saved for.

Autograd saves an operator's inputs just before it runs and its outputs just after, without saying
which operator that is. So each saved tensor waits until the next operator comes. The number of the
newest graph node then shows which of the two operators saved it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from tightfit.budget.guard.holdings import Held
from tightfit.budget.runtime.plain_formulas import (
    PlainFormulas,
    has_another_derivative,
    without_the_tape,
)
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.autocast import watch_operators
from tightfit.core.torch_private.backward import (
    Backward,
    listen_to_backwards,
    stop_listening_to_backwards,
)
from tightfit.core.torch_private.graph import (
    innermost_saved_tensor_hooks,
    next_node_number,
)
from tightfit.core.torch_private.modes import (
    UncompiledDispatchMode,
    leave_dispatch_mode,
    no_dispatch_modes,
    no_function_modes,
    remove_dispatch_mode,
    restore_dispatch_mode,
)
from tightfit.core.torch_private.tensors import tracking_changes
from tightfit.core.views import storage_id
from tightfit.replay.operators import (
    Arguments,
    Keywords,
    Operator,
    makes_a_node,
    operator_of,
)
from tightfit.storage.saved import Store, Stored, is_saved_as_output, storing


class Use(enum.IntEnum):
    """How much of a saved tensor the backward needs."""

    EXACT = 0
    LOSSY = 1  # a lossy copy will do, if the user asked for that
    SIGN = 2  # only whether each element is positive
    SHAPE = 3


class _Waiting:
    """What autograd holds. It loads the tensor itself, until it is known how to store that."""

    __slots__ = ("load",)

    def __init__(self, tensor: Tensor):
        self.load: Callable[[], Tensor] = tensor.detach


class _SavedOutput(NamedTuple):
    """An output that its own node is about to save, and does not need exactly."""

    node: int
    storage: int
    use: Use


class Follower(Restoring, UncompiledDispatchMode):
    """Within this context, `run` gets each operator but views, and `store` each saved tensor."""

    def __init__(self, lossy: str | None, is_first_step: bool = True):
        super().__init__()
        self._lossy = lossy  # a format
        self._is_first_step = is_first_step
        self._is_paused = False
        # Each with its tensor, the number of the next node as it was saved, and the store beneath.
        self._waiting: list[tuple[_Waiting, Tensor, int, Store]] = []
        self._last_output: _SavedOutput | None = None
        self._saved_before = 0  # the number of the next node, when what `store` gets was saved

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        raise NotImplementedError

    def note_detached(self, tensor: Tensor) -> None:
        """`numpy()` shows only as this."""

    def start(self) -> None:
        if self._is_first_step:
            watch_operators()
        self.defer(self._settle_the_last)
        self.formulas = self.enter(PlainFormulas(self, self._is_first_step))
        self.defer(stop_listening_to_backwards, self)
        listen_to_backwards(self)
        self._hooks = self.enter(storing(self._save))
        self.defer(leave_dispatch_mode, self)
        UncompiledDispatchMode.__enter__(self)
        self.defer(self.resume)

    def around_backward(self, backward: Backward) -> AbstractContextManager[object]:
        """For one within this context. Some derivatives have another formula under a mode."""
        is_recorded = backward.creates_a_graph and not has_another_derivative(backward.roots)
        return nullcontext() if is_recorded else without_the_tape(self)

    def _settle_the_last(self) -> None:
        if self._waiting:
            with no_function_modes(), no_dispatch_modes(), tracking_changes():
                self._settle(None, ())

    def pause(self) -> bool:
        """Leaves operators to torch, unless another dispatch mode has been opened within this one.

        `store` still gets each saved tensor, as one that is needed exactly.
        """
        self._is_paused = True  # first, so that an interrupt cannot leave the mode off for good
        self._is_paused = remove_dispatch_mode(self)
        if self._is_paused:
            self._settle_the_last()
            self._last_output = None
        return self._is_paused

    def resume(self) -> None:
        if self._is_paused:
            restore_dispatch_mode(self)
            self._is_paused = False

    def _save(self, tensor: Tensor, beneath: Store) -> Stored:
        if self._is_paused:
            self._saved_before = next_node_number()
            return self.store(tensor, Use.EXACT, beneath)
        waiting = _Waiting(tensor)
        self._waiting.append((waiting, tensor, next_node_number(), beneath))
        return waiting

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.is_ignored:
            if operator.is_detach:
                self.note_detached(args[0])
            return operator.call(*args, **kwargs)
        if self._waiting:
            with tracking_changes():
                self._settle(operator, args)
        if operator.may_be_in_another_formula:
            self.formulas.note(operator, args)
        result = self.run(operator, args, kwargs)
        self._last_output = None
        may_save_less = operator.is_relu or (self._lossy and operator.has_lossy_output)
        if may_save_less and self._saves_here(args):
            output = result[0] if isinstance(result, tuple) else result
            use = Use.SIGN if operator.is_relu else Use.LOSSY
            self._last_output = _SavedOutput(next_node_number(), storage_id(output), use)
        return result

    def _saves_here(self, args: Arguments) -> bool:
        """Whether autograd saves for this operator, and hands the tensors straight to us."""
        hooks = innermost_saved_tensor_hooks()
        return hooks is not None and hooks[0] is self._hooks.pack_hook and makes_a_node(args)

    def _settle(self, operator: Operator | None, args: Arguments) -> None:
        """Stores the tensors that were saved before this operator."""
        all_waiting, self._waiting = self._waiting, []
        for waiting, tensor, node, beneath in all_waiting:
            use = self._use_of(tensor, node, operator, args)
            self._saved_before = node
            stored = self.store(tensor, use, beneath)
            # By now the guard cannot tell a node's own output, which would keep that node alive.
            if (
                type(stored) is Held
                and stored.tensor is tensor
                and is_saved_as_output(tensor, node)
            ):
                stored.tensor = tensor.detach()
            waiting.load = stored.load

    def _use_of(self, tensor: Tensor, node: int, operator: Operator | None, args: Arguments) -> Use:
        last = self._last_output
        if last is not None and last.node == node and last.storage == storage_id(tensor):
            self._last_output = None  # a Function around the operator may save it again
            return last.use
        if operator is None:
            return Use.EXACT
        if operator.may_read_shape_only and tensor is args[0] and operator.reads_shape_only(args):
            use = Use.SHAPE
        elif self._lossy and id(tensor) in map(id, operator.lossy_inputs(args)):
            use = Use.LOSSY
        else:
            return Use.EXACT
        return use if node == next_node_number() and self._saves_here(args) else Use.EXACT
