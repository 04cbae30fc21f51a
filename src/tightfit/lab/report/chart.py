"""The plot that the user designs: one metric against the step, a setting or another metric."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.metrics import is_number
from tightfit.lab.report.plots import DASHES, curves_of, draw_curve
from tightfit.lab.report.runs import GAP, Group, order_of
from tightfit.lab.report.style import MARKERS, colours, panels_in, plain_numbers
from tightfit.lab.report.tables import ABSENT, Metric, shown_values
from tightfit.lab.report.variants import short_names

STEP = "step"
_MOST_TICKS = 10
_MOST_LEVEL_CHARACTERS = 40  # of the labels along an axis; more are slanted


@dataclass
class Chart:
    """Each setting that varies is the x axis, tells the lines apart, or else makes panels."""

    groups: Sequence[Group]
    y: Metric
    x: Metric | str  # a str is a setting, or STEP
    lines: Sequence[str]
    panels: Sequence[str]
    names: Mapping[str, str]  # the user's own, for some settings
    log: Collection[str] = ()  # of "x" and "y"

    def draw(self, figure: Figure) -> None:
        panels, lines = self._values(self.panels), self._values(self.lines)
        looks: list[dict[str, Any]] = [
            {"color": colour, "marker": "" if self.x == STEP else MARKERS[at % len(MARKERS)]}
            | {"linestyle": DASHES[at % len(DASHES)] if self.x == STEP else "-"}
            for at, colour in enumerate(colours(len(lines)))
        ]
        inches = (4.4, 3.1) if len(panels) == 1 else (3.2, 2.5)
        every = panels_in(figure, [*map(self._name, self.panels)], panels, inches)
        for axes, panel in zip(every, panels, strict=True):
            for line, look in zip(lines, looks, strict=True):
                keys = [*self.panels, *self.lines]
                self._draw_line(
                    axes, [g for g in self.groups if shown_values(g, keys) == panel + line], look
                )
            axes.set(xlabel=self._name(self.x), ylabel=self.y.name)
        if not any(math.isfinite(axes.dataLim.y0) for axes in every):
            say_once(f"warning: the plot is empty, because no finished run has {self.y.key} there")
        self._scale(every)
        if self.y.key.startswith(GAP) and "y" not in self.log:
            for axes in every:
                axes.axhline(0, color="#444444", linewidth=0.8)  # the baseline
        if self.lines:
            rightmost = max(every, key=lambda axes: axes.get_position().x1)
            rightmost.legend(
                [Line2D([], [], **look) for look in looks],
                [*short_names([group.runs[0] for group in self.groups], self.lines).values()],
                title=", ".join(map(self._name, self.lines)),
                loc="upper left",
                bbox_to_anchor=(1.02, 1),
            ).set_in_layout(False)

    def _draw_line(self, axes: Axes, groups: Sequence[Group], look: Mapping[str, Any]) -> None:
        if self.x == STEP:
            for group in groups:
                draw_curve(axes, curves_of(group, [self.y])[0], look["color"], look["linestyle"])
            return
        # A group with no result leaves a gap in its line, and the table says why.
        points = sorted(((*self._x_of(g), *self.y.of(g)) for g in groups), key=lambda p: p[0])
        if points:
            xs, across, ys, up = zip(*points, strict=True)
            yerr, xerr = (
                [x or math.nan for x in bar] if any(bar) else None for bar in (up, across)
            )
            axes.errorbar(xs, ys, yerr, xerr, capsize=2, elinewidth=0.8, **look)

    def _x_of(self, group: Group) -> tuple[float, float | None]:
        if isinstance(self.x, Metric):
            return self.x.of(group)
        if self._numbers():
            return group.runs[0].settings[self.x], None
        return self._categories().index(group.runs[0].values_of([self.x])[0]), None

    def _numbers(self) -> list[float]:
        """The values of the setting on the x axis, if all are numbers."""
        values: list[Any] = [group.runs[0].settings.get(str(self.x)) for group in self.groups]
        return sorted(set(values)) if all(map(is_number, values)) else []

    def _categories(self) -> list[str]:
        return order_of([group.runs[0] for group in self.groups], str(self.x))

    def _scale(self, every: Sequence[Axes]) -> None:
        axes, is_setting = every[0], isinstance(self.x, str) and self.x != STEP  # all share it
        numbers = self._numbers() if is_setting else []
        for side in self.log:
            lowest = min(getattr(each.dataLim, f"{side}0") for each in every)
            if lowest <= 0 or (side == "x" and is_setting and not numbers):
                raise UsageError(f"--log {side}: that axis has values that are not above 0")
            getattr(axes, f"set_{side}scale")("log")
            plain_numbers(getattr(axes, f"{side}axis"))
        if is_setting and not numbers:
            labels = [value or ABSENT for value in self._categories()]
            axes.set_xticks(range(len(labels)), labels)
            axes.set_xlim(-0.5, len(labels) - 0.5)
            if len(labels) * max(map(len, labels)) > _MOST_LEVEL_CHARACTERS:
                for each in every:
                    for label in each.get_xticklabels():
                        label.set(rotation=40, ha="right", rotation_mode="anchor")
        elif 0 < len(numbers) <= _MOST_TICKS and all(x == float(f"{x:.3g}") for x in numbers):
            axes.set_xticks(numbers, [f"{number:g}" for number in numbers])
            axes.set_xticks([], minor=True)

    def _values(self, keys: Sequence[str]) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(shown_values(group, keys) for group in self.groups))

    def _name(self, key: Metric | str) -> str:
        if isinstance(key, Metric):
            return key.name
        return self.names.get(key, "Step" if key == STEP else key)
