"""Tells a listener when each module's forward starts and ends in its thread.

`replay/watch.py` does so too, but with a function mode, which costs too much for each step.
"""

from __future__ import annotations

import threading
from typing import Protocol

import torch
from torch import nn

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.hooks import set_global_module_hooks


class Listener(Protocol):
    def enter_module(self, module: nn.Module) -> None: ...
    def leave_module(self, module: nn.Module) -> None: ...


class _Current(threading.local):
    listeners: tuple[Listener, ...] = ()


_current = _Current()
_lock = threading.RLock()
_listeners: set[int] = set()  # of all threads; the hooks are installed while there is one


@left_uncompiled
def _enter(module: nn.Module, _: object) -> None:
    for listener in () if torch.compiler.is_compiling() else _current.listeners:
        listener.enter_module(module)


@left_uncompiled
def _leave(module: nn.Module, *_: object) -> None:
    for listener in () if torch.compiler.is_compiling() else _current.listeners:
        listener.leave_module(module)


def _use_hooks(listener: Listener, needs_them: bool) -> None:
    with _lock:
        (_listeners.add if needs_them else _listeners.discard)(id(listener))
        set_global_module_hooks("tightfit.plan", (_enter, _leave) if _listeners else None)


def listen(listener: Listener, until: Restoring) -> None:
    until.defer(_use_hooks, listener, False)
    until.defer(setattr, _current, "listeners", _current.listeners)
    _use_hooks(listener, True)
    _current.listeners += (listener,)
