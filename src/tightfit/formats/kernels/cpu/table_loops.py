"""The Numba loops for formats that are a table. `table_index.py` says how they find a place."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from tightfit.formats.kernels.constants import TABLE_LENGTH
from tightfit.formats.kernels.cpu.element_loops import SCALES_OFFSET, multiplied
from tightfit.formats.kernels.cpu.launch import compile_loop
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    address_of,
    arithmetic_of,
    bits_of,
    choose,
    copy_vector,
    load,
    mask_of_64,
    pointer_to,
    shift_right,
    stack_buffer,
    store,
    uniform,
    wrapping_sum,
)
from tightfit.formats.kernels.table_index import MAX_START, PLACES_PAST_MAX_START, index_of
from tightfit.formats.tables import THRESHOLDS, Table, search_rows

_TILE = 256  # elements; their buffers leave most of the fastest cache to the table
_WINDOW = 4  # floats
_WINDOWS, _STARTS, _THRESHOLDS, _DEPTH, _SHIFT, _LEAST, _SIDE = range(7)
_LAST_PLACE, _FIRST_RESULT, _LAST_RESULT = range(7, 10)


@functools.cache
def rounding_table(
    table: Table, rounding: str, overflow: str, dtype: torch.dtype, encodes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A rounding loop's `table`, and the windows that it points to. The cache keeps both alive.

    A *window* has all that is needed to round an element at one place or the next:

    - the result, the threshold, and both again for the next place; or
    - for stochastic rounding, the values at the place and at the next two, and the place.
    """
    rows = search_rows(table, rounding, overflow, dtype, encodes)
    grid, starts, depth = index_of(table, rounding, overflow, dtype, encodes)
    thresholds, results, values = np.pad(rows, ((0, 0), (0, 2)), constant_values=np.inf)
    if rounding == "stochastic":
        places = np.arange(rows.shape[1], dtype=rows.dtype)
        windows = np.stack([values[:-2], values[1:-1], values[2:], places], axis=1)
    else:
        windows = np.stack([results, thresholds], axis=1)
    last_place = int((thresholds < np.inf).sum())
    numbers = np.zeros(TABLE_LENGTH)
    numbers[:_DEPTH] = windows.ctypes.data, starts.ctypes.data, rows[THRESHOLDS].ctypes.data
    numbers[_DEPTH : _LAST_RESULT + 1] = depth, *grid, last_place, results[0], results[last_place]
    return numbers, windows


