"""Tells listeners when each module's forward starts and ends in their thread.

It uses torch's global module hooks, which are installed only while some thread listens.
"""

from __future__ import annotations

import threading
from typing import Protocol

from torch import nn
from torch.compiler import is_compiling

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.hooks import set_global_module_hooks


class Listener(Protocol):
    def enter_module(self, module: nn.Module) -> None: ...
    def leave_module(self, module: nn.Module) -> None: ...


class _ThisThread(threading.local):
    listeners: tuple[Listener, ...] = ()


_HOOKS_KEY = "tightfit"
_this_thread = _ThisThread()
_lock = threading.RLock()
_subscriptions: set[object] = set()  # of all threads


def listen(listener: Listener, until: Restoring) -> None:
    """Does nothing if it is listening in this thread already."""
    earlier = _this_thread.listeners
    if id(listener) in map(id, earlier):
        return
    subscription = object()
    until.defer(_unsubscribe, subscription, earlier)
    with _lock:
        _subscriptions.add(subscription)
        set_global_module_hooks(_HOOKS_KEY, (_enter, _leave))
    _this_thread.listeners = (*earlier, listener)


def _unsubscribe(subscription: object, earlier: tuple[Listener, ...]) -> None:
    _this_thread.listeners = earlier
    with _lock:
        _subscriptions.discard(subscription)
        if not _subscriptions:
            set_global_module_hooks(_HOOKS_KEY, None)


@left_uncompiled
def _enter(module: nn.Module, _: object) -> None:
    if not is_compiling():
        for listener in _this_thread.listeners:
            listener.enter_module(module)


@left_uncompiled
def _leave(module: nn.Module, *_: object) -> None:
    if not is_compiling():
        for listener in _this_thread.listeners:
            listener.leave_module(module)
