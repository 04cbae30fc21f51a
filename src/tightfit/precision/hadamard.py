"""The random Hadamard transform, which spreads an outlier over its block before that is rounded.

It is orthogonal, so a product keeps its value if both operands are transformed along the axis that
it sums over.
"""

from __future__ import annotations

import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.torch_private.modes import no_autocast, no_dispatch_modes
from tightfit.formats.layout import working_dtype


@functools.cache
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sylvester's matrix, with random signs that are the same for every layer and step."""
    generator = random.Random(size)
    signs = [1 if generator.random() < 0.5 else -1 for _ in range(size)]
    entries = [[(-1) ** (i & j).bit_count() * signs[j] for j in range(size)] for i in range(size)]
    with torch.inference_mode(False), no_dispatch_modes():
        return torch.from_numpy(np.array(entries) / size**0.5).to(dtype).to(device)


def hadamard_transform(x: Tensor, size: int | None) -> Tensor:
    """Transforms each `size` rows of `x`, in float32 at least. Zero rows fill up the last group."""
    if size is None or x.numel() == 0:
        return x
    if x.dim() > 2:  # a convolution's few samples are large, and padding would multiply them
        size = min(size, 1 << (len(x) - 1).bit_length())
    rows = x if x.dim() == 2 else x.flatten(1)
    count, columns = rows.shape
    if (dtype := working_dtype(x.dtype)) is not x.dtype:
        rows = rows.to(dtype)
    if missing := -count % size:
        rows = F.pad(rows, (0, 0, 0, missing))
    groups = (count + missing) // size
    matrices = _matrix(size, dtype, rows.device).expand(groups, size, size)
    with no_autocast():
        mixed = torch.bmm(matrices, rows.view(groups, size, columns))
    return mixed.view(count + missing, *x.shape[1:])
