"""Finds the containers that a forward can reach, and rewinds them for each replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from tightfit.core.objects import Place, Walk
from tightfit.core.torch_private import next_hook_number, no_dispatch_modes, no_function_modes
from tightfit.replay.containers import Changes, Containers

Found = Iterator[tuple[Place, Any]]
_Start = Callable[[Walk, Any], Found]

# Code that asks which pass is running may hand things from one to the other, and means to.
_KNOWING_OF_REPLAYS = frozenset({"is_recomputing", "is_first_forward"})
# Code that sets a generator may leave it as it found it, and then seems not to have used it.
_SEEDING = frozenset(
    {"seed", "manual_seed", "manual_seed_all", "set_state", "setstate", "set_rng_state", "fork_rng"}
)


class PythonState:
    def __init__(self) -> None:
        self._walk, self._containers = Walk(), Containers()  # until `let_go`
        self._starts: list[tuple[_Start, Any]] = []
        self._changes: Changes = {}
        self._can_rewind = self._knows_of_replays = False
        self._unchanged: list[tuple[Place, Any]] | None = None  # all containers, if none changed
        self._last_hook = 0

    @property
    def has_changed(self) -> bool:
        return bool(self._changes)

    @property
    def may_seed_a_generator(self) -> bool:
        return not _SEEDING.isdisjoint(self._walk.names)

    def add_modules(self, modules: list[nn.Module]) -> Found:
        """Copies the containers that they reach, and yields everything that it finds."""
        return self._add(Walk.from_modules, modules)

    def add_values(self, values: list[object]) -> Found:
        """As `add_modules` does, for a function and its arguments."""
        return self._add(Walk.from_values, values)

    def _add(self, start: _Start, roots: Any) -> Found:
        self._starts.append((start, roots))
        for place, value in start(self._walk, roots):
            self._containers.add(place, value)
            yield place, value

    def note_changes(self, anything_was_set_up: Callable[[], bool]) -> None:
        self._changes = self._containers.changes()
        self._knows_of_replays = not _KNOWING_OF_REPLAYS.isdisjoint(self._walk.names)
        # Without its flags, code that has given a module new layers or hooks would do so again.
        self._can_rewind = self.has_changed and not (
            self._knows_of_replays or anything_was_set_up()
        )
        self._unchanged = None if self._changes else self._containers.found()
        self._last_hook = next_hook_number()

    def restore(self, where: Callable[[Place], bool]) -> None:
        """Goes back for good, which is possible until `let_go`."""
        self._containers.restore(where)

    def let_go(self) -> None:
        """A container that a forward has changed may hold its graph, which holds this object."""
        self._walk, self._containers = Walk(), Containers()

    def rewind(self, present: Containers) -> None:
        """Adds each container to `present`, and then undoes what the forward did to it."""
        found: Iterable[tuple[Place, Any]] | None = self._unchanged
        if found is None or next_hook_number() != self._last_hook:
            # In the forward's order, so that a container with two names gets the same place.
            walk = Walk()
            found = (each for start, roots in self._starts for each in start(walk, roots))
        with no_function_modes(), no_dispatch_modes():
            for place, value in found:
                present.add(place, value, self._changes if self._can_rewind else None)

    def return_to(self, present: Containers) -> None:
        """Undoes `rewind`, and what the replay has changed since."""
        with no_function_modes():
            if self._knows_of_replays:
                present.undo_repeats(self._changes)
            else:
                present.restore()
