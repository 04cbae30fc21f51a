"""The usual float formats on `Lanes`, with the bits of `formats/kernels/reference.py`.

`element_loops.py` reads a format at run time, and passes over memory once for each rounding.
Here its numbers are constants, and the values stay in registers, which is several times as fast.
"""

from __future__ import annotations

import math

import torch
from llvmlite import ir

from tightfit.formats.format import POWER_RULES, Element, Format, ScaledFormat
from tightfit.formats.kernels.constants import (
    E4M3_LARGEST,
    E4M3_SMALLEST,
    LEAST_TENSOR_SCALE,
    has_usual_steps,
    power_rule,
)
from tightfit.formats.kernels.cpu import lane_tables
from tightfit.formats.kernels.cpu.lanes import FLOAT, HALF, INT, SHORT, Lanes, converts_halves
from tightfit.formats.kernels.reference import HASH_MULTIPLIERS, RANDOM_BITS
from tightfit.formats.names import parse_format
from tightfit.formats.tables import Table

# Of a float32.
_MANTISSA_BITS, _BIAS = 23, 127
_SIGN, _EXPONENT = 1 << 31, 0xFF << _MANTISSA_BITS
_LARGEST = torch.finfo(torch.float32).max
_LAST_SCALE_EXPONENT = 254
# Of a float16.
_HALF_EXPONENT_BITS, _HALF_MANTISSA_BITS, _HALF_LEAST_EXPONENT = 5, 10, -14
_HALF_SIGN, _HALF_INFINITY, _HALF_NAN = 0x8000, 0x7C00, 0x7E00


def is_supported(format: object) -> bool:
    if isinstance(format, Table):
        return lane_tables.is_supported(format)
    return isinstance(format, Format) and (has_usual_steps(format) or _is_a_short_float32(format))


def _is_a_short_float32(format: Format) -> bool:
    """Such as bfloat16. Its codes are the leading bits of a float32."""
    has_its_range = (format.exponent_bits, format.bias, format.specials) == (8, _BIAS, "ieee")
    return has_its_range and format.subnormals and format.mantissa_bits > 0


def _fits_a_half(format: Format) -> bool:
    """Whether its codes are float16s, but for a shift and a factor. A CPU can convert those."""
    has_its_specials = (format.exponent_bits, format.specials) == (_HALF_EXPONENT_BITS, "ieee")
    fits = format.exponent_bits < _HALF_EXPONENT_BITS or has_its_specials
    return fits and format.mantissa_bits <= _HALF_MANTISSA_BITS and converts_halves()


def random_bits(indices: Lanes, seed: ir.Value) -> Lanes:
    """The `RANDOM_BITS` bits behind the reference's `uniform`."""
    builder, (first, second, third) = indices.builder, HASH_MULTIPLIERS
    low, high = builder.trunc(seed, INT), builder.trunc(builder.lshr(seed, seed.type(32)), INT)
    bits: Lanes = indices * first + low
    bits = ((bits ^ (bits >> 16)) * second) ^ high
    bits = (bits ^ (bits >> 15)) * third
    return (bits ^ (bits >> 16)) >> (32 - RANDOM_BITS)


def rounded(x: Lanes, format: Element, rounding: str, overflow: str, noise: Lanes) -> Lanes:
    """`overflow` is "saturate", or "nonfinite" for a format that has an infinity."""
    if isinstance(format, Table):
        return lane_tables.rounded(x, format, rounding, noise)
    magnitude = x.apply("fabs")
    outward = None  # where a directed rounding leads away from zero
    if rounding in ("up", "down"):
        outward = x.bits() >= 0 if rounding == "up" else x.bits() < 0
    round_ = _by_dropping_bits if _is_a_short_float32(format) else _by_counting_steps

    largest = format.largest_in(torch.float32)
    if overflow == "saturate":
        most_negative = format.largest_in(torch.float32, negative=True)
        result = round_(magnitude.at_most(most_negative), format, rounding, outward, noise)
        result = result.apply("copysign", x)
        if most_negative > largest:  # as in two's complement
            result = result.at_most(largest)
        return result if format.has_negative_zero else result + 0.0  # -0 plus 0 is 0
    is_directed = rounding in ("truncate", "up", "down")
    if _is_a_short_float32(format) and not is_directed:
        # The carry passes the sign by, and turns an overflow into infinity by itself.
        return round_(x, format, rounding, None, noise)
    # Twice the largest still overflows, and keeps the steps in range.
    bounded = magnitude.at_most(2 * largest) if 2 * largest <= _LARGEST else magnitude
    result = round_(bounded, format, rounding, outward, noise)
    beyond = result.like(math.inf)
    if is_directed:
        beyond = magnitude.like(largest).replaced(magnitude.equals(math.inf), math.inf)
    if outward is not None:
        beyond = beyond.replaced(outward, math.inf)
    return result.replaced(result > largest, beyond).apply("copysign", x)


