"""What a plan does, for people to read."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tightfit.storage.meter import format_bytes

_MOST_ROWS = 40
_Row = TypeVar("_Row", bound=Any)  # a named tuple of byte counts


class Shares(NamedTuple):
    """How a plan stores the bytes that the plain step saves of one module's results."""

    kept: int = 0
    packed: int = 0
    recomputed: int = 0


class Tradeoff(NamedTuple):
    """A step peak, and the predicted time of the fastest plan within it."""

    peak_bytes: int
    seconds: float


def summed(rows: Iterable[tuple[str, _Row]]) -> dict[str, _Row]:
    """Adds up the rows that have the same name."""
    sums: dict[str, _Row] = {}
    for name, row in rows:
        sums[name] = type(row)(*map(operator.add, sums[name], row)) if name in sums else row
    return sums


def table(by_module: Mapping[str, _Row], zero: _Row) -> list[str]:
    """A row for each module. Submodules are merged into their parents until it fits a screen."""
    rows = dict(by_module)
    while len(rows) > _MOST_ROWS and (depth := max(name.count(".") for name in rows)):
        rows = summed((".".join(name.split(".")[:depth]), row) for name, row in rows.items())
    rows |= summed(("total", row) for row in (zero, *rows.values()))
    lines: list[tuple[str, ...]] = [("module", *zero._fields)]
    lines += [(name, *(format_bytes(n) if n else "-" for n in row)) for name, row in rows.items()]
    width = max(len(line[0]) for line in lines)
    return [f"{name:{width}}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in lines]


def plot_frontier(
    frontier: Sequence[Tradeoff], chosen: Tradeoff, path: str | os.PathLike[str] | None
) -> Any:
    # Imported only now, so that `import tightfit` stays light. A bare Figure needs no display.
    figure = importlib.import_module("matplotlib.figure").Figure((5.5, 3.6), layout="constrained")
    axes, plain = figure.add_subplot(), frontier[-1]
    unit, size = ("GiB", 2**30) if plain.peak_bytes >= 2**31 else ("MiB", 2**20)
    peaks = [tradeoff.peak_bytes / size for tradeoff in frontier]
    times = [tradeoff.seconds / plain.seconds for tradeoff in frontier]
    axes.step(peaks, times, where="post", label="fastest plan, predicted")
    axes.plot(chosen.peak_bytes / size, chosen.seconds / plain.seconds, "o", label="this plan")
    axes.set(
        xlabel=f"step peak ({unit})", ylabel="time, relative to the plain step", xlim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend()
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure
