"""A step's diagnostics as a row of metrics holds them, and the first point that broke."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

PREFIX = "diagnostics/"
FIGURES = ("overflow", "underflow", "error")
NOT_FINITE = "not_finite"  # a further figure, which only points that gave such values have
SKIPPED = f"{PREFIX}skipped_update"
# At these shares a point counts as broken. Underflow alone says little, since the elements that
# vanish may be too small to matter; so it counts only with some error.
MOST_OVERFLOW, MOST_ERROR = 0.1, 0.5
MOST_UNDERFLOW, ERROR_WITH_UNDERFLOW = 0.9, 0.1


class Diagnosis(NamedTuple):
    """Of one rounding point. A figure is NaN if the format cannot tell it."""

    layer: str
    point: str
    overflow: float = math.nan
    underflow: float = math.nan
    error: float = math.nan
    not_finite: float = 0

    @property
    def is_backward(self) -> bool:
        return "gradient" in self.point

    @property
    def fault(self) -> str | None:
        if self.not_finite:
            return f"{_share(self.not_finite)} of its results are not finite"
        if self.overflow >= MOST_OVERFLOW:
            return f"{_share(self.overflow)} overflow"
        has_vanished = self.underflow >= MOST_UNDERFLOW and self.error >= ERROR_WITH_UNDERFLOW
        if self.error >= MOST_ERROR or has_vanished:
            underflow = f", {_share(self.underflow)} underflow" if self.underflow > 0 else ""
            return f"{_share(self.error)} error{underflow}"
        return None


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def key_of(layer: str, point: str, figure: str) -> str:
    return f"{PREFIX}{layer}/{point.replace(' ', '_')}/{figure}"


def diagnoses_in(row: Mapping[str, Any]) -> list[Diagnosis]:
    """In the row's order, which is that in which the points ran."""
    figures: dict[tuple[str, str], dict[str, float]] = {}
    for key, value in row.items():
        if key.startswith(PREFIX) and key != SKIPPED:
            layer, point, figure = key.removeprefix(PREFIX).rsplit("/", 2)
            figures.setdefault((layer, point.replace("_", " ")), {})[figure] = value
    return [Diagnosis(layer, point, **each) for (layer, point), each in figures.items()]


class Break(NamedTuple):
    step: int
    diagnosis: Diagnosis

    def __str__(self) -> str:
        found = self.diagnosis
        return f"step {self.step}, {found.point} of {found.layer}: {found.fault}"


def first_break(rows: Iterable[Mapping[str, Any]]) -> Break | None:
    for row in rows:
        for found in diagnoses_in(row):
            # A loss scale is meant to overflow now and then, and that update is skipped.
            if found.fault and not (found.is_backward and row.get(SKIPPED)):
                return Break(row["step"], found)
    return None
