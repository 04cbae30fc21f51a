"""What a back end's `update` is asked to do. A kernel is compiled for each `Variant`."""

from __future__ import annotations

from typing import Literal, NamedTuple

EIGHT_BIT = "8bit"

Rule = Literal["sgd", "nesterov", "adamw", "amsgrad"]


class Codec(NamedTuple):
    """How a vector is rounded and, if it is a state, stored. With no format it is plain floats."""

    format: str | None = None
    rounding: str = "nearest"
    overflow: str = "saturate"
    floor: float = 0.0  # the least value, as a share of the largest that shares its scale


FLOATS = Codec()


class Variant(NamedTuple):
    rule: Rule
    moments: tuple[Codec, ...]
    output: Literal["weights", "change", "nothing"]
    """What goes to the target. With "nothing", a moment with a tensor scale finds its maximum."""
    roundings: tuple[Codec, ...] = ()
    """Of the new weights, one after the other."""
    owed: Codec | None = None
    """Kahan's update adds this state to the change, and stores there what the roundings drop."""


class Coefficients(NamedTuple):
    keep: float  # of the first moment
    take: float  # of the gradient, into the first moment
    rate: float
    decay: float
    sign: float = 1.0  # of SGD's gradient; AdamW has it in `take`
    keep_square: float = 0.0
    take_square: float = 0.0
    root_correction: float = 0.0
    eps: float = 0.0
