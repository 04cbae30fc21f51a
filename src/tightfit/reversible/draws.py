"""Replays random numbers for an `inverse`, which calls the block's parts in the opposite order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from tightfit.replay import watch
from tightfit.replay.own_draws import GLOBAL_GENERATORS, Listening
from tightfit.replay.random_state import RandomState
from tightfit.replay.threads import has_other_threads


class Draws(watch.Observer):
    """Notes the generators' states at each call of a module, and later goes back to them."""

    def __init__(self) -> None:
        self._states: dict[nn.Module, list[RandomState]] = defaultdict(list)
        self._generators: set[torch.Generator] = set()
        self._left: dict[nn.Module, list[RandomState]] | None = None  # to replay
        generators = GLOBAL_GENERATORS if has_other_threads() else ()
        self.listening = Listening(generators, lambda _: None)
        """The block has not drawn from what stays `not_yet_used`, though other threads may have."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        with watch.watching(self), self.listening:
            yield
        for module, states in list(self._states.items()):
            for state in states:
                for generator in self.listening.not_yet_used:
                    state.forget(generator)
                state.forget_unused()
            if not any(state.advanced() for state in states):
                del self._states[module]

    def replaying(self) -> AbstractContextManager[object]:
        self._left = {module: list(states) for module, states in self._states.items()}
        return watch.watching(self)

    def before_module(self, module: nn.Module) -> None:
        if self._left is None:
            self._states[module].append(state := RandomState())
            for generator in self._generators:
                state.add(generator)
        elif watch.running.module is None and self._left.get(module):
            self._left[module].pop().rewind()  # within a part, the order is the forward's

    def before_draw(self, generator: torch.Generator) -> None:
        if self._left is None and generator not in self._generators:
            self._generators.add(generator)
            for states in self._states.values():
                for state in states:
                    state.add(generator)
