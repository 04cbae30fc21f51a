"""Chooses the compact form in which a plan may store an operator's output."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.formats.format import DTYPES, Format
from tightfit.formats.names import parse_format
from tightfit.formats.tables import Table
from tightfit.replay.operators import Arguments, Operator
from tightfit.storage.compact import Compact, as_bits, as_codes
from tightfit.storage.pooling import Pooling

_GROUP = 64
_POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}

Packer = Callable[[Tensor], Compact]


def exact_packer(operator: Operator, args: Arguments, output: Tensor) -> Packer | None:
    """How to pack this output with no loss, if there is a way."""
    is_dropout_mask = operator.makes_a_dropout_mask and output.dtype in DTYPES
    if is_dropout_mask or output.dtype is torch.bool:
        return as_bits
    if operator.short_name in _POOLS and output.dtype is torch.int64:
        return Pooling.of(_POOLS[operator.short_name], *args).as_places
    if operator.short_name in ("tightfit::round", "tightfit::round_"):
        _, format, _, overflow, _, scales, _ = args
        if scales is None and overflow != "infinity":  # `emulate` has put it on this grid
            return functools.partial(as_codes, format, overflow)
    return None


def storage_format(lossy: str) -> str:
    """The format that `lossy=` stores in. A narrow unscaled one gets a scale for each group."""
    format = parse_format(lossy)
    is_narrow = isinstance(format, Format) and format.exponent_bits < 8
    needs_scales = is_narrow or isinstance(format, Table)
    return f"{format.name}_g{_GROUP}" if needs_scales else format.name
