"""A row for each group of runs: rounded for people, and in full for a spreadsheet."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tightfit.lab.metrics import WHAT_IS_ROUNDED, is_the_labs
from tightfit.lab.report.runs import GAP, Group, Spread, as_text
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.runs.folder import RESULTS

ABSENT, NOT_RUN = "-", "not run"
_STATUSES = ("finished", "diverged", "failed", "interrupted", "running")


class Metric(NamedTuple):
    key: str
    name: str
    factor: float
    decimals: int

    def of(self, group: Group) -> tuple[float, float | None]:
        """The mean and any deviation, in this metric's unit. The mean is NaN if there is none."""
        if (spread := group.spread(self.key)) is None:
            return math.nan, None
        return spread.mean * self.factor, (spread.deviation or 0) * self.factor or None

    def text(self, spread: Spread | None) -> str:
        if spread is None:
            return ABSENT
        # A small value gets more digits, so that it does not read as zero.
        size, decimals = abs(spread.mean * self.factor), self.decimals
        while 0 < size < 10 ** (1 - decimals) and decimals < 6:
            decimals += 1
        form = ".2e" if size >= 1e7 or 0 < size < 1e-5 else f".{decimals}f"
        numbers = [x for x in (spread.mean, spread.deviation) if x is not None]
        sign = "+" if self.key.startswith(GAP) and spread.mean >= 0 else ""
        return sign + " ± ".join(f"{number * self.factor:{form}}" for number in numbers)


ACCURACY = Metric("val/accuracy", "Validation accuracy (%)", 100, 1)
LOSS = Metric("val/loss", "Validation loss", 1, 3)
PERPLEXITY = Metric("val/perplexity", "Perplexity", 1, 2)
PEAK = Metric("memory/step_peak_bytes", "Step peak (MiB)", 2**-20, 1)
TIME = Metric("time/step_seconds", "Step time (ms)", 1000, 0)
TOTAL = Metric("memory/total_bytes", "Total memory (MiB)", 2**-20, 1)
TRAINING_LOSS = Metric("train/loss", "Training loss", 1, 3)
_SHOWN = (ACCURACY, LOSS, PERPLEXITY, PEAK, TOTAL, TIME)
_ALSO_IN_CSV = (
    "train/loss",
    "memory/weight_bytes",
    "memory/optimizer_bytes",
    "parameters",
    "steps",
)


def metric_named(key: str) -> Metric:
    """Any number in a summary. Its unit follows from its name."""
    known = {metric.key: metric for metric in (*_SHOWN, TRAINING_LOSS)}
    if (metric := known.get(key.removeprefix("best/"))) is not None:
        name = (
            metric.name if metric.key == key else f"Best {metric.name[0].lower()}{metric.name[1:]}"
        )
        return metric._replace(key=key, name=name)
    if key.endswith("_bytes"):
        return PEAK._replace(key=key, name=f"{key.removesuffix('_bytes')} (MiB)")
    is_count = key in ("step", "steps", "parameters", "best/step", "train/skipped_updates")
    return Metric(key, key, 1, 0 if is_count else 3)


def gap_in(metric: Metric) -> Metric:
    """Of a group that has been set `against` a baseline."""
    name = f"Gap in {metric.name[0].lower()}{metric.name[1:]}" if metric.name else "Gap"
    return Metric(
        GAP + metric.key, name.replace("(%)", "(points)"), metric.factor, metric.decimals + 1
    )


def usual_metrics(groups: Sequence[Group]) -> list[Metric]:
    return [metric for metric in _SHOWN if any(group.spread(metric.key) for group in groups)]


def quality_of(groups: Sequence[Group]) -> Metric:
    """Accuracy, unless no run has one, or all are of a text."""
    done = [run.summary for group in groups for run in group.runs if run.status in RESULTS]
    return ACCURACY if any(ACCURACY.key in x and PERPLEXITY.key not in x for x in done) else LOSS


