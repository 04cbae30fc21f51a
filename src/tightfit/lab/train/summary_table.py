"""The table that ends a run: what it reached, and what its savings gave beside the plain step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from tightfit.lab.ckpt.auto import Auto
from tightfit.lab.config import RunSettings
from tightfit.lab.metrics import is_the_labs
from tightfit.storage.meter import format_bytes

_LEAST_SAVING = 0.05  # a share of the step peak
_MOST_SKIPPED = 0.1  # a share of the updates
_PARTS = {
    "weight": "weights",
    "gradient": "gradients",
    "optimizer": "optimiser state",
    "scratch": "optimiser scratch",
    "planned_peak": "planned peak",
    "total_budget": "total budget",
}


def validation_scores(row: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "loss", f"{row['val/loss']:.4f}"
    if "val/perplexity" in row:
        yield "perplexity", f"{row['val/perplexity']:.4g}"
    elif "val/accuracy" in row:
        yield "accuracy", f"{row['val/accuracy']:.1%}"


def summary_table(summary: Mapping[str, Any]) -> Table:
    header = [summary["status"], f"{summary['steps']} steps"]
    if summary.get("memory/plain_is_estimated"):
        header += ["plain step (estimated)", "share"]
    elif "memory/plain_step_peak_bytes" in summary:
        header += ["plain step", "share"]
    table = Table(*header)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in _rows(summary):
        table.add_row(*map(Text, row))  # a callback's names are the user's text, and no markup
    return table


def _rows(summary: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, value in validation_scores(summary):
        yield f"validation {name}", value
    if (best := summary.get("best/step")) not in (None, summary["steps"]):
        for key in summary:
            if key.startswith("best/") and key != "best/step":
                yield f"best {key.removeprefix('best/')}, at step {best}", f"{summary[key]:.4f}"
    for key in summary:
        if not is_the_labs(key):
            yield key, f"{summary[key]:.4g}"
    for key, name in ("total", "total memory"), ("step_peak", "step peak"):
        own, plain = summary.get(f"memory/{key}_bytes"), summary.get(f"memory/plain_{key}_bytes")
        if own is not None and plain:
            yield name, format_bytes(own), format_bytes(plain), f"{own / plain:.0%}"
        elif own is not None:
            yield name, format_bytes(own)
    for key, name in _PARTS.items():
        if f"memory/{key}_bytes" in summary:
            yield name, format_bytes(summary[f"memory/{key}_bytes"])
    if "time/step_seconds" in summary:
        yield "step time", f"{summary['time/step_seconds'] * 1000:.0f} ms"
    if "train/skipped_updates" in summary:
        yield "skipped updates", f"{summary['train/skipped_updates']} of {summary['steps']}"


def warnings_about(summary: Mapping[str, Any], settings: RunSettings, ranks: int) -> Iterator[str]:
    if (skipped := summary.get("train/skipped_updates", 0)) > _MOST_SKIPPED * summary["steps"]:
        yield (
            f"gradients overflowed, so {skipped} of {summary['steps']} updates were skipped; "
            f"start from precision.loss_scale={summary['train/loss_scale']:g}"
        )
    without = summary.get("memory/no_ckpt_step_peak_bytes")
    if without and settings.ckpt.name != "fit":  # which saves no more than its budget needs
        peak = summary["memory/step_peak_bytes"]
        if (saved := 1 - peak / without) < _LEAST_SAVING:
            effect = f"saved only {saved:.1%} of" if saved >= 0 else f"added {-saved:.1%} to"
            about = "about " if summary.get("memory/no_ckpt_is_estimated") else ""
            yield (
                f"ckpt={settings.ckpt.name} {effect} the step peak: {format_bytes(peak)}, against "
                f"{about}{format_bytes(without)} with ckpt=none. {_advice(settings, ranks)}"
            )


def _advice(settings: RunSettings, ranks: int) -> str:
    if isinstance(settings.ckpt, Auto):
        cause, options = "", ["a lower ckpt.budget"]
        if settings.ckpt.lossy is None:
            options.append("ckpt.lossy=int8")
    else:
        cause = (
            "A checkpoint keeps its inputs as floats, and cannot drop what one block needs at "
            "once. "
        )
        options = ["ckpt=auto, which plans for each tensor"]
    pieces = 2 * settings.train.accumulate
    if pieces * ranks <= settings.train.batch_size:  # each piece needs a sample
        options.append(f"train.accumulate={pieces}, which halves each forward's batch")
    return f"{cause}To save more, try {', or '.join(options)}."
