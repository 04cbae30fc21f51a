"""A sweep's plots. Colour stands for the number format, and shape for the other settings."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tightfit.lab.errors import say_once
from tightfit.lab.metrics import is_number
from tightfit.lab.report.runs import Group
from tightfit.lab.report.style import MARKERS, colours, plain_numbers, save_figure
from tightfit.lab.report.tables import PEAK, TIME, TRAINING_LOSS, Metric, quality_of
from tightfit.lab.report.variants import short_names, title_of
from tightfit.lab.runs.folder import RESULTS

NAMES = ("memory_time", "accuracy", "curves")
DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 3)))
_MOST_POINTS = 200  # of a curve; more steps are averaged
_LEGEND_ROWS = 16
Curve = dict[int, list[float]]  # at each step, the value of each seed
Names = Mapping[str, str]  # the user's own, for some settings


class _Channel:
    """The columns whose values are shown by one visual property, such as colour."""

    def __init__(self, groups: Sequence[Group], columns: Sequence[str], names: Names):
        self.columns, self.title = columns, title_of(columns, names)
        self._names = short_names([group.runs[0] for group in groups], columns)
        self.labels = [*self._names.values()]

    def index(self, group: Group) -> int:
        return [*self._names].index(group.runs[0].values_of(self.columns))


class _Looks:
    def __init__(self, groups: Sequence[Group], columns: Sequence[str], names: Names):
        formats = [column for column in columns if column.split(".")[0] == "precision"]
        channel = functools.partial(_Channel, groups, names=names)
        self.by_colour = channel(formats or columns[:1])
        self.by_shape = channel([c for c in columns if c not in self.by_colour.columns])
        if len(self.by_shape.labels) > len(MARKERS):
            self.by_colour, self.by_shape = channel(columns), channel([])
        self._colours = colours(len(self.by_colour.labels))

    def colour(self, group: Group) -> Any:
        return self._colours[self.by_colour.index(group)]

    def marker(self, group: Group) -> str:
        return MARKERS[self.by_shape.index(group)]

    def add_legend(self, axes: Axes, of_colours: bool = True, of_lines: bool = False) -> None:
        entries: list[tuple[str, dict[str, Any]]] = []
        if of_colours and self.by_colour.columns:
            entries.append((self.by_colour.title, {}))
            swatch = {"linestyle": "-", "linewidth": 2 if of_lines else 5}
            pairs = zip(self.by_colour.labels, self._colours, strict=True)
            entries += [(label, {"color": colour, **swatch}) for label, colour in pairs]
        if self.by_shape.columns:
            entries.append((self.by_shape.title, {}))
            name, shapes = ("linestyle", DASHES) if of_lines else ("marker", MARKERS)
            for label, shape in zip(self.by_shape.labels, shapes, strict=False):
                entries.append((label, {"color": "#444444", name: shape}))
        if entries:
            legend = axes.legend(
                [Line2D([], [], **{"linestyle": "none", **look}) for _, look in entries],
                [label for label, _ in entries],
                loc="upper left",
                bbox_to_anchor=(1.02, 1),
                ncols=math.ceil(len(entries) / _LEGEND_ROWS),
            )
            legend.set_in_layout(False)  # the page grows for it, and the axes keep their size
            for text, (_, look) in zip(legend.get_texts(), entries, strict=True):
                text.set_fontweight("normal" if look else "bold")


def save_plots(
    groups: Sequence[Group], columns: Sequence[str], names: Names, folder: Path
) -> list[Path]:
    """Draws the plots, unless no run has a result. Plots from an earlier report are removed."""
    done = [group for group in groups if set(group.statuses) & set(RESULTS)]
    for name, suffix in itertools.product(NAMES, (".png", ".pdf")):
        (folder / f"{name}{suffix}").unlink(missing_ok=True)
    draws = dict(zip(NAMES, (_memory_time, _accuracy, _curves), strict=True)) if done else {}
    if not any(group.spread(TIME.key) for group in done):  # evaluations take no steps
        draws = {name: draw for name, draw in draws.items() if draw is _accuracy}
    return [
        save_figure(functools.partial(draws[n], done, columns, names), folder / n) for n in draws
    ]


def _memory_time(
    groups: Sequence[Group], columns: Sequence[str], names: Names, figure: Figure
) -> None:
    axes, looks = figure.add_subplot(), _Looks(groups, columns, names)
    for group in groups:
        (peak, across), (time, up) = PEAK.of(group), TIME.of(group)
        style = {"color": looks.colour(group), "marker": looks.marker(group), "markersize": 6}
        axes.errorbar(peak, time, up, across, capsize=2, elinewidth=0.8, **style)
    axes.update_datalim([(0, 0)])
    axes.autoscale()
    axes.set(xlabel=PEAK.name, ylabel=TIME.name, xlim=(0, None), ylim=(0, None))
    looks.add_legend(axes)


def _accuracy(
    groups: Sequence[Group], columns: Sequence[str], names: Names, figure: Figure
) -> None:
    axes, looks, metric = figure.add_subplot(), _Looks(groups, columns, names), quality_of(groups)
    labels, shapes = looks.by_colour.labels, len(looks.by_shape.labels)
    for group in groups:
        offset = (looks.by_shape.index(group) + 0.5) / shapes - 0.5  # shapes stand side by side
        x = looks.by_colour.index(group) + 0.6 * offset
        colour, (mean, deviation) = looks.colour(group), metric.of(group)
        marker = looks.marker(group)
        axes.errorbar(x, mean, deviation, color=colour, marker=marker, capsize=2, elinewidth=0.8)
        if diverged := group.statuses["diverged"]:
            note = f"{diverged} of {len(group.runs)} diverged"
            at_bottom = {"transform": axes.get_xaxis_transform(), "rotation": 90, "ha": "center"}
            axes.text(x, 0.02, note, color=colour, fontsize=7, **at_bottom)  # type: ignore[arg-type]
    axes.set(xlabel=looks.by_colour.title, ylabel=metric.name, xlim=(-0.5, len(labels) - 0.5))
    width = max(4.4, 0.25 * len(labels), 0.12 * len(groups))
    is_crowded = max(map(len, labels)) * len(labels) > 11 * width
    slant: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(len(labels)), labels, **slant)
    axes.grid(False, axis="x")
    room_for_labels = min(0.05 * max(map(len, labels)), 4) if is_crowded else 0
    figure.set_size_inches(width, 3.1 + room_for_labels)
    looks.add_legend(axes, of_colours=False)


def curves_of(group: Group, metrics: Sequence[Metric]) -> list[Curve]:
    curves: list[Curve] = [defaultdict(list) for _ in metrics]
    finished = [run for run in group.runs if run.status == "finished"]
    for run in finished or [run for run in group.runs if run.status == "diverged"]:
        try:
            rows = run.folder.read_metrics()
        except OSError as error:
            say_once(f"warning: a curve is left out: {error}")
            continue
        for row in rows:
            for metric, curve in zip(metrics, curves, strict=True):
                if is_number(value := row.get(metric.key)) and math.isfinite(value or 0):
                    curve[row["step"]].append(row[metric.key] * metric.factor)
    return curves


def _curves(groups: Sequence[Group], columns: Sequence[str], names: Names, figure: Figure) -> None:
    metrics = [TRAINING_LOSS, quality_of(groups)]
    curves = [curves_of(group, metrics) for group in groups]

    def one_for_each(keys: Sequence[str]) -> dict[tuple[str, ...], int]:
        return {group.runs[0].values_of(keys): at for at, group in enumerate(groups)}

    # Exact savings give identical curves, which would hide one another. So a column is dropped if
    # all its values give the same curves.
    kept = list(columns)
    for column in columns:
        chosen = one_for_each(others := [key for key in kept if key != column])
        alike = [curves[chosen[group.runs[0].values_of(others)]] for group in groups]
        values = len(one_for_each([column]))
        if alike == curves and values > 1 and len(chosen) * values == len(one_for_each(kept)):
            kept = others
    shown = list(one_for_each(kept).values())
    looks = _Looks(groups, kept, names)

    has_validation_curve = any(len(curves[at][1]) > 1 for at in shown)
    panels = 2 if has_validation_curve else 1
    figure.set_size_inches(4.4 if panels == 1 else 7, 3.1)
    for panel, axes in enumerate(figure.subplots(1, panels, squeeze=False)[0]):
        for at in shown:
            dashes = DASHES[looks.by_shape.index(groups[at])]
            draw_curve(axes, curves[at][panel], looks.colour(groups[at]), dashes)
            if not groups[at].statuses["finished"] and curves[at][panel]:
                end = axes.lines[-1].get_xydata()[-1]
                axes.annotate(" diverged", tuple(end), color=looks.colour(groups[at]), fontsize=7)
        axes.set(xlabel="Step", ylabel=metrics[panel].name, xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if panel == 0 and axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
            plain_numbers(axes.yaxis)
    if same := [column for column in columns if column not in kept]:
        figure.axes[0].set_title(f"Identical for every {' and '.join(same)}", loc="right")
    looks.add_legend(figure.axes[-1], of_lines=True)


def draw_curve(axes: Axes, curve: Curve, colour: Any, dashes: Any) -> None:
    """The mean over seeds, in a band from the lowest to the highest."""
    if not curve:
        return
    points = np.array([(step, np.mean(ys), min(ys), max(ys)) for step, ys in sorted(curve.items())])
    bins = np.array_split(points, min(len(points), _MOST_POINTS))
    steps, means, lows, highs = np.array([each.mean(0) for each in bins]).T
    axes.plot(steps, means, color=colour, linestyle=dashes, marker="." if len(steps) < 20 else "")
    axes.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)
