"""The update with 8-bit state in Numba. It gives the bits of `reference.py`.

A block's moments are unpacked, advanced and packed in registers, so no float copy of them is made.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from tightfit.formats.kernels.cpu.block_loops import TILE
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    address_of,
    load,
    pointer_to,
    stack_buffer,
    store,
)
from tightfit.optim.kernels.lanes import BYTE, FLOAT, INT, Lanes
from tightfit.optim.kernels.reference import (
    BLOCK,
    FIRST,
    LEAST_MAXIMUM_BITS,
    NOISE_BITS,
    SECOND,
    STRIDE,
    Coding,
    Coefficients,
    Moment,
)

_MOMENTS = {"sgd": 1, "nesterov": 1, "adamw": 2, "amsgrad": 3}


def update(
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    moments: Sequence[Moment],
    rule: str,
    coefficients: Coefficients,
    offset: int,
) -> None:
    numbers = (ctypes.c_float * len(coefficients))(*coefficients)
    arguments = (ctypes.c_int64 * 8)(
        weights.data_ptr(),
        ctypes.addressof(numbers),
        *(part.data_ptr() for moment in moments for part in moment),
    )
    loop = _update_loop(rule, weights.dtype, gradient.dtype, target is weights)
    pointers = gradient.data_ptr(), target.data_ptr(), ctypes.addressof(arguments)
    launch(loop, *pointers, offset, len(weights))


class _PackedBlock:
    """Writes the instructions that read and write one block of a moment."""

    def __init__(self, builder: ir.IRBuilder, coding: Coding, codes: ir.Value, maximum: ir.Value):
        self.builder, self.coding, self.codes = builder, coding, codes
        self.maximum = builder.inttoptr(maximum, FLOAT.as_pointer())

    def unpack(self, times: ir.Value) -> Lanes:
        builder, (shift, knee, top) = self.builder, self.coding
        widening = "sitofp" if self.coding is FIRST else "uitofp"
        codes = Lanes.load(builder, self.codes, BYTE).cast(widening, FLOAT)
        bits = codes.apply("fabs").cast("bitcast", INT)
        levels = bits.at_least((bits - knee) * 2**shift + knee).cast("bitcast", FLOAT)
        if self.coding is FIRST:
            levels = levels.apply("copysign", codes)
        scale = builder.fmul(builder.load(self.maximum), FLOAT(1 / top))
        values: Lanes = levels * builder.fmul(scale, times)
        return values

    def rescale(self, values: Lanes) -> None:
        """Takes the new values. `pack` comes later, so that other work hides this division."""
        bits = values.apply("fabs").cast("bitcast", INT)  # so that a NaN is the largest
        most = self.builder.bitcast(bits.at_least(LEAST_MAXIMUM_BITS).largest(), FLOAT)
        self.builder.store(most, self.maximum)
        self.values, self.factor = values, self.builder.fdiv(FLOAT(self.coding.top), most)

    def pack(self, noise: Lanes) -> None:
        (shift, knee, _), is_signed = self.coding, self.coding is FIRST
        levels = (self.values.apply("fabs") * self.factor).at_least(0 if is_signed else 1)
        bits = levels.cast("bitcast", INT)
        bits = bits.at_most((bits >> shift) + (knee - (knee >> shift)))
        codes = bits.cast("bitcast", FLOAT) + noise
        if is_signed:
            codes = codes.apply("copysign", self.values)
        # These clamps change no code, but let x86 narrow to bytes in fewer instructions.
        lowest = -128 if is_signed else 0
        codes = codes.cast("fptosi", INT).at_least(lowest).at_most(lowest + 255)
        codes.cast("trunc", BYTE).store(self.codes)


def _change(
    values: Lanes, slope: Lanes, moments: Sequence[_PackedBlock], rule: str, c: Coefficients
) -> Lanes:
    is_sgd = rule in ("sgd", "nesterov")
    if is_sgd:
        slope = slope * c.sign + values * c.decay
    mean = moments[0].unpack(c.keep) + slope * c.take
    moments[0].rescale(mean)
    if is_sgd:
        return (mean if rule == "sgd" else mean * c.keep + slope) * c.rate
    square = moments[1].unpack(c.keep_square) + slope * c.take_square * slope
    moments[1].rescale(square)
    if rule == "amsgrad":
        square = moments[2].unpack(FLOAT(1)).maximum(square)
        moments[2].rescale(square)
    return mean / (square.apply("sqrt") * c.root_correction + c.eps) * c.rate + values * c.decay


@intrinsic(prefer_literal=True)
def _update_block(
    _: Any, rule: Any, in_place: Any, floats: Any, packed: Any, numbers: Any, phase: Any
) -> Any:
    """Takes addresses: of the target, weights and gradient, and of each moment's codes and maximum.

    `phase` is that of the noise at the block's first element.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, weights, gradient = cgutils.unpack_tuple(builder, arguments[2])
        addresses = cgutils.unpack_tuple(builder, arguments[3])
        moments = [
            _PackedBlock(builder, SECOND if n else FIRST, addresses[2 * n], addresses[2 * n + 1])
            for n in range(_MOMENTS[rule.literal_value])
        ]
        coefficients = Coefficients(*cgutils.unpack_tuple(builder, arguments[4]))
        phases = Lanes.of(builder, INT, (lane * STRIDE % 2**32 for lane in range(BLOCK)))
        phases += builder.trunc(arguments[5], INT)
        noise = (phases >> (32 - NOISE_BITS)).cast("sitofp", FLOAT) * 2.0**-NOISE_BITS
        values, slope = Lanes.load(builder, weights, FLOAT), Lanes.load(builder, gradient, FLOAT)
        change = _change(values, slope, moments, rule.literal_value, coefficients)
        (change + values if in_place.literal_value else change).store(target)
        for moment in moments:
            moment.pack(noise)

    return types.void(rule, in_place, floats, packed, numbers, phase), generate


