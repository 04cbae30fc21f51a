"""Watches a forward for the modules it calls, the generators it uses and the tensors it changes.

A lambda shows none of these, so they are found as it runs: modules through torch's global hooks,
the rest through a function mode, the *watcher*. Both exist only while some forward is watched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tightfit.core.module_calls import listen
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import anything_was_compiled, left_uncompiled
from tightfit.core.torch_private.modes import function_modes, no_function_modes, set_function_modes
from tightfit.replay.drawing import device_drawn_on, draws_within_cudnn
from tightfit.replay.effects import (
    ADDING_A_HOOK,
    BACKWARDS,
    KEYWORDS_WITH_EFFECTS,
    NO_EFFECTS,
    NORMS,
    RAW_ACCESS,
    Effects,
    effects_of,
    written_by,
)
from tightfit.replay.graph import adopting_new_nodes

# In eval mode these choose other kernels when any function mode is active.
_MODE_SENSITIVE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Observer:
    """Hears what a watched forward is about to do. A subclass overrides what it cares for."""

    def before_module(self, module: nn.Module) -> None: ...

    def before_draw(self, generator: torch.Generator) -> None:
        """From a generator that the call names."""

    def before_default_draw(self, device: torch.device) -> None: ...

    def before_draw_within_cudnn(self) -> None: ...

    def before_write(self, tensor: Tensor) -> None:
        """A change in place."""

    def before_new_data(self, tensor: Tensor) -> None:
        """An assignment to `tensor.data`."""

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        """An observer may change the `keywords`. They are None for `autograd.grad`."""

    def before_hook(self) -> None:
        """A gradient hook is being added to a tensor."""

    def before_raw_access(self, tensor: Tensor) -> None:
        """Its memory is being handed to code outside torch, which may write to it."""

    def before_deferred_write(self) -> None:
        """From here on, memory may be written at a moment that the watcher does not see."""


Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any] | None]


class _Watch(threading.local):
    """What this thread is watching. It follows module calls for `core/module_calls.py`."""

    def __init__(self) -> None:
        self.is_on = False
        self.observers: list[Observer] = []
        self.module: nn.Module | None = None  # the innermost that is running
        self.call: Call | None = None  # the running torch function
        # For each running module: its caller, and the modes to put back if it runs unwatched.
        self.callers: list[tuple[nn.Module | None, list[TorchFunctionMode] | None]] = []

    def enter_module(self, module: nn.Module) -> None:
        if not self.is_on:
            return
        for observer in self.observers:
            observer.before_module(module)
        modes = None
        if not module.training and isinstance(module, _MODE_SENSITIVE):
            modes = function_modes()
            set_function_modes(unwatched_modes())
        self.callers.append((self.module, modes))
        self.module = module

    def leave_module(self, module: nn.Module) -> None:
        if self.module is module:
            self.module, modes = self.callers.pop()
            if modes is not None:
                set_function_modes(modes)


running = _Watch()
"""Its `module` and `call` tell what a watched forward is running."""


class _Watcher(TorchFunctionMode):
    # Where the compiler passes over torch's own forwards, it would otherwise take this function
    # for the user's, and compile each operator that the plain step runs eagerly.
    @left_uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        effects = effects_of(func)
        if effects is not NO_EFFECTS or (kwargs and not KEYWORDS_WITH_EFFECTS.isdisjoint(kwargs)):
            if is_compiling():
                return func(*args, **(kwargs or {}))
            with no_function_modes():
                _announce(func, effects, args, kwargs or {})
            if kwargs and kwargs.get("create_graph"):
                return adopting_new_nodes(func, args, kwargs)
        running.call = func, args, kwargs
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        finally:
            running.call = None


_WATCHER = _Watcher()


def _announce(function: Any, effects: Effects, args: Any, kwargs: dict[str, Any]) -> None:
    observers = running.observers
    if effects.bypasses_the_graph:
        for observer in observers:
            _announce_bypass(observer, function, args[0], kwargs)
    _announce_writes(observers, written_by(function, effects, args, kwargs))
    if effects.writes_later:
        for observer in observers:
            observer.before_deferred_write()
    generator = kwargs.get("generator")
    if generator is None and effects.may_draw:
        generator = next((value for value in args if type(value) is torch.Generator), None)
    if generator is not None:
        announce_draw(generator)
    elif effects.may_draw and (device := device_drawn_on(function, args, kwargs)) is not None:
        for observer in observers:
            observer.before_default_draw(device)
            if draws_within_cudnn(function, args):
                observer.before_draw_within_cudnn()


def _announce_bypass(observer: Observer, function: Any, first: Any, kwargs: dict[str, Any]) -> None:
    if function in ADDING_A_HOOK:
        observer.before_hook()
    elif function in BACKWARDS:
        observer.before_backward(first, None if function is torch.autograd.grad else kwargs)
    elif function in RAW_ACCESS:
        observer.before_raw_access(first)
    else:
        observer.before_new_data(first)


def _announce_writes(observers: list[Observer], targets: Iterable[Any]) -> None:
    for target in targets:
        if isinstance(target, Tensor):
            for observer in observers:
                observer.before_write(target)
        elif isinstance(target, (list, tuple)):
            _announce_writes(observers, target)


def announce_draw(generator: torch.Generator) -> None:
    for observer in running.observers:
        observer.before_draw(generator)


class watching(Restoring):
    """Tells `observer`, and those of enclosing forwards, what runs within."""

    def __init__(self, observer: Observer):
        self._observer = observer

    def start(self) -> None:
        _switch(self, [*running.observers, self._observer], [*unwatched_modes(), _WATCHER])


def enter_replay_modes(
    until: Restoring, modes: list[TorchFunctionMode], observers: list[Observer]
) -> None:
    """Runs under just these function modes, unseen by the observers of enclosing forwards."""
    # Under other modes or hooks, compiled code is compiled again, and may save in another order.
    needs_watcher = observers or anything_was_compiled()
    _switch(until, observers, [*modes, _WATCHER] if needs_watcher else modes)


def _switch(until: Restoring, observers: list[Observer], modes: list[TorchFunctionMode]) -> None:
    """Runs under just these modes. If the last is the watcher, `observers` hear what runs."""
    is_on = bool(modes) and modes[-1] is _WATCHER
    if is_on:
        listen(running, until)
    until.defer(vars(running).update, vars(running).copy())
    until.defer(set_function_modes, function_modes())
    running.is_on, running.observers, running.module, running.callers = is_on, observers, None, []
    set_function_modes(modes)


def unwatched_modes() -> list[TorchFunctionMode]:
    """The active function modes, except the watcher."""
    return [mode for mode in function_modes() if mode is not _WATCHER]


def is_argument(tensor: Tensor) -> bool:
    """Whether the running torch function was handed this tensor, rather than making it."""
    if (call := running.call) is None:
        return False
    _, args, kwargs = call
    return id(tensor) in map(id, (*args, *kwargs.values()) if kwargs else args)


def is_in_a_norm() -> bool:
    call = running.call
    return call is not None and call[0] in NORMS


def is_a_bias(tensor: Tensor) -> bool:
    """Whether the running function adds it. A layer norm saves its bias all the same."""
    call = running.call
    return call is not None and (call[2] or {}).get("bias") is tensor
