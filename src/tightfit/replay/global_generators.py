"""The *global* generators: those behind the functions of `random` and of `numpy.random`.

They need more care than torch's. Their states are slow to read, so regions share one `Observation`
for as long as a generator stays still. And a loader's thread may draw from them at any time, so a
replay rewinds one only when its own thread is about to use it.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightfit.core.restoring import Restoring
from tightfit.replay.generators import get_state, same_state, set_state
from tightfit.replay.own_draws import Listening
from tightfit.replay.raw_memory import fields_of
from tightfit.replay.threads import has_other_threads

_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.rand.__self__  # type: ignore[attr-defined]


@dataclass(slots=True)
class Observation:
    """A global generator's state, and how many reads in a row have found that same state."""

    state: Any
    reads: int = 1
    fields: object = None  # as `_fields_of` last found them


class _RunningReplay(threading.local):
    """Which global generators it has yet to rewind, and to what."""

    listening = Listening((), before_draw=lambda _: None)
    states: Mapping[Any, Any] = {}


_latest: dict[Any, Observation] = {}
_running_replay = _RunningReplay()


def observe(generator: Any) -> Observation:
    """The generator's present state. That is the last observation again, if it has not moved."""
    if generator in _running_replay.listening.not_yet_used:  # as it will be once it is rewound
        return Observation(_running_replay.states[generator])
    latest, fields = _latest.get(generator), _fields_of(generator)
    state = latest.state if latest and latest.fields == fields else get_state(generator)
    if latest is not None and same_state(latest.state, state):
        latest.reads += 1
    else:
        latest = _latest[generator] = Observation(state)
    latest.fields = fields
    return latest


def stayed_still(generator: Any, observation: Observation, reads_at_end: int) -> bool:
    """Whether a read after a forward's end has found the state from before its start.

    `reads_at_end` is the observation's count at that end. Usually the next region has read the
    generator since. If nobody has, this does.
    """
    if observation.reads == reads_at_end and _latest[generator] is observation:
        observe(generator)
    return observation.reads > reads_at_end


def _fields_of(generator: Any) -> object:
    """Differs once a global generator has moved. Its state takes thirty times as long to read."""
    if generator is random:
        return fields_of(_PYTHONS), _PYTHONS.gauss_next
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not type(bits).__module__.startswith("numpy."):  # its state may lie elsewhere
        return object()
    return fields_of(_NUMPYS), fields_of(bits)


def rewind_when_used(
    generators: list[Any],
    states: Mapping[Any, Any],
    rewind: Callable[[Any], object],
    until: Restoring,
) -> None:
    """Calls `rewind` on each generator just before this thread first draws from it."""
    listening = Listening(generators, before_draw=rewind)
    if not has_other_threads():
        until.defer(_undo_unseen_draws, listening, {g: get_state(g) for g in generators})
    until.defer(setattr, _running_replay, "listening", _running_replay.listening)
    until.defer(setattr, _running_replay, "states", _running_replay.states)
    _running_replay.states, _running_replay.listening = states, listening
    until.enter(listening)


def hasten_rewinding(generator: Any) -> None:
    """Call this before setting a state, or the running replay would later rewind over it."""
    _running_replay.listening.announce(generator)


def _undo_unseen_draws(listening: Listening, states: dict[Any, Any]) -> None:
    """With no other thread, every draw since was the replay's, even one that went unseen."""
    if not listening.started_a_thread:
        for generator, state in states.items():
            set_state(generator, state)
