"""The Triton kernels that round, encode and decode. Each program takes one tile of elements."""

import triton
import triton.language as tl

from tightfit.formats.kernels import constants as c
from tightfit.formats.kernels.reference import HASH_MULTIPLIERS, RANDOM_BITS
from tightfit.formats.kernels.triton.common import (
    INFINITY,
    indices,
    load_floats,
    store_floats,
    with_sign,
)

# A kernel may read only globals that are marked as constants.
_FIRST, _SECOND, _THIRD = map(tl.constexpr, HASH_MULTIPLIERS)
_RANDOM_BITS = tl.constexpr(RANDOM_BITS)


@triton.jit
def _real(table: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    return tl.load(table + 2 * PLACE).to(tl.float32, bitcast=True).to(REAL)


@triton.jit
def _whole(table: tl.tensor, PLACE: tl.constexpr, INTEGER: tl.constexpr) -> tl.tensor:
    return tl.load(table + 2 * PLACE + 1).to(INTEGER)


@triton.jit
def _one_step(table: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """2^-mantissa_bits, built from its bits because a division is slow or else approximate."""
    exponent = 127 - _whole(table, c.MANTISSA_BITS, tl.int32)
    return (exponent << 23).to(tl.float32, bitcast=True).to(REAL)


@triton.jit
def scale_of(
    index: tl.tensor,
    inside: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    BLOCKS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A GPU divides in software, so the usual cases divide by a constant or not at all."""
    if BLOCKS == "whole":
        scale = tl.load(scales)
    elif BLOCKS == "regular":
        scale = tl.load(scales + index // SIZE, inside, other=1)
    else:
        row = index // inner
        outer = row // length
        block = outer * ((length - 1) // SIZE + 1) + (row - outer * length) // SIZE
        scale = tl.load(scales + (block * inner + (index - row * inner)), inside, other=1)
    return scale


@triton.jit
def multiplied(value: tl.tensor, scale: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    product, largest = value * scale, tl.full(value.shape, LARGEST, value.dtype)
    spilled = (tl.abs(product) > largest) & (tl.abs(value) != INFINITY)
    return tl.where(spilled, tl.where(value < 0, -largest, largest), product)


@triton.jit
def uniform(index: tl.tensor, seed_low: tl.tensor, seed_high: tl.tensor) -> tl.tensor:
    bits = index.to(tl.uint32) * _FIRST + seed_low.to(tl.uint32)
    bits = ((bits ^ (bits >> 16)) * _SECOND) ^ seed_high.to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * _THIRD
    return ((bits ^ (bits >> 16)) >> (32 - _RANDOM_BITS)).to(tl.float32) * 2.0**-_RANDOM_BITS


@triton.jit
def rounded_at(
    magnitude: tl.tensor,
    negative: tl.tensor,
    index: tl.tensor,
    table: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    REAL: tl.constexpr,
    INTEGER: tl.constexpr,
    ROUNDING: tl.constexpr,
    ENCODES: tl.constexpr,
) -> tl.tensor:
    """The rounded values of the elements at `index`, or their codes."""
    PLACES: tl.constexpr = REAL.fp_mantissa_width
    EXPONENT: tl.constexpr = (2 * REAL.exponent_bias + 1) << PLACES
    lowest = _real(table, c.MIN_NORMAL, REAL).to(INTEGER, bitcast=True)
    binade = tl.maximum(magnitude.to(INTEGER, bitcast=True) & EXPONENT, lowest)
    binade = tl.minimum(binade, EXPONENT - (1 << PLACES))
    steps_per_binade = _real(table, c.STEPS, REAL)
    flushed = magnitude < _real(table, c.FLUSH_BELOW, REAL)
    steps = magnitude * (EXPONENT - binade).to(REAL, bitcast=True)
    steps *= tl.where(flushed, 1.0, steps_per_binade) * 0.5
    whole = tl.floor(steps)
    first_code = (binade - lowest) >> (PLACES - _whole(table, c.MANTISSA_BITS, INTEGER))

    outward = index >= 0
    if ROUNDING == "nearest":
        is_odd = ((first_code + whole.to(INTEGER)) & 1) == 1
        next_step = (steps - whole > 0.5) | ((steps - whole == 0.5) & is_odd)
    elif ROUNDING == "nearest_away":
        next_step = steps - whole >= 0.5
    elif ROUNDING == "stochastic":
        next_step = steps - whole > uniform(index, seed_low, seed_high)
    else:
        if ROUNDING == "truncate":
            outward = index < 0
        else:
            outward = negative if ROUNDING == "down" else ~negative
        next_step = outward & ((steps > whole) | ((steps == 0) & (magnitude > 0)))
        outward |= magnitude == INFINITY
    whole = (whole + next_step.to(REAL)) * tl.where(flushed, steps_per_binade, 1.0)
    rounded = whole * _one_step(table, REAL) * binade.to(REAL, bitcast=True)

    extra = tl.where(negative, _real(table, c.NEGATIVE_EXTRA, REAL), 0.0)
    overflowed = rounded > _real(table, c.LARGEST, REAL) + extra
    has_negative_zero = _real(table, c.ZERO, tl.float32).to(tl.int32, bitcast=True) < 0
    negative &= has_negative_zero | (rounded != 0)
    if ENCODES:
        last = tl.where(
            outward, _whole(table, c.OUTWARD_CODE, INTEGER), _whole(table, c.INWARD_CODE, INTEGER)
        )
        last += tl.where(negative, _whole(table, c.NEGATIVE_EXTRA_CODE, INTEGER), 0)
        code = tl.where(overflowed, last, first_code + whole.to(INTEGER))
        code = tl.where(magnitude != magnitude, _whole(table, c.NAN_CODE, INTEGER), code)
        code |= tl.where(negative, _whole(table, c.SIGN_CODE, INTEGER), 0)
        result = code
    else:
        beyond = tl.where(outward, _real(table, c.OUTWARD, REAL), _real(table, c.INWARD, REAL))
        result = with_sign(tl.where(overflowed, beyond + extra, rounded), negative, INTEGER)
    return result


@triton.jit
def decoded(
    code: tl.tensor, table: tl.tensor, REAL: tl.constexpr, INTEGER: tl.constexpr
) -> tl.tensor:
    sign_code, shift = _whole(table, c.SIGN_CODE, tl.int32), _whole(table, c.MANTISSA_BITS, INTEGER)
    unsigned, negative = (code & (sign_code - 1)).to(INTEGER), (code & sign_code) != 0
    binade = tl.maximum((unsigned >> shift) - 1, 0)
    lowest = _real(table, c.MIN_NORMAL, REAL).to(INTEGER, bitcast=True)
    value = (unsigned - (binade << shift)).to(REAL) * _one_step(table, REAL)
    value *= (lowest + (binade << REAL.fp_mantissa_width)).to(REAL, bitcast=True)
    special = tl.where(unsigned == _whole(table, c.INFINITY_CODE, INTEGER), INFINITY, float("nan"))
    value = tl.where(unsigned > _whole(table, c.MAX_CODE, INTEGER), special, value)
    value = with_sign(value, negative, INTEGER)
    return tl.where(negative & (unsigned == 0), _real(table, c.SIGN_CODE_VALUE, REAL), value)


@triton.jit(do_not_specialize=["length", "inner", "seed_low", "seed_high"])
def round_kernel(
    out: tl.tensor,
    source: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    REAL: tl.constexpr,
    INTEGER: tl.constexpr,
    BLOCKS: tl.constexpr,
    SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    ROUNDING: tl.constexpr,
    ENCODES: tl.constexpr,
) -> None:
    PLACES: tl.constexpr = REAL.fp_mantissa_width
    index = indices(TILE, INDEX)
    inside = index < count
    value = load_floats(source + index, inside)
    negative = value.to(INTEGER, bitcast=True) < 0
    magnitude = tl.abs(value)
    if BLOCKS != "none":
        scale = scale_of(index, inside, scales, length, inner, BLOCKS, SIZE)
        scale = tl.broadcast_to(scale, [TILE])
        # For float32, `/` is approximate.
        quotient = tl.div_rn(magnitude, scale) if PLACES == 23 else magnitude / scale
        quotient = tl.where(
            (quotient == 0) & (magnitude != 0), tl.full([TILE], 2.0**-149, REAL), quotient
        )
        magnitude = tl.where(magnitude == INFINITY, float("nan"), quotient)

    result = rounded_at(
        magnitude, negative, index, table, seed_low, seed_high, REAL, INTEGER, ROUNDING, ENCODES
    )
    if ENCODES:
        tl.store(out + index, result.to(out.dtype.element_ty), inside)
    else:
        if BLOCKS != "none":
            result = multiplied(result, scale, LARGEST)
        store_floats(out + index, result, inside)


@triton.jit(do_not_specialize=["length", "inner"])
def decode_kernel(
    out: tl.tensor,
    source: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    REAL: tl.constexpr,
    INTEGER: tl.constexpr,
    BLOCKS: tl.constexpr,
    SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    index = indices(TILE, INDEX)
    inside = index < count
    code = tl.load(source + index, inside, other=0).to(tl.int32)
    value = decoded(code, table, REAL, INTEGER)
    if BLOCKS != "none":
        scale = scale_of(index, inside, scales, length, inner, BLOCKS, SIZE)
        value = multiplied(value, scale, LARGEST)
    store_floats(out + index, value, inside)
