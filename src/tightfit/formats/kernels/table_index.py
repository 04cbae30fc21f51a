"""An index into a table's thresholds, with which finding an element's place takes one comparison.

The leading bits of a float name its *cell*. Cells are numbered from the most negative floats to
the most positive. Each stores its *start*: how many thresholds all of its floats exceed. What is
left to search are the thresholds within the cell, and the grid is made so fine that there is one
at most. Only a table that is too crowded for `MAX_CELLS` has more.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch

from tightfit.formats.tables import THRESHOLDS, Table, search_rows

MAX_CELLS = 2**19  # enough for every posit; their starts take 1 MiB
_CELLS_FOR_EACH_PLACE = 64  # so that a small table's index stays in the fastest cache
MAX_START = 2**16 - 1
PLACES_PAST_MAX_START = 2  # in the largest table


class Grid(NamedTuple):
    """A magnitude's bits, shifted right, count from `least`, and saturate after `side` cells."""

    shift: int
    least: int
    side: int  # the cells of each sign


class TableIndex(NamedTuple):
    grid: Grid
    starts: np.ndarray  # and then the last cell's end
    depth: int  # the steps of a binary search that the most crowded cell needs


@functools.cache
def index_of(
    table: Table, rounding: str, overflow: str, dtype: torch.dtype, encodes: bool
) -> TableIndex:
    thresholds = search_rows(table, rounding, overflow, dtype, encodes)[THRESHOLDS]
    grid = _best_grid(thresholds[np.isfinite(thresholds)])
    lowest, highest = _ends_of_cells(grid, thresholds.dtype)
    starts = np.searchsorted(thresholds, np.append(lowest, np.inf)).clip(max=MAX_START)
    most_crowded = int((np.searchsorted(thresholds, highest) - starts[:-1]).max())
    return TableIndex(grid, starts.astype(np.uint16), most_crowded.bit_length())


def _best_grid(thresholds: np.ndarray) -> Grid:
    """The coarsest one that leaves the fewest pairs of thresholds in one cell."""
    limits = np.finfo(thresholds.dtype)
    bits = abs(thresholds).view(f"i{thresholds.itemsize}").astype(np.int64)
    is_near_zero = abs(thresholds) <= limits.smallest_subnormal  # as a posit's are
    spanned = bits if is_near_zero.all() else bits[~is_near_zero]
    if not len(spanned):
        return Grid(limits.nmant, 0, 1)
    longest_side = min(MAX_CELLS, max(_CELLS_FOR_EACH_PLACE * len(thresholds), 2**12)) // 2

    def grid_for(shift: int) -> Grid:
        most = int(spanned.max()) >> shift
        below_all = (int(spanned.min()) >> shift) - 1
        least = max(below_all, most + 1 - longest_side, 0)
        return Grid(shift, least, most + 1 - least)

    def crowding(grid: Grid) -> int:
        steps = ((bits >> grid.shift) - grid.least).clip(0, grid.side - 1)
        cells = np.where(thresholds < 0, -1 - steps, steps)
        counts = np.bincount(cells - cells.min())
        return int(counts @ (counts - 1))

    return min(map(grid_for, range(limits.nmant, limits.nmant - 24, -1)), key=crowding)


def _ends_of_cells(grid: Grid, real: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest float of each cell."""
    steps = np.arange(grid.least + 1, grid.least + grid.side, dtype=f"i{real.itemsize}")
    borders = steps << grid.shift
    smallest = np.concatenate([[0], borders.view(real)]).astype(real)
    largest = np.concatenate([(borders - 1).view(real), [np.inf]]).astype(real)
    return np.concatenate([-largest[::-1], smallest]), np.concatenate([-smallest[::-1], largest])
