"""Dense tensors, whose elements fill one stretch of memory in any order of dimensions."""

from __future__ import annotations

import functools

from torch import Tensor


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or _fills_its_span(x.shape, x.stride())


@functools.lru_cache(maxsize=1024)
def _fills_its_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def dense(x: Tensor) -> Tensor:
    """`x`, or if it has gaps or overlaps, a copy with its dimensions in the same order."""
    return x if is_dense(x) else x.clone()


def flat(x: Tensor) -> Tensor:
    """A view of a dense tensor's elements in memory order."""
    return x.as_strided((x.numel(),), (1,))
