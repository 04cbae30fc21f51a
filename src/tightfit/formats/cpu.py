"""The CPU kernels: branch-free Numba loops that give the bits of `reference.py` at copy speed.

A loop is compiled per element type and rounding; the format is a run-time argument. Tensors must
be dense, and are walked in memory order.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.formats.format import Format
from tightfit.formats.launch import compile_loop, launch
from tightfit.formats.scalars import (
    POINTEES,
    bits_of,
    float_of,
    load,
    shift_left,
    shift_right,
    store,
    uniform,
)

# Places in the table of a format's constants. The last three have a code beside their value.
_MANTISSA_BITS, _MIN_NORMAL, _STEPS, _SIGN_CODE, _MAX_CODE, _INFINITY_CODE, _NAN_CODE = range(7)
_LARGEST, _OUTWARD, _OUTWARD_CODE, _INWARD, _INWARD_CODE = range(7, 12)


def round_values(
    x: Tensor, out: Tensor, format: Format, rounding: str, overflow: str, seed: int
) -> None:
    """Writes rounded values to `out`, which may be `x`; or their codes, if `out` holds integers."""
    loop = _rounding_loop(x.dtype, None if out is x else out.dtype, rounding, _is_extreme(format))
    _, constants = _constants(format, overflow, x.dtype)
    launch(loop, x.data_ptr(), out.data_ptr(), constants, seed, x.numel())


def decode(codes: Tensor, out: Tensor, format: Format) -> None:
    _, constants = _constants(format, "saturate", out.dtype)
    loop = _decoding_loop(codes.dtype, out.dtype)
    launch(loop, codes.data_ptr(), out.data_ptr(), constants, 0, out.numel())


@functools.cache
def _constants(format: Format, overflow: str, dtype: torch.dtype) -> tuple[object, int]:
    """The table and its address, which holds for as long as the cache keeps the table."""
    infinity_code, nan_code = format.infinity_code or 0, format.nan_code or 0
    table = [format.mantissa_bits, 2.0**format.min_exponent, 1 << format.mantissa_bits]
    table += [format.sign_code, format.max_code, infinity_code, nan_code, format.largest_in(dtype)]
    for value in format.overflow_results(overflow, dtype):
        special_code = nan_code if math.isnan(value) else infinity_code
        table += [value, format.code_below(value) if math.isfinite(value) else special_code]
    array = np.array(table, dtype=np.float64)
    return array, array.ctypes.data


def _is_extreme(format: Format) -> bool:
    """Whether the format needs the loops' extra care: it has no mantissa, or float32's range."""
    return format.mantissa_bits == 0 or format.min_exponent - format.mantissa_bits < -126


def _arithmetic(dtype: torch.dtype) -> tuple[Any, Any, int, int]:
    """The float and integer types to compute in, the float's mantissa bits, its exponent mask."""
    if dtype == torch.float64:
        return np.float64, np.int64, 52, 0x7FF << 52
    return np.float32, np.int32, 23, 0xFF << 23