def shown_values(group: Group, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(value or ABSENT for value in group.runs[0].values_of(keys))


def cell(group: Group | None, metric: Metric) -> str:
    """The mean and spread, followed by the status of any runs that they leave out."""
    text = ABSENT if group is None else metric.text(group.spread(metric.key))
    if group is None or (text == ABSENT and not set(group.statuses) & set(RESULTS)):
        return NOT_RUN
    others = [f"{n} {status}" for status, n in group.statuses.items() if status != "finished"]
    if text == ABSENT:
        return ", ".join(others) or ABSENT
    return f"{text} ({', '.join(others)})" if others else text


def as_sheet(
    groups: Sequence[Group],
    columns: Sequence[str],
    metrics: Sequence[Metric],
    names: Mapping[str, str],
    averaged: Sequence[str],
) -> Sheet:
    """`names` are the user's own for some settings, and `averaged` are those beside the seed."""
    # Formats that round other things are not like for like, so that must show.
    rounded = [" / ".join(_rounded_in(group)) or ABSENT for group in groups]
    roles = ["precision.roles"] if "precision.roles" in columns else []  # which says it already
    kinds = {(shown_values(g, roles), x) for g, x in zip(groups, rounded, strict=True)}
    kinds = {(role, what) for role, what in kinds if what not in (ABSENT, "nothing")}
    shows_rounded = len(kinds) > len({role for role, _ in kinds})
    rows = []
    for group, what in zip(groups, rounded, strict=True):
        row = list(shown_values(group, columns))
        if shows_rounded:
            row.append(what)
        row.append(group.outcome)
        rows.append(row + [metric.text(group.spread(metric.key)) for metric in metrics])
    notes = []
    if any(len(group.runs) > 1 for group in groups):
        over = " and ".join(["seeds", *averaged])
        notes.append(f"Mean ± sample standard deviation over {over}.")
    if any(metric.key.startswith(GAP) for metric in metrics):
        notes.append(
            "A gap is the mean difference from the baseline's run with the same seed, ± its "
            "standard error."
        )
    if any(set(group.statuses) != {"finished"} for group in groups):
        notes.append(
            "Accuracy and loss are of finished runs; memory and time of diverged ones too."
        )
    labels = [names.get(key, key) for key in columns]
    if shows_rounded:
        labels.append("Rounded")
    labels.append("Runs")
    header = [*labels, *(metric.name for metric in metrics)]
    return Sheet(header, rows, notes=[" ".join(notes)] if notes else [], labels=len(labels))


def _rounded_in(group: Group) -> list[str]:
    return [
        *dict.fromkeys(
            run.summary[WHAT_IS_ROUNDED] for run in group.runs if WHAT_IS_ROUNDED in run.summary
        )
    ]


def as_csv(groups: Sequence[Group], columns: Sequence[str], chosen: Sequence[Metric]) -> bytes:
    summaries = (run.summary for group in groups for run in group.runs)
    own = sorted({key for summary in summaries for key in summary if not is_the_labs(key)})
    shown = [metric.key for metric in (*_SHOWN, *chosen)]
    keys = dict.fromkeys([*shown, *_ALSO_IN_CSV, *own])
    present = [key for key in keys if any(group.spread(key) for group in groups)]
    figures_of = {key: ("mean", "se" if key.startswith(GAP) else "std") for key in present}
    rows: list[list[Any]] = [
        [*columns, *_STATUSES, *(f"{key}_{part}" for key in present for part in figures_of[key])]
    ]
    for group in groups:
        row = [group.runs[0].settings.get(column, "") for column in columns]
        row += [group.statuses[status] for status in _STATUSES]
        figures = (x for key in present for x in (group.spread(key) or (None, None))[:2])
        rows.append(row + ["" if figure is None else figure for figure in figures])
    csv.writer(text := io.StringIO()).writerows([*map(_for_a_spreadsheet, row)] for row in rows)
    # Without the mark, Excel reads UTF-8 as the local code page.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "replace")


_NOT_READ_AS_TEXT = re.compile(r"[-=+@'#$€£(\s\d]|[.,]\d|(true|false)$", re.IGNORECASE)


def _for_a_spreadsheet(value: Any) -> Any:
    """Adds an apostrophe to text that would be read as a formula, number or boolean."""
    if not isinstance(value, str):
        return as_text(value)
    return f"'{value}" if _NOT_READ_AS_TEXT.match(value) else value
