"""The sum of two activations, which a recipe with `residuals` rounds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_weight
from tightfit.formats.format import DTYPES
from tightfit.precision import coverage
from tightfit.precision.handlers.general import (
    other_call,
    with_weights,
)
from tightfit.precision.layers import round_result
from tightfit.precision.points import PointPair
from tightfit.precision.scope import (
    Arguments,
    Scope,
    refuse_torchs_checkpoint,
)
from tightfit.precision.sites import CallSite

ADDING_IN_PLACE = (Tensor.add_, Tensor.__iadd__)


def add(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not mode.recipe.residuals or "out" in kwargs or not _are_alike_activations(args):
        return other_call(mode, func, args, kwargs)
    refuse_torchs_checkpoint(func)
    site, recipe = CallSite(mode.module, mode.recipe, None), mode.recipe
    forward = site.point(recipe.activations, "sum", -1)
    backward = site.point(recipe.activation_gradients, "sum gradient", -1, in_backward=True)
    total = with_weights(mode, torch.add, args, kwargs)
    total = round_result(total, PointPair(forward, backward, "output"), None, in_place=True)
    return args[0].copy_(total) if func in ADDING_IN_PLACE else total


def _are_alike_activations(args: Arguments) -> bool:
    return (
        len(args) == 2
        and all(isinstance(x, Tensor) and x.dtype in DTYPES and not is_weight(x) for x in args)
        and args[0].dim() > 1
        and args[0].shape == args[1].shape
        and not coverage.has_scores(args)
    )
