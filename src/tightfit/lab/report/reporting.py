"""A report: the runs, what the command's options stand for in them, and the files that follow."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tightfit.lab.allowed import names_in
from tightfit.lab.errors import UsageError
from tightfit.lab.files import write_atomically
from tightfit.lab.report.baselines import paired
from tightfit.lab.report.chart import STEP, Chart
from tightfit.lab.report.heatmap import HeatMap, Side
from tightfit.lab.report.layers import save_diagnostics
from tightfit.lab.report.plots import save_plots
from tightfit.lab.report.query import filtered, find_key, metrics_of, settings_of
from tightfit.lab.report.runs import (
    DATA_VERSION,
    GAP,
    Group,
    Run,
    grouped,
    order_of,
    read_runs,
    unfinished_sweeps,
    varied_settings,
)
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import save_figure
from tightfit.lab.report.tables import (
    ABSENT,
    Metric,
    as_csv,
    as_sheet,
    gap_in,
    metric_named,
    quality_of,
    shown_values,
    usual_metrics,
)
from tightfit.lab.report.variants import ROLE, VARIANT, by_role, named


class Report:
    def __init__(self, asked: argparse.Namespace):
        """Reads the runs, and works out what each option of the command stands for."""
        self.asked, self.out = asked, asked.out or asked.folder / "report"
        runs = _runs_in(asked.folder, asked.where)
        chosen = filtered(runs, asked.baseline, "--baseline") if asked.baseline else []
        baselines = {run.folder for run in chosen}
        shown = [asked.x, *(asked.heatmap or ()), *",".join(asked.lines).split(",")]
        if {"role", "roles", ROLE} & {*shown}:
            runs = [*map(by_role, runs)]
        self.settings, self.measured = [*settings_of(runs), VARIANT], metrics_of(runs)
        self.names = _labels(asked.label, [*self.settings, *self.measured, STEP])
        self.averaged = _keys("--over", asked.over, self.settings)
        _refuse_changed_data(runs, self.averaged)
        placed = self._place_keys()

        varied = [*varied_settings(runs, self.averaged), *(x for x in placed if x != VARIANT)]
        self.raw_columns = list(dict.fromkeys(varied))
        self.raw_groups = grouped(runs, self.raw_columns)
        self.baselines = [x for x in self.raw_groups if x.runs[0].folder in baselines]
        if self.baselines:
            self.raw_groups = paired(
                self.raw_groups, self.baselines, self.raw_columns, self.averaged
            )
        shown_runs, self.columns = named(runs, self.raw_columns, placed, dict(asked.name))
        of_folder = {run.folder: run for run in shown_runs}
        self.groups = [
            Group([of_folder[run.folder] for run in x.runs], x.pairs) for x in self.raw_groups
        ]
        self.in_plots = [x for x in self.groups if x.runs[0].folder not in baselines]

        self.chosen = [*map(self._metric, _keys("--metric", asked.metric, self.measured))]
        first = self.chosen[0] if self.chosen else self._metric(quality_of(self.groups).key)
        self.plotted = gap_in(first) if self.baselines else first
        self.sheets: dict[str, Sheet] = {}
        self.pictures: list[Path] = []

    def _place_keys(self) -> list[str]:
        """Finds the keys of the plots' axes and lines, and returns the settings among them."""
        asked, settings = self.asked, self.settings
        self.sides = [find_key("--heatmap", name, settings) for name in asked.heatmap or ()]
        self.lines = _keys("--lines", asked.lines, settings)
        x = find_key("--x", asked.x, [STEP, *settings, *self.measured]) if asked.x else None
        self.x = x = x or (STEP if self.lines else None)
        if asked.log and not (x or (self.sides and "x" not in asked.log)):
            raise UsageError("--log needs a plot from --x; or for --log y, a --heatmap")
        if asked.baseline and x == STEP:
            raise UsageError("--baseline compares final results, so it cannot go with --x step")
        placed = [str(key) for key in (*self.sides, *self.lines, x) if key in settings]
        if both := set(placed) & set(self.averaged):
            raise UsageError(f"--over: {both.pop()} cannot be both averaged and shown")
        if len(set(self.sides)) == 1 or x in self.lines:
            twice = x if x in self.lines else self.sides[0]
            raise UsageError(f"{twice} can stand in only one place of a plot")
        return placed

    def _metric(self, key: str) -> Metric:
        return metric_named(key)._replace(name=self.names.get(key, metric_named(key).name))

    def _beside(self, placed: Sequence[str]) -> list[str]:
        """The other columns that it takes to tell the plotted groups apart."""
        others = [key for key in self.columns if key not in placed]
        for key in others[::-1]:
            fewer = [other for other in others if other != key]
            values = {group.runs[0].values_of([*placed, *fewer]) for group in self.in_plots}
            others = fewer if len(values) == len(self.in_plots) else others
        return others

    def write_tables(self) -> None:
        metrics = self.chosen or [self._metric(each.key) for each in usual_metrics(self.groups)]
        gaps = [self.plotted] if self.baselines else []
        keys = [GAP + metric.key for metric in metrics]
        after = keys.index(self.plotted.key) + 1 if self.plotted.key in keys else 0
        metrics = [*metrics[:after], *gaps, *metrics[after:]]
        sheet = as_sheet(self.groups, self.columns, metrics, self.names, self.averaged)
        sheet.notes = [*sheet.notes, *unfinished_sweeps(self.asked.folder)]
        self._save("table", sheet)
        for run in (run for group in self.groups for run in group.runs):
            if "error" in run.summary:
                print(f"{run.folder.path} failed: {run.summary['error']}", file=sys.stderr)
        csv = as_csv(self.raw_groups, self.raw_columns, [*self.chosen, *gaps])
        write_atomically(self.out / "table.csv", csv)

    def draw(self) -> None:
        self.pictures += save_plots(self.groups, self.columns, self.names, self.out)
        if self.sides:
            others = self._beside(self.sides)
            heat_map = _heat_map(self.in_plots, others, self.sides, self.plotted, self.names)
            self._save("heatmap", heat_map.as_sheet())
            draw = functools.partial(heat_map.draw, is_log="y" in self.asked.log)
            self.pictures.append(save_figure(draw, self.out / "heatmap"))
        if self.x is not None:
            self.pictures.append(save_figure(self._chart(self.x).draw, self.out / "plot"))
        folder = self.out / "diagnostics"
        sheet, pictures = save_diagnostics(self.groups, self.columns, self.names, folder)
        if sheet is not None:
            self._save("diagnostics", sheet)
        self.pictures += pictures

    def _chart(self, x: str) -> Chart:
        across = x if x == STEP or x in self.settings else self._metric(x)
        others = self._beside([x, *self.lines])
        if isinstance(across, Metric):  # such as a strategy's budgets, which lie along its line
            others = [key for key in others if key.partition(".")[0] not in self.lines]
        lines, panels = (self.lines, others) if self.lines else (others, [])
        return Chart(self.in_plots, self.plotted, across, lines, panels, self.names, self.asked.log)

    def _save(self, name: str, sheet: Sheet) -> None:
        sheet.show()
        sheet.save(self.out / name)
        self.sheets[name] = sheet


