"""Runs a trainer in a process of its own, one step at a time.

So several runs can take turns, and a machine whose speed drifts slows them all alike. In one
process, each run's memory would count against the budgets of the others.
"""

import hashlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import tightfit
from benchmarks.trainers.stacks import STACKS, Job
from tightfit.core.devices import clock
from tightfit.core.views import bytes_of
from tightfit.fit.tensors import tensors_held_by
from tightfit.lab.timing import keep_freed_memory
from tightfit.storage.live_timeline import watching

_PROCESSES = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["tightfit.api", "trl.trainer.sft_trainer", "sentence_transformers", "lightning"]


class Measured(NamedTuple):
    seconds: float  # of one step
    peak: int  # of the run so far


class Trainee:
    """It sets its trainer up at once. `fitting` has the arguments of `fit`, if that is to run."""

    def __init__(self, name: str, job: Job, **fitting: Any):
        os.environ.update(TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
        _PROCESSES.set_forkserver_preload(_SLOW_IMPORTS)
        self._pipe, theirs = _PROCESSES.Pipe()
        arguments = theirs, name, job, fitting
        _PROCESSES.Process(target=_train, args=arguments, daemon=True).start()
        theirs.close()  # so that its death ends a wait

    def wait_until_ready(self) -> None:
        self._pipe.recv()

    def step(self) -> Measured:
        self._pipe.send(None)
        return self._pipe.recv()

    def finish(self) -> bytes:
        """A digest of its weights."""
        self._pipe.send(None)
        return self._pipe.recv()


def _train(pipe: Connection, name: str, job: Job, fitting: dict[str, Any]) -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    device, stack = torch.device(job.device), STACKS[name]
    model = stack.model(job)
    train = stack.trainer(model, job)
    timeline = watching(device, tensors_held_by(model))
    if fitting:
        tightfit.fit(model, **fitting)
    timeline.take_peaks()
    start = 0.0

    def wait_for_a_turn(message: Measured | None) -> None:
        nonlocal start
        pipe.send(message)
        pipe.recv()
        start = clock([device])

    def after_an_update(*_: object) -> None:
        if not tightfit.is_trial():  # `fit` tries a copy of the optimiser on samples
            wait_for_a_turn(Measured(clock([device]) - start, timeline.peak))

    wait_for_a_turn(None)
    with register_optimizer_step_post_hook(after_an_update):
        train()
    digest = hashlib.sha1()
    for weight in model.parameters():
        digest.update(bytes_of(weight.detach().to("cpu", copy=True).untyped_storage()).numpy())
    pipe.send(digest.digest())
