"""Which of a head's rows a tensor holds, after slices, reshapes and copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Selection:
    """Some of a head's `total` rows, each at most once, in a tensor's order.

    The host compares selections by their `labels`, and the device reads rows by its own `index`.
    Both are derived in the same way, so that neither has to wait for the other. A label is the
    row's number, or a negative name if only the device knows the number.
    """

    def __init__(self, labels: NDArray[np.int64], total: int, make_index: Callable[[], Tensor]):
        self.labels, self.total, self._make_index = labels, total, make_index
        self.is_everything = np.array_equal(labels, np.arange(total))

    @classmethod
    def everything(cls, total: int, device: torch.device) -> Selection:
        return cls(np.arange(total), total, functools.partial(torch.arange, total, device=device))

    @functools.cached_property
    def index(self) -> Tensor:
        return self._make_index()

    def __len__(self) -> int:
        return len(self.labels)

    def equals(self, other: Selection) -> bool:
        return self is other or np.array_equal(self.labels, other.labels)

    def strided(self, shape: Sequence[int], steps: Sequence[int], first: int) -> Selection:
        """The rows that a view reads. Its steps and its start are counted in rows."""
        places = np.array(first)
        for size, step in zip(shape, steps, strict=True):
            places = places[..., None] + np.arange(size) * step
        if np.array_equal(places.ravel(), np.arange(len(self))):
            return self
        return Selection(
            self.labels[places.ravel()],
            self.total,
            lambda: self.index.as_strided(shape, steps, first).flatten().clone(),
        )

    def picked(self, places: Tensor, first_name: int) -> Selection:
        """The rows at these distinct places. `first_name` starts a range that no other uses."""
        if places.is_cpu:
            labels = self.labels[np.array(places.tolist(), dtype=np.int64)]
        else:
            labels = -1 - first_name - np.arange(len(places))
        return Selection(labels, self.total, lambda: self.index[places])

    def spread(self, values: Tensor, fill: float = 0) -> Tensor:
        """Takes one of `values` for each selected row, and returns a copy in the head's order."""
        if self.is_everything:
            return values.clone(memory_format=torch.contiguous_format)
        spread = values.new_full((self.total, *values.shape[1:]), fill)
        return spread.index_copy_(0, self.index, values)

    def touches(self, rows: slice | Tensor) -> bool:
        """False only if it is sure to hold none of these rows."""
        lowest, highest = self._bounds
        is_unknown = isinstance(rows, Tensor) or lowest < 0
        return is_unknown or (rows.start <= highest and lowest < rows.stop)  # type: ignore[union-attr]

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        return int(self.labels.min()), int(self.labels.max())
