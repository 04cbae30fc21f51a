"""Shows a sweep as a table, and writes it as Markdown, LaTeX, CSV and plots."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tightfit.lab.allowed import names_in
from tightfit.lab.errors import UsageError, exiting_in_one_line
from tightfit.lab.files import write_atomically
from tightfit.lab.report.chart import STEP, Chart
from tightfit.lab.report.heatmap import HeatMap, Side
from tightfit.lab.report.plots import save_plots
from tightfit.lab.report.query import filtered, find_key, metrics_of, settings_of
from tightfit.lab.report.runs import (
    DATA_VERSION,
    Group,
    Run,
    grouped,
    order_of,
    read_runs,
    varied_settings,
)
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import save_figure
from tightfit.lab.report.tables import (
    ABSENT,
    Metric,
    as_csv,
    as_sheet,
    metric_named,
    quality_of,
    shown_values,
    usual_metrics,
)

_EXAMPLES = """examples:
  tightfit-report SWEEP --heatmap exponent_bits mantissa_bits --metric val/accuracy
  tightfit-report SWEEP --x optim.lr --log x --lines precision --where ckpt=none
  tightfit-report SWEEP --x step --metric train/loss --label 'precision=Number format'

A KEY is a group such as precision, a key such as optim.lr, or a metric such as val/loss.
Its end is enough if no other key ends so."""


def _arguments() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "tightfit-report", description=__doc__, epilog=_EXAMPLES, formatter_class=layout
    )
    add = parser.add_argument
    several = functools.partial(add, action="append", default=[], metavar="KEY")
    add("folder", type=Path, help="a sweep, a run, or any folder above them")
    add("--out", type=Path, help="where the files go; by default FOLDER/report")
    several("--metric", help="a column of the table; the first is also the one that is plotted")
    several("--where", metavar="CONDITION", help="keeps only runs with KEY=A,B, KEY!=A or KEY<1")
    several("--over", help="a setting to average over, beside the seed")
    add("--x", metavar="KEY", help="plots the metric against step, a setting or another metric")
    several("--lines", help="a setting that the plot's lines stand for; others then make panels")
    add("--heatmap", nargs=2, metavar=("ROWS", "COLUMNS"), help="maps the metric over two settings")
    add("--log", action="append", default=[], choices="xy", help="a log scale; y is the metric")
    several("--label", metavar="KEY=TEXT", help="what to call a setting or a metric")
    return parser.parse_args()


def report(asked: argparse.Namespace) -> None:
    runs, out = _runs_in(asked.folder, asked.where), asked.out or asked.folder / "report"
    settings, measured = settings_of(runs), metrics_of(runs)
    names = _labels(asked.label, [*settings, *measured, STEP])

    def metric(key: str) -> Metric:
        return metric_named(key)._replace(name=names.get(key, metric_named(key).name))

    averaged = _keys("--over", asked.over, settings)
    _refuse_changed_data(runs, averaged)
    sides = [find_key("--heatmap", name, settings) for name in asked.heatmap or ()]
    lines = _keys("--lines", asked.lines, settings)
    x = find_key("--x", asked.x, [STEP, *settings, *measured]) if asked.x else None
    x = x or (STEP if lines else None)
    if asked.log and not (x or (sides and "x" not in asked.log)):
        raise UsageError("--log needs a plot from --x; or for --log y, a --heatmap")
    placed = [key for key in (*sides, *lines, x) if key in settings]
    if both := set(placed) & set(averaged):
        raise UsageError(f"--over: {both.pop()} cannot be both averaged and shown")
    if len(set(sides)) == 1 or x in lines:
        raise UsageError(f"{x if x in lines else sides[0]} can stand in only one place of a plot")
    columns = list(dict.fromkeys([*varied_settings(runs, averaged), *map(str, placed)]))
    groups = grouped(runs, columns)
    chosen = [*map(metric, _keys("--metric", asked.metric, measured))]
    plotted = chosen[0] if chosen else metric(quality_of(groups).key)

    metrics = chosen or [metric(each.key) for each in usual_metrics(groups)]
    written = _save(as_sheet(groups, columns, metrics, names, averaged), out / "table")
    for run in runs:
        if "error" in run.summary:
            print(f"{run.folder.path} failed: {run.summary['error']}", file=sys.stderr)
    write_atomically(out / "table.csv", as_csv(groups, columns, chosen))
    written.append("table.csv")

    figures = save_plots(groups, columns, out)
    if sides:
        heat_map = _heat_map(groups, columns, sides, plotted, names)
        written += _save(heat_map.as_sheet(), out / "heatmap")
        draw = functools.partial(heat_map.draw, is_log="y" in asked.log)
        figures.append(save_figure(draw, out / "heatmap"))
    if x is not None:
        others = [key for key in columns if key != x and key not in lines]
        across = x if x == STEP or x in settings else metric(x)
        chart = Chart(
            groups, plotted, across, lines or others, others * bool(lines), names, asked.log
        )
        figures.append(save_figure(chart.draw, out / "plot"))
    plots = f", and as PNG and PDF {', '.join(x.stem for x in figures)}" * bool(figures)
    print(f"{out} has {', '.join(written)}{plots}")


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
    columns: Sequence[str],
    sides: Sequence[str],
    metric: Metric,
    names: Mapping[str, str],
) -> HeatMap:
    runs, others = [group.runs[0] for group in groups], [x for x in columns if x not in sides]
    down, across = (
        Side(names.get(key, key), [value or ABSENT for value in order_of(runs, key)])
        for key in sides
    )
    cells = {}
    for group in groups:
        row, column = shown_values(group, sides)
        cells[shown_values(group, others), row, column] = group
    return HeatMap(metric, down, across, [names.get(key, key) for key in others], cells)


def _save(sheet: Sheet, path: Path) -> list[str]:
    sheet.show()
    texts = {
        path.with_suffix(".md"): sheet.as_markdown(),
        path.with_suffix(".tex"): sheet.as_latex(),
    }
    for file, text in texts.items():
        write_atomically(file, text.encode(errors="replace"))
    return [file.name for file in texts]


def main() -> None:
    asked = _arguments()
    with exiting_in_one_line():
        report(asked)
