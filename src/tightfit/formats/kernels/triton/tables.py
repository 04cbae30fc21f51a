"""The Triton kernels for formats that are a table. They search by `table_index.py`."""

import triton
import triton.language as tl

from tightfit.formats import tables
from tightfit.formats.kernels.triton.common import INFINITY, indices, load_floats, store_floats
from tightfit.formats.kernels.triton.rounding import multiplied, scale_of, uniform

_RESULTS, _VALUES = tl.constexpr(tables.RESULTS), tl.constexpr(tables.VALUES)
_INDEX_NUMBERS = ["shift", "least", "side", "places"]


@triton.jit(do_not_specialize=["length", "inner", "seed_low", "seed_high", *_INDEX_NUMBERS])
def search_kernel(
    out: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    starts: tl.tensor,
    shift: tl.tensor,
    least: tl.tensor,
    side: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    REAL: tl.constexpr,
    INTEGER: tl.constexpr,
    BLOCKS: tl.constexpr,
    SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    ENCODES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index = indices(TILE, INDEX)
    inside = index < count
    value = load_floats(source + index, inside)
    if BLOCKS != "none":
        scale = tl.broadcast_to(
            scale_of(index, inside, scales, length, inner, BLOCKS, SIZE), [TILE]
        )
        # For float32, `/` is approximate.
        quotient = tl.div_rn(value, scale) if REAL.fp_mantissa_width == 23 else value / scale
        tiny = tl.full([TILE], 2.0**-149, REAL)
        vanished = (quotient == 0) & (value != 0)
        quotient = tl.where(vanished, tl.where(value < 0, -tiny, tiny), quotient)
        value = tl.where(tl.abs(value) == INFINITY, float("nan"), quotient)

    steps = (tl.abs(value).to(INTEGER, bitcast=True) >> shift) - least
    steps = tl.minimum(tl.maximum(steps, 0), side - 1).to(tl.int32)
    cell = tl.where(value < 0, side - 1 - steps, side + steps)
    place = tl.load(starts + tl.where(value == value, cell, 0)).to(tl.int32) & 0xFFFF

    for level in tl.static_range(DEPTH):
        probe = tl.minimum(place + ((1 << (DEPTH - 1 - level)) - 1), places - 1)
        place = tl.where(value > tl.load(rows + probe), probe + 1, place)
    if STOCHASTIC:
        below = tl.load(rows + _VALUES * places + place)
        gap = tl.load(rows + _VALUES * places + place + 1) - below
        place += (value - below > uniform(index, seed_low, seed_high) * gap).to(tl.int32)
    result = tl.load(rows + _RESULTS * places + place)

    if ENCODES:
        tl.store(out + index, result.to(tl.int32).to(out.dtype.element_ty), inside)
    else:
        result = tl.where(value != value, value, result)
        if BLOCKS != "none":
            result = multiplied(result, scale, LARGEST)
        store_floats(out + index, result, inside)


@triton.jit(do_not_specialize=["length", "inner"])
def lookup_kernel(
    out: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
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
    value = tl.load(values + (tl.load(source + index, inside, other=0).to(tl.int32) & 0xFFFF))
    if BLOCKS != "none":
        scale = scale_of(index, inside, scales, length, inner, BLOCKS, SIZE)
        value = multiplied(value, scale, LARGEST)
    store_floats(out + index, value, inside)
