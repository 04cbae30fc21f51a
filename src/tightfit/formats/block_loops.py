"""The Numba loops for scaled formats: finding each block's maximum, and applying the scales."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from tightfit.formats.launch import call_loop, compile_loop
from tightfit.formats.scalars import (
    POINTEES,
    address_of,
    arithmetic_of,
    bits_of,
    float_of,
    load,
    pointer_to,
    stack_buffer,
    store,
)

_TILE = 1024  # elements, so that a tile stays in the fastest cache
_LANES = 16


@numba.njit(inline="always")
def _spread(buffer: Any, scales: Any, arguments: Any, first: int, count: int) -> None:
    """Writes the scale of each of `count` elements, from element `first` on, to `buffer`."""
    length, inner, size = arguments[3], arguments[4], arguments[5]
    row, offset = divmod(first, inner)
    outer, position = divmod(row, length)
    block, within = divmod(position, size)
    block += outer * -(-length // size)
    done = 0
    while done < count:
        if inner == 1:
            run = advance = min(size - within, length - position, count - done)
            scale = scales[block]
            for lane_start in range(done, done + run, _LANES):  # may overshoot, into the next run
                for lane in range(_LANES):
                    buffer[lane_start + lane] = scale
        else:
            run, advance = min(inner - offset, count - done), 1
            for index in range(run):
                buffer[done + index] = scales[block * inner + offset + index]
        done, offset, position, within = done + run, 0, position + advance, within + advance
        if position == length:
            block, position, within = block + 1, 0, 0
        elif within == size:
            block, within = block + 1, 0


@functools.cache
def scaling_loop(dtype: torch.dtype, out_dtype: torch.dtype) -> int:
    """Runs an element loop tile by tile, dividing values before it and multiplying them after.

    Its arguments are that loop, its table, the scales, and the three numbers of `Blocks`.
    """
    divides, multiplies = dtype.is_floating_point, out_dtype.is_floating_point
    real = arithmetic_of(dtype if divides else out_dtype)[0]
    width = np.dtype(real).itemsize
    largest = torch.finfo(out_dtype).max if multiplies else 0.0

    def scaled_loop(
        source: Any, target: Any, arguments: Any, seed: int, start: int, stop: int
    ) -> None:
        scales = pointer_to(arguments[2], real)
        tile, scale_of = stack_buffer(real), stack_buffer(real)
        for first in range(start, stop, _TILE):
            count = min(_TILE, stop - first)
            _spread(scale_of, scales, arguments, first, count)
            # Shifted, so that the element loop sees the true indices, on which its hash depends.
            reads = writes = address_of(tile) - first * width
            if divides:
                for index in range(count):
                    value = load(source, first + index)
                    quotient = value / scale_of[index]
                    trace = np.copysign(real(2.0**-126), value)
                    quotient = trace if (quotient == 0) & (value != 0) else quotient
                    tile[index] = real(np.nan) if abs(value) == real(np.inf) else quotient
            else:
                reads = address_of(source)
            if not multiplies:
                writes = address_of(target)
            call_loop(arguments[0], (reads, writes, arguments[1], seed), first, first + count)
            if multiplies:
                for index in range(count):
                    product = tile[index] * scale_of[index]
                    spilled = (abs(product) > real(largest)) & (abs(tile[index]) != real(np.inf))
                    store(
                        target,
                        first + index,
                        np.copysign(real(largest), product) if spilled else product,
                    )

    pointees = POINTEES[dtype], POINTEES[out_dtype], types.int64
    return compile_loop(scaled_loop, (dtype, out_dtype), *pointees)


@functools.cache
def maxima_loop(dtype: torch.dtype, regular_size: int) -> int:
    """Each thread takes the blocks that start among its elements. Maxima are compared as bits."""
    real, integer, _, infinity = arithmetic_of(dtype)

    def maxima_loop(source: Any, target: Any, blocks: Any, _: int, start: int, stop: int) -> None:
        def finite_bits(index: int) -> Any:
            bits = bits_of(abs(load(source, index)))
            return bits if bits < integer(infinity) else integer(0)

        if regular_size:
            for block in range(start // regular_size, stop // regular_size):
                most = integer(0)
                for index in range(regular_size):
                    most = max(most, finite_bits(block * regular_size + index))
                target[block] = float_of(most)
            return

        length, inner, size = blocks[0], blocks[1], blocks[2]
        per_row = -(-length // size)
        for outer in range(start // (length * inner), -(-stop // (length * inner))):
            for block in range(per_row):
                first, rows = (
                    (outer * length + block * size) * inner,
                    min(size, length - block * size),
                )
                if not start <= first < stop:
                    continue
                place = (outer * per_row + block) * inner
                if inner == 1:
                    most = integer(0)
                    for index in range(first, first + rows):
                        most = max(most, finite_bits(index))
                    target[place] = float_of(most)
                    continue
                for index in range(inner):
                    target[place + index] = real(0)
                for row_start in range(first, first + rows * inner, inner):
                    for index in range(inner):
                        most = max(bits_of(target[place + index]), finite_bits(row_start + index))
                        target[place + index] = float_of(most)

    pointees = POINTEES[dtype], numba.from_dtype(np.dtype(real)), types.int64
    return compile_loop(maxima_loop, (dtype, regular_size), *pointees)
