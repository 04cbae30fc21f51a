"""The random generators of torch, Python and NumPy behind one interface, and named streams."""

from __future__ import annotations

import functools
import random
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightfit.core.devices import accelerator_type
from tightfit.core.restoring import Restoring
from tightfit.replay.own_draws import GLOBAL_GENERATORS, Listening
from tightfit.replay.raw_memory import fields_of, read_bytes
from tightfit.replay.threads import has_other_threads
from tightfit.replay.watch import announce_draw

Undos = list[Callable[[], object]]
GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def default_generators() -> list[Any]:
    """Torch's generators for the CPU and for each device in use."""
    if accelerator_type() is None:
        return [torch.default_generator]
    backend = torch.get_device_module(accelerator_type())
    # A back end with a single device, such as MPS, has no generator objects and stands for its own.
    return [torch.default_generator, *getattr(backend, "default_generators", [backend])]


def default_generator_of(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    on_devices = default_generators()[1:]
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return on_devices[index]


def get_state(generator: Any) -> Any:
    if generator is random:
        return random.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.get_state() if hasattr(generator, "get_state") else generator.get_rng_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        if state is not None:
            generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.set_rng_state(state)


def _bytes_of(state: Tensor) -> object:
    """A generator's state is a vector on the host, whatever its device."""
    return read_bytes(state.data_ptr(), state.nbytes)


def same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return _bytes_of(first) == _bytes_of(second)
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, dict):
        return all(same_state(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and isinstance(first[0], str):  # NumPy's, with an array inside
        return all(map(same_state, first, second))
    return bool(first == second)


def _name_of(generator: Any) -> str:
    if generator is random or generator is np.random:
        return f"the generator of {generator.__name__}"
    if generator in default_generators():
        return f"torch's {getattr(generator, 'device', accelerator_type())} generator"
    return repr(generator)


@dataclass(slots=True)
class _Reading:
    """A global generator's state, and how many readings in a row have found it so."""

    state: Any
    count: int = 1
    fields: object = None  # as `_fields_of` last found them


_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_latest_readings: dict[Any, _Reading] = {}
_latest_states: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _Replay(threading.local):
    """A running replay's global generators: which are yet to be rewound, and to what."""

    listening = Listening((), id)
    states: Mapping[Any, Any] = {}


_replay = _Replay()


def _fields_of(generator: Any) -> object:
    """Differs once a global generator has moved. Its state takes thirty times as long to read."""
    if generator is random:
        return fields_of(_PYTHONS), _PYTHONS.gauss_next
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not type(bits).__module__.startswith("numpy."):  # its state may lie elsewhere
        return object()
    return fields_of(_NUMPYS), fields_of(bits)


def _read(generator: Any) -> _Reading:
    if generator in _replay.listening.unheard:
        return _Reading(_replay.states[generator])
    latest, fields = _latest_readings.get(generator), _fields_of(generator)
    state = latest.state if latest and latest.fields == fields else get_state(generator)
    if latest is not None and same_state(latest.state, state):
        latest.count += 1
    else:
        latest = _latest_readings[generator] = _Reading(state)
    latest.fields = fields
    return latest


class RandomState:
    """The states that generators had when they were added."""

    def __init__(self) -> None:
        self._readings = {generator: _read(generator) for generator in GLOBAL_GENERATORS}
        self._states: dict[Any, Any] = {g: reading.state for g, reading in self._readings.items()}
        self._counts: dict[Any, int] = {}  # of the readings, when the forward ended
        self._undrawn: set[Any] = set()
        self._left: dict[Any, Any] = {}  # those that the last replay did not rewind, as they were
        self.heard_on: set[str] = set()
        """The types of device on which the forward called a function of torch's that draws."""
        self.may_draw_unheard = False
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
            # A CPU state is 5 KB, so regions with no draw between them share one.
            latest = _latest_states.get(id(generator))
            if latest is not None and same_state(latest, state):
                state = latest
            _latest_states[id(generator)] = state
        self._states[generator] = state

    def current(self) -> dict[str, Any]:
        """The present state of each generator, by a name for messages."""
        return {_name_of(generator): get_state(generator) for generator in self._states}

    def advanced(self, by_this_thread: bool = False) -> list[str]:
        """Names the generators that have moved.

        `by_this_thread` leaves out Python's and NumPy's global ones, if other threads exist.
        """
        doubtful = GLOBAL_GENERATORS if by_this_thread and has_other_threads() else ()
        return [
            _name_of(generator)
            for generator, state in self._states.items()
            if generator not in doubtful and not same_state(state, get_state(generator))
        ]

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
            if generator in self._readings:
                # NumPy's state is slow to read, so the next region's reading serves this too.
                self._counts[generator] = self._readings[generator].count
            elif same_state(state, get_state(generator)):
                # Torch's stay, since code within `torch.random.fork_rng` draws without a trace.
                (self._undrawn.add if isinstance(state, Tensor) else self.forget)(generator)

    @property
    def drew_from_torch(self) -> bool:
        return any(
            isinstance(s, Tensor) and g not in self._undrawn for g, s in self._states.items()
        )

    def moved_globals(self) -> list[Any]:
        """The global generators that may have moved during the forward, by any thread's draws."""
        for generator, count in self._counts.items():
            reading = self._readings[generator]
            if reading.count == count and _latest_readings[generator] is reading:
                _read(generator)
            if reading.count > count:
                self.forget(generator)
        return [generator for generator in GLOBAL_GENERATORS if generator in self._states]

    def _left_to_other_threads(self) -> list[Any]:
        """Torch's default generators that a replay will not rewind, since it will not draw.

        Rewinding one would make a loader's thread repeat its draws. Such a thread may also have
        moved the CPU's generator during the forward.
        """
        if self.rewinds_all or not has_other_threads():
            return []
        on_cpu, *on_devices = default_generators()
        may_have_drawn = self.may_draw_unheard and on_cpu not in self._undrawn
        left = [] if "cpu" in self.heard_on or may_have_drawn else [on_cpu]
        if self.heard_on <= {"cpu"}:
            left += self._undrawn.intersection(on_devices)
        return left

    def rewind_more_next_time(self) -> bool:
        """For a replay that has differed: an extension may have drawn. False if all was rewound."""
        left, self._left, self.rewinds_all = self._left, {}, True
        for generator, state in left.items():
            set_state(generator, state)
        return bool(left)

    def rewind(self, undos: Undos | None = None, for_a_replay: bool = False) -> None:
        """First appends to `undos` what will put the generators back to where they are now.

        A replay's global generators are left to `rewind_globals_when_used`.
        """
        self.moved_globals()
        left: Container[Any] = ()
        if for_a_replay:
            self._left = {each: get_state(each) for each in self._left_to_other_threads()}
            left = *GLOBAL_GENERATORS, *self._left
        for generator in list(self._states):
            if generator not in left:
                _replay.listening.announce(generator)  # or it would rewind over this later
                self._rewind(generator, [] if undos is None else undos)

    def _rewind(self, generator: Any, undos: Undos) -> None:
        earlier, present = self._states[generator], get_state(generator)
        if generator not in self._undrawn or self.heard_on or not same_state(earlier, present):
            undos.append(functools.partial(set_state, generator, present))
            set_state(generator, earlier)

    def rewind_globals_when_used(self, generators: list[Any], until: Restoring) -> None:
        """Rewinds each global generator only once this thread is about to draw from it.

        Otherwise a loader's thread would repeat its draws, because of a region that made none.
        """
        listening = Listening(generators, lambda heard: self._rewind(heard, until.undos))
        if not has_other_threads():
            until.defer(_undo_unheard_draws, listening, {g: get_state(g) for g in generators})
        until.defer(setattr, _replay, "listening", _replay.listening)
        until.defer(setattr, _replay, "states", _replay.states)
        _replay.states, _replay.listening = self._states, listening
        listening.__enter__()  # it is closed along with `until`


def _undo_unheard_draws(listening: Listening, states: dict[Any, Any]) -> None:
    if not listening.started_a_thread:
        for generator, state in states.items():
            set_state(generator, state)


class RandomStreams:
    """Named streams of random numbers, which checkpoints replay.

    Within `fork(name)`, torch's default generators draw from that stream; the main stream goes on
    afterwards as if nothing had been drawn. Tensor-parallel dropout needs this: one stream that
    differs between ranks, beside the main one that does not.

    Example:
        >>> import torch, tightfit
        >>> streams = tightfit.RandomStreams()
        >>> streams.add("per rank", seed=1234)
        >>> main_state = torch.get_rng_state()
        >>> with streams.fork("per rank"):
        ...     mask = torch.rand(4) > 0.5
        >>> torch.equal(torch.get_rng_state(), main_state)
        True
    """

    def __init__(self) -> None:
        self._seeds: dict[str, int] = {}
        self._generators: dict[tuple[str, torch.device], torch.Generator] = {}
        self._forked: set[str] = set()

    def add(self, name: str, seed: int) -> None:
        """Starts a stream with this name and seed."""
        if name in self._seeds:
            raise ValueError(f"there is already a random stream named {name!r}")
        self._seeds[name] = seed

    @contextmanager
    def fork(self, name: str) -> Iterator[None]:
        """Within this context, torch's default generators draw from the named stream."""
        if name not in self._seeds:
            known = ", ".join(map(repr, self._seeds)) or "none"
            raise ValueError(f"no random stream is named {name!r}; add it first (known: {known})")
        if name in self._forked:
            raise RuntimeError(f"already forked into the random stream {name!r}")
        pairs = [(main, self._generator(name, main)) for main in default_generators()]
        with Restoring() as restoring:
            restoring.defer(self._forked.discard, name)
            self._forked.add(name)
            for main, stream in pairs:
                restoring.defer(set_state, main, get_state(main))
                set_state(main, stream.get_state())
            try:
                yield
            finally:
                for main, stream in pairs:
                    stream.set_state(get_state(main))

    def _generator(self, name: str, main: Any) -> torch.Generator:
        device = main.device if isinstance(main, torch.Generator) else accelerator_type()
        key = name, torch.device(device or "cpu")
        if key not in self._generators:
            self._generators[key] = torch.Generator(key[1]).manual_seed(self._seeds[name])
        announce_draw(self._generators[key])
        return self._generators[key]
