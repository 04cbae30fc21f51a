"""Asks a user's rule for the scales of a block format."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.formats.format import ScaledFormat
from tightfit.formats.layout import Blocks, flat, working_dtype


@torch.no_grad()
def wanted_scales(
    format: ScaledFormat, x: Tensor, blocks: Blocks, across: Blocks | None, maxima: Tensor
) -> Tensor:
    """One for each of the blocks' `maxima`, before it is rounded to what the format can store."""
    assert format.scale is not None
    if not x.numel():
        return maxima
    rows = flat(x).to(working_dtype(x.dtype)).nan_to_num(0, 0, 0)[:, None]  # a copy
    for each in filter(None, (blocks, across)):
        rows = _one_block_in_each_row(rows, each)
    with torch.autocast(x.device.type, enabled=False):
        scales = format.scale(rows)

    what = f"the scale rule of the format {format.name!r}"
    if not isinstance(scales, Tensor) or scales.shape not in ((len(rows),), (len(rows), 1)):
        found = tuple(scales.shape) if isinstance(scales, Tensor) else type(scales).__name__
        raise TypeError(f"{what} must return one scale for each of {len(rows)} rows, not {found}")
    scales = scales.to(maxima).reshape(len(rows))
    scales = scales.where(maxima != 0, 0)  # any scale will do for zeros, and a rule may give 0 / 0
    if not (is_valid := scales >= 0).all():
        raise ValueError(f"{what} gave {scales[~is_valid][0].item()}; a scale is 0 or more")
    return scales.clamp_(max=torch.finfo(torch.float32).max)


def _one_block_in_each_row(items: Tensor, blocks: Blocks) -> Tensor:
    """Joins the rows of `items` that share a block. Zeros fill a short block."""
    size = min(blocks.size, blocks.length)
    items = items.view(-1, blocks.length, blocks.inner, items.shape[1])
    if missing := -blocks.length % size:
        items = F.pad(items, (0, 0, 0, 0, 0, missing))
    by_block = items.unflatten(1, (-1, size)).transpose(2, 3)
    rows: Tensor = by_block.reshape(-1, size * items.shape[3])
    return rows.contiguous()
