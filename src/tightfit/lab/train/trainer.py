"""A model with its data, savings and optimiser: all that one training step needs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

from torch import Tensor

import tightfit
from tightfit.core.devices import clock
from tightfit.lab.ckpt.auto import Total
from tightfit.lab.ckpt.strategy import Plain, Target
from tightfit.lab.config import RunSettings
from tightfit.lab.data.batches import Batch
from tightfit.lab.parallel.choices import CutIntoStages, InStages
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.callbacks import Callbacks
from tightfit.lab.parts.loss_checks import dropped_loss, unequal_pieces
from tightfit.lab.parts.model import logits_in, seed_everything
from tightfit.lab.runs.folder import Snapshot
from tightfit.lab.runs.inputs import inputs_of
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.state.changes import ChangeTracker
from tightfit.lab.targets import building
from tightfit.lab.train.evaluator import Evaluator, derived_seed
from tightfit.lab.train.memory import (
    MOST_ACTIVATION_BYTES,
    Scratch,
    StepMemory,
    measure_baseline,
    measure_scratch,
)
from tightfit.optim.needs import resident_state
from tightfit.replay.trial import Trial, leaving_no_trace
from tightfit.storage.gauge import gauge_for
from tightfit.storage.timeline import bytes_on

_ROOM_FOR_A_BASELINE = 8  # the memory that it needs, as a multiple of its activations


class Trainer(Evaluator):
    def __init__(
        self,
        settings: RunSettings,
        ranks: Ranks,
        run_folder: Path,
        snapshot: Snapshot | None = None,
        began_in: Path = Path(),
    ):
        """Builds the run as it was at its start. `load_snapshot` then restores a resumed one.

        A plan and a pipeline's balance depend on timings, so a resumed run takes its `snapshot`'s.
        `began_in` is the working directory of the run's first command.
        """
        if snapshot is None and settings.init is not None:
            file = source_file("init", settings.init, began_in)
            super().__init__(settings, ranks, source=read_source(file))
        else:
            super().__init__(settings, ranks, resumed=snapshot)
        self.steps = settings.train.steps(self.batches.per_epoch)
        self._refuse_likely_slips()
        self.inputs = inputs_of(settings, self.batches, began_in)  # checksums of data and code

        # The savings, the spread over devices and the optimiser. Each needs those before it.
        self.plain: StepMemory | None = None  # the step peak with no saving
        self.without_ckpt: StepMemory | None = None  # with the precision alone, until that switches
        parallel = settings.parallel
        if snapshot and isinstance(parallel, CutIntoStages):
            parallel = dataclasses.replace(parallel, balance=snapshot["balance"])
        with self.preserving_loss_state():
            self._add_savings(run_folder, steps_done=snapshot["step"] if snapshot else 0)
            self.spread(parallel)
            weights = [*self.engine.weights(), *self.objective.weights_of_loss()]
            self.optimizer = settings.optim.build(weights, self.precision, self.model)
            self._apply_budget(stored_plan=snapshot["plan"] if snapshot else None)
        self.scratch = Scratch()

        # The learning rate, and the user's callbacks.
        if settings.schedule is None:
            self.rates = settings.optim.rates(self.optimizer, self.steps)
        else:
            self.rates = settings.schedule.build(self.optimizer, settings.optim.lr, self.steps)
        arguments = {  # a callback gets those that it has a parameter for
            "model": self.model,
            "optimizer": self.optimizer,
            "steps": self.steps,
            "folder": run_folder,
        }
        self.callbacks = Callbacks(settings.callbacks, arguments, self.rates, self.allowed)
        # Otherwise the loss scale stays on the gradients until the update takes it off.
        self._unscales = settings.optim.clip is not None or self.callbacks.have("before_update")

        self.changes = self._track_changes()
        if not ranks.is_first:  # or all would drop out the same units
            seed_everything(derived_seed(settings.seed, ranks.index))

    def backward(self, batch: Batch) -> Tensor:
        """Gives the weights the gradients of the whole batch's mean loss, and returns that loss."""
        self.objective.zero_grad()  # the model's weights, and the loss's own
        loss = self.engine.backward(batch)
        self.engine.finish_gradients(self.optimizer, unscale=self._unscales)
        return loss

    def gradient_norm(self) -> float:
        """Without the loss scale, and before any clipping. It waits for the device."""
        norm = self.engine.gradient_norm(self.optimizer).item()
        return norm if self._unscales else norm / self.precision.scaler.get_scale()

    def update(self) -> None:
        """Clips the gradients, and steps the optimiser and any scheduler."""
        update = functools.partial(self.engine.update, self.optimizer, self.settings.optim.clip)
        scratch_bytes = None
        # Replicas must round their weights the same way, so they draw the same random numbers.
        with self.drawing_alike(), self.rates.watching("optim: its step", self.allowed):
            if self.scratch.is_wanted:
                scratch_bytes = measure_scratch(update, self.optimizer_bytes, self._measured_device)
            else:
                update()
        # This frees tensors from before the update, which a running profiler would warn of.
        self.precision.update_scale()
        if scratch_bytes is not None and not self.precision.has_just_skipped():
            self.scratch.note(scratch_bytes)
        self.rates.after_step()

    def batches_after(self, steps_done: int) -> Generator[Batch, None, None]:
        """This rank's share of the batch of every later step."""
        first_epoch, start = divmod(steps_done, self.batches.per_epoch)
        for epoch in itertools.count(first_epoch):
            yield from self.batches.training_from(start, epoch, self._share)
            start = 0

    def epoch_of(self, step: int) -> int:
        """Both count from 1."""
        return math.ceil(step / self.batches.per_epoch)

    def switch_precision(self) -> None:
        """Applies `precision.switch_to`. The activations change, so the step is planned again."""
        self.precision.switch(self.model, self.optimizer)
        self.changes.note_precision_switch()
        with self.preserving_loss_state():
            self._apply_budget(stored_plan=None)
        self.without_ckpt = None  # it cannot be measured again, since `ckpt` has been applied

    def clock(self) -> float:
        """The time in seconds, once the devices have done all that they were asked to."""
        return clock({self.device, *self.engine.devices})  # batches are made on `self.device`

    def measure_step(self) -> StepMemory:
        """On this rank's fullest device. It uses a trial, as measuring would slow a real step."""
        step = functools.partial(self.engine.backward, self.batches.first(self._share))

        def peak() -> int:
            with trial.run():
                return tightfit.measure(step, self._measured_device).peak_bytes

        with self.preserving_loss_state(), Trial(self.model) as trial:
            with trial.run():
                step()  # allocates the gradients, and whatever a first step keeps for good
            # A total budget may be too small for gradients in a forward.
            with_old_gradients = peak() if self.fit is None else None
            self.objective.zero_grad()
            with_new_gradients = peak()
        return StepMemory(with_old_gradients or with_new_gradients, with_new_gradients)

    def batch_bytes(self) -> int:
        """Of this rank's share of a batch."""
        return sum(tensor.nbytes for tensor in self.batches.first(self._share))

    def optimizer_bytes(self) -> int:
        """Of its state on this rank's device."""
        return bytes_on(None, resident_state(self.optimizer))

    @property
    def _measured_device(self) -> str:
        """A kind of device stands for the fullest one of that kind."""
        return str(self.device) if len(self.engine.devices) == 1 else self.device.type

    def _refuse_likely_slips(self) -> None:
        """Refuses what would train, but on something else than the user is likely to mean."""
        settings, objective, allowed = self.settings, self.objective, self.allowed
        few = self._few_samples()
        if "repeated_stream" not in allowed.names:  # the answer may take a pass over the data
            allowed.raise_if(self.batches.repeated_stream(self.steps), unless="repeated_stream")
        with self.preserving_loss_state(), leaving_no_trace(objective):
            allowed.raise_if(dropped_loss(objective, few), unless="dropped_outputs")

        has_micro_batches = isinstance(settings.parallel, InStages) and settings.parallel.chunks > 1
        is_split = settings.train.accumulate > 1 or self.ranks.count > 1 or has_micro_batches
        if is_split and objective.own_loss is not None and "piece_means" not in allowed.names:
            with leaving_no_trace(objective), building("loss"):
                problem = unequal_pieces(objective, few, self.preserving_loss_state)
            allowed.raise_if(problem, unless="piece_means")

    def _add_savings(self, run_folder: Path, steps_done: int) -> None:
        """Measures the step before each saving, which is what the saving is compared with."""
        settings, objective = self.settings, self.objective
        few, piece = self._few_samples(), self._first_piece()

        def loss_in_float32(inputs: Tensor, targets: Tensor) -> Tensor:
            return objective.mean_loss(logits_in(self.model(inputs)).float(), targets)

        most_activations = MOST_ACTIVATION_BYTES
        if isinstance(settings.ckpt, Total):  # `ckpt=fit` promises to run in what the device has
            device_bytes = gauge_for(self.device).capacity(budget=0)  # there is no budget yet
            most_activations = min(most_activations, device_bytes // _ROOM_FOR_A_BASELINE)
        fits_one_device = not settings.parallel.spreads_weights

        if fits_one_device and self.precision.changes_the_step:
            self.plain = measure_baseline(objective, loss_in_float32, piece, most_activations)
        self.apply_precision(steps_done)

        has_switched = self.precision.phase > 0  # an unbroken run then has no such figure either
        if fits_one_device and not isinstance(settings.ckpt, Plain) and not has_switched:
            self.without_ckpt = measure_baseline(objective, objective, piece, most_activations)
            self.plain = self.plain or self.without_ckpt
        target = Target(
            model=self.model,
            forward=lambda: objective(*few),
            device=self.device,
            run_folder=run_folder,
        )
        self.ckpt_description = settings.ckpt.apply(target)

    def _apply_budget(self, stored_plan: dict[str, Any] | None) -> None:
        """Sets `plan` and `fit`, for the two strategies in `settings.ckpt` that have a budget.

        Under `ckpt=auto`, `plan` says which activations to keep, pack or recompute. Under
        `ckpt=fit`, `fit` holds the total memory to its budget. Each is None otherwise.
        """
        piece, strategy = self._first_piece(), self.settings.ckpt
        self.objective.plan = None  # planning must see the step without an earlier plan
        if stored_plan:
            self.plan: tightfit.Plan | None = tightfit.Plan.from_state_dict(stored_plan)
        else:
            self.plan = strategy.plan(lambda: self.objective.forward(*piece))
        self.objective.plan = self.plan
        self.fit = strategy.fit(self.objective, self.optimizer)

    def _track_changes(self) -> ChangeTracker:
        """Notes how the user's objects are now, so that a snapshot can hold what changes."""
        parts = {
            "optim": self.optimizer,
            "schedule": self.rates.own,
            **self.callbacks.parts,
            "loss": self.objective.own_loss,
        }
        present = {name: part for name, part in parts.items() if part is not None}
        definitions = self.settings.own_code(with_data=False)
        return ChangeTracker(self.model, self.optimizer, present, definitions)
