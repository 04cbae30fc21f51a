"""The `memory/` metrics of a run.

The *total* is what `tightfit.fit` limits: the most that an iteration holds, with its batch, and
with the gradients while they exist. Under torchrun, each figure is that of its fullest rank.
"""

from __future__ import annotations

from torch import Tensor

import tightfit
from tightfit.core.nested import tensors_in
from tightfit.lab.runs.folder import Row
from tightfit.lab.train.memory import StepMemory
from tightfit.lab.train.trainer import Trainer
from tightfit.optim.needs import local_part, resident_state
from tightfit.precision.sites import HISTORY
from tightfit.storage.timeline import Role, Timeline

NO_CKPT_KEYS = "memory/no_ckpt_step_peak_bytes", "memory/no_ckpt_is_estimated"
_PARTS = {
    "weight": Role.WEIGHT,
    "gradient": Role.GRADIENT,
    "optimizer": Role.STATE,
    "scratch": Role.SCRATCH,
}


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
        return trainer.ranks.highest(self._iteration(self._step).peak)

    def summary(self) -> Row:
        """The total and its parts, and what they would be without the savings."""
        trainer, timeline = self._trainer, self._iteration(self._step)
        figures = {
            f"memory/{name}_bytes": trainer.ranks.highest(timeline.bytes_of(role))
            for name, role in _PARTS.items()
        }
        figures["memory/total_bytes"] = self.total_bytes()
        if trainer.settings.parallel.spreads_weights:  # no device could have run the plain step
            return figures
        figures |= self._plain_figures()
        if trainer.fit is not None:
            figures |= self._figures_of_fit(trainer.fit)
        return figures

    def _iteration(self, step: StepMemory, is_plain: bool = False) -> Timeline:
        """This rank's, from the measured `step` to the middle of the update.

        A plain one is without what the precision does to the weights and the optimiser's state.
        """
        trainer, timeline = self._trainer, Timeline()
        weights = [*trainer.model.parameters(), *trainer.objective.weights_of_loss()]
        trained = map(local_part, tensors_in([w for w in weights if w.requires_grad]))
        gradient_bytes = sum(weight.nbytes for weight in trained)
        timeline.hold(Role.WEIGHT, weights + self._buffers(with_histories=not is_plain), None)
        timeline.add(Role.INPUT, self._batch_bytes)

        moments, scratch_bytes = trainer.settings.optim.moments, trainer.scratch.bytes
        if is_plain and trainer.precision.optimizer_formats and moments is not None:
            timeline.add(Role.STATE, moments * gradient_bytes)  # the real state is packed
            scratch_bytes = 0
        else:
            timeline.hold(Role.STATE, resident_state(trainer.optimizer), None)

        if trainer.engine.keeps_gradients or trainer.settings.train.accumulate > 1:
            timeline.add(Role.GRADIENT, gradient_bytes)
            in_the_step = timeline.add(Role.ACTIVATION, step.peak_bytes)
        else:
            in_the_step = timeline.add(Role.ACTIVATION, step.with_new_gradients)

        in_the_step.freed = timeline.mark()
        if not timeline.held(Role.GRADIENT):
            timeline.add(Role.GRADIENT, gradient_bytes)
        timeline.add(Role.SCRATCH, scratch_bytes)
        return timeline

    def _buffers(self, with_histories: bool) -> list[Tensor]:
        """With the loss's own, and whatever else the model stores."""
        model, objective = self._trainer.model, self._trainer.objective
        found = tensors_in([model.state_dict(keep_vars=True), list(objective.buffers())])
        if with_histories:
            return found
        histories = {id(x) for name, x in model.named_buffers() if HISTORY in name.split(".")}
        return [tensor for tensor in found if id(tensor) not in histories]

    def _plain_figures(self) -> Row:
        trainer = self._trainer
        plain = trainer.plain or self._step
        figures: Row = {
            "memory/plain_step_peak_bytes": plain.peak_bytes,
            "memory/plain_total_bytes": self._iteration(plain, is_plain=True).peak,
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
