"""Remembers a fact about each class, without keeping alive one that was made at run time.

A class that is defined within a forward is new in each call, and its methods' closures may hold
that call's tensors.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_IMMUTABLE_TYPE = 1 << 8  # one of Python's flags, which only a class from C can have


def is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def globals_around(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def lasts(kind: type) -> bool:
    """False for a class that a function has made, which may be freed."""
    return is_written_in_c(kind) or globals_around(kind).get(kind.__qualname__) is kind


class _ByClass(dict[type, _T]):
    """Its own keys are the classes that last anyway, so that looking those up runs no Python."""

    def __init__(self, function: Callable[[type], _T]):
        self._function = function
        self._passing = weakref.WeakKeyDictionary[type, _T]()

    def __missing__(self, kind: type) -> _T:
        if kind in self._passing:
            return self._passing[kind]
        facts = self if lasts(kind) else self._passing
        facts[kind] = fact = self._function(kind)
        return fact


def cached_by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """The function's result must not refer to the class."""
    return _ByClass(function).__getitem__