@functools.cache
def rounding_loop(
    dtype: torch.dtype, out_dtype: torch.dtype | None, stochastic: bool, scaled: bool
) -> int:
    """Writes values if `out_dtype` is a float, or else codes. With None it rounds in place.

    A CPU's vectors are slow to gather. So one short scalar loop copies each element's window, and
    the loops before and after it vectorise. An element of a crowded cell may lie past its window,
    and is then rounded again.
    """
    real, integer, _, _ = arithmetic_of(dtype)
    dtype_largest, in_place = torch.finfo(dtype).max, out_dtype is None
    encodes = out_dtype is not None and not out_dtype.is_floating_point
    stride = _WINDOW if stochastic else _WINDOW // 2

    def table_loop(source: Any, target: Any, table: Any, seed: int, start: int, stop: int) -> None:
        windows = pointer_to(np.int64(table[_WINDOWS]), real)
        starts = pointer_to(np.int64(table[_STARTS]), np.uint16)
        thresholds = pointer_to(np.int64(table[_THRESHOLDS]), real)
        shift, least, side = integer(table[_SHIFT]), integer(table[_LEAST]), integer(table[_SIDE])
        is_crowded, last_place = table[_DEPTH] > 1, real(table[_LAST_PLACE])
        first_result, last_result = real(table[_FIRST_RESULT]), real(table[_LAST_RESULT])
        scales = pointer_to(address_of(table) + SCALES_OFFSET, real)
        values, cells, copied = stack_buffer(real), stack_buffer(np.uint32), stack_buffer(real)
        is_past_window = stack_buffer(np.uint8)
        for index in range(_TILE):  # a short tile's mask reads past its end
            is_past_window[index] = 0

        def find_cell(first: int, index: int) -> None:
            value = load(source, first + index)
            if scaled:
                quotient = value / scales[first - start + index]
                vanished = (quotient == 0) & (value != 0)
                quotient = np.copysign(real(2.0**-149), value) if vanished else quotient
                value = real(np.nan) if abs(value) == real(np.inf) else quotient
            steps = wrapping_sum(shift_right(bits_of(abs(value)), shift), -least)
            steps = min(max(steps, integer(0)), integer(side - 1))
            cell = integer(side - 1 - steps) if value < 0 else integer(side + steps)
            values[index], cells[index] = value, cell if value == value else integer(0)

        def round_in_window(first: int, index: int) -> None:
            value, at = values[index], _WINDOW * index
            window = copied[at], copied[at + 1], copied[at + 2], copied[at + 3]
            if stochastic:
                lowest, middle, highest, place = window
                is_past_window[index] = value >= highest
                is_higher = value >= middle
                below = choose(is_higher, middle, lowest)
                above = choose(is_higher, highest, middle)
                goes_up = value - below > uniform(seed, first + index) * (above - below)
                place += real(is_higher) + real(goes_up)
                result = above if goes_up else below
                result = first_result + place - real(1) if encodes else result
                result = first_result if place == 0 else result
                result = last_result if place >= last_place else result
            else:
                lower, threshold, higher, next_threshold = window
                is_past_window[index] = value > next_threshold
                result = choose(value > threshold, higher, lower)

            if encodes:
                target[first + index] = np.int32(result)
            else:
                result = choose(value != value, value, result)
                if scaled:
                    result = multiplied(result, scales[first - start + index], real(dtype_largest))
                if in_place:
                    store(source, first + index, result)
                else:
                    store(target, first + index, result)

        for first in range(start, stop, _TILE):
            count = min(_TILE, stop - first)
            for index in range(count):
                find_cell(first, index)
            for index in range(count):
                found = stride * starts[cells[index]]
                copy_vector(copied, _WINDOW * index, windows, found, _WINDOW)
            for index in range(count):
                round_in_window(first, index)

            if not is_crowded:
                continue
            # By the set bits of a mask, since a branch for each element is often mispredicted.
            for group in range(0, count, 64):
                strays = mask_of_64(is_past_window, group)
                strays &= (1 << (count - group)) - 1 if count - group < 64 else -1
                while strays:
                    index = group + trailing_zeros(strays)
                    found = stride * _place_in(thresholds, starts, cells[index], values[index])
                    copy_vector(copied, _WINDOW * index, windows, found, _WINDOW)
                    round_in_window(first, index)
                    strays &= strays - 1

    pointees = POINTEES[dtype], POINTEES[out_dtype or dtype], types.float64
    return compile_loop(table_loop, (dtype, out_dtype, stochastic, scaled), *pointees)


@numba.njit(inline="always")
def _place_in(thresholds: Any, starts: Any, cell: int, value: Any) -> int:
    """Bisects a crowded cell."""
    low, high = np.int64(starts[cell]), np.int64(starts[cell + 1])
    high += PLACES_PAST_MAX_START if high == MAX_START else 0
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if value > thresholds[middle] else (low, middle)
    return int(low)


@functools.cache
def decoding_loop(code_dtype: torch.dtype, dtype: torch.dtype, scaled: bool) -> int:
    real, dtype_largest = arithmetic_of(dtype)[0], torch.finfo(dtype).max

    def lookup_loop(source: Any, target: Any, table: Any, _: int, start: int, stop: int) -> None:
        values = pointer_to(np.int64(table[0]), real)
        scales = pointer_to(address_of(table) + SCALES_OFFSET, real)
        for index in range(start, stop):
            value = values[source[index] & 0xFFFF]
            if scaled:
                value = multiplied(value, scales[index - start], real(dtype_largest))
            store(target, index, value)

    pointees = POINTEES[code_dtype], POINTEES[dtype], types.float64
    return compile_loop(lookup_loop, (code_dtype, dtype, scaled), *pointees)
