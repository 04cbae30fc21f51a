"""What a rounding did to a tensor, added up in one pass for `precision/diagnostics.py`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightfit.formats.kernels.cpu.compiler import compiled
from tightfit.formats.kernels.cpu.scalars import pointer_to


def error_sums(
    x: Tensor, rounded: Tensor, scaled: Tensor, least: float, most: float
) -> list[float]:
    """Of contiguous vectors, all float32 or all float64. `diagnostics.py` defines the five sums."""
    addresses = x.data_ptr(), rounded.data_ptr(), scaled.data_ptr()
    return [*_add_up(*addresses, x.numel(), _limits(least, most, x.dtype))]


@functools.lru_cache(maxsize=256)
def _limits(least: float, most: float, dtype: torch.dtype) -> np.ndarray:
    """In the tensors' dtype, as torch would compare them. They also tell the kernel that dtype."""
    with np.errstate(over="ignore"):
        return np.array([least, most], np.float64 if dtype is torch.float64 else np.float32)


@functools.partial(compiled, fastmath={"reassoc"})  # so that the sums run in vectors
def _add_up(of_x: int, of_rounded: int, of_scaled: int, count: int, limits: Any) -> Any:
    xs, roundeds = pointer_to(of_x, limits), pointer_to(of_rounded, limits)
    scaleds, least, most = pointer_to(of_scaled, limits), limits[0], limits[1]
    nonzero = beyond = vanished = 0
    error = size = 0.0
    for index in range(count):
        x, rounded, scaled = xs[index], roundeds[index], scaleds[index]
        nonzero += x != 0
        beyond += (scaled > most) | (scaled < least) | math.isnan(x)
        vanished += (rounded == 0) & (x != 0)
        is_finite = (abs(x) < math.inf) & (abs(rounded) < math.inf)
        difference = np.float64(rounded - x) if is_finite else 0.0
        value = np.float64(x) if is_finite else 0.0
        error += difference * difference
        size += value * value
    return nonzero, beyond, vanished, error, size
