"""A model with its data, savings and optimiser: all that one training step needs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from torch import Tensor

import tightfit
from tightfit.core.devices import clock
from tightfit.lab.ckpt.auto import Total
from tightfit.lab.ckpt.strategy import Plain, Target
from tightfit.lab.config import Settings
from tightfit.lab.data.batches import Batch
from tightfit.lab.parallel.choices import CutIntoStages, InStages
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.runs.inputs import inputs_of
from tightfit.lab.runs.source import read_source, source_file
from tightfit.lab.targets import building
from tightfit.lab.train.building import logits_in
from tightfit.lab.train.callbacks import Callbacks
from tightfit.lab.train.evaluator import Evaluator, derived_seed, seed_everything
from tightfit.lab.train.loss_checks import dropped_loss, unequal_pieces
from tightfit.lab.train.memory import (
    MOST_SAVED_BYTES,
    Baseline,
    Scratch,
    bytes_in,
    measure_baseline,
)
from tightfit.lab.train.own_changes import OwnChanges
from tightfit.lab.train.schedules import rates_of
from tightfit.optim.needs import resident_state_bytes
from tightfit.replay.trial import Trial, leaving_no_trace
from tightfit.storage.gauge import gauge_for

_ROOM_FOR_A_BASELINE = 8  # as a multiple of the bytes that its step saves


class Trainer(Evaluator):
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        run_folder: Path,
        snapshot: Snapshot | None = None,
        began_in: Path = Path(),
    ):
        """Builds each part from its own group of the settings.

        A plan and a pipeline's balance depend on timings, so a resumed run takes its `snapshot`'s.
        """
        starts_from = settings.init if snapshot is None else None
        stored = (
            snapshot
            if starts_from is None
            else read_source(source_file("init", starts_from, began_in))
        )
        super().__init__(settings, ranks, stored, takes_weights=starts_from is not None)
        del stored
        self.steps = settings.train.steps(self.batches.per_epoch)
        self._check_set_up()
        self.inputs = inputs_of(settings, self.batches, began_in)

        self.plain: Baseline | None = None
        self.without_ckpt: Baseline | None = None
        with self.keeping_the_loss():
            self._add_savings(run_folder, snapshot["step"] if snapshot else 0)
            parallel = settings.parallel
            if snapshot and isinstance(parallel, CutIntoStages):
                parallel = dataclasses.replace(parallel, balance=snapshot["balance"])
            self.spread(parallel)
            weights = [*self.engine.weights(), *self.objective.weights_of_loss()]
            self.optimizer = settings.optim.build(weights, self.precision, self.model)
            self._plan(snapshot["plan"] if snapshot else None)

        if settings.schedule is None:
            self.rates = settings.optim.rates(self.optimizer, self.steps)
        else:
            self.rates = settings.schedule.build(self.optimizer, settings.optim.lr, self.steps)
        offers = {"model": self.model, "optimizer": self.optimizer, "steps": self.steps}
        offers["folder"] = run_folder
        self.callbacks = Callbacks(settings.callbacks, offers, self.rates, self.allowed)
        self.latest_rate = math.nan  # of the latest update, which a callback may have set
        self.before_update: Callable[[Tensor], None] | None = None  # it gets the loss
        self.measures_gradients = False  # which waits for the device
        self.gradient_norm = math.nan  # without the loss scale, and before any clipping
        self.scratch = Scratch()
        self._total_bytes: int | None = None
        parts = {"optim": self.optimizer, "schedule": self.rates.own, **self.callbacks.parts}
        parts["loss"] = self.objective.own_loss
        self.own_changes = OwnChanges(
            self.model,
            self.optimizer,
            {name: part for name, part in parts.items() if part is not None},
            settings.own_code(with_data=False),
        )
        if not ranks.is_first:  # or all would drop out the same units
            seed_everything(derived_seed(settings.seed, ranks.index))

    def _check_set_up(self) -> None:
        """Refuses what would train, but on something else than the user is likely to mean."""
        settings, objective, few = self.settings, self.objective, self._samples()[0]
        if "repeated_stream" not in self.allowed.names:  # the answer may take a pass over the data
            self.allowed.check("repeated_stream", self.batches.repeated_stream(self.steps))
        with self.keeping_the_loss(), leaving_no_trace(objective):
            self.allowed.check("dropped_outputs", dropped_loss(objective, few))
        is_split = settings.train.accumulate > 1 or self.ranks.count > 1
        is_split |= isinstance(settings.parallel, InStages) and settings.parallel.chunks > 1
        if is_split and objective.own_loss is not None and "piece_means" not in self.allowed.names:
            with leaving_no_trace(objective), building("loss"):
                problem = unequal_pieces(objective, few, self.keeping_the_loss)
            self.allowed.check("piece_means", problem)

    def _plan(self, stored: dict[str, Any] | None = None) -> None:
        piece, strategy = self._samples()[1], self.settings.ckpt
        self.objective.plan = None
        self.plan = self.objective.plan = (
            tightfit.Plan.from_state_dict(stored)
            if stored
            else strategy.plan(lambda: self.objective.forward(*piece))
        )
        self.fit = strategy.fit(self.objective, self.optimizer)

    def switch_precision(self) -> None:
        """Another recipe saves other tensors, so the step is planned again."""
        self.precision.switch(self.model, self.optimizer)
        self.own_changes.note_switch()
        with self.keeping_the_loss():
            self._plan()
        self._total_bytes = None
        self.without_ckpt = None

    def _add_savings(self, run_folder: Path, step: int) -> None:
        """Measures the step before each saving, which is what the saving is compared with."""
        settings, objective = self.settings, self.objective
        few, piece = self._samples()

        def in_float32(inputs: Tensor, targets: Tensor) -> Tensor:
            return objective.mean_loss(logits_in(self.model(inputs)).float(), targets)

        most_saved = MOST_SAVED_BYTES
        if isinstance(settings.ckpt, Total):  # it promises to run in whatever the device has
            most_saved = min(most_saved, gauge_for(self.device).capacity(0) // _ROOM_FOR_A_BASELINE)
        fits_one_device = not settings.parallel.spreads_weights
        if fits_one_device and self.precision.changes_the_step:
            self.plain = measure_baseline(objective, in_float32, piece, most_saved)
        self.apply_precision(step)
        if fits_one_device and not isinstance(settings.ckpt, Plain):
            self.without_ckpt = measure_baseline(objective, objective, piece, most_saved)
            self.plain = self.plain or self.without_ckpt
        target = Target(self.model, lambda: objective(*few), self.device, run_folder)
        self.checkpointing = settings.ckpt.apply(target)

    def batches_after(self, step: int) -> Generator[Batch, None, None]:
        """This rank's share of the batch of every later step."""
        first, skipped = divmod(step, self.batches.per_epoch)
        for epoch in itertools.count(first):
            yield from self.batches.training_from(skipped * (epoch == first), epoch, self._share)

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        self.rates.apply(learning_rate)
        self.model.zero_grad()
        for weight in self.objective.weights_of_loss():
            weight.grad = None
        loss, clip = self.engine.backward(batch), self.settings.optim.clip
        is_read = clip is not None or self.before_update is not None
        self.engine.finish_gradients(self.optimizer, unscale=is_read)
        if self.measures_gradients:
            norm = self.engine.gradient_norm(self.optimizer).item()
            self.gradient_norm = norm if is_read else norm / self.precision.scaler.get_scale()
        self.latest_rate = learning_rate
        if self.before_update is not None:
            scheduled = rates_of(self.optimizer)[0]
            self.before_update(loss)
            if (rate := rates_of(self.optimizer)[0]) is not None and rate != scheduled:
                self.latest_rate = rate
        update = functools.partial(self.engine.update, self.optimizer, clip)
        # Replicas must round their weights the same way.
        with self.drawing_alike(), self.rates.watching("optim: its step", self.allowed):
            if self.scratch.is_wanted:
                self.scratch.measure(
                    update, self._state_bytes, self.precision.has_just_skipped, self._measured
                )
                self._total_bytes = None
            else:
                update()
        self.rates.after_step()
        return loss

    def measure_step_peak(self) -> int:
        """On this rank's fullest device. It uses a trial, as measuring would slow a real step."""
        step = functools.partial(self.engine.backward, self.batches.first(self._share))
        with self.keeping_the_loss(), Trial(self.model) as trial:
            with trial.run():
                step()  # allocates the gradients, which are no part of the step peak
            if self.fit is not None:  # its budget need have no room for them in a forward
                self.objective.zero_grad()
            with trial.run():
                return tightfit.measure(step, self._measured).peak_bytes

    def step_peaks(self) -> dict[str, int]:
        """The measured peak of the fullest rank and of each, and what the plan expects."""
        self._step_peak = self.measure_step_peak()
        peaks = self.ranks.gather(self._step_peak)
        figures = {"memory/step_peak_bytes": max(peaks)}
        if len(peaks) > 1:
            figures |= {f"memory/rank_{n}/step_peak_bytes": peak for n, peak in enumerate(peaks)}
        if self.plan is not None:
            figures["memory/budget_bytes"] = self.plan.budget_bytes
            figures["memory/planned_peak_bytes"] = self.plan.peak_bytes
        if self.fit is not None and self.fit.budget_bytes is not None:
            figures["memory/total_budget_bytes"] = self.fit.budget_bytes
        return figures

    def total_bytes(self) -> int:
        """The total memory of the fullest rank. Under `fit`, that is its real peak."""
        if self.fit is not None:
            return self.ranks.highest(self.fit.total_bytes or 0)
        if self._total_bytes is None:
            held = self.weight_bytes() + self._gradient_bytes() + self._state_bytes()
            self._total_bytes = self.ranks.highest(held + max(self._step_peak, self.scratch.bytes))
        return self._total_bytes

    def memory_figures(self) -> Row:
        """The parts of the total memory, each on its fullest rank, and those of the plain step."""
        parts = {
            "weight": self.weight_bytes(),
            "gradient": self._gradient_bytes(),
            "optimizer": self._state_bytes(),
            "scratch": self.scratch.bytes,
        }
        figures: Row = {f"memory/{key}_bytes": self.ranks.highest(x) for key, x in parts.items()}
        figures["memory/total_bytes"] = self.total_bytes()
        if self.settings.parallel.spreads_weights:
            return figures

        plain = self.plain or Baseline(self._step_peak, is_estimated=False)
        if (
            self.precision.optimizer_formats
            and (moments := self.settings.optim.moments) is not None
        ):
            parts |= {"optimizer": moments * parts["gradient"], "scratch": 0}
        scratch = parts.pop("scratch")
        figures["memory/plain_step_peak_bytes"] = plain.peak_bytes
        figures["memory/plain_total_bytes"] = sum(parts.values()) + max(plain.peak_bytes, scratch)
        is_in_float32 = not (self.precision.changes_the_step or self.precision.optimizer_formats)
        if self.fit is not None:
            figures["memory/moved_bytes"] = (self.fit.read_bytes or 0) + (
                self.fit.written_bytes or 0
            )
        if self.fit is not None and is_in_float32:  # it has changed the state and the scratch
            figures["memory/plain_total_bytes"] = self.fit.plain_bytes
        if self.without_ckpt is not None:
            figures["memory/no_ckpt_step_peak_bytes"] = self.without_ckpt.peak_bytes
        if any(each and each.is_estimated for each in (plain, self.without_ckpt)):
            figures["memory/plain_is_estimated"] = True
        return figures

    def _gradient_bytes(self) -> int:
        weights = [*self.model.parameters(), *self.objective.weights_of_loss()]
        return bytes_in([weight for weight in weights if weight.requires_grad], self.engine.local)

    def _state_bytes(self) -> int:
        if self.fit is not None:
            return resident_state_bytes(self.optimizer, self.device)
        return bytes_in(list(self.optimizer.state.values()), self.engine.local)

    @property
    def _measured(self) -> str:
        return str(self.device) if len(self.engine.devices) == 1 else self.device.type

    def clock(self) -> float:
        """The time in seconds, once the devices have done all that they were asked to."""
        return clock({self.device, *self.engine.devices})  # batches are made on `self.device`
