"""`int8`, `int4` and `int2` in one pass, for whole, contiguous groups on a CPU.

Plans pack most of their activations this way. The general kernels give the same bits, in several
passes and a dozen calls.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.formats.format import AnyFormat, ScaledFormat
from tightfit.formats.kernels.cpu.block_loops import TILE, VECTOR_SIZES, fill, maximum_of
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    bits_of,
    float_of,
    load,
    pointer_to,
    stack_buffer,
    store,
)

_DTYPES = (torch.float32, torch.bfloat16)
# From here up, a code times its scale may overflow; the general kernels handle that.
_TOO_LARGE = int(np.float32(2.0**127).view(np.int32))
_TO_WHOLE = np.float32(1.5 * 2**23)  # adding it rounds, and leaves the integer in the low bits


def encode(x: Tensor, format: AnyFormat) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of a dense tensor, rounded to nearest; or None, if it does not suit."""
    if not isinstance(format, ScaledFormat) or format.rule != "absmax" or format.scale:
        return None
    count, size, bits = x.numel(), format.block, format.element.bits
    if format.element.name not in ("q8.0", "q4.0", "q2.0") or format.rows > 1:
        return None
    if size not in VECTOR_SIZES or count % size or not (count and x.is_cpu and x.dtype in _DTYPES):
        return None
    codes = torch.empty(count * bits // 8, dtype=torch.uint8, device="cpu")
    scales = torch.empty(count // size, dtype=torch.float32, device="cpu")
    gave_up = ctypes.c_int32()
    pointers = x.data_ptr(), codes.data_ptr(), scales.data_ptr(), ctypes.addressof(gave_up)
    launch(_encoding_loop(x.dtype, size, bits), *pointers, count)
    return None if gave_up.value else (codes, scales)


def decode(out: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Fills a dense tensor from what `encode` gave."""
    count = out.numel()
    loop = _decoding_loop(out.dtype, count // scales.numel(), codes.numel() * 8 // count)
    launch(loop, codes.data_ptr(), out.data_ptr(), scales.data_ptr(), 0, count)
    return out


@functools.cache
def _encoding_loop(dtype: torch.dtype, size: int, bits: int) -> int:
    per_byte, sign_code = 8 // bits, 1 << (bits - 1)
    largest = sign_code - 1

    def integer_loop(
        source: Any, target: Any, scales: Any, gave_up: int, start: int, stop: int
    ) -> None:
        tile, codes = stack_buffer(np.int32), stack_buffer(np.uint8)
        divisors = stack_buffer(np.float32)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for index in range(count):
                tile[index] = bits_of(abs(load(source, first + index)))
            for group in range(count // size):
                most = maximum_of(tile, group * size, size)
                if most >= _TOO_LARGE:
                    pointer_to(gave_up, np.int32)[0] = 1
                scale = max(float_of(most) * np.float32(1 / largest), np.float32(2.0**-149))
                scales[first // size + group] = scale
                fill(divisors, group * size, size, scale)
            for index in range(count):
                quotient = load(source, first + index) / divisors[index]
                steps = np.int32(bits_of(quotient + _TO_WHOLE) - bits_of(_TO_WHOLE))
                steps = min(max(steps, np.int32(-sign_code)), np.int32(largest))
                # The sign bit alone stands for the most negative value.
                code = np.int32(np.int32(-steps) | np.int32(sign_code)) if steps < 0 else steps
                if per_byte == 1:
                    target[first + index] = code
                else:
                    codes[index] = code
            for index in range(count // per_byte if per_byte > 1 else 0):
                byte = np.uint8(0)
                for place in range(per_byte):
                    field = np.uint8(codes[index * per_byte + place] << place * bits)
                    byte = np.uint8(byte | field)
                target[first // per_byte + index] = byte

    pointees = POINTEES[dtype], types.uint8, types.float32
    return compile_loop(integer_loop, (dtype, size, bits), *pointees)


@functools.cache
def _decoding_loop(dtype: torch.dtype, size: int, bits: int) -> int:
    per_byte, sign_code = 8 // bits, 1 << (bits - 1)
    largest = sign_code - 1

    def values_loop(source: Any, target: Any, scales: Any, _: int, start: int, stop: int) -> None:
        factors, codes = stack_buffer(np.float32), stack_buffer(np.uint8)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for group in range(count // size):
                fill(factors, group * size, size, scales[first // size + group])
            for index in range(count // per_byte if per_byte > 1 else 0):
                byte = source[first // per_byte + index]
                for place in range(per_byte):
                    codes[index * per_byte + place] = byte >> place * bits & (2 * sign_code - 1)
            for index in range(count):
                code = np.int32(codes[index] if per_byte > 1 else source[first + index])
                steps = np.float32(code)
                steps = np.float32(sign_code) - steps if steps > np.float32(largest) else steps
                steps = np.float32(-sign_code) if code == np.int32(sign_code) else steps
                store(target, first + index, steps * factors[index])

    pointees = types.uint8, POINTEES[dtype], types.float32
    return compile_loop(values_loop, (dtype, size, bits), *pointees)
