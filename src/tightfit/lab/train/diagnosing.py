"""Diagnoses a run's rounding: at the steps that the config asks for, and before it diverges.

A step is diagnosed by running it again, from the state in which it began, while counting what each
rounding point loses. That a step was the last finite one shows only a step later, so the beginnings
of two steps are kept.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.lab.data.batches import Batch
from tightfit.lab.diagnoses import FIGURES, NOT_FINITE, SKIPPED, key_of
from tightfit.lab.parts.callbacks import Step
from tightfit.lab.runs.folder import Row
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.state.rank_state import RankState, capture_for_forward, restore_for_forward
from tightfit.lab.train.trainer import Trainer
from tightfit.precision.diagnostics import listen
from tightfit.replay.trial import leaving_no_trace
from tightfit.wrapping import wrapper_of


def is_emulated(model: nn.Module) -> bool:
    return wrapper_of(model, "emulate") is not None


class StepDiagnostics(NamedTuple):
    table: tightfit.Diagnostics
    metrics: Row


@contextmanager
def diagnosing(model: nn.Module) -> Iterator[StepDiagnostics]:
    """The metrics are filled in on exit, in the order in which the points ran."""
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    elements, not_finite = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def count(module: nn.Module, point: str, x: Tensor, rounded: Tensor, _: object) -> None:
        elements[names[module], point] += rounded.numel()
        not_finite[names[module], point] += int((~rounded.isfinite()).sum())

    metrics: Row = {}
    with tightfit.diagnose(model) as table:
        listen(table, count)
        yield StepDiagnostics(table, metrics)

    order = {place: position for position, place in enumerate(elements)}
    for row in sorted(table.rows, key=lambda row: order[row.layer, row.point]):
        for figure in FIGURES:
            metrics[key_of(row.layer, row.point, figure)] = getattr(row, figure)
        if broken := not_finite[row.layer, row.point]:
            share = broken / elements[row.layer, row.point]
            metrics[key_of(row.layer, row.point, NOT_FINITE)] = share
            if share == 1:  # no finite result is left to judge, and 0 would read as exact
                metrics[key_of(row.layer, row.point, "underflow")] = math.nan
                metrics[key_of(row.layer, row.point, "error")] = math.nan


class _Beginning(NamedTuple):
    """All that a step reads."""

    batch: Batch
    tensors: dict[str, Tensor]  # copies of the trained weights and the buffers, on the host
    scaler: dict[str, Any]
    random_and_loss: RankState


class Diagnoser:
    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._beginnings: dict[int, _Beginning] = {}  # of this step and the one before
        self._loss_was_finite = True  # in the step before
        self.latest: tuple[int, tightfit.Diagnostics] | None = None  # a step, and its table

    def before_step(self, number: int, batch: Batch) -> None:
        self._beginnings.pop(number - 2, None)
        self._beginnings[number] = self._capture(batch)

    def after_step(self, step: Step, loss: Tensor, is_due: bool, book: Logbook) -> None:
        """Adds to `step.metrics`. If the run has just diverged, also to the row before."""
        loss_is_finite, loss_was_finite = math.isfinite(loss.item()), self._loss_was_finite
        self._loss_was_finite = loss_is_finite
        if not is_emulated(self._trainer.model):  # this phase of the run rounds nothing
            return

        # A format that saturates can give a finite loss from weights that are already infinite.
        if not self._weights_were_finite(step.number):
            self._diagnose_earlier(step.number - 1, book)
        elif loss_was_finite and not loss_is_finite:
            self._diagnose_earlier(step.number - 1, book)
            step.metrics |= self._diagnose(step.number)
        elif is_due:
            step.metrics |= self._diagnose(step.number)

    def _diagnose_earlier(self, number: int, book: Logbook) -> None:
        """Adds to that step's row, if the step can run again and has no diagnosis yet."""
        if self.latest is not None and self.latest[0] == number:
            return
        if number in self._beginnings and self._weights_were_finite(number):
            epoch = self._trainer.epoch_of(number)
            book.amend({"step": number, "epoch": epoch, **self._diagnose(number)})

    def _weights_were_finite(self, number: int) -> bool:
        """As that step began, on all ranks. After an infinite weight, all points look broken."""
        model, tensors = self._trainer.model, self._beginnings[number].tensors
        weights = [tensors[name] for name, _ in model.named_parameters() if name in tensors]
        are_finite = all(weight.isfinite().all() for weight in weights)
        return all(self._trainer.ranks.gather(are_finite))

    def _diagnose(self, number: int) -> Row:
        trainer, beginning = self._trainer, self._beginnings[number]
        present = self._capture(beginning.batch)
        try:
            self._restore(beginning)
            with diagnosing(trainer.model) as found, leaving_no_trace(trainer.model):
                loss = trainer.engine.backward(beginning.batch)
        finally:
            self._restore(present)
        self.latest = number, found.table
        overflows = any(key.endswith(NOT_FINITE) for key in found.metrics)
        if overflows and trainer.precision.scaler.is_enabled() and loss.isfinite():
            found.metrics[SKIPPED] = 1  # the loss scale has dealt with it
        return found.metrics

    def _changing_tensors(self) -> dict[str, Tensor]:
        model = self._trainer.model
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        with torch.no_grad():
            tensors = trained | dict(model.named_buffers())
            return {name: self._trainer.engine.local(x) for name, x in tensors.items()}

    def _capture(self, batch: Batch) -> _Beginning:
        inputs, targets = batch
        tensors = self._changing_tensors()
        return _Beginning(
            batch=(inputs.clone(), targets.clone()),  # a model may change its input in place
            tensors={name: x.detach().to("cpu", copy=True) for name, x in tensors.items()},
            scaler=self._trainer.precision.scaler.state_dict(),
            random_and_loss=capture_for_forward(self._trainer),
        )

    @torch.no_grad()
    def _restore(self, state: _Beginning) -> None:
        for name, tensor in self._changing_tensors().items():
            stored = state.tensors.get(name)
            is_expanded = 0 in tensor.stride()  # it cannot be written, and so has not changed
            if stored is not None and stored.shape == tensor.shape and not is_expanded:
                tensor.copy_(stored)
        self._trainer.precision.scaler.load_state_dict(state.scaler)
        restore_for_forward(self._trainer, state.random_and_loss)
