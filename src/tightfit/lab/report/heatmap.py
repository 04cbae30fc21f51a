"""One metric over two settings, as a picture and as a table. The papers' tables use it too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from tightfit.lab.errors import UsageError
from tightfit.lab.report.runs import Group
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.report.style import panels_in, plain_numbers
from tightfit.lab.report.tables import ABSENT, NOT_RUN, Metric, cell

_LONGEST_LEVEL_LABEL = 8  # characters; longer ones are slanted
Panel = tuple[str, ...]  # the values of the settings that are on neither axis


class Side(NamedTuple):
    name: str
    values: Sequence[str]


@dataclass
class HeatMap:
    metric: Metric
    rows: Side
    columns: Side
    panel_names: Sequence[str]
    groups: Mapping[tuple[Panel, str, str], Group]  # by panel, row and column

    @property
    def panels(self) -> list[Panel]:
        return list(dict.fromkeys(panel for panel, _, _ in self.groups))

    def as_sheet(self, column_form: str = "{}") -> Sheet:
        """`column_form` makes a column's heading from its value."""
        rows = [
            [
                *panel,
                row,
                *(cell(self.groups.get((panel, row, x)), self.metric) for x in self.columns.values),
            ]
            for panel, row in itertools.product(self.panels, self.rows.values)
        ]
        labels = [*self.panel_names, self.rows.name]
        header = [*labels, *map(column_form.format, self.columns.values)]
        title = f"{self.metric.name}; the columns are {self.columns.name}"
        return Sheet(
            header,
            rows,
            title,
            labels=len(labels),
            columns_are=self.columns.name if column_form == "{}" else "",
        )

    def draw(
        self, figure: Figure, limits: Sequence[float | None] = (None, None), is_log: bool = False
    ) -> Colorbar:
        """All panels share one scale of colours."""
        rows, columns = self.rows.values, self.columns.values
        groups = [
            [[self.groups.get((p, y, x)) for x in columns] for y in rows] for p in self.panels
        ]
        means = np.array([[[*map(self._mean, row)] for row in panel] for panel in groups])
        if is_log and (means <= 0).any():
            raise UsageError(f"--log: {self.metric.key} is not above 0 in every run")
        scale = (LogNorm if is_log else Normalize)(limits[0], limits[1])
        scale.autoscale_None(means[np.isfinite(means)] if np.isfinite(means).any() else [1.0])

        size = max(2.6, 0.62 * len(columns) + 0.7), max(2.0, 0.38 * len(rows) + 0.9)
        panels = panels_in(figure, self.panel_names, self.panels, size, beside=1)
        for axes, of_panel, values in zip(panels, groups, means, strict=True):
            image = axes.imshow(values, "viridis", norm=scale, origin="lower", aspect="auto")
            for y, x in np.ndindex(values.shape):
                is_dark = math.isfinite(values[y, x]) and scale(values[y, x]) < 0.55
                text, colour = self._text(of_panel[y][x]), "w" if is_dark else "k"
                axes.text(x, y, text, ha="center", va="center", color=colour, fontsize=8)
            slant = 40 if max(map(len, columns)) > _LONGEST_LEVEL_LABEL else 0
            axes.set_xticks(
                range(len(columns)), columns, rotation=slant, ha="right" if slant else "center"
            )
            axes.set_yticks(range(len(rows)), rows)
            axes.set(xlabel=self.columns.name, ylabel=self.rows.name)
            axes.grid(False)
        bar = figure.colorbar(image, ax=panels, label=self.metric.name)
        if is_log:
            plain_numbers(bar.ax.yaxis)
        return bar

    def _mean(self, group: Group | None) -> float:
        return math.nan if group is None else self.metric.of(group)[0]

    def _text(self, group: Group | None) -> str:
        """The mean alone, since a cell has no room for more. The table has the spread."""
        if group is None:
            return NOT_RUN
        if (spread := group.spread(self.metric.key)) is None:
            status = group.statuses.most_common(1)[0][0]
            return ABSENT if status == "finished" else status
        left_out = len(group.runs) - len(spread.values)
        count = f"\n{len(spread.values)} of {len(group.runs)}" if left_out else ""
        return self.metric.text(spread._replace(deviation=None)) + count
