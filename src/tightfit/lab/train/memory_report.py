"""The `memory/` metrics of a run.

The *total* is what `tightfit.fit` limits: the most that an iteration holds, with its batch, and
with the gradients while they exist. Under torchrun, each figure is that of its fullest rank.
"""

from __future__ import annotations

import tightfit
from tightfit.lab.runs.folder import Row
from tightfit.lab.train.memory import StepMemory, bytes_in
from tightfit.lab.train.trainer import Trainer
from tightfit.precision.sites import HISTORY

NO_CKPT_KEYS = "memory/no_ckpt_step_peak_bytes", "memory/no_ckpt_is_estimated"


class MemoryReport:
    """Making it measures the step. Every rank must make the same calls."""

    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._step, self._batch_bytes = trainer.measure_step(), trainer.batch_bytes()
        self.step_peaks = self._peaks_and_budgets()

    def _peaks_and_budgets(self) -> Row:
        plan, fit = self._trainer.plan, self._trainer.fit
        peaks = self._trainer.ranks.gather(self._step.peak_bytes)
        figures = {"memory/step_peak_bytes": max(peaks)}
        if len(peaks) > 1:
            for rank, peak in enumerate(peaks):
                figures[f"memory/rank_{rank}/step_peak_bytes"] = peak
        if plan is not None:
            figures["memory/budget_bytes"] = plan.budget_bytes
            figures["memory/planned_peak_bytes"] = plan.peak_bytes
        if fit is not None and fit.budget_bytes is not None:
            figures["memory/total_budget_bytes"] = fit.budget_bytes
        return figures

    def total_bytes(self) -> int:
        """`ckpt=fit` counts it as the run goes. Else it is that of the measured step and update."""
        trainer = self._trainer
        if trainer.fit is not None:
            return trainer.ranks.highest(trainer.fit.total_bytes or 0)
        return trainer.ranks.highest(self._total_of(self._parts(), self._step))

    def summary(self) -> Row:
        """The total and its parts, and what they would be without the savings."""
        trainer, parts = self._trainer, self._parts()
        figures = {f"memory/{name}_bytes": trainer.ranks.highest(x) for name, x in parts.items()}
        figures["memory/total_bytes"] = self.total_bytes()
        if trainer.settings.parallel.spreads_weights:  # no device could have run the plain step
            return figures
        figures |= self._plain_figures(parts)
        if trainer.fit is not None:
            figures |= self._figures_of_fit(trainer.fit)
        return figures

    def _parts(self) -> dict[str, int]:
        """On this rank. The weights include the loss's own, and all buffers."""
        trainer, local = self._trainer, self._trainer.engine.local
        weights = [*trainer.model.parameters(), *trainer.objective.weights_of_loss()]
        stored = trainer.model.state_dict(keep_vars=True)  # it lacks non-persistent buffers
        return {
            "weight": bytes_in([stored, weights, list(trainer.objective.buffers())], local),
            "gradient": bytes_in([weight for weight in weights if weight.requires_grad], local),
            "optimizer": trainer.optimizer_bytes(),
            "scratch": trainer.scratch.bytes,
        }

    def _plain_figures(self, parts: dict[str, int]) -> Row:
        trainer = self._trainer
        plain = trainer.plain or self._step
        buffers = trainer.model.named_buffers()
        histories = [x for name, x in buffers if HISTORY in name.split(".")]  # of the precision
        parts = parts | {"weight": parts["weight"] - bytes_in(histories, trainer.engine.local)}
        moments = trainer.settings.optim.moments
        if trainer.precision.optimizer_formats and moments is not None:  # the state is packed
            parts = parts | {"optimizer": moments * parts["gradient"], "scratch": 0}
        figures: Row = {
            "memory/plain_step_peak_bytes": plain.peak_bytes,
            "memory/plain_total_bytes": self._total_of(parts, plain),
        }
        if plain.is_estimated:
            figures["memory/plain_is_estimated"] = True
        if trainer.without_ckpt is not None:
            figures["memory/no_ckpt_step_peak_bytes"] = trainer.without_ckpt.peak_bytes
            if trainer.without_ckpt.is_estimated:
                figures["memory/no_ckpt_is_estimated"] = True
        return figures

    def _figures_of_fit(self, fit: tightfit.Fit) -> Row:
        precision = self._trainer.precision
        figures: Row = {"memory/moved_bytes": (fit.read_bytes or 0) + (fit.written_bytes or 0)}
        # `fit` changes the state and the scratch, so only it knows the total without it.
        if not (precision.changes_the_step or precision.optimizer_formats):
            figures["memory/plain_total_bytes"] = fit.plain_bytes
        return figures

    def _total_of(self, parts: dict[str, int], step: StepMemory) -> int:
        trainer = self._trainer
        in_the_step = step.with_new_gradients
        if trainer.engine.keeps_gradients or trainer.settings.train.accumulate > 1:
            in_the_step = parts["gradient"] + step.peak_bytes
        in_the_update = parts["gradient"] + parts["scratch"]
        always = parts["weight"] + parts["optimizer"] + self._batch_bytes
        return always + max(in_the_step, in_the_update)