@functools.cache
def _rounding_loop(
    dtype: torch.dtype, out_dtype: torch.dtype | None, rounding: str, extreme: bool
) -> int:
    real, integer, mantissa_bits, exponent_mask = _arithmetic(dtype)
    # Two pointers to one buffer would fail the compiler's overlap test and run unvectorised.
    in_place = out_dtype is None
    encodes = out_dtype is not None and not out_dtype.is_floating_point
    nearest, away, stochastic = (rounding == r for r in ("nearest", "nearest_away", "stochastic"))
    up, down = rounding == "up", rounding == "down"

    def round_loop(source: Any, target: Any, table: Any, seed: int, start: int, stop: int) -> None:
        lowest = bits_of(real(table[_MIN_NORMAL]))
        highest = integer(exponent_mask - (1 << mantissa_bits))
        half_steps, step_share = real(table[_STEPS] / 2), real(1 / table[_STEPS])
        largest = real(table[_LARGEST])
        outward_result, inward_result = real(table[_OUTWARD]), real(table[_INWARD])
        outward_code, inward_code = integer(table[_OUTWARD_CODE]), integer(table[_INWARD_CODE])
        nan_code, sign_code = integer(table[_NAN_CODE]), integer(np.int64(table[_SIGN_CODE]))
        code_shift = integer(mantissa_bits - table[_MANTISSA_BITS])
        to_step = integer(np.int64(table[_MANTISSA_BITS]) << mantissa_bits)
        inverse_base = integer(highest + to_step)
        # With no mantissa, it is the exponent that makes a code odd.
        odd_binade = integer(1 << mantissa_bits if table[_MANTISSA_BITS] == 0 else 0)

        for index in range(start, stop):
            value = load(source, index)
            magnitude, negative = abs(value), bits_of(value) < 0
            binade = min(max(integer(bits_of(value) & exponent_mask), lowest), highest)
            # Subtracting exponents divides. 2 / binade, unlike 1 / binade, is never subnormal.
            if extreme:
                steps = magnitude * float_of(integer(exponent_mask - binade)) * half_steps
            else:
                steps = magnitude * float_of(integer(inverse_base - binade))

            outward = True
            if nearest and extreme:
                odd = real(1) if integer(integer(binade - lowest) & odd_binade) else real(0)
                whole = np.rint(steps - odd) + odd
            elif nearest:
                whole = np.rint(steps)
            else:
                whole = np.floor(steps)
                if away:
                    next_step = steps - whole >= real(0.5)
                elif stochastic:
                    next_step = steps - whole > uniform(seed, index)
                else:
                    outward = (down & negative) | (up & (not negative))
                    vanished = (steps == 0) & (magnitude > 0)
                    next_step = outward & ((steps > whole) | vanished)
                whole += real(1) if next_step else real(0)
                outward |= magnitude == real(np.inf)
            if extreme:
                rounded = whole * step_share * float_of(binade)
            else:
                rounded = whole * float_of(integer(binade - to_step))

            if encodes:
                code = integer(shift_right(integer(binade - lowest), code_shift) + integer(whole))
                code = (outward_code if outward else inward_code) if rounded > largest else code
                code = nan_code if value != value else code
                target[index] = code | (sign_code if negative else integer(0))
            else:
                overflowed = outward_result if outward else inward_result
                result = np.copysign(overflowed if rounded > largest else rounded, value)
                if in_place:
                    store(source, index, result)
                else:
                    store(target, index, result)

    pointees = POINTEES[dtype], POINTEES[out_dtype or dtype], types.float64
    return compile_loop(round_loop, (dtype, out_dtype, rounding, extreme), *pointees)


@functools.cache
def _decoding_loop(code_dtype: torch.dtype, dtype: torch.dtype) -> int:
    real, integer, mantissa_bits, _ = _arithmetic(dtype)

    def decode_loop(source: Any, target: Any, table: Any, _: int, start: int, stop: int) -> None:
        lowest, step_share = bits_of(real(table[_MIN_NORMAL])), real(1 / table[_STEPS])
        shift = integer(table[_MANTISSA_BITS])
        sign_code, max_code = integer(np.int64(table[_SIGN_CODE])), integer(table[_MAX_CODE])
        infinity_code = integer(table[_INFINITY_CODE])

        for index in range(start, stop):
            code = integer(source[index])
            unsigned = integer(code & integer(sign_code - 1))
            binade = max(integer(shift_right(unsigned, shift) - 1), integer(0))
            steps = np.int32(unsigned - shift_left(binade, shift))
            value = real(steps) * step_share * float_of(integer(lowest + (binade << mantissa_bits)))
            special = real(np.inf) if unsigned == infinity_code else real(np.nan)
            value = special if unsigned > max_code else value
            store(target, index, -value if integer(code & sign_code) else value)

    pointees = POINTEES[code_dtype], POINTEES[dtype], types.float64
    return compile_loop(decode_loop, (code_dtype, dtype), *pointees)
