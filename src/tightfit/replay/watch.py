"""Watches a forward for the modules it calls, the generators it uses and the tensors it changes.

A lambda shows none of these, so they are found as it runs: modules through torch's global hooks,
the rest through a function mode. Both exist only while some forward is being watched.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import anything_was_compiled, left_uncompiled
from tightfit.core.torch_private.hooks import set_global_module_hooks
from tightfit.core.torch_private.modes import function_modes, no_function_modes, set_function_modes
from tightfit.replay.drawing import device_drawn_on, draws_within_cudnn, may_draw
from tightfit.replay.graph import adopting_new_nodes


class Observer:
    """Hears what a watched forward is about to do. A subclass overrides what it cares for."""

    def before_module(self, module: nn.Module) -> None: ...
    def before_draw(self, generator: torch.Generator) -> None: ...
    def before_default_draw(self, device: torch.device) -> None: ...
    def before_draw_within_cudnn(self) -> None: ...
    def before_write(self, tensor: Tensor) -> None: ...
    def before_new_data(self, tensor: Tensor) -> None: ...
    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        """`keywords` are those of a backward that adds to `.grad`, and may be changed."""

    def before_hook(self) -> None: ...
    def before_raw_access(self, tensor: Tensor) -> None: ...
    def before_deferred_write(self) -> None: ...


Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any] | None]


class _Watching(threading.local):
    def __init__(self) -> None:
        self.is_on = False
        self.observers: list[Observer] = []
        # Each running module, with the modes to put back if it runs unwatched.
        self.modules: list[tuple[nn.Module, list[TorchFunctionMode] | None]] = []
        self.call: Call | None = None  # the running torch function


_watching = _Watching()

_IN_PLACE_OPERATORS = {"__setitem__"} | {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
# These update running statistics, though neither their name nor the version counter shows it.
_STATISTICS = {
    F.batch_norm: slice(1, 3),
    F.instance_norm: slice(1, 3),
    torch.batch_norm: slice(3, 5),
    torch.instance_norm: slice(3, 5),
    torch.native_batch_norm: slice(3, 5),
}
_HOOKING = frozenset({Tensor.register_hook, Tensor.retain_grad})
_BACKWARDS = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})
_LENDING = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})  # may be written any time
RAW_ACCESS = _LENDING | {Tensor.data_ptr}
# Autograd saves their random slopes before the kernel draws them.
_SAVING_EARLY = frozenset({"rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_"})
_TELLING_KEYWORDS = frozenset({"inplace", "out", "generator", "max_norm"})
# In eval mode these choose other kernels when any function mode is active.
_MODE_SENSITIVE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


_SET_DATA = vars(Tensor.__base__)["data"].__set__
_SPECIAL = _HOOKING | RAW_ACCESS | _BACKWARDS | {_SET_DATA}


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _changed_arguments(function: Any) -> slice | None:
    name = _name_of(function)
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return slice(1) if in_place or name in _IN_PLACE_OPERATORS else _STATISTICS.get(function)


@functools.lru_cache(maxsize=4096)
def _writes_later(function: Any) -> bool:
    return function in _LENDING or _name_of(function) in _SAVING_EARLY


@functools.lru_cache(maxsize=4096)
def _is_notable(function: Any) -> bool:
    """Whether observers may have to hear of a call that has no telling keyword."""
    writes = _changed_arguments(function) is not None or _writes_later(function)
    return writes or function in _SPECIAL or may_draw(function)


def _announce_writes(targets: Any) -> None:
    for target in targets:
        if isinstance(target, Tensor):
            for observer in _watching.observers:
                observer.before_write(target)
        elif isinstance(target, (list, tuple)):
            _announce_writes(target)


def announce_draw(generator: torch.Generator) -> None:
    for observer in _watching.observers:
        observer.before_draw(generator)


def _announce_special(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for observer in _watching.observers:
        if function in _HOOKING:
            observer.before_hook()
        elif function in _BACKWARDS:
            observer.before_backward(args[0], None if function is torch.autograd.grad else kwargs)
        elif function in RAW_ACCESS:
            observer.before_raw_access(args[0])
        else:
            observer.before_new_data(args[0])


def _announce(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if function in _SPECIAL:
        _announce_special(function, args, kwargs)
    elif changed := slice(1) if kwargs.get("inplace") else _changed_arguments(function):
        _announce_writes(args[changed] or [*kwargs.values()][:1])
    if _writes_later(function):
        for observer in _watching.observers:
            observer.before_deferred_write()
    if "out" in kwargs:
        _announce_writes([kwargs["out"]])
    if function is F.instance_norm:
        _announce_writes([kwargs.get("running_mean"), kwargs.get("running_var")])
    if function is F.embedding and kwargs.get("max_norm") is not None:
        _announce_writes(args[1:2])
    if kwargs.get("generator") is not None:
        announce_draw(kwargs["generator"])
    if may_draw(function) and (device := device_drawn_on(function, args, kwargs)) is not None:
        for observer in _watching.observers:
            observer.before_default_draw(device)
            if draws_within_cudnn(function, args):
                observer.before_draw_within_cudnn()


class _Watcher(TorchFunctionMode):
    # Where the compiler passes over torch's own forwards, it would otherwise take this function
    # for the user's, and compile each operator that the plain step runs eagerly.
    @left_uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        if _is_notable(func) or (kwargs and not _TELLING_KEYWORDS.isdisjoint(kwargs)):
            with no_function_modes():
                _announce(func, args, kwargs or {})
            if kwargs and kwargs.get("create_graph"):
                return adopting_new_nodes(func, args, kwargs)
        _watching.call = func, args, kwargs
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        finally:
            _watching.call = None


_WATCHER = _Watcher()


def unwatched_modes() -> list[TorchFunctionMode]:
    """The active function modes, except the watcher."""
    return [mode for mode in function_modes() if mode is not _WATCHER]


@left_uncompiled
def _enter_module(module: nn.Module, _: object) -> None:
    if is_compiling() or not _watching.is_on:
        return
    for observer in _watching.observers:
        observer.before_module(module)
    modes = None
    if not module.training and isinstance(module, _MODE_SENSITIVE):
        modes = function_modes()
        set_function_modes(unwatched_modes())
    _watching.modules.append((module, modes))


@left_uncompiled
def _leave_module(module: nn.Module, *_: object) -> None:
    if is_compiling():
        return
    running = _watching.modules
    if running and running[-1][0] is module and (modes := running.pop()[1]) is not None:
        set_function_modes(modes)


_hooks_lock = threading.RLock()
_hook_users: set[object] = set()  # the global hooks are installed while any thread watches


def _use_global_hooks(user: object, needs_them: bool) -> None:
    with _hooks_lock:
        (_hook_users.add if needs_them else _hook_users.discard)(user)
        set_global_module_hooks("tightfit", (_enter_module, _leave_module) if _hook_users else None)


def _switch(until: Restoring, observers: list[Observer], modes: list[TorchFunctionMode]) -> None:
    """Runs under just these modes. If the last is the watcher, `observers` hear what runs."""
    is_on = bool(modes) and modes[-1] is _WATCHER
    if is_on:
        until.defer(_use_global_hooks, until, False)
        _use_global_hooks(until, True)
    until.defer(vars(_watching).update, vars(_watching).copy())
    until.defer(set_function_modes, function_modes())
    _watching.is_on, _watching.observers, _watching.modules = is_on, observers, []
    set_function_modes(modes)


class watching(Restoring):
    """Tells `observer`, and those of enclosing forwards, what runs within."""

    def __init__(self, observer: Observer):
        self._observer = observer

    def start(self) -> None:
        _switch(self, [*_watching.observers, self._observer], [*unwatched_modes(), _WATCHER])


def stop_watching(
    until: Restoring, modes: list[TorchFunctionMode], observers: list[Observer]
) -> None:
    """Runs under just these function modes, unseen by the observers of enclosing forwards."""
    # Under other modes or hooks, compiled code is compiled again, and may save in another order.
    needs_watcher = observers or anything_was_compiled()
    _switch(until, observers, [*modes, _WATCHER] if needs_watcher else modes)


def running_module() -> nn.Module | None:
    return _watching.modules[-1][0] if _watching.modules else None


def running_call() -> Call | None:
    """The running torch function, with its arguments and keywords."""
    return _watching.call


def is_argument(tensor: Tensor) -> bool:
    """Whether the running torch function was handed this tensor, rather than making it."""
    return _watching.call is not None and id(tensor) in map(id, _watching.call[1])
