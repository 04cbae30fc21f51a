"""Puts global state back after a change, even if Ctrl-C arrives while it is being put back.

A `KeyboardInterrupt` can be raised between any two instructions, including those of a `finally`.
So each undo is registered before its change is made, and a context that closes also closes any
that were left open within it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Inner = TypeVar("_Inner", bound="Restoring")
Undos = list[Callable[[], object]]
"""Functions that put something back, to be called last first."""


class _Open(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Restoring] = []


_open = _Open()


class Restoring:
    """A context that runs its `undos` on exit, last first.

    An undo may run twice, or without its change having been made. Both must be harmless.
    """

    def start(self) -> None:
        """A subclass makes its changes here."""

    def defer(self, undo: Callable[..., object], *args: Any) -> None:
        self.undos.append(functools.partial(undo, *args))

    def enter(self, inner: _Inner) -> _Inner:
        """Opens another, which stays open until this one closes."""
        return inner.__enter__()  # `__exit__` closes all that were opened after this one

    def __enter__(self) -> Self:
        self.undos: Undos = []
        try:
            _open.contexts.append(self)
            self.start()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, kind: Any, error: Any, trace: TracebackType | None) -> None:
        if kind is KeyboardInterrupt:
            _close_abandoned_generators(trace)
        contexts = _open.contexts
        while self in contexts:
            undos = contexts[-1].undos
            while undos:
                try:
                    undos[-1]()
                except Exception:  # unlike an interrupt, this would recur
                    undos.pop()
                    raise
                undos.pop()
            contexts.pop()


def _close_abandoned_generators(trace: TracebackType | None) -> None:
    """An interrupt within `contextmanager` leaves its generator open until the traceback is freed.

    A notebook keeps the traceback, so that clean-up would run in the middle of a later step.
    """
    for frame, _ in traceback.walk_tb(trace):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # the frame is still running
                frame.clear()


def interruptible(function: _Function) -> _Function:
    """Closes every `Restoring` that the function opened, wherever an interrupt stops it."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        outermost = Restoring()
        try:
            with outermost:
                return function(*args, **kwargs)
        except KeyboardInterrupt:
            outermost.__exit__(None, None, None)
            raise

    return cast(_Function, guarded)