def _by_dropping_bits(
    x: Lanes, format: Format, rounding: str, outward: Lanes | None, noise: Lanes
) -> Lanes:
    """Adds what makes the dropped bits carry if the magnitude is to go up."""
    dropped = _MANTISSA_BITS - format.mantissa_bits
    if dropped == 0:
        return x
    bits, all_dropped, half = x.bits(), (1 << dropped) - 1, 1 << (dropped - 1)
    if rounding == "nearest":
        bits += ((bits >> dropped) & 1) + (half - 1)
    elif rounding == "nearest_away":
        bits += half
    elif rounding == "stochastic":
        bits += (noise >> (RANDOM_BITS - dropped)) ^ all_dropped
    elif outward is not None:
        bits = bits.replaced(outward, bits + all_dropped)
    return (bits & ~all_dropped).as_floats().replaced(x.is_nan(), x)


def _by_counting_steps(
    magnitude: Lanes, format: Format, rounding: str, outward: Lanes | None, noise: Lanes
) -> Lanes:
    """`magnitude` is at most twice the format's largest."""
    lowest, highest = (format.min_exponent + _BIAS) << _MANTISSA_BITS, 2 * _BIAS << _MANTISSA_BITS
    binade = (magnitude.bits() & _EXPONENT).at_least(lowest)
    dropped = _MANTISSA_BITS - format.mantissa_bits
    room = _LARGEST / format.largest_in(torch.float32)
    if rounding == "nearest" and dropped > 0 and room > 2.0 ** (dropped + 2):
        # The last bit of this power of two is worth one step, so the sum does the rounding.
        shifter = (binade + (dropped << _MANTISSA_BITS)).as_floats()
        return (magnitude + shifter) - shifter
    if room < 4:  # an infinity may have come through
        binade = binade.at_most(highest)
    step = binade - (format.mantissa_bits << _MANTISSA_BITS)
    steps = magnitude * (step.like(highest) - step).as_floats()  # subtracting exponents divides
    whole = steps.apply("rint" if rounding == "nearest" else "floor")
    if rounding == "nearest_away":
        whole = whole.replaced(steps - whole >= 0.5, whole + 1)
    elif rounding == "stochastic":
        uniform = noise.cast("sitofp", FLOAT) * 2.0**-RANDOM_BITS
        whole = whole.replaced(steps - whole > uniform, whole + 1)
    elif outward is not None:
        whole = whole.replaced(outward, steps.apply("ceil"))
    return whole * step.as_floats()


def encoded(x: Lanes, format: Element) -> Lanes:
    """The codes of values of the format, as 32-bit integers."""
    if isinstance(format, Table):
        return lane_tables.encoded(x, format)
    dropped = _MANTISSA_BITS - format.mantissa_bits
    if _is_a_short_float32(format):
        return (x.bits() >> dropped).replaced(x.is_nan(), format.nan_code)
    if _fits_a_half(format):
        return _encoded_as_halves(x, format)
    magnitude = x.apply("fabs")
    codes = (magnitude.bits() - _rebias(format)) >> dropped
    is_subnormal = magnitude < 2.0**format.min_exponent
    codes = codes.replaced(is_subnormal, (magnitude * (1 / format.value_of(1))).cast("fptosi", INT))
    if format.infinity_code is not None:
        codes = codes.at_most(format.infinity_code)
    codes = codes.replaced(x.is_nan(), format.nan_code or 0)
    return codes | ((x.bits() & _SIGN) >> (32 - format.bits))


def _encoded_as_halves(x: Lanes, format: Format) -> Lanes:
    halves = (x * (1 / _times_a_half(format))).cast("fptrunc", HALF).cast("bitcast", SHORT)
    magnitude = halves & ~_HALF_SIGN
    codes = magnitude >> (_HALF_MANTISSA_BITS - format.mantissa_bits)
    if format.infinity_code is not None:
        codes = codes.at_most(format.infinity_code)
    codes = codes.replaced(magnitude > _HALF_INFINITY, format.nan_code or 0)
    return (codes | ((halves & _HALF_SIGN) >> (16 - format.bits))).cast("zext", INT)


def decoded(codes: Lanes, format: Element) -> Lanes:
    if isinstance(format, Table):
        return lane_tables.decoded(codes, format)
    if _is_a_short_float32(format):
        return (codes << (_MANTISSA_BITS - format.mantissa_bits)).as_floats()
    values = (_decoded_as_halves if _fits_a_half(format) else _decoded_by_parts)(codes, format)
    if format.has_negative_zero:
        return values
    return values.replaced(codes.equals(format.sign_code), format.sign_code_value)


