"""What a number format is, and how one is named."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

ROUNDINGS = ("nearest", "nearest_away", "truncate", "up", "down", "stochastic")
OVERFLOWS = ("saturate", "nonfinite", "infinity")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with a sign bit, subnormals and the usual bias.

    A value's *code* is its bit pattern: sign, exponent, mantissa. Without the sign, codes count
    up through the magnitudes, and `specials` says which of the topmost are not numbers: all with
    the top exponent ("ieee"), the very last ("nan"), or none.
    """

    exponent_bits: int
    mantissa_bits: int
    specials: Literal["ieee", "nan", "none"] = "ieee"

    @functools.cached_property
    def name(self) -> str:
        return f"e{self.exponent_bits}m{self.mantissa_bits}"

    @functools.cached_property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @functools.cached_property
    def sign_code(self) -> int:
        return 1 << (self.bits - 1)

    @functools.cached_property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 2 - (1 << (self.exponent_bits - 1))

    @functools.cached_property
    def max_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "nan": 1, "none": 0}[self.specials]
        return self.sign_code - 1 - reserved

    @functools.cached_property
    def infinity_code(self) -> int | None:
        return self.max_code + 1 if self.specials == "ieee" else None

    @functools.cached_property
    def nan_code(self) -> int | None:
        last = self.sign_code - 1
        return None if last in (self.max_code, self.infinity_code) else last

    @functools.cached_property
    def code_dtype(self) -> torch.dtype:
        """The narrowest integer type that holds a code."""
        return torch.uint8 if self.bits <= 8 else torch.int16 if self.bits <= 16 else torch.int32

    def value_of(self, code: int) -> float:
        """The finite, positive value with this code."""
        binade = max((code >> self.mantissa_bits) - 1, 0)
        steps = code - (binade << self.mantissa_bits)
        return math.ldexp(steps, self.min_exponent + binade - self.mantissa_bits)

    def code_below(self, magnitude: float) -> int:
        """The code of the largest finite value that is at most `magnitude`."""
        exponent = max(math.frexp(magnitude)[1] - 1, self.min_exponent)
        steps = math.floor(math.ldexp(magnitude, self.mantissa_bits - exponent))
        return min(((exponent - self.min_exponent) << self.mantissa_bits) + steps, self.max_code)

    def largest_in(self, dtype: torch.dtype) -> float:
        """The largest value that both this format and `dtype` hold: where rounding saturates."""
        limits = torch.finfo(dtype)
        largest = self.value_of(self.code_below(limits.max))
        spacing = math.ldexp(limits.eps, math.frexp(largest)[1] - 1)
        return largest // spacing * spacing

    def overflow_results(self, overflow: str, dtype: torch.dtype) -> tuple[float, float]:
        """What too large a magnitude becomes: when rounding outward, and when toward zero."""
        largest = self.largest_in(dtype)
        nonfinite = math.nan if self.infinity_code is None else math.inf
        return {
            "saturate": (largest, largest),
            "nonfinite": (nonfinite, largest),
            "infinity": (math.inf, math.inf),
        }[overflow]


_NAMED = {
    "bf8": Format(5, 2),
    "fp16": Format(5, 10),
    "bf16": Format(8, 7),
    "fp32": Format(8, 23),
    # The Open Compute Project's formats give up special values for range.
    "e4m3": Format(4, 3, "nan"),
    "e3m2": Format(3, 2, "none"),
    "e2m3": Format(2, 3, "none"),
    "e2m1": Format(2, 1, "none"),
}


def parse_format(name: str) -> Format:
    """The format with this name, in any letter case."""
    if not isinstance(name, str):
        raise TypeError(f"a number format is a name such as 'e5m2', not {name!r}")
    return _parse_format(name.strip().lower())


@functools.cache
def _parse_format(name: str) -> Format:
    if name in _NAMED:
        return _NAMED[name]
    match = re.fullmatch(r"e(\d+)m(\d+)", name)
    if match is None:
        raise ValueError(
            f"unknown number format {name!r}{suggestion(name, [*_NAMED, 'e5m2'])}; "
            f"use eXmY or one of {', '.join(_NAMED)}"
        )
    exponent_bits, mantissa_bits = map(int, match.groups())
    if not (1 <= exponent_bits <= 8 and mantissa_bits <= 23 and exponent_bits + mantissa_bits > 1):
        raise ValueError(
            f"number format {name!r} is out of range: eXmY takes 1 to 8 exponent bits and "
            "0 to 23 mantissa bits, and at least 2 in all"
        )
    return Format(exponent_bits, mantissa_bits)


def suggestion(name: object, choices: Collection[str]) -> str:
    """A clause for an error message that names the near matches, if there are any."""
    near = difflib.get_close_matches(str(name).lower(), choices)
    return f" (did you mean {' or '.join(near)}?)" if near else ""


def check_choice(what: str, name: object, choices: Collection[str]) -> None:
    if name not in choices:
        raise ValueError(
            f"unknown {what} {name!r}{suggestion(name, choices)}; use one of {', '.join(choices)}"
        )
