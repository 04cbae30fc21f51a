"""Formulas: how to compute any rows of a tensor that is as wide as the logits.

A formula never changes, and numbers its rows as the head does. It has at most one *source*, which
gives rows of the logits themselves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.logits.selection import Selection

Rows = slice | Tensor


class Formula:
    def __init__(self, width: int, dtype: torch.dtype, inputs: Sequence[Formula] = ()):
        self.width, self.dtype, self.inputs = width, dtype, inputs
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)
        self._source = next((each.source for each in inputs if each.source), None)

    @property
    def source(self) -> Source | None:
        return self._source

    def compute(self, tile: Tile) -> Tensor:
        """Its values on the tile's rows. The caller must not write to them."""
        raise NotImplementedError


class Source(Formula):
    """The logits as the head gives them."""

    @property
    def source(self) -> Source:
        return self

    def block_rows(self, tile_rows: int) -> int:
        """How many rows to ask `block` for at a time."""
        raise NotImplementedError

    def block(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def check(self) -> None:
        """Raises if it can no longer give the forward's values."""
        raise NotImplementedError


class Tile:
    """Computes formulas on some rows, each once, and holds a value only until its last use."""

    def __init__(
        self, rows: Rows, device: torch.device, uses: Counter[Formula], known: dict[Formula, Tensor]
    ):
        self.rows, self.device, self._uses, self._known = rows, device, uses.copy(), known
        self.count = len(rows) if isinstance(rows, Tensor) else rows.stop - rows.start

    def take(self, formula: Formula) -> Tensor:
        value = self._known.pop(formula) if formula in self._known else formula.compute(self)
        self._uses[formula] -= 1
        if self._uses[formula] > 0:
            self._known[formula] = value
        return value


def uses_in(roots: Sequence[Formula]) -> Counter[Formula]:
    uses: Counter[Formula] = Counter()
    pending = list(roots)
    while pending:
        uses[formula := pending.pop()] += 1
        if uses[formula] == 1:
            pending += formula.inputs
    return uses


class Applied(Formula):
    """A function that treats each row by itself. Formulas among its arguments stand for tiles."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        args: Sequence[Any],
        width: int,
        dtype: torch.dtype,
        kwargs: dict[str, Any] | None = None,
    ):
        super().__init__(width, dtype, [each for each in args if isinstance(each, Formula)])
        self.function, self.args, self.kwargs = function, args, kwargs or {}

    def compute(self, tile: Tile) -> Tensor:
        args = [tile.take(each) if isinstance(each, Formula) else each for each in self.args]
        return self.function(*args, **self.kwargs)


class PerRow(Formula):
    """A few numbers for each row, which are held whole. One may be repeated to any width."""

    def __init__(self, selection: Selection, values: Tensor, width: int | None = None):
        self._values = selection.spread(values.reshape(len(selection), -1))
        super().__init__(width or self._values.shape[1], values.dtype)

    def compute(self, tile: Tile) -> Tensor:
        return self._values[tile.rows].expand(-1, self.width)


class Merged(Formula):
    """Each part's values on that part's rows, and zeros on all other rows."""

    def __init__(self, parts: Sequence[tuple[Formula, Selection]], device: torch.device):
        super().__init__(parts[0][0].width, parts[0][0].dtype, [formula for formula, _ in parts])
        self._parts = [
            (formula, rows, rows.spread(torch.ones(len(rows), 1, dtype=torch.bool, device=device)))
            for formula, rows in parts
        ]

    def compute(self, tile: Tile) -> Tensor:
        merged = torch.zeros((), dtype=self.dtype, device=tile.device)
        for formula, selection, is_held in self._parts:
            if selection.touches(tile.rows):
                merged = torch.where(is_held[tile.rows], tile.take(formula), merged)
        return merged.expand(tile.count, self.width).contiguous()


def cast(formula: Formula, dtype: torch.dtype) -> Formula:
    if formula.dtype == dtype:
        return formula
    return Applied(Tensor.to, (formula, dtype), formula.width, dtype)


def columns(formula: Formula, first: int, width: int) -> Formula:
    if width == formula.width:
        return formula
    return Applied(Tensor.narrow, (formula, 1, first, width), width, formula.dtype)


def padded(formula: Formula, first: int, width: int) -> Formula:
    """Undoes `columns`, with zeros."""
    if width == formula.width:
        return formula
    margins = first, width - first - formula.width
    return Applied(torch.constant_pad_nd, (formula, margins), width, formula.dtype)