def _decoded_by_parts(codes: Lanes, format: Format) -> Lanes:
    unsigned = codes & (format.sign_code - 1)
    values = ((unsigned << (_MANTISSA_BITS - format.mantissa_bits)) + _rebias(format)).as_floats()
    is_subnormal = unsigned < 1 << format.mantissa_bits
    values = values.replaced(is_subnormal, unsigned.cast("sitofp", FLOAT) * format.value_of(1))
    values = values.replaced(unsigned > format.max_code, math.nan)
    if format.infinity_code is not None:
        values = values.replaced(unsigned.equals(format.infinity_code), math.inf)
    return values.apply("copysign", (codes << (32 - format.bits)).as_floats())


def _decoded_as_halves(codes: Lanes, format: Format) -> Lanes:
    codes = codes.cast("trunc", SHORT)
    unsigned = codes & (format.sign_code - 1)
    halves = unsigned << (_HALF_MANTISSA_BITS - format.mantissa_bits)
    if format.exponent_bits < _HALF_EXPONENT_BITS:
        halves = halves.replaced(unsigned > format.max_code, _HALF_NAN)
        if format.infinity_code is not None:
            halves = halves.replaced(unsigned.equals(format.infinity_code), _HALF_INFINITY)
    halves |= (codes << (16 - format.bits)) & _HALF_SIGN
    return halves.cast("bitcast", HALF).cast("fpext", FLOAT) * _times_a_half(format)


def _times_a_half(format: Format) -> float:
    """The value of a code, over that of the float16 with its exponent and mantissa."""
    return format.value_of(1) / 2.0 ** (_HALF_LEAST_EXPONENT - format.mantissa_bits)


def _rebias(format: Format) -> int:
    return (_BIAS - format.bias) << _MANTISSA_BITS


def finite_maxima(x: Lanes, block: int) -> Lanes:
    """The bits of each block's largest finite magnitude, or 0. They compare as floats do."""
    lift = 1 << _MANTISSA_BITS  # carries an infinity or a NaN into the sign, where it loses
    return (x.apply("fabs").bits() + lift).block_maxima(block).at_least(lift) - lift


def stored_scales(maxima: Lanes, format: ScaledFormat) -> Lanes:
    """From the bits of the maxima: the exponents of powers of two, or else floats."""
    if format.rule not in POWER_RULES:
        return (maxima.as_floats() * (1 / format.element.full_scale)).at_least(2.0**-149)
    tiny, carry, offset = power_rule(format, torch.float32)
    carried = maxima.like(0).replaced(maxima > tiny, maxima + carry)
    return ((carried >> _MANTISSA_BITS) - offset).at_least(0).at_most(_LAST_SCALE_EXPONENT)


def scale_values(stored: Lanes, format: ScaledFormat) -> Lanes:
    if format.rule not in POWER_RULES:
        return stored
    return (stored << _MANTISSA_BITS).at_least(1 << (_MANTISSA_BITS - 1)).as_floats()


def two_level_scales(maxima: Lanes, maximum: Lanes, format: ScaledFormat) -> tuple[Lanes, Lanes]:
    """From the bits of the blocks' maxima and the tensor's: their scales in E4M3, and its own."""
    largest = format.element.full_scale
    overall = (maximum.as_floats() * (1 / (largest * E4M3_LARGEST))).at_least(LEAST_TENSOR_SCALE)
    relative = maxima.as_floats() * (1 / largest) / overall.spread_to(len(maxima))
    relative, no_noise = relative.at_least(E4M3_SMALLEST), maxima.like(0)
    return rounded(relative, parse_format("e4m3").element, "nearest", "saturate", no_noise), overall


def divided(x: Lanes, scales: Lanes, format: ScaledFormat, rounding: str) -> Lanes:
    """By one scale for each block. An infinity becomes NaN."""
    magnitude = x.apply("fabs")
    if format.rule in POWER_RULES:  # whose reciprocals are exact
        quotient = magnitude * (scales.like(1) / scales).spread_to(len(x))
    else:
        quotient = magnitude / scales.spread_to(len(x))
    element = format.element
    # Only 0 may become 0, unless the least float would be rounded to 0 anyway.
    if rounding != "nearest" or isinstance(element, Table) or not has_usual_steps(element):
        quotient = quotient.at_least(magnitude.at_most(2.0**-149))
    return quotient.replaced(magnitude.equals(math.inf), math.nan).apply("copysign", x)


def multiplied(x: Lanes, scales: Lanes) -> Lanes:
    return (x * scales).at_most(_LARGEST).at_least(-_LARGEST)