def _runs_in(folder: Path, conditions: Sequence[str]) -> list[Run]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    runs, problems = read_runs(folder)
    for problem in problems:
        print(f"warning: a run is left out: {problem}", file=sys.stderr)
    if not runs:
        raise UsageError(f"{folder} holds no run that can be read")
    return filtered(runs, conditions)


def _refuse_changed_data(runs: Sequence[Run], averaged: Sequence[str]) -> None:
    of_each = {run.settings[DATA_VERSION]: run for run in runs if DATA_VERSION in run.settings}
    allowed = (name for run in runs for name in names_in(run.folder.read_config().get("allow")))
    if len(of_each) > 1 and DATA_VERSION not in averaged and "changed_data" not in allowed:
        first, second, *_ = (run.folder.path for run in of_each.values())
        raise UsageError(
            f"the data changed between {first} and {second}, so they cannot be compared; choose "
            f"one version with --where {DATA_VERSION}={min(of_each)}, or mix them with --over "
            f"{DATA_VERSION}"
        )


def _keys(option: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    """An option may be repeated, or have several keys with commas between them."""
    names = (name for text in given for name in ([text] if text in known else text.split(",")))
    return list(dict.fromkeys(find_key(option, name.strip(), known) for name in names))


def _labels(given: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    if bare := [text for text in given if "=" not in text]:
        raise UsageError(f"--label: {bare[0]!r} is not of the form KEY=TEXT")
    pairs = (text.split("=", 1) for text in given)
    return {find_key("--label", name, known): label for name, label in pairs}


def _heat_map(
    groups: Sequence[Group],
    others: Sequence[str],
    sides: Sequence[str],
    metric: Metric,
    names: Mapping[str, str],
) -> HeatMap:
    runs = [group.runs[0] for group in groups]
    down, across = (
        Side(names.get(key, key), [value or ABSENT for value in order_of(runs, key)])
        for key in sides
    )
    cells = {}
    for group in groups:
        row, column = shown_values(group, sides)
        cells[shown_values(group, others), row, column] = group
    return HeatMap(metric, down, across, [names.get(key, key) for key in others], cells)
