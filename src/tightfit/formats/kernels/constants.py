"""A format as a few numbers, which is how the Numba and Triton kernels take one."""

from __future__ import annotations

import functools
import math

import torch

from tightfit.formats.format import Format, ScaledFormat

MANTISSA_BITS, MIN_NORMAL, STEPS, SIGN_CODE, MAX_CODE, INFINITY_CODE, NAN_CODE = range(7)
LARGEST, OUTWARD, OUTWARD_CODE, INWARD, INWARD_CODE = range(7, 12)
NEGATIVE_EXTRA, NEGATIVE_EXTRA_CODE, ZERO, SIGN_CODE_VALUE, FLUSH_BELOW = range(12, 17)
TABLE_LENGTH = 17

# Of the "two_level" rule, whose blocks' scales are E4M3.
E4M3_LARGEST, E4M3_SMALLEST = 448.0, 2.0**-9
LEAST_TENSOR_SCALE = 2.0**-126 / E4M3_SMALLEST


def has_usual_steps(format: Format) -> bool:
    """Whether one exact product takes a value to its count of steps, whose parity is its code's."""
    least_step = format.min_exponent - format.mantissa_bits
    return -126 <= least_step <= 0 and format.subnormals and format.mantissa_bits > 0


def table_of(format: Format, overflow: str, dtype: torch.dtype) -> list[float]:
    infinity_code, nan_code = format.infinity_code or 0, format.nan_code or 0
    min_normal, largest = 2.0**format.min_exponent, format.largest_in(dtype)
    table = [format.mantissa_bits, min_normal, 1 << format.mantissa_bits]
    table += [format.sign_code, format.max_code, infinity_code, nan_code, largest]
    for value in format.overflow_results(overflow, dtype):
        special_code = nan_code if math.isnan(value) else infinity_code
        table += [value, format.code_below(value) if math.isfinite(value) else special_code]
    most_negative = format.largest_in(dtype, negative=True)
    table += [
        most_negative - largest,
        format.code_below(most_negative) - format.code_below(largest),
    ]
    # Adding -0 changes nothing, and adding +0 turns -0 into +0.
    table += [-0.0 if format.has_negative_zero else 0.0, format.sign_code_value]
    return [*table, 0 if format.subnormals else min_normal]


@functools.cache
def power_rule(format: ScaledFormat, dtype: torch.dtype) -> tuple[int, int, int]:
    """A rule for scales that are powers of two, as arithmetic on the bits of a maximum.

    Gives `tiny`, `carry` and `offset`. Adding `carry` raises the exponent once the mantissa passes
    the rule's threshold, and that exponent minus `offset` is the one to store. Bits up to `tiny`
    count as zero, because a subnormal's mantissa cannot be compared with the threshold.
    """
    fraction, exponent = math.frexp(format.element.full_scale)
    threshold = {"floor": 2.0, "ceil": 1.0, "fit": 2 * fraction}[format.rule]
    places, bias = (52, 1023) if dtype == torch.float64 else (23, 127)
    carry = max(int((2 - threshold) * 2**places) - 1, 0)
    # The bits of threshold * 2^-127, which is subnormal in float32 but not in float64.
    if dtype == torch.float64:
        tiny = ((bias - 128) << places) + int(threshold * 2**places)
    else:
        tiny = int(threshold * 2 ** (places - 1))
    return tiny if carry else 0, carry, bias - 128 + exponent
