"""Diagnoses a run's steps: those that the config asks for, and the last before it diverges.

A step is diagnosed by running it again as a trial, from the state in which it began. That a step
was the last finite one shows only a step later, so the beginnings of two steps are kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.lab.data.batches import Batch
from tightfit.lab.diagnoses import FIGURES, NOT_FINITE, SKIPPED, key_of
from tightfit.lab.runs.folder import Row
from tightfit.lab.train.rank_state import capture_for_validation, restore_for_validation
from tightfit.lab.train.trainer import Trainer
from tightfit.precision.diagnostics import listen
from tightfit.replay.trial import leaving_no_trace
from tightfit.wrapping import wrapper_of


def is_emulated(model: nn.Module) -> bool:
    return wrapper_of(model, "emulate") is not None


class Findings(NamedTuple):
    table: tightfit.Diagnostics
    metrics: Row


@contextmanager
def diagnosing(model: nn.Module) -> Iterator[Findings]:
    """The metrics are filled in on exit, in the order in which the points ran."""
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    counts: dict[tuple[str, str], tuple[int, int]] = {}

    def count(module: nn.Module, point: str, x: Tensor, rounded: Tensor, _: object) -> None:
        broken, total = counts.get(place := (names[module], point), (0, 0))
        counts[place] = broken + int((~rounded.isfinite()).sum()), total + rounded.numel()

    with tightfit.diagnose(model) as table:
        listen(table, count)
        yield (findings := Findings(table, {}))
    order = {place: at for at, place in enumerate(counts)}
    for row in sorted(table.rows, key=lambda row: order[row.layer, row.point]):
        figures = {figure: getattr(row, figure) for figure in FIGURES}
        broken, total = counts[row.layer, row.point]
        figures |= {NOT_FINITE: broken / total} if broken else {}
        for figure, value in figures.items():
            findings.metrics[key_of(row.layer, row.point, figure)] = value


class _Beginning(NamedTuple):
    """What a step read. The tensors are copies on the host."""

    batch: Batch
    tensors: dict[str, Tensor]
    scaler: dict[str, Any]
    random_and_loss: dict[str, Any]


class Diagnoser:
    def __init__(self, trainer: Trainer):
        self._trainer, self._begun = trainer, dict[int, _Beginning]()
        self._last_finite: int | None = None
        self._diagnosed: int | None = None
        self.latest: tuple[int, tightfit.Diagnostics] | None = None

    def before_step(self, step: int, batch: Batch) -> None:
        self._begun = {number: x for number, x in self._begun.items() if number == step - 1}
        self._begun[step] = self._now(batch)

    def after_step(self, step: int, loss: Tensor, is_due: bool) -> dict[int, Row]:
        """The metrics of this step, and at a divergence of the one before, by their numbers."""
        diverges = self._last_finite == step - 1 or step - 1 not in self._begun
        if math.isfinite(loss.item()):
            self._last_finite, diverges = step, False
        # A format that saturates can give a finite loss from weights that are already infinite.
        diverges |= not self._is_sound(step)
        steps = [step - 1, step] if diverges else [step] if is_due else []
        found = {}
        for number in steps:
            if number in self._begun and number != self._diagnosed and self._is_sound(number):
                found[number] = self._diagnose(number)
        return found

    def _is_sound(self, step: int) -> bool:
        """Once a weight is not finite, every point after it looks broken."""
        if not is_emulated(self._trainer.model):
            return False
        weights = dict(self._trainer.model.named_parameters()).keys() & self._begun[step].tensors
        is_finite = all(self._begun[step].tensors[name].isfinite().all() for name in weights)
        return all(self._trainer.ranks.gather(is_finite))

    def _diagnose(self, step: int) -> Row:
        trainer, begun = self._trainer, self._begun[step]
        now = self._now(begun.batch)
        try:
            self._go_to(begun)
            with diagnosing(trainer.model) as found, leaving_no_trace(trainer.model):
                loss = trainer.engine.backward(begun.batch)
        finally:
            self._go_to(now)
        self._diagnosed, self.latest = step, (step, found.table)
        overflows = any(key.endswith(NOT_FINITE) for key in found.metrics)
        is_skipped = overflows and trainer.precision.scaler.is_enabled() and loss.isfinite()
        return found.metrics | ({SKIPPED: 1} if is_skipped else {})

    def _changing(self) -> dict[str, Tensor]:
        model = self._trainer.model
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        with torch.no_grad():
            tensors = trained | dict(model.named_buffers())
            return {name: self._trainer.engine.local(x) for name, x in tensors.items()}

    def _now(self, batch: Batch) -> _Beginning:
        return _Beginning(
            batch=(batch[0].clone(), batch[1].clone()),  # a model may change its input in place
            tensors={name: x.detach().to("cpu", copy=True) for name, x in self._changing().items()},
            scaler=self._trainer.precision.scaler.state_dict(),
            random_and_loss=capture_for_validation(self._trainer),
        )

    @torch.no_grad()
    def _go_to(self, state: _Beginning) -> None:
        for name, tensor in self._changing().items():
            stored = state.tensors.get(name)
            if stored is not None and stored.shape == tensor.shape and 0 not in tensor.stride():
                tensor.copy_(stored)  # an expanded buffer cannot be written, and so has not changed
        self._trainer.precision.scaler.load_state_dict(state.scaler)
        restore_for_validation(self._trainer, state.random_and_loss)
