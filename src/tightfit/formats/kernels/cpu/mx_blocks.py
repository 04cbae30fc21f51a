"""Formats with a power of two for each block, in one pass over a CPU's memory.

Each tile gets its maxima, scales and rounding while it is in the cache. This handles whole,
contiguous blocks of finite numbers. The general kernels handle the rest, with the same bits.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.formats.format import POWER_RULES, ScaledFormat
from tightfit.formats.kernels.constants import TABLE_LENGTH, power_rule
from tightfit.formats.kernels.cpu import backend, bit_loops
from tightfit.formats.kernels.cpu.block_loops import (
    TILE,
    VECTOR_SIZES,
    fill,
    maximum_of,
    power_of_two,
)
from tightfit.formats.kernels.cpu.element_loops import SCALES_OFFSET
from tightfit.formats.kernels.cpu.launch import call_loop, compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    address_of,
    bits_of,
    load,
    pointer_to,
    stack_buffer,
)

_INFINITY = 0xFF << 23
# The places of the loop's arguments. The last three are those of `power_rule`.
_GAVE_UP, _ELEMENT_LOOP, _TABLE, _PACKING_LOOP, _SCALES, _TINY, _CARRY, _OFFSET = range(8)


def round_blocks(
    x: Tensor, format: ScaledFormat, rounding: str, seed: Tensor | None, as_codes: bool
) -> tuple[Tensor, Tensor] | None:
    """The values or packed codes of a dense tensor, and its scales. None if it does not suit."""
    count, size, element = x.numel(), format.block, format.element
    suits = format.rule in POWER_RULES and size in VECTOR_SIZES and element.bits <= 8
    if not (suits and count and x.is_cpu) or x.dtype is torch.float64:
        return None
    assert size is not None
    scales = x.new_empty(count // size, dtype=torch.uint8)
    code_bytes = count * element.bits // 8
    out = x.new_empty(code_bytes, dtype=torch.uint8) if as_codes else torch.empty_like(x)
    loop, table = backend.rounding_loop_and_table(
        x.dtype, out.dtype, element, rounding, "saturate", torch.float32
    )
    packing = bit_loops.packing_loop(element.bits) if as_codes and element.bits < 8 else 0
    rule = power_rule(format, torch.float32)
    arguments = (ctypes.c_int64 * 8)(0, loop, table, packing, scales.data_ptr(), *rule)
    pointers = x.data_ptr(), out.data_ptr(), ctypes.addressof(arguments)
    launch(_loop(x.dtype, size), *pointers, 0 if seed is None else int(seed), count)
    return None if arguments[_GAVE_UP] else (out, scales)


@functools.cache
def _loop(dtype: torch.dtype, size: int) -> int:
    def mx_loop(source: Any, target: Any, arguments: Any, seed: int, start: int, stop: int) -> None:
        element_loop, packing_loop = arguments[_ELEMENT_LOOP], arguments[_PACKING_LOOP]
        stored = pointer_to(arguments[_SCALES], np.uint8)
        tiny, carry, top_exponent = arguments[_TINY], arguments[_CARRY], arguments[_OFFSET]
        tile, codes = stack_buffer(np.int32), stack_buffer(np.uint8)
        table = stack_buffer(np.float64)
        for index in range(TABLE_LENGTH):
            table[index] = pointer_to(arguments[_TABLE], np.float64)[index]
        scale_of = pointer_to(address_of(table) + SCALES_OFFSET, np.float32)

        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for index in range(count):
                tile[index] = bits_of(abs(load(source, first + index)))
            for block in range(count // size):
                most = maximum_of(tile, block * size, size)
                if most >= _INFINITY:
                    arguments[_GAVE_UP] = 1
                carried = 0 if most <= tiny else most + carry
                exponent = min(max((carried >> 23) - top_exponent, 0), 254)
                stored[first // size + block] = exponent
                fill(scale_of, block * size, size, power_of_two(exponent))
            rounded = address_of(codes) - first if packing_loop else address_of(target)
            to_round = address_of(source), rounded, address_of(table), seed
            call_loop(element_loop, to_round, first, first + count)
            if packing_loop:
                call_loop(packing_loop, (rounded, address_of(target), 0, 0), first, first + count)

    return compile_loop(mx_loop, (dtype, size), POINTEES[dtype], types.uint8, types.int64)
