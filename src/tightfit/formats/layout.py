"""Dense tensors, whose elements fill one stretch of memory in any order of dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tightfit.core.views import is_plain


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or fills_its_span(x.shape, x.stride())


def fills_its_storage(tensor: Tensor) -> bool:
    return (
        is_plain(tensor)
        and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
        and is_dense(tensor)
    )


@functools.lru_cache(maxsize=1024)
def fills_its_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def dense(x: Tensor) -> Tensor:
    """`x`, or if it has gaps or overlaps, a copy with its dimensions in the same order."""
    return x if is_dense(x) else x.clone()


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` if it has these strides, or else a copy that has."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def flat(x: Tensor) -> Tensor:
    """A view of a dense tensor's elements in memory order."""
    return x.as_strided((x.numel(),), (1,))


class Blocks(NamedTuple):
    """A dense tensor's memory, seen as (outer, length, inner) with `length` cut into blocks.

    Its scales lie in the order (outer, block, inner). The last block of a row may be short.
    """

    length: int
    inner: int
    size: int

    @property
    def are_regular(self) -> bool:
        """Whether all blocks are whole, and each lies in one piece."""
        return self.inner == 1 and self.length % self.size == 0

    @classmethod
    def of(
        cls, shape: Sequence[int], strides: Sequence[int], axis: int, size: int | None
    ) -> Blocks:
        """With no `size`, the whole tensor is one block."""
        count = math.prod(shape)
        if size is None or count <= 1:
            return cls(max(count, 1), 1, max(count, 1))
        return cls(shape[axis], strides[axis] if shape[axis] > 1 else 1, size)

    @property
    def per_row(self) -> int:
        return -(-self.length // self.size)

    def across(
        self, shape: Sequence[int], strides: Sequence[int], axis: int, rows: int
    ) -> Blocks | None:
        """The blocks of these blocks' maxima, along the axis before, or else the one after."""
        if rows == 1 or len(shape) < 2 or 0 in shape:
            return None
        other = abs(axis % len(shape) - 1)
        if shape[other] == 1:
            return None
        is_outer = strides[other] > self.inner and self.length > 1
        stride = strides[other] // self.length * self.per_row if is_outer else strides[other]
        return Blocks(shape[other], stride, rows)

    def count(self, elements: int) -> int:
        return elements // self.length * self.per_row


class Scaling(NamedTuple):
    scales: Tensor  # float32, or float64 for a float64 tensor
    blocks: Blocks


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
