"""The training loop."""

from __future__ import annotations

import math
import time
from contextlib import closing
from pathlib import Path

from tightfit.lab.ckpt.auto import blaming_the_budget
from tightfit.lab.config import RunSettings
from tightfit.lab.data.batches import Batch
from tightfit.lab.metrics import GRADIENT_NORM, SAMPLE_RATE, TOKEN_RATE, WHAT_IS_ROUNDED
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.callbacks import Step
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.state.snapshot import load_snapshot, take_snapshot
from tightfit.lab.train import display
from tightfit.lab.train.diagnosing import Diagnoser
from tightfit.lab.train.memory_report import NO_CKPT_KEYS, MemoryReport
from tightfit.lab.train.signals import HeldSignals
from tightfit.lab.train.trainer import Trainer
from tightfit.lab.train.validation import Validator


@blaming_the_budget()  # under `ckpt=fit`, any step may find the budget too small
def train(settings: RunSettings, ranks: Ranks, book: Logbook, snapshot: Snapshot | None) -> Row:
    """Trains from the start, or from `snapshot`, and returns the run's summary.

    Under torchrun every rank runs this function, and only the first one's `book` writes.
    """
    # Build and check everything. No file changes until that has passed.
    trainer = Trainer(settings, ranks, book.folder.path, snapshot, Path(book.origin.directory))
    memory = MemoryReport(trainer)
    validator = Validator(trainer, book, best=snapshot["best"] if snapshot else {})
    steps_done = 0 if snapshot is None else load_snapshot(trainer, snapshot)
    book.check_inputs_match_sweep(trainer.inputs, trainer.allowed)
    diagnoser = Diagnoser(trainer) if settings.diagnoses else None
    callbacks, intervals = trainer.callbacks, _Intervals(trainer)

    old_rows = ranks.from_rank(0, book.rows_until(steps_done, settings.train.log_every))
    facts = {"parameters": trainer.parameters, WHAT_IS_ROUNDED: trainer.precision.description}
    facts |= memory.step_peaks | memory.summary() | validator.best
    display.show_start(book.origin.name(book.config), trainer, steps_done)

    with HeldSignals() as signals:
        # `summary` is the book's own dict: `book.add` puts each row's values in it.
        with (
            book.recording(steps_done, old_rows, facts, trainer.inputs, trainer.plan) as summary,
            display.ProgressBar(steps_done, trainer.steps) as bar,
            closing(trainer.batches_after(steps_done)) as batches,
        ):
            number = steps_done
            is_over = number == trainer.steps or _has_diverged(summary)
            while not is_over:
                number += 1
                if trainer.precision.switches_at(number):
                    trainer.switch_precision()
                    memory = MemoryReport(trainer)
                    for key in NO_CKPT_KEYS:  # they are of the earlier precision
                        summary.pop(key, None)
                    if diagnoser is not None:
                        # The steps that the old one kept cannot run again in the new precision.
                        diagnoser = Diagnoser(trainer)
                is_logged = intervals.logs(number)
                # The trainer's clock waits for the device, which only a logged step may do.
                clock = trainer.clock if is_logged else time.monotonic

                # Get a batch. Callbacks see the step, and may replace its batch.
                start = clock()
                step = Step(
                    number=number,
                    steps=trainer.steps,
                    epoch=trainer.epoch_of(number),
                    is_logged=is_logged,
                    model=trainer.model,
                    optimizer=trainer.optimizer,
                    batch=next(batches),
                    folder=book.folder.path,
                )
                callbacks.call("before_step", step)
                data_seconds = clock() - start
                if diagnoser is not None:
                    diagnoser.before_step(number, step.batch)

                # Forward, backward and update.
                start = clock()
                trainer.rates.before_step(number)
                step.loss = loss = trainer.backward(step.batch)
                gradient_norm = trainer.gradient_norm() if is_logged else None
                callbacks.call("before_update", step)
                rate = trainer.rates.current()
                trainer.update()
                step_seconds = clock() - start

                # Measure, validate and log.
                if is_logged:
                    measured = {
                        GRADIENT_NORM: gradient_norm,
                        **_throughput(trainer, step.batch, data_seconds + step_seconds),
                        "train/loss": loss.item(),
                        "train/lr": rate,
                        "time/step_seconds": step_seconds,
                        "time/data_seconds": data_seconds,
                        **trainer.precision.scaler_figures(),
                        **memory.step_peaks,
                        "memory/total_bytes": memory.total_bytes(),
                    }
                    step.metrics = measured | step.metrics  # a callback may log its own norm
                    is_over = number == trainer.steps or _has_diverged(step.metrics)
                callbacks.call("after_step", step)
                if is_over or intervals.validates(number):
                    is_extra = not (is_over or intervals.ends_epoch(number))
                    validator.validate(step, is_extra)
                    summary |= validator.best
                if diagnoser is not None:
                    diagnosis_is_due = is_over or intervals.diagnoses(number)
                    diagnoser.after_step(step, loss, diagnosis_is_due, book)
                if step.metrics:
                    row = {"step": number, "epoch": step.epoch, **step.metrics}
                    book.add(row)
                    bar.show(row)

                # Write a snapshot. Each rank has its own clock and signals, so they must agree.
                snapshot_is_due = is_over or intervals.snapshots(number)
                if ranks.any(snapshot_is_due or bool(signals.pending)):
                    stop_signal = ranks.highest(max(signals.pending, default=0))
                    summary |= memory.summary()
                    state = take_snapshot(trainer, validator.latest, validator.best)
                    book.add_snapshot(number, state)
                    intervals.restart_snapshot_timer()
                    if stop_signal and not is_over:
                        # Torchrun kills all ranks when one exits, so none may exit before the
                        # first has written the snapshot.
                        ranks.wait_for_all()
                        display.show_how_to_resume(book.folder.path, number)
                        signals.deliver(stop_signal)

            # A run that resumes from its final snapshot takes no step. Its score is then in its
            # last row, unless that line of metrics.jsonl was damaged, as by a power cut.
            if number == steps_done and not _has_score_of(number, old_rows):
                summary |= trainer.validate()
            summary |= trainer.sample()
            is_finite = not _has_diverged(summary) and math.isfinite(summary["val/loss"])
            summary["status"] = "finished" if is_finite else "diverged"

        if diagnoser is not None and diagnoser.latest is not None:
            diagnosed_step, table = diagnoser.latest
            display.show_diagnostics(diagnosed_step, table, book.folder.read_metrics())
        display.show_summary(summary, book.folder.path, trainer)
    return summary


