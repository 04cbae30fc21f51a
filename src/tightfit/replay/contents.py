"""Reads and writes the contents of each kind of container, past a subclass's own methods.

Those may make items as they are read, or refuse a change, as a model's output does in transformers.
"""

from __future__ import annotations

import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from operator import is_
from typing import Any

import numpy as np

from tightfit.core.class_cache import cached_by_class
from tightfit.core.object_kinds import container_class
from tightfit.core.object_parts import Variables

Contents = list[Any] | dict[Any, Any] | np.ndarray
MISSING = object()


@cached_by_class
def has_contents(kind: type) -> bool:
    is_built_in = kind in (Variables, np.ndarray, bytearray, array.array)
    return is_built_in or container_class(kind) not in (None, tuple)


def contents_of(value: Any) -> Contents | None:
    """A shallow copy, or None if `value` has no contents that can change."""
    kind = type(value)
    if kind is dict or kind is list:
        return value.copy()  # type: ignore[no-any-return]
    if kind is Variables:
        return value.read()  # type: ignore[no-any-return]
    if kind is np.ndarray:
        return value.copy() if value.flags.writeable else None
    if kind is bytearray or kind is array.array:
        return np.array(value)  # a list would hold new objects each time
    plain = container_class(kind)
    if plain is None or plain is tuple:
        return None
    if plain is set:
        return dict.fromkeys(set.__iter__(value))
    return dict(plain.items(value)) if issubclass(plain, dict) else list(plain.__iter__(value))


def are_same(first: Any, second: Any) -> bool:
    """Whether two contents of one container hold the very same items."""
    if type(first) is np.ndarray:
        return bool(first.tobytes() == second.tobytes())
    if len(first) != len(second) or not all(map(is_, first, second)):
        return False
    return type(first) is list or all(map(is_, first.values(), second.values()))


def hold_the_same(first: list[dict[Any, Any]], second: list[dict[Any, Any]]) -> bool:
    """Whether each dict holds the very values of its partner, in one loop that runs in C."""
    if list(map(len, first)) != list(map(len, second)):
        return False
    return all(map(is_, values_of(first), values_of(second)))


def values_of(dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, filter(None, dicts)))  # most tables are empty


def common_start(first: Any, second: Any) -> int:
    """The number of items, or keys, before the first difference."""
    return sum(takewhile(bool, map(is_, first, second)))


def fill(container: Any, contents: Any) -> None:
    kind = type(container)
    plain = container_class(kind)
    if kind is Variables:
        _assign(container, contents)
    elif kind is np.ndarray:
        if container.shape == contents.shape:
            np.copyto(container, contents)
    elif plain is dict or plain is OrderedDict:
        # Keys that are in order stay, since this may be the `vars` of an object in use.
        keys = list(plain.keys(container))
        for key in keys[common_start(keys, contents) :]:
            plain.__delitem__(container, key)
        for key, value in contents.items():
            plain.__setitem__(container, key, value)
    elif plain is set:
        set.clear(container)
        set.update(container, contents)
    elif plain is list or plain is deque:
        plain.clear(container)
        plain.extend(container, contents)
    else:
        del container[:]
        container.extend(contents.tolist())


def _assign(variables: Variables, values: dict[str, Any]) -> None:
    present = variables.read()
    for name in present.keys() - values.keys():
        delattr(variables.owner, name)
    for name, value in values.items():
        if present.get(name, MISSING) is not value:
            setattr(variables.owner, name, value)
