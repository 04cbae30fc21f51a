"""Which calls of a layer are small.

That depends neither on `diagnose` nor on tightfit's own modes, since a replay must build the same
graph as its first forward.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from tightfit.core.torch_private.modes import (
    function_modes,
    is_default_device_mode,
    no_function_modes,
)
from tightfit.precision.points import LayerPoints
from tightfit.precision.small.layers import SmallLayer
from tightfit.precision.small.points import forms_of
from tightfit.precision.small.products import SmallProducts

# In any tensor of the call. One Function holds the incoming gradient beside its rounded copy, and
# both factors at once, which would raise the peak of a large layer.
_MOST_ELEMENTS = 2**18


def small_call(
    kind: type[SmallLayer], operands: Sequence[Tensor], points: LayerPoints
) -> SmallLayer | SmallProducts | None:
    """What runs all calls with these points and `plain_forms`, if they are small."""
    if not kind.suits(*operands) or len({x.dtype for x in operands}) > 1:
        return None
    x, weight = operands[:2]
    shapes = x.shape, weight.shape, kind.shape_of_output(x, weight)
    if not all(0 < shape.numel() <= _MOST_ELEMENTS for shape in shapes):
        return None
    again = points.again
    if again is None:
        return kind(operands, points.operands, points.result)
    rounds_bias = any(pair.forward for pair in points.operands[2:])
    draws = again.input is not None and again.input.quantizer.rounding == "stochastic"
    if rounds_bias or draws or again.hadamard or not points.rounds_only_factors:
        return None
    return SmallProducts(x, weight, points.operands, again)


def plain_forms(tensors: Sequence[Tensor]) -> list[object] | None:
    """The shapes and dtypes, of contiguous CPU tensors that torch will get as they are."""
    if torch.is_autocast_enabled("cpu"):
        return None
    if not has_torch_function(tensors):
        return forms_of(tensors)
    if any(map(_is_users, function_modes())):
        return None
    with no_function_modes():
        return forms_of(tensors)


def _is_users(mode: TorchFunctionMode) -> bool:
    """Such a mode may replace the function, and with it the derivative."""
    return not (type(mode).__module__.startswith("tightfit.") or is_default_device_mode(mode))
