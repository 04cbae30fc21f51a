"""Rewinds the Python state that a forward changes in place: lists, dicts, arrays and objects.

`Containers` copies their contents, and can put those back. That is all that a trial needs.

A replay also has to see what its first forward saw, such as a cache without the newest keys. But a
region must not hold the containers until then. A list of losses holds the graph, the graph holds
the region, and Python's collector cannot see that cycle. So a region keeps only `Changes`: the
items that its forward displaced, by the place where their container is found.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from tightfit.core.nested import leaves, map_leaves
from tightfit.core.objects import Place
from tightfit.replay.contents import MISSING, Contents, are_same, common_start, contents_of, fill
from tightfit.replay.module_state import PLAIN_DATA, for_replay, without_history


def _can_be_kept(item: Any) -> bool:
    """Another object may hold the last step's graph, which would hold the one before."""
    return all(isinstance(leaf, (Tensor, *PLAIN_DATA)) for leaf in leaves(item))


def _text_of(items: list[Any]) -> list[str] | None:
    """For comparing flags, numbers and strings. None if there is anything else."""
    is_plain = all(type(leaf) in (bool, int, float, str, type(None)) for leaf in leaves(items))
    return list(map(repr, items)) if is_plain else None


class _ArrayChange:
    def __init__(self, before: np.ndarray, _: np.ndarray):
        self._before = before

    def undone(self, present: np.ndarray) -> Contents:
        return self._before

    def without_repeats(self, present: Any, replayed: Any) -> Contents:
        return present  # type: ignore[no-any-return]


class _ListChange:
    def __init__(self, before: list[Any], after: list[Any]):
        self._start = common_start(before, after)
        displaced = before[self._start :]
        self._displaced = (
            map_leaves(displaced, without_history) if _can_be_kept(displaced) else None
        )
        self._grew = len(after) > len(before)
        self._appended = None if displaced else _text_of(after[self._start :])

    def undone(self, present: list[Any]) -> Contents:
        if self._displaced is None:
            return present
        return [*present[: self._start], *map_leaves(self._displaced, for_replay)]

    def without_repeats(self, present: Any, replayed: Any) -> Contents:
        """A replay's change is its own if it takes items out, or appends other plain values."""
        text = _text_of(replayed[len(present) :])
        appends_others = self._appended and text and text != self._appended[: len(text)]
        takes_out = self._grew and len(replayed) < len(present)
        return [*replayed] if appends_others or takes_out else [*present]


class _DictChange:
    def __init__(self, before: dict[Any, Any], after: dict[Any, Any]):
        displaced = {k: value for k, value in before.items() if after.get(k, MISSING) is not value}
        self._keys = set(before)
        self._changed = (after.keys() - self._keys) | displaced.keys()
        kept = {key: value for key, value in displaced.items() if _can_be_kept(value)}
        self._displaced = map_leaves(kept, without_history)

    def undone(self, present: dict[Any, Any]) -> Contents:
        entries = {key: value for key, value in present.items() if key in self._keys}
        return {**entries, **map_leaves(self._displaced, for_replay)}

    def without_repeats(self, present: Any, replayed: Any) -> Contents:
        """A replay's change is its own unless it sets a key that the forward set."""
        entries = {
            key: present.get(key, MISSING) if key in self._changed else value
            for key, value in replayed.items()
        }
        return {key: value for key, value in entries.items() if value is not MISSING}


_CHANGES: dict[type, Any] = {np.ndarray: _ArrayChange, list: _ListChange, dict: _DictChange}
Changes = dict[tuple[Place, type], _ArrayChange | _ListChange | _DictChange]
"""What a forward did, by the place of each container and the class of its contents."""


class Containers:
    """The contents that containers had when they were added."""

    def __init__(self) -> None:
        self._copies: list[tuple[Place, Any, Contents]] = []

    def __bool__(self) -> bool:
        return bool(self._copies)

    def add(self, place: Place, value: Any, undoing: Changes | None = None) -> None:
        """Does nothing unless `value` is a container. Then it undoes any change at this place."""
        if (contents := contents_of(value)) is not None:
            self._copies.append((place, value, contents))
            if undoing and (change := undoing.get((place, type(contents)))) is not None:
                fill(value, change.undone(contents))  # type: ignore[arg-type]

    def found(self) -> list[tuple[Place, Any]]:
        return [(place, container) for place, container, _ in self._copies]

    def _changed(self) -> list[tuple[Place, Any, Contents, Contents]]:
        return [
            (place, container, before, now)
            for place, container, before in self._copies
            if (now := contents_of(container)) is not None and not are_same(before, now)
        ]

    def changes(self) -> Changes:
        return {
            (place, type(before)): _CHANGES[type(before)](before, now)
            for place, _, before, now in self._changed()
        }

    def restore(self, where: Callable[[Place], bool] = lambda _: True) -> None:
        for place, container, before, _ in self._changed():
            if where(place):
                fill(container, before)

    def undo_repeats(self, changes: Changes) -> None:
        """Puts back only what a replay did that its first forward had done too."""
        for place, container, present, replayed in self._changed():
            if (change := changes.get((place, type(present)))) is not None:
                fill(container, change.without_repeats(present, replayed))
