"""Finds the Python state that a forward can reach, and sees to it that a replay changes none twice.

- A container is rewound for the replay, and afterwards put back.
- Code is *distant* if it takes more than three global names to get there, as from a forward to a
  helper's helper and on. A container that only such code reaches is often a package's cache or
  registry, which must not be filled a second time. It is not rewound, but what the replay repeats
  in it is undone.
- An object is *sealed* if its state cannot be put back, as an iterator's or an open file's cannot.
  It is left alone, and so is what another thread uses. If both passes change it, that is an error.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tightfit.core.class_cache import cached_by_class
from tightfit.core.objects import Found, Location, Walk
from tightfit.core.shared_walk import Reach, SharedWalk
from tightfit.core.torch_private.hooks import next_hook_number
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.replay.containers import Changed, Changes, Containers
from tightfit.replay.contents import fill, has_contents
from tightfit.replay.generators import GENERATOR_TYPES
from tightfit.replay.repeats import Sealed, describe, is_sealed
from tightfit.replay.threads import has_other_threads, held_by_other_threads

_Start = Callable[[Walk, Any], Found]

SCRIPT_TYPES = torch.ScriptFunction, torch.ScriptMethod
# Code that asks which pass is running may hand things from one to the other, and means to.
_KNOWING_OF_REPLAYS = frozenset({"is_recomputing", "is_first_forward"})
# Code that sets a generator may leave it as it found it, and then seems not to have used it.
_SEEDING = frozenset(
    {"seed", "manual_seed", "manual_seed_all", "set_state", "setstate", "set_rng_state", "fork_rng"}
)


@cached_by_class
def _is_module_generator_or_script(kind: type) -> bool:
    return issubclass(kind, (nn.Module, *GENERATOR_TYPES, *SCRIPT_TYPES))


@cached_by_class
def _matters(kind: type) -> bool:
    return has_contents(kind) or is_sealed(kind) or _is_module_generator_or_script(kind)


class Snapshot:
    """The Python state at the start of one pass."""

    def __init__(self) -> None:
        self.containers = Containers()
        self.sealed: list[Sealed] = []
        self.repeated: str | None = None
        """After a replay: something that it has changed for a second time, and for good."""

    def may_have_changed(self) -> bool:
        return bool(self.sealed or self.containers.changed())


class PythonState:
    def __init__(self, is_a_trial: bool) -> None:
        # These two are held until `let_go`. A trial tells by its locations whose a container is.
        self._walk = Walk() if is_a_trial else SharedWalk(_matters)
        self._first = Snapshot()
        self._starts: list[tuple[_Start, Any]] = []
        self._thread = threading.get_ident()
        self._changes: Changes = {}
        self._irreversible: set[Location] = (
            set()
        )  # of what the forward changed, but cannot be put back
        self._can_rewind = self._knows_of_replays = False
        self._unchanged: Containers | None = None  # all containers, if nothing changed
        self._reaches: list[Reach] = []  # likewise, held for the regions that follow
        self._last_hook = 0

    @property
    def has_changed(self) -> bool:
        return bool(self._changes)

    @property
    def may_seed_a_generator(self) -> bool:
        return not _SEEDING.isdisjoint(self._walk.names)

    def add_modules(self, modules: list[nn.Module]) -> list[Any]:
        """Copies the containers that they reach. Returns the modules, generators and scripts."""
        return self._add(Walk.from_modules, modules)

    def add_values(self, values: list[object]) -> list[Any]:
        """As `add_modules` does, for a function and its arguments."""
        return self._add(Walk.from_values, values)

    def _add(self, start: _Start, roots: Any) -> list[Any]:
        self._starts.append((start, roots))
        others, first = [], self._first
        for location, value in start(self._walk, roots):
            kind = type(value)
            if has_contents(kind):
                first.containers.add(location, value)
            elif _is_module_generator_or_script(kind):
                others.append(value)
            elif is_sealed(kind):
                first.sealed.append(Sealed(location, value))
        return others

    def _changed_since(self, snapshot: Snapshot) -> tuple[list[Changed], dict[Location, str]]:
        """The containers that can be put back, and a description of all else that has changed."""
        changed = snapshot.containers.changed()
        irreversible = {each.location: str(each) for each in snapshot.sealed if each.has_changed()}
        if changed and has_other_threads():
            held = held_by_other_threads(besides=[self._thread])
            for each in changed:
                if id(each.container) in held:
                    what = describe(each.location, type(each.container))
                    irreversible[each.location] = f"{what}, which another thread uses"
            changed = [each for each in changed if id(each.container) not in held]
        return changed, irreversible

    def note_changes(self, any_gained_layers_or_hooks: Callable[[], bool]) -> None:
        changed, irreversible = self._changed_since(self._first)
        self._changes = {each.key: each.as_change() for each in changed}
        self._knows_of_replays = not _KNOWING_OF_REPLAYS.isdisjoint(self._walk.names)
        self._irreversible = set() if self._knows_of_replays else set(irreversible)
        # Without its flags, code that has given a module new layers or hooks would do so again.
        self._can_rewind = self.has_changed and not (
            self._knows_of_replays or any_gained_layers_or_hooks()
        )
        self._last_hook = next_hook_number()
        self._unchanged, self._reaches = None, []
        if not (changed or irreversible) and isinstance(self._walk, SharedWalk):
            self._unchanged, self._reaches = self._first.containers, self._walk.reaches

    def restore(self, where: Callable[[Location], bool]) -> None:
        """Takes a trial back for good, which is possible until `let_go`."""
        for each in self._changed_since(self._first)[0]:
            if where(each.location) and not each.location.is_distant:
                each.undo()

    def advanced_by_a_trial(self) -> str | None:
        """Describes an iterator or the like that has moved, though its code asks for no trial."""
        if "is_trial" in self._walk.names:
            return None
        moved = (each for each in self._first.sealed if not each.is_a_service)
        return next((str(each) for each in moved if each.has_changed()), None)

    def let_go(self) -> None:
        """A container that a forward has changed may hold its graph, which holds this object."""
        self._first.containers.forget_contents()
        del self._walk, self._first

    def rewind(self, present: Snapshot) -> None:
        """Adds each container to `present`, and then undoes what the forward did to it."""
        if self._unchanged is not None and next_hook_number() == self._last_hook:
            present.containers.add_those_of(self._unchanged)
            for reach in self._reaches:
                reach.keep()
            return
        # In the forward's order, so that a container with two names gets the same location.
        walk = SharedWalk(_matters, changes_values=self._can_rewind)
        with no_function_modes(), no_dispatch_modes():
            for start, roots in self._starts:
                for location, value in start(walk, roots):
                    self._rewind(location, value, present)

    def _rewind(self, location: Location, value: Any, present: Snapshot) -> None:
        contents = present.containers.add(location, value)
        if contents is None:
            if location in self._irreversible:
                present.sealed.append(Sealed(location, value))
        elif self._can_rewind and not location.is_distant:
            change: Any = self._changes.get((location, type(contents)))
            if change is not None:
                fill(value, change.undone(contents))

    def return_to(self, present: Snapshot) -> None:
        """Undoes `rewind`, and what the replay has changed since."""
        with no_function_modes():
            changed, irreversible = self._changed_since(present)
            for each in changed:
                if self._knows_of_replays or each.location.is_distant:
                    each.undo_repeats(self._changes)
                else:
                    each.undo()
        for location in self._irreversible.intersection(irreversible):
            present.repeated = irreversible[location]
