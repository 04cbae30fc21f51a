"""How a group's moments are packed, so that its steps keep the size of torch's.

An average changes very little in a step. Packed naively it goes wrong in four ways:

- Rounded to nearest, it stalls. So it is rounded stochastically.
- Under the OCP's scale, a block's largest value saturates and cannot grow. So the scale fits it.
- A second moment that rounds to zero makes the next step huge. So it has a floor.
- The running maximum of `amsgrad` keeps the peaks of the rounding noise. So it is not packed.

A format that is too narrow even so is refused.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from tightfit.formats.format import FLOAT32_PRECISION, ComputedFormat, Format, ScaledFormat
from tightfit.formats.names import parse_format
from tightfit.optim.kernels.variant import EIGHT_BIT
from tightfit.optim.state import format_of_codes

OWED = "owed"  # in Kahan's update, what rounding dropped from earlier ones; it is no average
_Group = dict[str, Any]
# A step sets this key where these rules change anything. So packed state that is loaded without it
# was stored before them, and goes on as it began.
_HAS_RULES = "keeps_step_size"
_NEAREST = ("nearest", "nearest_away", "kahan")
_LEAST_PRECISION = 7  # bits. The noise makes steps 0.5% too large; with 6 bits 1.3%, with 4 bits 6%
_MOST_BIAS = 0.25  # of an average that is rounded one way, as a share of its value
_LEAST_SPAN = 2.0**30  # of a scaled format, for gradients that differ by a factor of 30,000
_LEAST_EXPONENT = -60  # of an unscaled one, whose values must reach below eps squared


class Packing(NamedTuple):
    format: str | None
    rounding: str
    noise_from_step: bool = False  # if not, stochastic rounding draws from torch's generator
    floor: float = 0.0  # of a second moment, as a share of the largest value under its scale
    packs_squares: bool = True


def as_written(group: _Group) -> Packing:
    update = group["update"]
    return Packing(group["state_format"], rounding="nearest" if update == "kahan" else update)


def packing_of(group: _Group) -> Packing:
    """For a step. Raises if it would get the wrong size."""
    if not _needs_rules(group) or not group.setdefault(_HAS_RULES, True):
        return as_written(group)
    if (fault := _fault(group)) is not None:
        format = group["state_format"]
        raise ValueError(f"state_format={format!r} would give steps of the wrong size: {fault}")
    return _with_rules(group)


def go_on_as_stored(group: _Group, states: Iterable[dict[str, Any]]) -> None:
    """For a group that has just been loaded, with its weights' `states`."""
    format = group["state_format"]
    if _HAS_RULES in group or not _needs_rules(group) or not _holds(states, format):
        return
    group[_HAS_RULES] = False
    if "betas" in group or _fault(group):
        warnings.warn(
            f"this {format} state goes on as it was stored, which can give steps of the wrong "
            f"size. To correct that, set group[{_HAS_RULES!r}] = True in each group",
            stacklevel=1,  # the user's call is any number of frames away
        )


def _needs_rules(group: _Group) -> bool:
    if group["state_format"] is None or not _slowest_average(group):
        return False
    return _fault(group) is not None or _with_rules(group) != as_written(group)


def _holds(states: Iterable[dict[str, Any]], format: str) -> bool:
    moments = (held for state in states for name, held in state.items() if OWED not in name)
    packed = (held for held in moments if isinstance(held, list))
    return any(format_of_codes(held, format) == format for held in packed)


def _slowest_average(group: _Group) -> float:
    return max(map(float, group["betas"])) if "betas" in group else float(group["momentum"])


def _with_rules(group: _Group) -> Packing:
    packing = as_written(group)._replace(packs_squares=not group.get("amsgrad"))
    if packing.format is None or packing.format == EIGHT_BIT:
        return packing
    format = parse_format(packing.format)
    is_fine_enough = isinstance(format, Format) and format.precision == FLOAT32_PRECISION
    if group["update"] in _NEAREST and not (is_fine_enough or isinstance(format, ComputedFormat)):
        packing = packing._replace(rounding="stochastic", noise_from_step=True)
    if isinstance(format, ScaledFormat):
        # The same codes and scales, and only chosen otherwise.
        if format.rule == "floor" and format.scale is None:
            packing = packing._replace(format=f"{format.element.name}_g{format.block}")
        if "betas" in group and isinstance(format.element, Format):
            packing = packing._replace(floor=2 / _span(format.element))
    return packing


def _least(element: Format) -> float:
    return element.value_of(1) if element.subnormals else 2.0**element.min_exponent


def _span(element: Format) -> float:
    return element.largest / _least(element)


def _stalls(group: _Group) -> bool:
    """Whether rounding one way could hold an average too far off its value."""
    spacing = 2.0 ** (1 - parse_format(group["state_format"]).element.precision)
    return 0 < 1 - _slowest_average(group) < spacing / _MOST_BIAS


def _fault(group: _Group) -> str | None:
    if group["state_format"] == EIGHT_BIT:
        return None
    format = parse_format(group["state_format"])
    if "betas" in group and not group.get("amsgrad") and not _suits_squares(format):
        return "AdamW's second moment needs more range or precision. Use '8bit' or 'bf16'"
    if group["update"] not in (*_NEAREST, "stochastic") and _stalls(group):
        return (
            f"an average with beta {_slowest_average(group)} stalls under "
            f"update={group['update']!r}. Use another update, or a finer state_format"
        )
    return None


def _suits_squares(format: Any) -> bool:
    element = format.element
    if isinstance(format, ComputedFormat) or not isinstance(element, Format):
        return False
    if element.precision < _LEAST_PRECISION:
        return False
    if isinstance(format, ScaledFormat):
        return _span(element) >= _LEAST_SPAN and format.rule != "two_level"
    return _least(element) <= 2.0**_LEAST_EXPONENT and element.largest >= _LEAST_SPAN
