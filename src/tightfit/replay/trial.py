"""Runs a user's step for our own purposes, and leaves no trace of it.

Planning, `verify`, `drift`, balancing a pipeline and the lab's measurements all need this. What a
trial restores is what a checkpoint's replay rewinds, because both use `ReplayState`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.backward import BackwardLocal
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.modules import module_tables
from tightfit.core.views import storage_id
from tightfit.replay import watch
from tightfit.replay.own_draws import GLOBAL_GENERATORS, Listening
from tightfit.replay.state import ReplayState
from tightfit.replay.threads import has_other_threads

_trials = BackwardLocal("open trials", 0)


def is_trial() -> bool:
    """Whether the caller runs in a trial: a step that `plan` or `verify` runs, and then undoes.

    A trial restores random generators, modules, and what their forwards and hooks change. The
    function that you gave it really runs, so skip its own logging and counting while this is true.
    Do not skip work on large tensors, or the plan will not allow for it.

    Example:
        >>> import torch, tightfit
        >>> model, x, losses = torch.nn.Linear(8, 8), torch.randn(4, 8), []
        >>> def forward():
        ...     loss = model(x).sum()
        ...     if not tightfit.is_trial():
        ...         losses.append(loss.item())
        ...     return loss
        >>> with tightfit.plan(forward, "min"):
        ...     loss = forward()
        >>> len(losses)
        1
    """
    return _trials.get() > 0


def open_trials() -> int:
    return _trials.get()


class Trial(watch.Observer):
    """On exit, restores the generators and the state of every module that ran within `run`.

    `reachable` holds the model, or the function that runs it. No `after_backward` callback fires
    within a trial. Gradients are left to the caller, who may need them.
    """

    def __init__(self, *reachable: object):
        self.state = ReplayState(is_a_trial=True)
        self.exits = ExitStack()
        self._reachable = reachable
        self._has_run = False
        self._module_storages: set[int] = set()

    def __enter__(self) -> Self:
        self.exits.callback(torch.clear_autocast_cache)
        self.exits.callback(self.state.python.let_go)
        self.exits.callback(self.state.rewind)
        self.exits.enter_context(_trials.set(_trials.get() + 1))
        return self

    def __exit__(self, *error: Any) -> None:
        with self.exits:
            if error[0] is not None:
                self.exits.__exit__(*error)
            elif (what := self.state.python.advanced_by_a_trial()) is not None:
                raise RuntimeError(
                    f"tightfit ran the model for a trial, which changed {what}, and that cannot be "
                    "undone. Do that outside the model, or only `if not tightfit.is_trial()`."
                )

    @contextmanager
    def run(self) -> Iterator[None]:
        """Wraps one run of the step, which goes on from the state that the last one left.

        The first run copies what it overwrites. So measure memory on a later one.
        """
        with ExitStack() as watchers:
            watchers.enter_context(watch.watching(self))
            if not self._has_run:
                self._has_run = True
                for model in self._reachable:
                    if isinstance(model, nn.Module):
                        self.state.before_module(model)
                watchers.enter_context(self.state.recording([], self._reachable))
                if has_other_threads():
                    watchers.enter_context(self._leaving_other_threads_their_draws())
            yield

    @contextmanager
    def _leaving_other_threads_their_draws(self) -> Iterator[None]:
        listening = Listening(GLOBAL_GENERATORS, lambda _: None)
        with listening:
            yield
        for generator in listening.not_yet_used:
            self.state.random.forget(generator)

    def before_module(self, module: nn.Module) -> None:
        self.state.before_module(module)
        weights, buffers, _ = module_tables(module)
        with no_function_modes():
            for tensor in (*weights.values(), *buffers.values()):
                if tensor is not None:
                    self._module_storages.add(storage_id(tensor))

    # A later run may write what the first did not, such as an average updated every other step.
    def before_write(self, tensor: Tensor) -> None:
        if storage_id(tensor) in self._module_storages:
            self.state.before_write(tensor)

    def before_new_data(self, tensor: Tensor) -> None:
        if storage_id(tensor) in self._module_storages:
            self.state.before_new_data(tensor)

    def before_draw(self, generator: torch.Generator) -> None:
        self.state.before_draw(generator)


@contextmanager
def leaving_no_trace(*reachable: object) -> Iterator[None]:
    """A trial of a single run."""
    with Trial(*reachable) as trial, trial.run():
        yield