class _Intervals:
    """Says what is due after a step, by the keys under `train`. Steps count from 1."""

    def __init__(self, trainer: Trainer):
        self._keys = trainer.settings.train
        self._steps, self._per_epoch = trainer.steps, trainer.batches.per_epoch
        self.restart_snapshot_timer()

    def ends_epoch(self, step: int) -> bool:
        return step == self._steps or step % self._per_epoch == 0

    def validates(self, step: int) -> bool:
        return self.ends_epoch(step) or _is_multiple(step, self._keys.validate_every)

    def logs(self, step: int) -> bool:
        return self.validates(step) or _is_multiple(step, self._keys.log_every)

    def diagnoses(self, step: int) -> bool:
        return _is_multiple(step, self._keys.diagnose_every or self._per_epoch)

    def snapshots(self, step: int) -> bool:
        is_time = time.monotonic() >= self._next_snapshot
        return is_time or _is_multiple(step, self._keys.snapshot_every)

    def restart_snapshot_timer(self) -> None:
        self._next_snapshot = time.monotonic() + 60 * (self._keys.snapshot_minutes or math.inf)


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _has_diverged(row: Row) -> bool:
    return not math.isfinite(row.get("train/loss", 0))


def _has_score_of(step: int, rows: list[Row]) -> bool:
    return any(row["step"] == step and "val/loss" in row for row in rows)


def _throughput(trainer: Trainer, batch: Batch, seconds: float) -> Row:
    """Over all ranks."""
    samples_per_second = trainer.settings.train.batch_size / seconds
    figures = {SAMPLE_RATE: samples_per_second}
    if trainer.batches.is_text:
        _, targets = batch
        figures[TOKEN_RATE] = samples_per_second * targets[0].numel()
    return figures
