"""The CPU kernels: Numba loops that give the bits of `reference.py` at about copy speed."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from tightfit.formats import bit_loops, block_loops, element_loops
from tightfit.formats.constants import table_of
from tightfit.formats.format import Format
from tightfit.formats.launch import launch
from tightfit.formats.layout import Blocks, Scaling, working_dtype

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def round_values(
    out: Tensor,
    x: Tensor,
    format: Format,
    rounding: str,
    overflow: str,
    seed: int,
    scaling: Scaling | None,
) -> None:
    dtype = x.dtype if scaling is None else working_dtype(x.dtype)
    in_place = out is x or (scaling is not None and out.is_floating_point())
    loop = element_loops.rounding_loop(
        dtype, None if in_place else out.dtype, rounding, _is_unusual(format)
    )
    _run(loop, x, out, _table(format, overflow, dtype)[1], seed, scaling)


def decode(out: Tensor, codes: Tensor, format: Format, scaling: Scaling | None) -> None:
    dtype = out.dtype if scaling is None else working_dtype(out.dtype)
    loop = element_loops.decoding_loop(codes.dtype, dtype, not format.has_negative_zero)
    _run(loop, codes, out, _table(format, "saturate", dtype)[1], 0, scaling)


def _run(
    loop: int, source: Tensor, out: Tensor, table: int, seed: int, scaling: Scaling | None
) -> None:
    if scaling is not None:
        arguments = (ctypes.c_int64 * 6)(loop, table, scaling.scales.data_ptr(), *scaling.blocks)
        loop, table = block_loops.scaling_loop(source.dtype, out.dtype), ctypes.addressof(arguments)
    launch(loop, source.data_ptr(), out.data_ptr(), table, seed, out.numel())


def block_maxima(out: Tensor, x: Tensor, blocks: Blocks) -> None:
    # Where all blocks are whole and contiguous, their size as a constant lets the loop unroll.
    is_regular = (
        blocks.inner == 1 and blocks.length % blocks.size == 0 and blocks.size in (16, 32, 64)
    )
    loop = block_loops.maxima_loop(x.dtype, blocks.size if is_regular else 0)
    arguments = (ctypes.c_int64 * 3)(*blocks)
    launch(loop, x.data_ptr(), out.data_ptr(), ctypes.addressof(arguments), 0, x.numel())


def pack_bits(out: Tensor, codes: Tensor, width: int) -> None:
    launch(bit_loops.packing_loop(width), codes.data_ptr(), out.data_ptr(), 0, 0, codes.numel())


def unpack_bits(out: Tensor, packed: Tensor, width: int) -> None:
    launch(bit_loops.unpacking_loop(width), packed.data_ptr(), out.data_ptr(), 0, 0, out.numel())


def positive_mask(out: Tensor, x: Tensor) -> None:
    launch(bit_loops.mask_making_loop(x.dtype), x.data_ptr(), out.data_ptr(), 0, 0, x.numel())


def apply_mask(out: Tensor, x: Tensor, mask: Tensor) -> None:
    loop = bit_loops.masking_loop(_SAME_WIDTH[x.element_size()])
    launch(loop, x.data_ptr(), out.data_ptr(), mask.data_ptr(), 0, x.numel())


@functools.cache
def _table(format: Format, overflow: str, dtype: torch.dtype) -> tuple[object, int]:
    """The table and its address, which holds for as long as the cache keeps the table."""
    array = np.array(table_of(format, overflow, dtype), dtype=np.float64)
    return array, array.ctypes.data


@functools.cache
def _is_unusual(format: Format) -> bool:
    """Whether the format needs the loop that takes more care, and half as long again."""
    has_float32_range = format.min_exponent - format.mantissa_bits < -126
    return has_float32_range or not (
        format.mantissa_bits and format.subnormals and format.has_negative_zero
    )
