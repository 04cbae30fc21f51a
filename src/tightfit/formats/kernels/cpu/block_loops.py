"""The Numba loops for scaled formats: finding each block's maximum and scale, and applying it."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tightfit.formats.kernels.constants import TABLE_LENGTH
from tightfit.formats.kernels.cpu.element_loops import SCALES_OFFSET
from tightfit.formats.kernels.cpu.launch import call_loop, compile_loop
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    address_of,
    arithmetic_of,
    bits_of,
    float_of,
    load,
    pointer_to,
    stack_buffer,
    vector_at,
)

TILE = 1024  # elements, so that a tile stays in the fastest cache
_LANES = 16
VECTOR_SIZES = (16, 32, 64)  # of blocks that have loops of their own


# Numba vectorises only long loops, so these two short ones are written as vector instructions.


@intrinsic
def _fill_lanes(_: Any, buffer: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        buffer, index, value = values
        vector, lanes = ir.VectorType(value.type, _LANES), ir.VectorType(ir.IntType(32), _LANES)
        first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
        filled = builder.shuffle_vector(first, first, lanes(None))
        builder.store(filled, vector_at(builder, buffer, index, vector), align=1)

    return types.void(buffer, types.int64, buffer.dtype), generate


@intrinsic(prefer_literal=True)
def maximum_of(_: Any, integers: Any, index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_value_type(integers.dtype)
        vector = ir.VectorType(element, count.literal_value)
        name = f"llvm.vector.reduce.smax.v{vector.count}i{element.width}"
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(element, [vector]), name
        )
        address = vector_at(builder, values[0], values[1], vector)
        return builder.call(reduce, [builder.load(address, align=1)])

    return integers.dtype(integers, types.int64, count), generate


@numba.njit(inline="always")
def fill(buffer: Any, start: int, count: int, value: Any) -> None:
    """Writes whole vectors, and so may write past `count`."""
    for lane in range(0, count, _LANES):
        _fill_lanes(buffer, start + lane, value)


@numba.njit(inline="always")
def spread(buffer: Any, scales: Any, arguments: Any, first: int, count: int) -> None:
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
            fill(buffer, done, run, scales[block])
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
def scaling_loop(dtype: torch.dtype, regular_size: int) -> int:
    """Runs a scaled element loop tile by tile, with its table and each element's scale.

    Its arguments are that loop, its table, the scales, and the three numbers of `Blocks`.
    """
    real = arithmetic_of(dtype)[0]

    def scaled_loop(
        source: Any, target: Any, arguments: Any, seed: int, start: int, stop: int
    ) -> None:
        table, scales = stack_buffer(np.float64), pointer_to(arguments[2], real)
        for index in range(TABLE_LENGTH):
            table[index] = pointer_to(arguments[1], np.float64)[index]
        scale_of = pointer_to(address_of(table) + SCALES_OFFSET, real)
        pointers = address_of(source), address_of(target), address_of(table), seed
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            if regular_size:
                for block in range(count // regular_size):
                    scale = scales[first // regular_size + block]
                    fill(scale_of, block * regular_size, regular_size, scale)
            else:
                spread(scale_of, scales, arguments, first, count)
            call_loop(arguments[0], pointers, first, first + count)

    return compile_loop(scaled_loop, (dtype, regular_size), types.uint8, types.uint8, types.int64)


@functools.cache
def maxima_loop(dtype: torch.dtype, regular_size: int) -> int:
    """Each thread takes the blocks that start among its elements. Maxima are compared as bits."""
    real, integer, _, infinity = arithmetic_of(dtype)

    def maxima_loop(source: Any, target: Any, blocks: Any, _: int, start: int, stop: int) -> None:
        def magnitude_bits(index: int) -> Any:
            return bits_of(abs(load(source, index)))

        def finish(place: int, most: Any, first: int, count: int, step: int) -> None:
            if most < integer(infinity):
                target[place] = float_of(most)
            else:
                most = integer(0)
                for index in range(first, first + count * step, step):
                    bits = magnitude_bits(index)
                    most = max(most, bits) if bits < integer(infinity) else most
                target[place] = -float_of(most)

        if regular_size:
            tile = stack_buffer(integer)
            for first in range(start, stop, TILE):
                count = min(TILE, stop - first)
                for index in range(count):
                    tile[index] = magnitude_bits(first + index)
                place, highest = first // regular_size, integer(0)
                for block in range(count // regular_size):
                    most = maximum_of(tile, block * regular_size, regular_size)
                    target[place + block], highest = float_of(most), max(highest, most)
                if highest < integer(infinity):
                    continue
                for block in range(count // regular_size):
                    at = first + block * regular_size
                    finish(place + block, bits_of(target[place + block]), at, regular_size, 1)
            return

        length, inner, size = blocks[0], blocks[1], blocks[2]
        per_row = -(-length // size)
        for outer in range(start // (length * inner), -(-stop // (length * inner))):
            for block in range(per_row):
                first = (outer * length + block * size) * inner
                if not start <= first < stop:
                    continue
                place, rows = (outer * per_row + block) * inner, min(size, length - block * size)
                if inner == 1:
                    most = integer(0)
                    for index in range(first, first + rows):
                        most = max(most, magnitude_bits(index))
                    finish(place, most, first, rows, 1)
                    continue
                for index in range(inner):
                    target[place + index] = real(0)
                for row in range(first, first + rows * inner, inner):
                    for index in range(inner):
                        most = max(bits_of(target[place + index]), magnitude_bits(row + index))
                        target[place + index] = float_of(most)
                for index in range(inner):
                    most = bits_of(target[place + index])
                    finish(place + index, most, first + index, rows, inner)

    pointees = POINTEES[dtype], numba.from_dtype(np.dtype(real)), types.int64
    return compile_loop(maxima_loop, (dtype, regular_size), *pointees)


@numba.njit(inline="always")
def power_of_two(exponent: Any) -> Any:
    return float_of(np.int32(max(exponent << 23, 1 << 22)))


@functools.cache
def power_scales_loop(dtype: torch.dtype) -> int:
    """Its arguments are the address of the exponents, and the three numbers of `power_rule`."""
    _, integer, places, _ = arithmetic_of(dtype)

    def scales_loop(
        maxima: Any, scales: Any, arguments: Any, _: int, start: int, stop: int
    ) -> None:
        exponents = pointer_to(arguments[0], np.uint8)
        tiny, carry, offset = integer(arguments[1]), integer(arguments[2]), integer(arguments[3])
        for index in range(start, stop):
            bits = bits_of(abs(maxima[index]))
            carried = integer(0) if bits <= tiny else integer(bits + carry)
            exponent = min(max(integer((carried >> places) - offset), integer(0)), integer(254))
            exponents[index], scales[index] = exponent, power_of_two(exponent)

    return compile_loop(scales_loop, dtype, POINTEES[dtype], POINTEES[dtype], types.int64)


@functools.cache
def powers_of_two_loop(dtype: torch.dtype) -> int:
    def powers_loop(exponents: Any, scales: Any, _: Any, __: int, start: int, stop: int) -> None:
        for index in range(start, stop):
            scales[index] = power_of_two(exponents[index])

    return compile_loop(powers_loop, dtype, types.uint8, POINTEES[dtype], types.uint8)
