"""Notes the states of the random generators before a forward, and rewinds them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container
from typing import Any

from torch import Tensor

from tightfit.core.restoring import Restoring, Undos
from tightfit.replay.generators import default_generators, get_state, name_of, same_state, set_state
from tightfit.replay.global_generators import (
    hasten_rewinding,
    observe,
    rewind_when_used,
    stayed_still,
)
from tightfit.replay.own_draws import GLOBAL_GENERATORS
from tightfit.replay.threads import has_other_threads

# By the id of one of torch's generators. A CPU's state is 5 KB, so regions with no draw between
# them share one.
_latest_states: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class RandomState:
    """The states that generators had when they were added."""

    def __init__(self) -> None:
        self._observations = {generator: observe(generator) for generator in GLOBAL_GENERATORS}
        self._states: dict[Any, Any] = {g: each.state for g, each in self._observations.items()}
        self._reads_at_end: dict[Any, int] = {}  # of those observations, when the forward ended
        self._undrawn: set[Any] = set()  # torch's generators that the forward left as they were
        self._not_rewound: dict[Any, Any] = {}  # by the last replay, with their states before it
        self.devices_drawn_on: set[str] = set()
        """The types of device on which the forward called a function of torch's that draws."""
        self.may_have_hidden_draws = False
        """Whether it ran code whose draws would not show there."""
        self.rewinds_all = False
        """Whether a replay must rewind torch's generators even if they seem unused."""
        for generator in default_generators():
            self.add(generator)

    def add(self, generator: Any) -> None:
        if generator in self._states:
            return
        state = get_state(generator)
        if isinstance(state, Tensor):
            latest = _latest_states.get(id(generator))
            if latest is not None and same_state(latest, state):
                state = latest
            _latest_states[id(generator)] = state
        self._states[generator] = state

    def current(self) -> dict[str, Any]:
        """The present state of each generator, by a name for messages."""
        return {name_of(generator): get_state(generator) for generator in self._states}

    def advanced(self, by_this_thread: bool = False) -> list[str]:
        """Names the generators that have moved.

        `by_this_thread` leaves out Python's and NumPy's global ones, if other threads exist.
        """
        moved = [g for g, state in self._states.items() if not same_state(state, get_state(g))]
        if by_this_thread and has_other_threads():
            moved = [generator for generator in moved if generator not in GLOBAL_GENERATORS]
        return list(map(name_of, moved))

    def forget(self, generator: Any) -> None:
        self._states.pop(generator, None)

    def forget_unused(self, was_seeded: bool = False) -> None:
        """Called when the forward ends. A generator that it did not use will be left alone.

        If any `was_seeded`, an unchanged state proves nothing.
        """
        if was_seeded:
            self.rewinds_all = True
            return
        for generator, state in list(self._states.items()):
            if generator in self._observations:  # decided later, by the next read
                self._reads_at_end[generator] = self._observations[generator].reads
            elif not same_state(state, get_state(generator)):
                continue
            elif isinstance(state, Tensor):
                # Torch's stay, since code within `torch.random.fork_rng` draws without a trace.
                self._undrawn.add(generator)
            else:
                self.forget(generator)

    @property
    def drew_from_torch(self) -> bool:
        return any(
            isinstance(s, Tensor) and g not in self._undrawn for g, s in self._states.items()
        )

    def moved_globals(self) -> list[Any]:
        """The global generators that may have moved during the forward, by any thread's draws."""
        self._forget_unmoved_globals()
        return [generator for generator in GLOBAL_GENERATORS if generator in self._states]

    def _forget_unmoved_globals(self) -> None:
        for generator, reads in self._reads_at_end.items():
            if stayed_still(generator, self._observations[generator], reads):
                self.forget(generator)

    def _spared_for_other_threads(self) -> list[Any]:
        """Torch's default generators that a replay will not rewind, since it will not draw.

        Rewinding one would make a loader's thread repeat its draws. Such a thread may also have
        moved the CPU's generator during the forward.
        """
        if self.rewinds_all or not has_other_threads():
            return []
        on_cpu, *on_devices = default_generators()
        may_have_used_cpu = "cpu" in self.devices_drawn_on or (
            self.may_have_hidden_draws and on_cpu not in self._undrawn
        )
        used_a_device = bool(self.devices_drawn_on - {"cpu"})
        spared = []
        if not may_have_used_cpu:
            spared.append(on_cpu)
        if not used_a_device:
            spared += self._undrawn.intersection(on_devices)
        return spared

    def rewind_more_next_time(self) -> bool:
        """For a replay that has differed, perhaps since an extension drew from a spared generator.

        Takes back that replay's draws from those, and spares none again. False if none was spared.
        """
        not_rewound, self._not_rewound = self._not_rewound, {}
        self.rewinds_all = True
        for generator, state in not_rewound.items():
            set_state(generator, state)
        return bool(not_rewound)

    def rewind(self, undos: Undos | None = None, for_a_replay: bool = False) -> None:
        """First appends to `undos` what will put the generators back to where they are now.

        A replay's global generators are left to `rewind_globals_when_used`.
        """
        self._forget_unmoved_globals()
        skipped: Container[Any] = ()
        if for_a_replay:
            self._not_rewound = {each: get_state(each) for each in self._spared_for_other_threads()}
            skipped = *GLOBAL_GENERATORS, *self._not_rewound
        for generator in list(self._states):
            if generator not in skipped:
                hasten_rewinding(generator)
                self._rewind(generator, [] if undos is None else undos)

    def _rewind(self, generator: Any, undos: Undos) -> None:
        earlier, present = self._states[generator], get_state(generator)
        # A forward that drew and yet left the state as it was, as `fork_rng` does, counts too.
        may_draw = generator not in self._undrawn or bool(self.devices_drawn_on)
        if may_draw or not same_state(earlier, present):
            undos.append(functools.partial(set_state, generator, present))
            set_state(generator, earlier)

    def rewind_globals_when_used(self, generators: list[Any], until: Restoring) -> None:
        """Rewinds each global generator only once this thread is about to draw from it.

        Otherwise a loader's thread would repeat its draws, because of a region that made none.
        """
        rewind = functools.partial(self._rewind, undos=until.undos)
        rewind_when_used(generators, self._states, rewind, until)
