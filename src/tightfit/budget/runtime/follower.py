"""Follows a forward's operators and saved tensors, and works out what each tensor is saved for.

Autograd saves an operator's inputs just before it runs and its outputs just after, without saying
which operator that is. So each saved tensor waits until the next operator comes. The number of the
newest graph node then shows which of the two operators saved it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from tightfit.budget.runtime.plain_formulas import (
    PlainFormulas,
    has_another_derivative,
    without_the_tape,
)
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.backward import (
    Backward,
    listen_to_backwards,
    stop_listening_to_backwards,
)
from tightfit.core.torch_private.graph import (
    innermost_saved_tensor_hooks,
    next_node_number,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
)
from tightfit.core.torch_private.modes import (
    UncompiledDispatchMode,
    innermost_dispatch_mode,
    leave_dispatch_mode,
    no_dispatch_modes,
    no_function_modes,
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
from tightfit.storage.saved import Store, Stored, storing


class Use(enum.IntEnum):
    """How much of a saved tensor the backward needs."""

    EXACT = 0
    LOSSY = 1  # a lossy copy will do, if the user asked for that
    SIGN = 2  # only whether each element is positive
    SHAPE = 3


class _Saved:
    """What autograd holds. It loads the tensor itself, until it is known how to store that."""

    __slots__ = ("load",)

    def __init__(self, tensor: Tensor):
        self.load: Callable[[], Tensor] = tensor.detach


class Follower(Restoring, UncompiledDispatchMode):
    """Within this context, `run` gets each operator but views, and `store` each saved tensor."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled, since eager code would give other bits."""
        return True

    def __init__(self, lossy: str | None, is_first_step: bool = True):
        super().__init__()
        self._lossy = lossy  # a format
        self._is_first_step = is_first_step
        self._waiting: list[tuple[_Saved, Tensor, int, Store]] = []
        self._last_output: tuple[int, int, Use] | None = None  # its node, its storage, its use

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        raise NotImplementedError

    def start(self) -> None:
        self.defer(self._settle_the_last)
        self.formulas = PlainFormulas(self, self._is_first_step).__enter__()
        self.defer(stop_listening_to_backwards, self)
        listen_to_backwards(self)
        self._hooks = storing(self._wait).__enter__()  # it is closed along with this context
        self.defer(leave_dispatch_mode, self)
        UncompiledDispatchMode.__enter__(self)

    def around_backward(self, backward: Backward) -> AbstractContextManager[object]:
        """For one within this context. Some derivatives have another formula under a mode."""
        is_recorded = backward.creates_a_graph and not has_another_derivative(backward.roots)
        return nullcontext() if is_recorded else without_the_tape(self)

    def _settle_the_last(self) -> None:
        if self._waiting:
            with no_function_modes(), no_dispatch_modes():
                self._settle(None, ())

    def _pause(self) -> bool:
        """Leaves operators and saved tensors to torch, unless another context is open within."""
        hooks = innermost_saved_tensor_hooks()
        if hooks is None or hooks[0] is not self._hooks.pack_hook:
            return False
        if innermost_dispatch_mode() is not self:
            return False
        leave_dispatch_mode(self)
        pop_saved_tensor_hooks()
        self._settle_the_last()
        self._paused_hooks, self._last_output = hooks, None
        return True

    def _resume(self) -> None:
        push_saved_tensor_hooks(*self._paused_hooks)
        UncompiledDispatchMode.__enter__(self)

    def _wait(self, tensor: Tensor, beneath: Store) -> Stored:
        self._waiting.append((saved := _Saved(tensor), tensor, next_node_number(), beneath))
        return saved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.is_ignored:
            return operator.call(*args, **kwargs)
        if self._waiting:
            self._settle(operator, args)
        if operator.may_be_in_another_formula:
            self.formulas.note(operator, args)
        result = self.run(operator, args, kwargs)
        self._last_output = None
        is_special = operator.is_relu or (self._lossy and operator.has_lossy_output)
        if is_special and self._saves_here(args):
            output = result[0] if isinstance(result, tuple) else result
            use = Use.SIGN if operator.is_relu else Use.LOSSY
            self._last_output = next_node_number(), storage_id(output), use
        return result

    def _saves_here(self, args: Arguments) -> bool:
        """Whether autograd saves for this operator, and hands the tensors straight to us."""
        hooks = innermost_saved_tensor_hooks()
        return hooks is not None and hooks[0] is self._hooks.pack_hook and makes_a_node(args)

    def _settle(self, operator: Operator | None, args: Arguments) -> None:
        waiting, self._waiting = self._waiting, []
        with tracking_changes():
            for saved, tensor, node, beneath in waiting:
                use = self._use_of(tensor, node, operator, args)
                saved.load = self.store(tensor, use, beneath).load

    def _use_of(self, tensor: Tensor, node: int, operator: Operator | None, args: Arguments) -> Use:
        last = self._last_output
        if last is not None and last[0] == node and last[1] == storage_id(tensor):
            self._last_output = None  # a Function around the operator may save it again
            return last[2]
        if operator is None or node != next_node_number():
            return Use.EXACT
        if operator.may_read_shape_only and tensor is args[0] and operator.reads_shape_only(args):
            use = Use.SHAPE
        elif self._lossy and id(tensor) in map(id, operator.lossy_inputs(args)):
            use = Use.LOSSY
        else:
            return Use.EXACT
        return use if self._saves_here(args) else Use.EXACT
