"""Notices a change to Python state that cannot be put back, so that a replay does not repeat it.

That is an iterator, another object that is written in C, or a `Service`: one that holds a lock, a
thread or a file. All are called *sealed*. A change in one pass does no harm, as when a cache is
filled. One in both is an error.
"""

from __future__ import annotations

import ctypes
import gc
import io
import weakref
from collections.abc import Iterator
from typing import Any

from tightfit.core.class_cache import cached_by_class, is_written_in_c
from tightfit.core.object_kinds import is_a_library, kind_of
from tightfit.core.objects import Location, Service
from tightfit.replay.containers import Containers
from tightfit.replay.contents import are_same, has_contents
from tightfit.replay.raw_memory import fields_of

_CTYPES_DATA = ctypes.c_int.__mro__[-2]  # the base of them all, which has no public name
_UNTELLING_KEYS = ("vars", "hooks", "__self__", "__func__", "cell_contents")
_MOST_NESTED = 32  # iterators that draw from one another


@cached_by_class
def _is_a_sealed_iterator(kind: type) -> bool:
    if kind_of(kind).has_open_attributes or issubclass(kind, (io.IOBase, *weakref.ProxyTypes)):
        return False
    return issubclass(kind, Iterator)


@cached_by_class
def is_sealed(kind: type) -> bool:
    """Whether objects of this class may have state that cannot be put back."""
    if kind is Service or _is_a_sealed_iterator(kind) or issubclass(kind, _CTYPES_DATA):
        return True
    is_a_function = any("__call__" in vars(base) for base in kind.__mro__)
    return is_written_in_c(kind) and not is_a_library(kind.__module__) and not is_a_function


def _position_of(value: Any) -> tuple[list[bytes], list[object]]:
    """The fields of an object and of the iterators that it draws from, and what those refer to."""
    sources, referents = [value], []
    for source in sources:
        parts = gc.get_referents(source)
        referents += parts
        if len(sources) < _MOST_NESTED:
            # `map` and `zip` hold theirs in a tuple.
            items = [item for part in parts if type(part) is tuple for item in part[:_MOST_NESTED]]
            sources += [part for part in parts + items if _is_a_sealed_iterator(type(part))]
    return list(map(fields_of, sources)), referents


class Sealed:
    """One such object, as it was when this was made."""

    def __init__(self, location: Location, found: Any):
        self.location, self.is_a_service = location, type(found) is Service
        self.value = value = found.value if self.is_a_service else found
        self._containers = Containers()
        attributes = getattr(value, "__dict__", {})
        for each in (value, attributes, *attributes.values()):
            if has_contents(type(each)):
                self._containers.add(location, each)
        self._position = None if self.is_a_service else _position_of(value)

    def has_changed(self) -> bool:
        if self._containers.changed():
            return True
        if self._position is None:
            return False
        fields, referents = _position_of(self.value)
        return fields != self._position[0] or not are_same(referents, self._position[1])

    def __str__(self) -> str:
        what = describe(self.location, type(self.value))
        return f"{what}, which holds a lock, a thread or a file" if self.is_a_service else what


def describe(location: Location, kind: type) -> str:
    """As "the list 'losses'"."""
    names = [key for key in location.path() if isinstance(key, str) and key not in _UNTELLING_KEYS]
    return f"the {kind.__name__} {names[-1]!r}" if names else f"an object of class {kind.__name__}"
