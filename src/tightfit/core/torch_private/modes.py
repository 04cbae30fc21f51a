"""The stacks of function modes and dispatch modes, and whatever else intercepts an operator."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tightfit.core.torch_private.autocast import watch_operators_once
from tightfit.core.torch_private.binding import bind
from tightfit.core.torch_private.compiler import left_uncompiled

_C: Any = torch._C
_NOTHING = nullcontext()
no_function_modes: Callable[[], AbstractContextManager[None]] = bind("_C.DisableTorchFunction")
inside_functorch: Callable[[], bool] = bind("_C._are_functorch_transforms_active")
is_tracing: Callable[[], bool] = bind("_C._is_tracing")
no_autocast: Callable[[], AbstractContextManager[None]] = bind("_C._DisableAutocast")
subclasses_are_consulted: Callable[[], bool] = bind("_C._is_torch_function_enabled")
no_subclass_dispatch: Callable[[], AbstractContextManager[None]] = bind("_C._DisableTorchDispatch")


class UncompiledDispatchMode(TorchDispatchMode):
    """A mode that the compiler leaves alone, without torch's wrapper and its cost for each call.

    It sees a higher-order operator, such as `torch.cond`, as one call.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        watch_operators_once()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. Run eagerly, it would give other bits."""
        return True

    def __init_subclass__(cls) -> None:
        if "__torch_dispatch__" in vars(cls):
            left_uncompiled(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def function_modes() -> list[TorchFunctionMode]:
    """The active modes, outermost first."""
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def switch_the_only_function_mode(mode: TorchFunctionMode, is_on: bool) -> bool:
    """A quick way for the usual case. It does nothing, and returns False, in any other."""
    depth = _C._len_torch_function_stack()
    if is_on and not depth:
        _C._push_on_torch_function_stack(mode)
    elif not is_on and depth == 1 and _C._get_function_stack_at(0) is mode:
        _C._pop_torch_function_stack()
    else:
        return False
    return True


def consulting_subclasses(consults: bool) -> AbstractContextManager[None]:
    """Sets whether `__torch_function__` runs. It is off within a subclass's own `backward()`."""
    return _C._EnableTorchFunction() if consults else _C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def calls_are_intercepted() -> bool:
    """Whether autograd, autocast or a mode would see an operator that is called now."""
    return bool(
        torch.is_grad_enabled()
        or _C._is_any_autocast_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
    )


def no_dispatch_modes() -> AbstractContextManager[object]:
    if not (depth := _C._len_torch_dispatch_stack()):
        return _NOTHING
    if depth == 1 and isinstance(mode := _C._get_dispatch_stack_at(0), UncompiledDispatchMode):
        return _without_the_only(mode)  # torch's way, which knows its compiler's modes, is slow
    return torch.utils._python_dispatch._disable_current_modes()


@contextmanager
def _without_the_only(mode: TorchDispatchMode) -> Iterator[None]:
    try:
        _C._pop_torch_dispatch_stack(None)
        yield
    finally:
        if not _C._len_torch_dispatch_stack():
            _C._push_on_torch_dispatch_stack(mode)


def remove_dispatch_mode(mode: object) -> bool:
    """Does nothing, and returns False, unless it is the innermost."""
    if (depth := _C._len_torch_dispatch_stack()) and _C._get_dispatch_stack_at(depth - 1) is mode:
        _C._pop_torch_dispatch_stack(None)
        return True
    return False


def restore_dispatch_mode(mode: object) -> None:
    """Undoes `remove_dispatch_mode`, and does nothing if the mode is there."""
    if not _C._len_torch_dispatch_stack() or mode not in dispatch_modes():
        _C._push_on_torch_dispatch_stack(mode)


def dispatch_modes() -> list[object]:
    return list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))


def innermost_dispatch_mode() -> object:
    depth = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


def leave_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Undoes torch's own `__enter__`. It may be called again, or without that having finished."""
    if torch.utils._python_dispatch._get_current_dispatch_mode() is mode:
        with suppress(IndexError):  # an interrupted call has put torch's flags back already
            TorchDispatchMode.__exit__(mode, None, None, None)
        remove_dispatch_mode(mode)


def is_default_device_mode(mode: TorchFunctionMode) -> bool:
    """Torch insists that this mode is the outermost."""
    return type(mode).__module__ == "torch.utils._device"


@functools.cache
def without_own_dispatch(function: Any) -> Callable[..., Any]:
    """A Python function of `torch.nn.functional` that runs its body even under a function mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)
