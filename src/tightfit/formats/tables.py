"""Formats that are a table of values, such as NormalFloat, the posits, and users' own."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

MAX_VALUES = 2**16

# The quantiles of a normal distribution, as QLoRA publishes them (Dettmers et al. 2023).
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True, eq=False)
class Table:
    """Distinct float32 values in rising order. A value's code is its place in the table.

    Rounding to nearest changes from one value to the next at their mean, or at `midpoints`.
    """

    name: str
    values: tuple[float, ...]
    midpoints: tuple[float, ...] | None = None
    posit_exponent_bits: int | None = None  # if it is a posit

    nan_code = infinity_code = None

    @property
    def element(self) -> Table:
        return self

    @functools.cached_property
    def precision(self) -> int:
        """The most significant bits that a value has."""
        numerators = (abs(value).as_integer_ratio()[0] for value in self.values if value)
        return max(((n // (n & -n)).bit_length() for n in numerators), default=1)

    @functools.cached_property
    def bits(self) -> int:
        return max((len(self.values) - 1).bit_length(), 1)

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int16

    @property
    def full_scale(self) -> float:
        """What a scale takes a block's largest magnitude to, so that neither sign overflows."""
        if self.midpoints is not None:  # a posit is finest around 1, and coarsest at its ends
            return 1.0
        ends = [end for end in (-self.values[0], self.values[-1]) if end > 0]
        return min(ends, default=1.0)

    def largest_in(self, dtype: torch.dtype, negative: bool = False) -> float:
        return min(-self.values[0] if negative else self.values[-1], torch.finfo(dtype).max)


def _posit_values(bits: int, exponent_bits: int) -> list[float]:
    """The positive ones, in the order of their codes."""
    values = []
    for code in range(1, 1 << (bits - 1)):
        digits = f"{code:0{bits - 1}b}"
        run = len(digits) - len(digits.lstrip(digits[0]))
        regime, rest = run - 1 if digits[0] == "1" else -run, digits[run + 1 :]
        exponent = int(rest[:exponent_bits].ljust(exponent_bits, "0") or "0", 2)
        fraction = rest[exponent_bits:]
        power = (regime << exponent_bits) + exponent - len(fraction)
        values.append(math.ldexp(int(f"1{fraction}", 2), power))
    return values


def posit_table(name: str, bits: int, exponent_bits: int) -> Table:
    """The standard rounds at the posits with one more bit, and rounds nothing but zero to zero."""
    longer = _posit_values(bits + 1, exponent_bits)
    values, midpoints = longer[1::2], [0.0, *longer[2:-1:2]]
    return Table(
        name,
        values=(*(-value for value in reversed(values)), 0.0, *values),
        midpoints=(*(-midpoint for midpoint in reversed(midpoints)), *midpoints),
        posit_exponent_bits=exponent_bits,
    )


THRESHOLDS, RESULTS, VALUES = range(3)


@functools.cache
def search_rows(
    table: Table, rounding: str, overflow: str, dtype: torch.dtype, encodes: bool
) -> np.ndarray:
    """What the kernels search, as three rows that end in infinity.

    An element's place is the number of thresholds that it exceeds, and its result is the value or
    the code at that place. Stochastic rounding finds the place below, and then draws between the
    values there and at the next. The first and last places lie one step outside the table, and
    stand for overflow.
    """
    real = np.float64 if dtype == torch.float64 else np.float32
    everything = np.array(table.values)
    codes = np.flatnonzero(abs(everything) <= torch.finfo(dtype).max)
    if not len(codes):
        raise ValueError(f"{dtype} cannot hold any value of the format {table.name!r}")
    inside = everything[codes]
    steps = np.diff(inside) if len(inside) > 1 else [abs(inside[0]) or 1.0]
    values = np.concatenate([[inside[0] - steps[0]], inside, [inside[-1] + steps[-1]]])
    below, above = values[:-1], values[1:]
    middle = (below + above) / 2
    if table.midpoints is not None:
        middle[1:-1] = np.array(table.midpoints)[codes[:-1]]

    # Where each pair of neighbours parts, and whether an element right there goes up.
    is_odd = (np.arange(len(below)) - abs(values).argmin()) % 2 == 1
    edges, goes_up = {
        "nearest": (middle, is_odd),
        "nearest_away": (middle, (middle > 0) | (above == 0) & (middle == 0)),
        "up": (below, False),
        "down": (above, True),
        "stochastic": (above, True),
        "truncate": (np.where(below >= 0, above, np.where(above <= 0, below, middle)), below >= 0),
    }[rounding]
    middle_results = codes if encodes else inside
    first, last = middle_results[[0, -1]]
    if overflow != "saturate" and not encodes:
        first, last = (np.nan, np.nan) if overflow == "nonfinite" else (-np.inf, np.inf)

    rows = np.full((3, len(values) + 1), np.inf, real)
    with np.errstate(over="ignore"):
        near = edges.astype(real)
        is_too_high = (near > edges) | (near == edges) & goes_up
        rows[THRESHOLDS, : len(edges)] = np.where(is_too_high, np.nextafter(near, -np.inf), near)
        rows[RESULTS, : len(values)] = [first, *middle_results, last]
        rows[VALUES, : len(values)] = values
        end = len(values) - 1  # a step too small for a float32 must still lead outside
        rows[VALUES, end] = max(rows[VALUES, end], np.nextafter(rows[VALUES, end - 1], np.inf))
    return rows


@functools.cache
def decoding_row(table: Table, dtype: torch.dtype) -> np.ndarray:
    """The value of each code. One that the table does not use gives NaN."""
    row = np.full(1 << max(table.bits, 8 * table.code_dtype.itemsize), np.nan)
    row[: len(table.values)] = table.values
    return row.astype(np.float64 if dtype == torch.float64 else np.float32)
