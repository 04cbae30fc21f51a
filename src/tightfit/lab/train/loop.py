"""The training loop."""

from __future__ import annotations

import functools
import math
import time
from contextlib import closing
from pathlib import Path

from torch import Tensor

from tightfit.lab.ckpt.auto import naming_the_budget
from tightfit.lab.config import Settings
from tightfit.lab.data.batches import Batch
from tightfit.lab.metrics import GRADIENT_NORM, ROUNDED, SAMPLE_RATE, TOKEN_RATE
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.folder import Row, Snapshot
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.train import display
from tightfit.lab.train.callbacks import Step
from tightfit.lab.train.diagnosing import Diagnoser
from tightfit.lab.train.signals import HeldSignals
from tightfit.lab.train.snapshot import load_snapshot, take_snapshot
from tightfit.lab.train.trainer import Trainer
from tightfit.lab.train.validation import Validator

_WHEN_DUE = 0  # a reason for a snapshot. Other reasons are the numbers of signals, which are higher
_NO_REASON = -1


@naming_the_budget()
def train(settings: Settings, ranks: Ranks, book: Logbook, snapshot: Snapshot | None) -> Row:
    """Trains from the start, or from `snapshot`. No file changes until all is loaded and checked.

    Under torchrun every rank runs this function, and only the first one's `book` writes.
    """
    trainer = Trainer(settings, ranks, book.folder.path, snapshot, Path(book.origin.directory))
    peaks, validator = trainer.step_peaks(), Validator(trainer, book)
    validator.best = snapshot.get("best", {}) if snapshot else {}
    step = 0 if snapshot is None else load_snapshot(trainer, snapshot)
    book.check_sweep(trainer.inputs, trainer.allowed)
    earlier = ranks.from_rank(0, book.rows_until(step, settings.train.log_every))
    facts = {"parameters": trainer.parameters, ROUNDED: trainer.precision.rounded}
    facts |= peaks | trainer.memory_figures() | validator.best

    steps, per_epoch, callbacks = trainer.steps, trainer.batches.per_epoch, trainer.callbacks
    validate_every = settings.train.validate_every or steps
    snapshot_every = settings.train.snapshot_every or steps
    snapshot_seconds = 60 * (settings.train.snapshot_minutes or math.inf)
    diagnose_every = settings.train.diagnose_every or per_epoch
    diagnoser = Diagnoser(trainer) if settings.diagnoses else None
    display.show_start(book.origin.name(book.config), trainer, step if book.resumes else None)

    with HeldSignals() as signals:
        with (
            book.recording(step, earlier, facts, trainer.inputs, trainer.plan) as summary,
            display.progress(step, steps) as show,
            closing(trainer.batches_after(step)) as batches,
        ):
            next_snapshot = time.monotonic() + snapshot_seconds
            is_over = step == steps or _has_diverged(summary)
            while not is_over:
                step += 1
                if trainer.precision.switches_at(step):
                    trainer.switch_precision()
                    peaks = trainer.step_peaks()
                    diagnoser = diagnoser and Diagnoser(trainer)  # no earlier step can run again
                ends_epoch = step % per_epoch == 0 or step == steps
                validates = ends_epoch or step % validate_every == 0
                is_logged = validates or step % settings.train.log_every == 0
                # The trainer's clock waits for the device, which only a logged step may do.
                clock = trainer.clock if is_logged else time.monotonic

                # One update.
                start = clock()
                seen = Step(
                    number=step,
                    steps=steps,
                    epoch=math.ceil(step / per_epoch),
                    is_logged=is_logged,
                    model=trainer.model,
                    optimizer=trainer.optimizer,
                    batch=next(batches),
                    folder=book.folder.path,
                )
                callbacks.call("before_step", seen)
                if callbacks.have("before_update"):
                    trainer.before_update = functools.partial(_before_update, trainer, seen)
                rate, loading = trainer.rates.at(step), clock() - start
                if diagnoser is not None:
                    diagnoser.before_step(step, seen.batch)
                trainer.measures_gradients, start = is_logged, clock()
                seen.loss = trainer.step(seen.batch, rate)

                # Its metrics, with a validation at the end of an epoch or of the run.
                row = seen.metrics
                if is_logged:
                    seconds = clock() - start
                    row.setdefault(GRADIENT_NORM, trainer.gradient_norm)
                    row |= _throughput(trainer, seen.batch, loading + seconds) | row
                    row |= {
                        "train/loss": seen.loss.item(),
                        "train/lr": trainer.latest_rate,
                        "time/step_seconds": seconds,
                        "time/data_seconds": loading,
                        **trainer.precision.scaler_figures(),
                        **peaks,
                        "memory/total_bytes": trainer.total_bytes(),
                    }
                    is_over = step == steps or _has_diverged(row)
                callbacks.call("after_step", seen)
                if validates or is_over:
                    validator.validate(seen, is_extra=not (ends_epoch or is_over))
                    summary |= validator.best
                if diagnoser is not None:
                    is_due = is_over or step % diagnose_every == 0
                    found = diagnoser.after_step(step, seen.loss, is_due)
                    row |= found.get(step, {})
                    if step - 1 in found:
                        epoch = math.ceil((step - 1) / per_epoch)
                        book.amend({"step": step - 1, "epoch": epoch, **found[step - 1]})
                if row:
                    book.add(row := {"step": step, "epoch": seen.epoch, **row})
                    show(row)

                # A snapshot. The ranks must agree on it, though each has its own clock and signals.
                is_due = is_over or step % snapshot_every == 0 or time.monotonic() >= next_snapshot
                reason = ranks.highest(max([_WHEN_DUE if is_due else _NO_REASON, *signals.pending]))
                if reason != _NO_REASON:
                    summary |= trainer.memory_figures()
                    book.add_snapshot(
                        step, take_snapshot(trainer, validator.began_with, validator.best)
                    )
                    next_snapshot = time.monotonic() + snapshot_seconds
                if reason > _WHEN_DUE and not is_over:
                    ranks.gather(None)  # waits for the file, as torchrun ends all once one has gone
                    display.show_how_to_resume(book.folder.path, step)
                    signals.deliver(reason)

            if "val/loss" not in summary:  # the last row was lost, and no step was left to take
                summary |= trainer.validate()
            summary |= trainer.sample()
            is_finite = not _has_diverged(summary) and math.isfinite(summary["val/loss"])
            summary["status"] = "finished" if is_finite else "diverged"
        if diagnoser is not None and diagnoser.latest is not None:
            display.show_diagnostics(*diagnoser.latest, book.folder.read_metrics())
        display.show_summary(summary, book.folder.path, settings)
    return summary


def _before_update(trainer: Trainer, seen: Step, loss: Tensor) -> None:
    seen.loss = loss
    trainer.callbacks.call("before_update", seen)


def _has_diverged(row: Row) -> bool:
    return not math.isfinite(row.get("train/loss", 0))


def _throughput(trainer: Trainer, batch: Batch, seconds: float) -> Row:
    """Over all ranks, and with the time that the batch took to load."""
    rate = trainer.settings.train.batch_size / seconds
    tokens = {TOKEN_RATE: rate * batch[1][0].numel()} if trainer.batches.is_text else {}
    return {SAMPLE_RATE: rate, **tokens}
