"""`RandomStreams`: named random generators that checkpoints replay."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tightfit.core.devices import accelerator_type
from tightfit.core.restoring import Restoring
from tightfit.replay.generators import default_generators, get_state, set_state
from tightfit.replay.watch import announce_draw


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
