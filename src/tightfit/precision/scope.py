"""One call of an emulated module, and the checks that come before anything in it is rounded."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tightfit.core.torch_private.graph import inside_a_custom_function
from tightfit.core.views import is_weight
from tightfit.precision import coverage, origins
from tightfit.precision.layer_calls import LINEAR
from tightfit.precision.recipe import Recipe
from tightfit.precision.sites import CallSite, site_of

Arguments = tuple[Any, ...]
# The Python modules that switch the mode on: for a wrapped forward, and for our own replay.
_SWITCHING_ON = ("tightfit.precision.emulate", "tightfit.recompute.region")


class ScaledByWeight(NamedTuple):
    """`x * weight`, which a sum would turn into a product."""

    result: weakref.ref[Tensor]
    x: Tensor
    weight: Tensor


class Scope(TorchFunctionMode):
    def __init__(self, module: nn.Module, recipe: Recipe, rounds_every_weight: bool):
        self.module, self.recipe, self.rounds_every_weight = module, recipe, rounds_every_weight
        self.has_gradients = torch.is_grad_enabled()
        self.scaling: ScaledByWeight | None = None  # if the last call that made a tensor was one

    def site_of(self, weight: Tensor) -> CallSite:
        """A weight that was computed from parameters belongs to the first of them."""
        sources = () if is_weight(weight) else origins.mark_of(weight).sources
        return site_of(self.module, self.recipe, sources[0]() if sources else weight)

    def check_backward(
        self, function: Any, site: CallSite, needs_own_gradient: bool = True
    ) -> None:
        """Refuses a call whose backward would not round as its forward does."""
        refuse_torchs_checkpoint(function)
        if needs_own_gradient and self.has_gradients:
            refuse_a_custom_function(site.module)

    def start_product(self, function: Any, weight: Tensor) -> CallSite | None:
        """The site of a product with `weight`, or None if the user has left that layer out."""
        site = self.site_of(weight)
        if origins.origin_of(weight) is origins.Origin.WEIGHT:
            coverage.note_product(site.module)
        if not site.rounds(is_product=True):
            return None
        self.check_backward(function, site)
        return site


def linear(site: CallSite, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Every product with a weight ends up here, or in a convolution."""
    tensors = {"input": x, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    return LINEAR.run(F.linear, tensors, site, {})


def refuse_a_custom_function(layer: nn.Module) -> None:
    if inside_a_custom_function():
        coverage.refuse(layer, "its backward is that of a custom autograd Function")


def refuse_torchs_checkpoint(function: Any) -> None:
    if is_under_torchs_checkpoint():
        raise RuntimeError(
            f"torch's checkpoint would recompute this {function.__name__} without rounding, "
            "because no module within the region calls it. Use tightfit.checkpoint."
        )


def is_under_torchs_checkpoint() -> bool:
    """Whether torch's checkpoint lies between the running module's forward and this call.

    Its recomputation would then run outside any forward, where nothing is intercepted.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := frame.f_globals.get("__name__")) not in _SWITCHING_ON:
        if module == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