@numba.njit(inline="always")
def _stage(buffer: Any, source: Any, first: int, count: int) -> int:
    """Fills whole blocks of `buffer`, and returns its address.

    Copies of the last element fill the last block, since they leave its maximum as it is.
    """
    for index in range(count):
        buffer[index] = load(source, first + index)
    for index in range(count, count + -count % BLOCK):
        buffer[index] = buffer[count - 1]
    return address_of(buffer)  # type: ignore[no-any-return]


@functools.cache
def _update_loop(rule: str, dtype: torch.dtype, gradient_dtype: torch.dtype, in_place: bool) -> int:
    moment_count, is_float32 = _MOMENTS[rule], dtype is gradient_dtype is torch.float32

    def update_loop(
        source: Any, target: Any, arguments: Any, offset: int, start: int, stop: int
    ) -> None:
        c = pointer_to(arguments[1], np.float32)
        numbers = c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8]
        values, slopes = stack_buffer(np.float32), stack_buffer(np.float32)
        spare_codes, codes = stack_buffer(np.uint32), stack_buffer(np.int64)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            into, gradient = address_of(target) + 4 * first, address_of(source) + 4 * first
            weights = arguments[0] + 4 * first
            is_staged = not is_float32 or count % BLOCK != 0
            if is_staged:
                gradient = _stage(slopes, source, first, count)
                if in_place:
                    into = weights = _stage(values, target, first, count)
                else:
                    into = weights = _stage(values, pointer_to(weights, np.float32), 0, count)
            for n in range(moment_count):
                codes[n] = arguments[2 + 2 * n] + first
                if count % BLOCK:
                    spare = pointer_to(address_of(spare_codes) + n * TILE, np.uint8)
                    codes[n] = _stage(spare, pointer_to(codes[n], np.uint8), 0, count)
            for at in range(0, count, BLOCK):
                floats = into + 4 * at, weights + 4 * at, gradient + 4 * at
                maximum = 4 * ((first + at) // BLOCK)
                packed = (
                    *(codes[0] + at, arguments[3] + maximum),
                    *(codes[1] + at, arguments[5] + maximum),
                    *(codes[2] + at, arguments[7] + maximum),
                )
                _update_block(
                    rule, in_place, floats, packed, numbers, offset + (first + at) * STRIDE
                )
            for index in range(count if is_staged else 0):
                store(target, first + index, values[index])
            for n in range(moment_count if count % BLOCK else 0):
                for index in range(count):
                    code = pointer_to(codes[n], np.uint8)[index]
                    pointer_to(arguments[2 + 2 * n], np.uint8)[first + index] = code

    variant = rule, dtype, gradient_dtype, in_place
    return compile_loop(
        update_loop, variant, POINTEES[gradient_dtype], POINTEES[dtype], types.int64
    )
