"""Tells when each module's forward starts and ends.

`listen` is for a training step: it follows the calls of one thread. `observe` is for a trial run:
it follows those of all threads, and shows their arguments and outputs. Both use torch's global
module hooks, which are installed only while someone follows the calls.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_compiling

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.hooks import set_global_module_hooks


class Listener(Protocol):
    def enter_module(self, module: nn.Module) -> None: ...
    def leave_module(self, module: nn.Module) -> None: ...


_Callback = Callable[[nn.Module, Any], object]


class _ThisThread(threading.local):
    listeners: tuple[Listener, ...] = ()


_HOOKS_KEY = "tightfit"
_this_thread = _ThisThread()
_lock = threading.RLock()
_subscriptions: set[object] = set()  # of all threads
_observers: tuple[observe, ...] = ()  # a tuple, since other threads walk it without the lock


def listen(listener: Listener, until: Restoring) -> None:
    """Does nothing if it is listening in this thread already."""
    earlier = _this_thread.listeners
    if id(listener) in map(id, earlier):
        return
    until.defer(setattr, _this_thread, "listeners", earlier)
    _subscribe(until)
    _this_thread.listeners = (*earlier, listener)


class observe(Restoring):
    """Calls `before(module, args)` and `after(module, output)` around each forward in any thread.

    Each runs ahead of the module's own hooks. The output of a forward that raises is None. Calls
    within compiled code are hidden, unless `torch.compiler.set_stance` makes it run eagerly.
    """

    def __init__(self, before: _Callback | None = None, after: _Callback | None = None):
        self.before, self.after = before, after

    def start(self) -> None:
        global _observers
        self.defer(self._stop)
        _subscribe(self)
        with _lock:
            _observers = (*_observers, self)

    def _stop(self) -> None:
        global _observers
        with _lock:
            _observers = tuple(each for each in _observers if each is not self)


def _subscribe(until: Restoring) -> None:
    subscription = object()
    until.defer(_unsubscribe, subscription)
    with _lock:
        _subscriptions.add(subscription)
        set_global_module_hooks(_HOOKS_KEY, (_enter, _leave))


def _unsubscribe(subscription: object) -> None:
    with _lock:
        _subscriptions.discard(subscription)
        if not _subscriptions:
            set_global_module_hooks(_HOOKS_KEY, None)


@left_uncompiled
def _enter(module: nn.Module, args: object) -> None:
    if not is_compiling():
        for listener in _this_thread.listeners:
            listener.enter_module(module)
        for observer in _observers:
            if observer.before is not None:
                observer.before(module, args)


@left_uncompiled
def _leave(module: nn.Module, _: object, output: object) -> None:
    if not is_compiling():
        for observer in _observers:
            if observer.after is not None:
                observer.after(module, output)
        for listener in _this_thread.listeners:
            listener.leave_module(module)
