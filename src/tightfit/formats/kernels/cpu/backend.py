"""The CPU kernels: Numba loops that give the bits of `reference.py` at about copy speed."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from tightfit.formats.format import INTEGERS, Element, Format, ScaledFormat
from tightfit.formats.kernels.constants import TABLE_LENGTH, has_usual_steps, power_rule, table_of
from tightfit.formats.kernels.cpu import bit_loops, block_loops, element_loops, table_loops
from tightfit.formats.kernels.cpu.launch import launch
from tightfit.formats.layout import Blocks, Scaling
from tightfit.formats.tables import Table, decoding_row


def round_values(
    out: Tensor,
    x: Tensor,
    format: Element,
    rounding: str,
    overflow: str,
    seed: int,
    scaling: Scaling | None,
) -> None:
    dtypes = x.dtype, None if out is x else out.dtype
    scale_dtype = None if scaling is None else scaling.scales.dtype
    loop, table = rounding_loop_and_table(*dtypes, format, rounding, overflow, scale_dtype)
    _run(loop, x, out, table, seed, scaling)


@functools.cache
def rounding_loop_and_table(
    dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    format: Element,
    rounding: str,
    overflow: str,
    scale_dtype: torch.dtype | None,
) -> tuple[int, int]:
    if isinstance(format, Table):
        encodes = out_dtype is not None and not out_dtype.is_floating_point
        is_stochastic, is_scaled = rounding == "stochastic", scale_dtype is not None
        loop = table_loops.rounding_loop(dtype, out_dtype, is_stochastic, is_scaled)
        how = format, rounding, overflow, scale_dtype or dtype, encodes
        return loop, table_loops.rounding_table(*how)[0].ctypes.data
    # The more general loop takes 1.5 times as long.
    is_unusual = not (has_usual_steps(format) and format.has_negative_zero)
    variant = dtype, out_dtype, rounding, is_unusual, scale_dtype is not None
    return element_loops.rounding_loop(*variant), _table(format, overflow, scale_dtype or dtype)[1]


def decode(out: Tensor, codes: Tensor, format: Element, scaling: Scaling | None) -> None:
    loop, table = decoding_loop_and_table(codes.dtype, out.dtype, format, scaling is not None)
    _run(loop, codes, out, table, 0, scaling)


@functools.cache
def decoding_loop_and_table(
    code_dtype: torch.dtype, dtype: torch.dtype, format: Element, is_scaled: bool
) -> tuple[int, int]:
    if isinstance(format, Table):
        loop = table_loops.decoding_loop(code_dtype, dtype, is_scaled)
        return loop, _table_of_values(format, dtype)[1]
    loop = element_loops.decoding_loop(code_dtype, dtype, not format.has_negative_zero, is_scaled)
    return loop, _table(format, "saturate", torch.float32)[1]


def _run(
    loop: int, source: Tensor, out: Tensor, table: int, seed: int, scaling: Scaling | None
) -> None:
    if scaling is not None:
        scales, blocks = scaling
        arguments = (ctypes.c_int64 * 6)(loop, table, scales.data_ptr(), *blocks)
        loop = block_loops.scaling_loop(scales.dtype, regular_size(blocks))
        table = ctypes.addressof(arguments)
    launch(loop, source.data_ptr(), out.data_ptr(), table, seed, out.numel())


def block_maxima(out: Tensor, x: Tensor, blocks: Blocks) -> None:
    loop = block_loops.maxima_loop(x.dtype, regular_size(blocks))
    arguments = (ctypes.c_int64 * 3)(*blocks)
    launch(loop, x.data_ptr(), out.data_ptr(), ctypes.addressof(arguments), 0, x.numel())


def power_scales(exponents: Tensor, scales: Tensor, maxima: Tensor, format: ScaledFormat) -> None:
    arguments = (ctypes.c_int64 * 4)(exponents.data_ptr(), *power_rule(format, maxima.dtype))
    pointers = maxima.data_ptr(), scales.data_ptr(), ctypes.addressof(arguments)
    launch(block_loops.power_scales_loop(maxima.dtype), *pointers, 0, maxima.numel())


def powers_of_two(out: Tensor, exponents: Tensor) -> None:
    loop = block_loops.powers_of_two_loop(out.dtype)
    launch(loop, exponents.data_ptr(), out.data_ptr(), 0, 0, out.numel())


def regular_size(blocks: Blocks) -> int:
    """The blocks' size if all are whole, contiguous and a few vectors long; otherwise 0."""
    return blocks.size if blocks.are_regular and blocks.size in block_loops.VECTOR_SIZES else 0


def pack_bits(out: Tensor, codes: Tensor, width: int) -> None:
    launch(bit_loops.packing_loop(width), codes.data_ptr(), out.data_ptr(), 0, 0, codes.numel())


def unpack_bits(out: Tensor, packed: Tensor, width: int) -> None:
    launch(bit_loops.unpacking_loop(width), packed.data_ptr(), out.data_ptr(), 0, 0, out.numel())


def make_mask(out: Tensor, x: Tensor, marks: str) -> None:
    loop = bit_loops.mask_making_loop(x.dtype, marks)
    launch(loop, x.data_ptr(), out.data_ptr(), 0, 0, x.numel())


def apply_mask(out: Tensor, x: Tensor, mask: Tensor) -> None:
    loop = bit_loops.masking_loop(INTEGERS[x.element_size()])
    launch(loop, x.data_ptr(), out.data_ptr(), mask.data_ptr(), 1, x.numel())


def mask_as_ones(out: Tensor, mask: Tensor) -> None:
    loop = bit_loops.masking_loop(INTEGERS[out.element_size()])
    ones = ctypes.addressof(_ones(out.dtype))
    launch(loop, ones, out.data_ptr(), mask.data_ptr(), 0, out.numel())


@functools.cache
def _ones(dtype: torch.dtype) -> ctypes.Array[ctypes.c_uint8]:
    bytes_ = torch.ones(16, dtype=dtype, device="cpu").view(torch.uint8).tolist()
    return (ctypes.c_uint8 * len(bytes_))(*bytes_)


@functools.cache
def _table(format: Format, overflow: str, dtype: torch.dtype) -> tuple[object, int]:
    """The table and its address. The cache keeps the table alive, and so the address valid."""
    array = np.array(table_of(format, overflow, dtype), dtype=np.float64)
    return array, array.ctypes.data


@functools.cache
def _table_of_values(format: Table, dtype: torch.dtype) -> tuple[object, int]:
    """As `_table`, for one that holds only the address of the format's values."""
    array = np.zeros(TABLE_LENGTH)
    array[0] = decoding_row(format, dtype).ctypes.data
    return array, array.ctypes.data
