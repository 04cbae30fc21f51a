"""The training loop."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tightfit.lab import display
from tightfit.lab.budget import planned_figures
from tightfit.lab.optimizers import learning_rate
from tightfit.lab.run_folder import RunFolder
from tightfit.lab.settings import Settings, read_settings
from tightfit.lab.tracking import Tracker
from tightfit.lab.trainer import Trainer


def train(config: DictConfig, path: Path, name: str) -> dict[str, Any]:
    """Runs one config into the run folder at `path`, and returns its summary."""
    settings = read_settings(config)
    trainer = Trainer(settings, path)
    if trainer.ranks.is_first:
        return _run(trainer, settings, config, name)
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        settings.wandb.mode = "disabled"
        return _run(trainer, settings, config, name)


def _run(trainer: Trainer, settings: Settings, config: DictConfig, name: str) -> dict[str, Any]:
    """Every rank takes the same steps, and the first reports them."""
    path, ranks = trainer.run_folder, trainer.ranks
    step_peak = _step_peaks(trainer) | planned_figures(trainer.plan)
    steps = min(
        settings.train.epochs * trainer.batches.per_epoch, settings.train.max_steps or math.inf
    )

    resolved: Any = OmegaConf.to_container(config, resolve=True)
    folder = RunFolder(path, resolved, writes=ranks.is_first)
    summary: dict[str, Any] = {
        "status": "running",
        "steps": 0,
        "parameters": trainer.parameters,
        **step_peak,
    }
    folder.write_summary(summary)
    if trainer.plan is not None:
        folder.write_plan(trainer.plan.state_dict())
    display.show_start(name, trainer)
    tracker = Tracker(settings.wandb, resolved, path, name)
    timings: dict[str, list[float]] = {"time/step_seconds": [], "time/data_seconds": []}
    try:
        with display.progress(int(steps)) as advance:
            for row in _rows(trainer, settings, int(steps)):
                row |= step_peak
                folder.append_metrics(row)
                tracker.log(row)
                advance(row)
                summary |= {"steps": row.pop("step"), **row}
                for key, values in timings.items():
                    values.append(row[key])
        folder.write_snapshot(trainer.engine.state_dict(), summary["steps"], trainer.batches.labels)
        if (sample := trainer.sample()) is not None:
            summary["sample"] = sample
        held = ranks.gather(trainer.held_bytes())
        summary |= {key: max(of_rank[key] for of_rank in held) for key in held[0]}
        summary["status"] = "finished" if math.isfinite(summary["train/loss"]) else "diverged"
    except BaseException as error:
        summary["status"] = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        summary |= trainer.held_bytes()  # the other ranks may be gone
        raise
    finally:
        summary |= {key: statistics.median(values) for key, values in timings.items() if values}
        try:
            folder.write_summary(summary)
        finally:
            tracker.finish(summary)
    display.show_summary(summary, path)
    return summary


def _step_peaks(trainer: Trainer) -> dict[str, int]:
    peaks = trainer.ranks.gather(trainer.measure_step_peak())
    each = {f"memory/rank_{rank}/step_peak_bytes": peak for rank, peak in enumerate(peaks)}
    return {"memory/step_peak_bytes": max(peaks), **(each if len(peaks) > 1 else {})}


def _diagnose(trainer: Trainer, show: bool) -> dict[str, float]:
    found = trainer.diagnose()
    if show:
        print(found, flush=True)
    return {
        f"diagnostics/{row.layer}/{row.point.replace(' ', '_')}/{figure}": getattr(row, figure)
        for row in found.rows
        for figure in ("overflow", "underflow", "error")
    }


def _rows(trainer: Trainer, settings: Settings, steps: int) -> Iterator[dict[str, Any]]:
    """Trains, and yields the metrics of each logged step. Stops if the loss is not finite."""
    step = 0
    for epoch in range(settings.train.epochs):
        batches = trainer.training(epoch)
        for index in range(trainer.batches.per_epoch):
            step += 1
            ends_epoch = index == trainer.batches.per_epoch - 1 or step == steps
            logged = ends_epoch or step % settings.train.log_every == 0
            rate = learning_rate(settings.optim, step, steps)
            if not logged:
                trainer.step(next(batches), rate)
                continue

            start = trainer.clock()
            batch = next(batches)
            loaded = trainer.clock()
            loss = trainer.step(batch, rate).item()
            row = {
                "step": step,
                "epoch": epoch + 1,
                "train/loss": loss,
                "train/lr": rate,
                "time/step_seconds": trainer.clock() - loaded,
                "time/data_seconds": loaded - start,
            }
            if trainer.precision.scaler.is_enabled():
                row["train/loss_scale"] = trainer.precision.scaler.get_scale()
            if ends_epoch or not math.isfinite(loss):
                row |= trainer.validate()
                if settings.precision.diagnostics:
                    row |= _diagnose(trainer, show=step == steps or not math.isfinite(loss))
            yield row
            if step == steps or not math.isfinite(loss):
                return
