"""Rewinds the Python state that a forward changes in place: lists, dicts, arrays and objects.

`Containers` copies their contents, and can put those back. That is all that a trial needs.

A replay also has to see what its first forward saw, such as a cache without the newest keys. But a
region must not hold the containers until then. A list of losses holds the graph, the graph holds
the region, and Python's collector cannot see that cycle. So a region keeps only `Changes`: the
items that its forward displaced, by the location where their container is found.
"""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tightfit.core.nested import leaves, map_leaves
from tightfit.core.objects import Location
from tightfit.replay.contents import (
    MISSING,
    Contents,
    are_same,
    common_start,
    contents_of,
    fill,
    hold_the_same,
)
from tightfit.replay.module_state import PLAIN_DATA, for_replay, without_history


def _can_be_kept(item: Any) -> bool:
    """Another object may hold the last step's graph, which would hold the one before."""
    return all(isinstance(leaf, (Tensor, *PLAIN_DATA)) for leaf in leaves(item))


def _reprs_of(items: list[Any]) -> list[str] | None:
    """For comparing flags, numbers and strings. None if there is anything else."""
    is_plain = all(type(leaf) in (bool, int, float, str, type(None)) for leaf in leaves(items))
    return list(map(repr, items)) if is_plain else None


class _ArrayChange:
    def __init__(self, before: np.ndarray, _: np.ndarray):
        self._before = before

    def undone(self, present: np.ndarray) -> Contents:
        return self._before

    def without_repeats(self, before_replay: Any, replayed: Any) -> Contents:
        return before_replay  # type: ignore[no-any-return]


class _ListChange:
    def __init__(self, before: list[Any], after: list[Any]):
        self._start = common_start(before, after)
        displaced = before[self._start :]
        self._displaced = (
            map_leaves(displaced, without_history) if _can_be_kept(displaced) else None
        )
        self._grew = len(after) > len(before)
        self._appended = None if displaced else _reprs_of(after[self._start :])

    def undone(self, present: list[Any]) -> Contents:
        if self._displaced is None:
            return present
        return [*present[: self._start], *map_leaves(self._displaced, for_replay)]

    def without_repeats(self, before_replay: Any, replayed: Any) -> Contents:
        """Drops the replay's change, unless it took items out or appended other plain values."""
        reprs = _reprs_of(replayed[len(before_replay) :])
        appends_others = self._appended and reprs and reprs != self._appended[: len(reprs)]
        takes_out = self._grew and len(replayed) < len(before_replay)
        return [*replayed] if appends_others or takes_out else [*before_replay]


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

    def without_repeats(self, before_replay: Any, replayed: Any) -> Contents:
        """Drops the replay's changes to the keys that the forward set, and keeps its others."""
        entries = {
            key: before_replay.get(key, MISSING) if key in self._changed else value
            for key, value in replayed.items()
        }
        return {key: value for key, value in entries.items() if value is not MISSING}


_CHANGES: dict[type, Any] = {np.ndarray: _ArrayChange, list: _ListChange, dict: _DictChange}
Changes = dict[tuple[Location, type], _ArrayChange | _ListChange | _DictChange]
"""What a forward did, by the location of each container and the class of its contents."""


class Changed(NamedTuple):
    location: Location
    container: Any
    before: Contents
    now: Contents

    @property
    def key(self) -> tuple[Location, type]:
        return self.location, type(self.before)

    def as_change(self) -> _ArrayChange | _ListChange | _DictChange:
        return _CHANGES[type(self.before)](self.before, self.now)  # type: ignore[no-any-return]

    def undo(self) -> None:
        fill(self.container, self.before)

    def undo_repeats(self, changes: Changes) -> None:
        """Puts back only what a replay did that its first forward had done too."""
        if (change := changes.get(self.key)) is not None:
            fill(self.container, change.without_repeats(self.before, self.now))


class Containers:
    """The contents that containers had when they were added."""

    def __init__(self) -> None:
        # Most are plain dicts that never change, so those are compared all at once.
        self._dict_locations: list[Location] = []
        self._dicts: list[dict[Any, Any]] = []
        self._dict_copies: list[dict[Any, Any]] = []
        self._others: list[tuple[Location, Any, Contents]] = []

    def add(self, location: Location, value: Any) -> Contents | None:
        """Returns the copy. Does nothing unless `value` is a container."""
        if type(value) is dict:
            self._dict_locations.append(location)
            self._dicts.append(value)
            self._dict_copies.append(copy := value.copy())
            return copy
        if (contents := contents_of(value)) is not None:
            self._others.append((location, value, contents))
        return contents

    def add_those_of(self, other: Containers) -> None:
        """With the contents that they have now."""
        self._dict_locations += other._dict_locations
        self._dicts += other._dicts
        self._dict_copies += map(dict.copy, other._dicts)
        for location, container, _ in other._others:
            self.add(location, container)

    def forget_contents(self) -> None:
        """After this, it serves only `add_those_of`."""
        self._dict_copies = []
        self._others = [(location, container, []) for location, container, _ in self._others]

    def changed(self) -> list[Changed]:
        suspects = self._others
        if not self._dicts_are_unchanged():
            dicts = zip(self._dict_locations, self._dicts, self._dict_copies, strict=True)
            suspects = [*dicts, *suspects]
        return [
            Changed(location, container, before, now)
            for location, container, before in suspects
            if (now := contents_of(container)) is not None and not are_same(before, now)
        ]

    def _dicts_are_unchanged(self) -> bool:
        if not hold_the_same(self._dicts, self._dict_copies):
            return False
        return all(map(is_, chain(*self._dicts), chain(*self._dict_copies)))
