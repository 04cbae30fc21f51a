"""Reads a folder of runs, and groups those that differ only in their seed."""

from __future__ import annotations

import json
import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.lab.errors import UsageError
from tightfit.lab.runs.checksums import Inputs
from tightfit.lab.runs.folder import EARLIER, RESULTS, SUMMARY, Row, RunFolder
from tightfit.lab.runs.job_list import JOBS, missing_jobs
from tightfit.lab.runs.origin import settings_in

DATA_VERSION = "data_version"
GAP = "gap/"


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    settings: dict[str, Any]  # the option of each config group, then each dotted key
    overridden: list[str]
    summary: Row

    @classmethod
    def read(cls, path: Path) -> Run:
        folder = RunFolder(path)
        summary, origin = folder.read(SUMMARY), folder.read_origin()
        if "status" not in summary:
            raise UsageError(f"{path / SUMMARY} has no status")
        config = folder.read_config()
        settings = origin.options(config) | settings_in(config)
        return cls(folder, settings, origin.overridden, summary)

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    def result(self, key: str) -> float:
        """NaN unless the run has finished. Memory and time also count for a run that diverged."""
        counted = RESULTS if key.startswith(("memory/", "time/", "parameters")) else ("finished",)
        value = self.summary.get(key)
        return value if self.status in counted and isinstance(value, (int, float)) else math.nan

    def values_of(self, keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(as_text(self.settings.get(key, "")) for key in keys)


def as_text(value: Any) -> str:
    """As on the command line."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    return json.dumps(value, default=str)


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample's standard deviation, which one value does not have
    values: list[float]


@dataclass(frozen=True)
class Group:
    runs: list[Run]
    pairs: Sequence[tuple[Run, Run]] = ()  # each run that has a match in a baseline, and that match

    def against(self, baseline: Group, averaged: Sequence[str] = ()) -> Group:
        """Runs with one seed share their first weights and their batches, and so most noise."""
        keys = ["seed", *averaged]
        theirs = {run.values_of(keys): run for run in baseline.runs}
        matches = ((run, theirs.get(run.values_of(keys))) for run in self.runs)
        return Group(self.runs, [(run, other) for run, other in matches if other is not None])

    def spread(self, key: str) -> Spread | None:
        """After `GAP`, a key gives the paired differences, whose deviation is a standard error."""
        metric = key.removeprefix(GAP)
        if metric == key:
            values = [run.result(key) for run in self.runs]
        else:
            values = [run.result(metric) - other.result(metric) for run, other in self.pairs]
        if not (finite := [value for value in values if math.isfinite(value)]):
            return None
        if len(finite) == 1:
            return Spread(finite[0], None, finite)
        deviation = statistics.stdev(finite) / (1 if metric == key else math.sqrt(len(finite)))
        return Spread(statistics.mean(finite), deviation, finite)

    @property
    def statuses(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    @property
    def outcome(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.statuses.most_common())


def read_runs(folder: Path) -> tuple[list[Run], list[str]]:
    """The runs at any depth, in the order of their jobs, and why any others are left out."""
    found, problems = [], []
    for path in sorted(_folders_with(SUMMARY, folder), key=_natural_order):
        try:
            if path != folder and _was_replaced(path):
                raise UsageError(f"{path} was replaced by a later run")
            found.append(Run.read(path))
        except (UsageError, OSError) as error:
            problems.append(str(error))
    _fill_in_later_keys(found)
    _mark_changed_data(found)
    runs: dict[str, Run] = {}
    for run in found:
        # A seed that ran twice must count once.
        kept = runs.setdefault(key := json.dumps(run.settings, sort_keys=True, default=str), run)
        if kept is not run:
            is_better = run.status in RESULTS or kept.status not in RESULTS
            runs[key], other = (run, kept) if is_better else (kept, run)
            problems.append(f"{other.folder.path} has the config of {runs[key].folder.path}")
    return list(runs.values()), problems


def unfinished_sweeps(folder: Path) -> list[str]:
    """A sentence for each sweep at any depth that lacks the runs of some jobs."""
    sentences = []
    for sweep in sorted(_folders_with(JOBS, folder)):
        runs = [run for run in _folders_with(SUMMARY, sweep) if not _was_replaced(run)]
        if sentence := missing_jobs(sweep, runs):
            sentences.append(sentence)
    return sentences


def _was_replaced(run: Path) -> bool:
    return bool(re.fullmatch(rf"{EARLIER}\d+", run.name))


def _fill_in_later_keys(runs: Sequence[Run]) -> None:
    """A key that a stored config lacks is null, so it must not tell two runs apart."""
    later = {
        key: None
        for run in runs
        for key, value in run.settings.items()
        if value is None and key not in run.overridden and not key.startswith("model.")
    }
    for run in runs:
        run.settings.update(later | run.settings)


def _mark_changed_data(runs: Sequence[Run]) -> None:
    """Runs that name the same data, and read different data, get a setting that says which."""
    first_of_each: dict[str, list[Inputs]] = defaultdict(list)
    marks = []
    for run in runs:
        if (inputs := Inputs.in_environment(run.folder)) is not None and inputs.reading:
            versions = first_of_each[inputs.reading]
            if all(map(inputs.has_other_data, versions)):
                versions.append(inputs)
            number = [*map(inputs.has_other_data, versions)].index(False) + 1
            marks.append((run, number, versions))
    for run, number, versions in marks:
        if len(versions) > 1:
            run.settings[DATA_VERSION] = number


def _folders_with(file: str, folder: Path) -> Iterator[Path]:
    """Follows links, but visits each folder only once."""
    seen = set()
    for name, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(name).resolve()) in seen:
            folders.clear()
        elif file in files:
            yield Path(name)
        seen.add(real)


def _natural_order(path: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def varied_settings(runs: Sequence[Run], averaged: Collection[str] = ()) -> list[str]:
    """The settings that the command varied, and any more that it takes to tell the runs apart.

    So `precision=fp32,bf8` gives one column, and not one for each key in which the two differ.
    The seed is left out, and so are the `averaged` settings and the keys that follow from those.
    """
    ignored = ["seed", *averaged]

    def distinct(keys: list[str]) -> int:
        return len({run.values_of(keys) for run in runs})

    def tells_apart(key: str) -> bool:
        return distinct([*averaged, *columns, key]) > distinct([*averaged, *columns])

    asked = dict.fromkeys(key for run in runs for key in run.overridden if key not in ignored)
    # A key that a sweep has left out of some jobs differs, though the user gave it one value.
    columns = [x for x in asked if distinct([x]) > 1 and all(x in run.overridden for run in runs)]
    others = (key for run in runs for key in run.settings if key not in ignored)
    keys = dict.fromkeys([*asked, *others])
    for key in keys:
        if distinct([key]) > 1 and tells_apart(key):
            columns.append(key)
    return [key for key in keys if key in columns]


def grouped(runs: Sequence[Run], columns: Sequence[str]) -> list[Group]:
    groups: dict[tuple[str, ...], Group] = {}
    for run in runs:
        groups.setdefault(run.values_of(columns), Group([])).runs.append(run)
    orders = [order_of(runs, column) for column in columns]
    return [groups[key] for key in sorted(groups, key=lambda k: list(map(list.index, orders, k)))]


def order_of(runs: Sequence[Run], column: str) -> list[str]:
    """Numbers rise, and other values stand as the sweep listed them."""
    values = [run.settings.get(column, "") for run in runs]
    if all(value in (None, "") or type(value) in (int, float) for value in values):
        values.sort(key=lambda value: -math.inf if value in (None, "") else value)
    return list(dict.fromkeys(map(as_text, values)))
