"""Dense tensors, whose elements fill one stretch of memory in any order of dimensions."""

from __future__ import annotations

from torch import Tensor


def is_dense(x: Tensor) -> bool:
    if x.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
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
