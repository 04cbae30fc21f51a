"""What a number format is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tightfit.formats.tables import Table

ROUNDINGS = ("nearest", "nearest_away", "truncate", "up", "down", "stochastic")
OVERFLOWS = ("saturate", "nonfinite", "infinity")
POWER_RULES = ("floor", "ceil", "fit")  # the scale rules that give powers of two
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
HALF_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
FLOAT32_PRECISION = 24  # significant bits

Specials = Literal["ieee", "fn", "fnuz", "finite", "fixed"]
ScaleRule = Literal["floor", "ceil", "fit", "absmax", "two_level"]


@dataclass(frozen=True, eq=False)  # each name is parsed once, so identity will do, and is quick
class Format:
    """A binary floating-point format with a sign bit. With no exponent bits it is fixed point.

    A value's *code* is its bit pattern: sign, exponent, mantissa. Without the sign, codes count up
    through the magnitudes. `specials` says which codes mean something else:

    - "ieee": those with the top exponent are infinity and NaNs
    - "fn": the very last is NaN
    - "fnuz": that of -0 is NaN
    - "finite": none
    - "fixed": that of -0 is the most negative number, as in two's complement
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = "ieee"
    subnormals: bool = True

    @property
    def element(self) -> Format:
        return self

    @property
    def precision(self) -> int:
        """The most significant bits that a value can have."""
        return self.mantissa_bits + 1

    @functools.cached_property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @functools.cached_property
    def sign_code(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def full_scale(self) -> float:
        """What a scale takes a block's largest magnitude to."""
        return self.largest

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @functools.cached_property
    def max_code(self) -> int:
        special_codes = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return self.sign_code - 1 - special_codes

    @functools.cached_property
    def largest(self) -> float:
        return self.value_of(self.max_code)

    @functools.cached_property
    def infinity_code(self) -> int | None:
        return self.max_code + 1 if self.specials == "ieee" else None

    @functools.cached_property
    def nan_code(self) -> int | None:
        if self.specials == "fnuz":
            return self.sign_code
        last = self.sign_code - 1
        return None if last in (self.max_code, self.infinity_code) else last

    @property
    def has_negative_zero(self) -> bool:
        return self.specials not in ("fnuz", "fixed")

    @property
    def sign_code_value(self) -> float:
        """What the code with only its sign bit set stands for."""
        return {"fnuz": math.nan, "fixed": -(2.0**self.min_exponent)}.get(self.specials, -0.0)

    @functools.cached_property
    def code_dtype(self) -> torch.dtype:
        """The narrowest integer type that holds a code."""
        if self.bits <= 8:
            return torch.uint8
        return torch.int16 if self.bits <= 16 else torch.int32

    def value_of(self, code: int) -> float:
        """The finite, positive value with this code."""
        binade = max((code >> self.mantissa_bits) - 1, 0)
        steps = code - (binade << self.mantissa_bits)
        return math.ldexp(steps, self.min_exponent + binade - self.mantissa_bits)

    def code_below(self, magnitude: float) -> int:
        """The code of the largest value at or below `magnitude`, ignoring the format's range."""
        exponent = self.min_exponent
        if magnitude:
            exponent = max(math.frexp(magnitude)[1] - 1, exponent)
        steps = math.floor(math.ldexp(magnitude, self.mantissa_bits - exponent))
        return ((exponent - self.min_exponent) << self.mantissa_bits) + steps

    def largest_in(self, dtype: torch.dtype, negative: bool = False) -> float:
        """Where rounding saturates: the largest magnitude in both this format and `dtype`."""
        limits = torch.finfo(dtype)
        last_code = self.max_code
        if negative and self.specials == "fixed":
            last_code += 1
        largest = self.value_of(min(self.code_below(limits.max), last_code))
        spacing = limits.eps * max(2.0 ** (math.frexp(largest)[1] - 1), limits.smallest_normal)
        return largest // spacing * spacing

    def overflow_results(self, overflow: str, dtype: torch.dtype) -> tuple[float, float]:
        """What a positive overflow becomes when rounding away from zero, and toward zero."""
        largest = self.largest_in(dtype)
        nonfinite = math.nan if self.infinity_code is None else math.inf
        return {
            "saturate": (largest, largest),
            "nonfinite": (nonfinite, largest),
            "infinity": (math.inf, math.inf),
        }[overflow]


Element = Format | Table


@dataclass(frozen=True, eq=False)
class ComputedFormat:
    """The user's code rounds, and its results are stored as the nearest values of `element`.

    That is a `function`, or else an instance that `module` makes for each tensor of a model.
    """

    name: str
    function: Callable[[Tensor], Tensor] | None
    element: Element
    module: Callable[[], torch.nn.Module] | None = None

    @property
    def precision(self) -> int:
        return self.element.precision


@dataclass(frozen=True, eq=False)
class ScaledFormat:
    """Elements of one format that share a scale: in blocks, or all of a tensor if `block` is None.

    With several `rows`, a block also spans that many places of a second axis. `scales.py` has the
    rules. With a user's `scale`, the `rule` only says how a scale is rounded and stored.
    """

    name: str
    element: Element
    block: int | None
    rule: ScaleRule
    rows: int = 1
    scale: Callable[[Tensor], Tensor] | None = None
    like: str | None = None  # the format that has this one's layout, and its own scales

    @property
    def precision(self) -> int:
        """A scale that is not a power of two gives a value all the bits of a float32."""
        return self.element.precision if self.rule in POWER_RULES else FLOAT32_PRECISION


AnyFormat = Element | ComputedFormat | ScaledFormat
