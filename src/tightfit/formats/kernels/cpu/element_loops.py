"""The Numba loops that round, encode and decode. They are branch-free, so that they vectorise.

A loop is compiled for each element type and rounding. The format is a run-time table.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from tightfit.formats.kernels import constants as c
from tightfit.formats.kernels.cpu.launch import compile_loop
from tightfit.formats.kernels.cpu.scalars import (
    POINTEES,
    address_of,
    arithmetic_of,
    bit_and,
    bit_or,
    bits_of,
    float_of,
    load,
    pointer_to,
    shift_left,
    shift_right,
    store,
    uniform,
)

# A scaled loop finds each element's scale this many bytes after the start of its table.
SCALES_OFFSET = 256


@numba.njit(inline="always")
def multiplied(value: Any, scale: Any, largest: Any) -> Any:
    product = value * scale
    spilled = (abs(product) > largest) & np.isfinite(value)
    return np.copysign(largest, product) if spilled else product


@functools.cache
def rounding_loop(
    dtype: torch.dtype, out_dtype: torch.dtype | None, rounding: str, unusual: bool, scaled: bool
) -> int:
    """Writes values if `out_dtype` is a float, or else codes. With None it rounds in place."""
    real, integer, mantissa_bits, exponent_mask = arithmetic_of(dtype)
    dtype_largest = torch.finfo(dtype).max
    # Two pointers to one buffer would fail the compiler's overlap test and run unvectorised.
    in_place = out_dtype is None
    encodes = out_dtype is not None and not out_dtype.is_floating_point
    nearest, away = rounding == "nearest", rounding == "nearest_away"
    up, down, truncate = (rounding == r for r in ("up", "down", "truncate"))

    sees_tiny_values = unusual or not (nearest or away or truncate)

    def round_loop(source: Any, target: Any, table: Any, seed: int, start: int, stop: int) -> None:
        lowest = bits_of(real(table[c.MIN_NORMAL]))
        highest = integer(exponent_mask - (1 << mantissa_bits))
        to_step = integer(np.int64(table[c.MANTISSA_BITS]) << mantissa_bits)
        inverse_base = integer(highest + to_step)
        steps_per_binade, step_share = real(table[c.STEPS]), real(1 / table[c.STEPS])
        largest, negative_extra = real(table[c.LARGEST]), real(table[c.NEGATIVE_EXTRA])
        outward_result, inward_result = real(table[c.OUTWARD]), real(table[c.INWARD])
        zero, flush_below = real(table[c.ZERO]), real(table[c.FLUSH_BELOW])
        outward_code, inward_code = integer(table[c.OUTWARD_CODE]), integer(table[c.INWARD_CODE])
        nan_code, sign_code = integer(table[c.NAN_CODE]), integer(np.int64(table[c.SIGN_CODE]))
        extra_code, has_negative_zero = integer(table[c.NEGATIVE_EXTRA_CODE]), bits_of(zero) < 0
        code_shift = integer(mantissa_bits - table[c.MANTISSA_BITS])
        scales = pointer_to(address_of(table) + SCALES_OFFSET, real)
        # With no mantissa, it is the exponent that makes a code odd.
        odd_binade = integer(1 << mantissa_bits if table[c.MANTISSA_BITS] == 0 else 0)

        for index in range(start, stop):
            value = load(source, index)
            if scaled:
                quotient = value / scales[index - start]
                if sees_tiny_values:
                    vanished = (quotient == 0) & (value != 0)
                    quotient = np.copysign(real(2.0**-149), value) if vanished else quotient
                value = real(np.nan) if abs(value) == real(np.inf) else quotient
            magnitude, negative = abs(value), bits_of(value) < 0
            binade = min(max(integer(bits_of(value) & exponent_mask), lowest), highest)
            # Subtracting exponents divides. 2 / binade, unlike 1 / binade, is never subnormal.
            if unusual:
                per_binade = real(1) if magnitude < flush_below else steps_per_binade
                steps = magnitude * float_of(integer(exponent_mask - binade))
                steps *= per_binade * real(0.5)
            else:
                steps = magnitude * float_of(integer(inverse_base - binade))

            outward = True
            if nearest and unusual:
                odd = real(1) if integer(integer(binade - lowest) & odd_binade) else real(0)
                whole = np.rint(steps - odd) + odd
            elif nearest:
                whole = np.rint(steps)
            elif truncate:
                whole, outward = np.floor(steps), magnitude == real(np.inf)
            elif up or down:
                signed_steps = np.copysign(steps, value)
                whole = abs(np.ceil(signed_steps) if up else np.floor(signed_steps))
                # As integers, the bits of finite negative floats lie below those of all others.
                outward = bits_of(value if up else -value) >= bits_of(real(-np.inf))
                if unusual:  # with steps above 1, a tiny value may have vanished
                    whole = real(1) if outward & (steps == 0) & (magnitude > 0) else whole
            else:
                whole = np.floor(steps)
                if away:
                    whole = whole + real(1) if steps - whole >= real(0.5) else whole
                else:
                    whole = whole + real(1) if steps - whole > uniform(seed, index) else whole

            limit, overflowed = largest, outward_result if outward else inward_result
            if unusual:
                whole = whole * steps_per_binade if magnitude < flush_below else whole
                rounded = whole * step_share * float_of(binade)
                limit += negative_extra if negative else real(0)
                overflowed += negative_extra if negative else real(0)
            else:
                rounded = whole * float_of(integer(binade - to_step))

            if encodes:
                code = integer(shift_right(integer(binade - lowest), code_shift) + integer(whole))
                overflowed_code = outward_code if outward else inward_code
                if unusual:
                    extra = extra_code if negative else integer(0)
                    overflowed_code = integer(overflowed_code + extra)
                    negative &= has_negative_zero | (rounded != 0)
                code = overflowed_code if rounded > limit else code
                code = nan_code if value != value else code
                target[index] = bit_or(code, sign_code if negative else integer(0))
            else:
                result = np.copysign(overflowed if rounded > limit else rounded, value)
                if unusual:
                    result += zero
                if scaled:
                    result = multiplied(result, scales[index - start], real(dtype_largest))
                if in_place:
                    store(source, index, result)
                else:
                    store(target, index, result)

    pointees = POINTEES[dtype], POINTEES[out_dtype or dtype], types.float64
    return compile_loop(round_loop, (dtype, out_dtype, rounding, unusual, scaled), *pointees)


@functools.cache
def decoding_loop(
    code_dtype: torch.dtype, dtype: torch.dtype, reuses_sign_code: bool, scaled: bool
) -> int:
    dtype_largest = torch.finfo(dtype).max
    real, integer, mantissa_bits, _ = arithmetic_of(dtype)

    def decode_loop(source: Any, target: Any, table: Any, _: int, start: int, stop: int) -> None:
        lowest, step_share = bits_of(real(table[c.MIN_NORMAL])), real(1 / table[c.STEPS])
        shift, sign_code_value = integer(table[c.MANTISSA_BITS]), real(table[c.SIGN_CODE_VALUE])
        sign_code, max_code = integer(np.int64(table[c.SIGN_CODE])), integer(table[c.MAX_CODE])
        infinity_code = integer(table[c.INFINITY_CODE])
        scales = pointer_to(address_of(table) + SCALES_OFFSET, real)

        for index in range(start, stop):
            code = integer(source[index])
            unsigned = bit_and(code, integer(sign_code - 1))
            negative = bit_and(code, sign_code) != 0
            binade = max(integer(shift_right(unsigned, shift) - 1), integer(0))
            steps = np.int32(unsigned - shift_left(binade, shift))
            value = real(steps) * step_share * float_of(integer(lowest + (binade << mantissa_bits)))
            special = real(np.inf) if unsigned == infinity_code else real(np.nan)
            value = special if unsigned > max_code else value
            value = -value if negative else value
            if reuses_sign_code:
                value = sign_code_value if negative & (unsigned == 0) else value
            if scaled:
                value = multiplied(value, scales[index - start], real(dtype_largest))
            store(target, index, value)

    pointees = POINTEES[code_dtype], POINTEES[dtype], types.float64
    return compile_loop(decode_loop, (code_dtype, dtype, reuses_sign_code, scaled), *pointees)
