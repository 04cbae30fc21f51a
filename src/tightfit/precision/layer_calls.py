"""Runs one call of a layer function, such as `F.linear`, with the rounding points of its site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_plain
from tightfit.formats.quantize import check_tensor
from tightfit.formats.shards import is_dtensor
from tightfit.precision.derivatives import ConvolutionDerivatives, Derivatives, LinearDerivatives
from tightfit.precision.layers import run_rounded, with_own_rounding
from tightfit.precision.points import RoundingPoint
from tightfit.precision.products import reusing_operands, rounding_again
from tightfit.precision.recipe import follows_the_forward
from tightfit.precision.sites import Site
from tightfit.precision.tf32 import WithoutTF32, fits_tf32

_DEFAULT_HANDLER = vars(Tensor)["__torch_function__"].__func__


@dataclass(frozen=True)
class Layer:
    """A function of an input, a weight and a bias. Blocks run along the axis that it sums over."""

    places: dict[str, tuple[int, str]]  # each operand's position and keyword
    axis: int
    weight_axis: int
    kind: str | None = None  # of a product: "linear", "convolution" or "transposed"

    def run(
        self,
        operator: Callable[..., Tensor],
        tensors: dict[str, Tensor],
        site: Site,
        settings: dict[str, Any],
    ) -> Tensor:
        """`operator` takes the `tensors`. `settings` are a convolution's other arguments."""
        axes, points = {"input": self.axis, "weight": self.weight_axis, "bias": -1}, []
        operands = []
        for operand, tensor in tensors.items():
            check_operand(tensor, operand, site)
            # If a tensor lacks the axis, the operator will say what is wrong with its shape.
            has_axis = -tensor.dim() <= axes[operand] < tensor.dim()
            pair = site.points(operand, axes[operand] if has_axis else -1)
            tensor, pair = with_own_rounding(tensor, pair)
            operands.append(tensor)
            points.append(pair)
        result = site.points("output", self.axis)
        if self.kind is None:
            return run_rounded(operator, operands, points, result)

        x, weight, recipe = tensors["input"], tensors["weight"], site.recipe
        factors: list[RoundingPoint | None] = [points[0].forward, points[1].forward]
        rounds_again, mixes = recipe.backward is not None, False
        accumulates = self.kind == "linear" and recipe.accumulator is not None
        is_own = rounds_again or accumulates or self._is_mostly_weight(x, weight)
        if is_own and self._suits(x, weight):
            _refuse_own_functions(x, weight, accumulates)
            derivatives: Derivatives
            if self.kind == "linear":
                derivatives = linear = LinearDerivatives(x, weight, site.accumulator)
                operator = linear.accumulated_output if accumulates else operator
            else:
                derivatives = ConvolutionDerivatives(x, weight, settings, self.kind == "transposed")
            if rounds_again:
                again = site.backward_points(derivatives.output_axis)
                x = operands[0] if follows_the_forward(recipe, "input") else x
                weight = operands[1] if follows_the_forward(recipe, "weight") else weight
                operator = partial(rounding_again, operator, derivatives, again, x, weight)
                result, mixes = result._replace(backward=None), again.hadamard is not None
                factors += again[:4]
            else:
                operator = partial(reusing_operands, operator, derivatives)

        no_tf32 = None
        if not x.is_cpu:
            formats = [point.quantizer.format for point in (*factors, result.backward) if point]
            no_tf32 = WithoutTF32() if mixes or not all(map(fits_tf32, formats)) else None
        return run_rounded(operator, operands, points, result, no_tf32, not rounds_again)

    def _suits(self, x: Tensor, weight: Tensor) -> bool:
        """If not, the operator raises torch's own error."""
        if self.kind == "linear":
            return x.dim() > 0 and weight.dim() <= 2 and x.shape[-1:] == weight.shape[-1:]
        return weight.dim() == 1 - self.axis and x.dim() in (weight.dim() - 1, weight.dim())

    def _is_mostly_weight(self, x: Tensor, weight: Tensor) -> bool:
        """Whether to keep torch's backward from holding a rounded weight beside its gradient."""
        return (
            self.kind == "linear"
            and weight.numel() > x.numel()
            and (x.requires_grad and weight.requires_grad and torch.is_grad_enabled())
            # Only for these do the separate products give the bits of torch's.
            and (x.dim() > 1 and weight.dim() == 2 and x.is_contiguous())
            and all(type(t) in (Tensor, torch.nn.Parameter) and is_plain(t) for t in (x, weight))
            and not torch.is_autocast_enabled(x.device.type)
        )


LINEAR = Layer(
    {"input": (0, "input"), "weight": (1, "weight"), "bias": (2, "bias")}, -1, -1, "linear"
)
SCALING = Layer({"input": (0, "input"), "weight": (1, "weight")}, -1, -1)


class OperandError(TypeError):
    """A layer was given a kind of tensor that cannot be rounded."""


def check_operand(tensor: Tensor, operand: str, site: Site) -> None:
    what = f"the {operand} of an emulated {type(site.module).__name__}"
    try:
        check_tensor(tensor, what)
    except TypeError as error:
        raise OperandError(f"{error}; or leave the layer out with overrides=") from None
    if is_dtensor(tensor):
        raise OperandError(f"{what} cannot be a DTensor; leave the layer out with overrides=")


def _refuse_own_functions(x: Tensor, weight: Tensor, accumulates: bool) -> None:
    for kind in (type(x), type(weight)):
        if getattr(kind.__torch_function__, "__func__", _DEFAULT_HANDLER) is not _DEFAULT_HANDLER:
            what = "an accumulator" if accumulates else "a backward that rounds its own operands"
            advice = "" if accumulates else "; use a recipe such as mxfp8_v1, whose does not"
            raise OperandError(f"{what} would bypass {kind.__name__}.__torch_function__{advice}")
