"""Posits and short tables on `Lanes`, with the bits of `formats/kernels/reference.py`.

`table_loops.py` looks each element up in memory, which a CPU's vectors are slow to do. Here a
posit is computed from a float's bits, and a short table is compared with value by value. All of it
saturates.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from tightfit.formats.kernels.cpu.lanes import FLOAT, Lanes
from tightfit.formats.kernels.reference import RANDOM_BITS
from tightfit.formats.tables import RESULTS, THRESHOLDS, Table, search_rows

_MOST_VALUES = 16  # of a short table; a longer one is quicker to look up
# Of a float32.
_MANTISSA_BITS, _BIAS, _SIGN_PLACE = 23, 127, 31
_ONE = _BIAS << _MANTISSA_BITS
_MOST_EXPONENT = 126  # up to which a gap between two values is a normal number


def is_supported(table: Table) -> bool:
    if _is_short(table):
        return len(table.values) > 1 and max(map(abs, table.values)) < 2.0**_MOST_EXPONENT
    exponent_bits = table.posit_exponent_bits
    return exponent_bits is not None and (table.bits - 1) << exponent_bits <= _MOST_EXPONENT


def _is_short(table: Table) -> bool:
    return len(table.values) <= _MOST_VALUES


def rounded(x: Lanes, table: Table, rounding: str, noise: Lanes) -> Lanes:
    uniform = noise.cast("sitofp", FLOAT) * 2.0**-RANDOM_BITS
    round_ = _round_to_short_table if _is_short(table) else _round_to_posit
    return round_(x, table, rounding, uniform).replaced(x.is_nan(), x)


def encoded(x: Lanes, table: Table) -> Lanes:
    """The codes of values of the table, as 32-bit integers. That of a NaN is 0."""
    if not _is_short(table):
        return _encode_posit(x, table).replaced(x.is_nan(), 0)
    codes = x.bits().like(0)
    for code, value in enumerate(table.values):
        codes = codes.replaced(x >= value, code)
    return codes


def decoded(codes: Lanes, table: Table) -> Lanes:
    if not _is_short(table):
        return _decode_posit(codes, table)
    values = codes.as_floats().like(math.nan)
    for code, value in enumerate(table.values):
        values = values.replaced(codes.equals(code), value)
    return values


def _round_to_short_table(x: Lanes, table: Table, rounding: str, uniform: Lanes) -> Lanes:
    values = table.values
    if rounding == "stochastic":
        x = x.at_least(values[0]).at_most(values[-1])
        below, above = x.like(values[0]), x.like(values[1])
        for value, next_value in itertools.pairwise(values[1:]):
            is_past = x >= value
            below, above = below.replaced(is_past, value), above.replaced(is_past, next_value)
        return below.replaced(x - below > uniform * (above - below), above)
    rows = search_rows(table, rounding, "saturate", torch.float32, False)
    result = x.like(values[0])
    for place in range(1, len(values)):  # place 0 stands for overflow
        is_past = x > float(rows[THRESHOLDS, place])
        result = result.replaced(is_past, float(rows[RESULTS, place + 1]))
    return result


class _PositParts(NamedTuple):
    """A float's exponent, without its bias, and mantissa: a posit's regime, and then its *tail*."""

    bits: Lanes
    regime: Lanes
    kept: Lanes  # how many of the tail's leading bits the posit has room for
    dropped: Lanes


def _tail_bits(table: Table) -> int:
    assert table.posit_exponent_bits is not None
    return _MANTISSA_BITS + table.posit_exponent_bits


def _least(table: Table) -> float:
    return 1 / table.values[-1]


def _parts_of(magnitude: Lanes, table: Table) -> _PositParts:
    bits = magnitude.at_least(_least(table)).at_most(table.values[-1]).bits() - _ONE
    regime = bits.signed_shift_right(_tail_bits(table))
    # After the sign come a run of this many bits and one more, and then a bit that ends the run.
    run = regime ^ regime.signed_shift_right(_SIGN_PLACE)
    kept = (run.like(table.bits - 3) - run).at_least(0)
    return _PositParts(bits, regime, kept, dropped=kept.like(_tail_bits(table)) - kept)


def _round_to_posit(x: Lanes, table: Table, rounding: str, uniform: Lanes) -> Lanes:
    magnitude = x.apply("fabs").at_most(table.values[-1])
    bits, regime, kept, dropped = _parts_of(magnitude, table)
    step = bits.like(1) << dropped
    all_dropped = step - 1

    def cut(whole: Lanes) -> Lanes:
        return ((whole & (all_dropped ^ -1)) + _ONE).as_floats()

    if rounding in ("nearest", "nearest_away"):  # nothing but zero becomes zero
        tie_goes_up = bits.like(1)
        if rounding == "nearest":  # if the lower code is odd; with no tail, it ends in the regime
            tie_goes_up = ((bits >> dropped) & 1).replaced(kept.equals(0), regime >> _SIGN_PLACE)
        result = cut(bits + (all_dropped >> 1) + tie_goes_up)
        return result.apply("copysign", x).replaced(x.equals(0), 0)

    is_tiny, is_negative = magnitude < _least(table), x < 0
    lower = cut(bits)
    higher = (lower.bits() + step).as_floats().replaced(is_tiny, _least(table))
    lower = lower.replaced(is_tiny, 0)
    result = lower
    if rounding == "stochastic":  # the noise decides whether to go toward plus infinity
        way = (magnitude - lower).replaced(is_negative, higher - magnitude)
        result = lower.replaced((way > uniform * (higher - lower)) ^ is_negative, higher)
    elif rounding != "truncate":
        is_outward = x > 0 if rounding == "up" else is_negative
        result = lower.replaced(is_outward & (magnitude > lower), higher)
    return result.apply("copysign", x) + 0.0  # -0 plus 0 is 0


def _encode_posit(x: Lanes, table: Table) -> Lanes:
    bits, regime, _, dropped = _parts_of(x.apply("fabs"), table)
    one = bits.like(1 << (table.bits - 2))  # its code
    of_large = (one << 1) - (one >> regime.at_least(0))
    of_small = one >> (bits.like(0) - regime).at_least(0)
    tail = (bits & ((1 << _tail_bits(table)) - 1)) >> dropped
    unsigned = (of_large.replaced(regime < 0, of_small) + tail).replaced(x.equals(0), 0)
    signed = unsigned.replaced(x < 0, unsigned.like(0) - unsigned)
    return signed + len(table.values) // 2


def _decode_posit(codes: Lanes, table: Table) -> Lanes:
    signed = codes - len(table.values) // 2
    unsigned = signed.replaced(signed < 0, signed.like(0) - signed)
    is_large = unsigned >= 1 << (table.bits - 2)
    run_of_zeros = unsigned.replaced(is_large, unsigned ^ ((1 << (table.bits - 1)) - 1))
    # The place of the bit that ends the run, from a float's exponent. It is -1 if there is none.
    end = ((run_of_zeros.cast("sitofp", FLOAT).bits() >> _MANTISSA_BITS) - _BIAS).at_least(-1)
    regime = (end - (table.bits - 2)).replaced(is_large, end.like(table.bits - 3) - end)
    kept = end.at_least(0)
    tail = (unsigned & ((kept.like(1) << kept) - 1)) << (kept.like(_tail_bits(table)) - kept)
    magnitude = ((regime << _tail_bits(table)) + tail + _ONE).as_floats()
    return magnitude.apply("copysign", signed.as_floats()).replaced(signed.equals(0), 0)
