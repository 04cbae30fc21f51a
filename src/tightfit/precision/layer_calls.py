"""Runs one call of a layer function, such as `F.linear`, with the rounding points of its site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import (
    no_function_modes,
)
from tightfit.core.views import PLAIN_TYPES, is_plain
from tightfit.formats.format import DTYPES
from tightfit.formats.quantize import check_tensor
from tightfit.formats.shards import is_dtensor
from tightfit.precision.derivatives import ConvolutionDerivatives, Derivatives, LinearDerivatives
from tightfit.precision.layers import has_no_extras, run_rounded, with_own_rounding
from tightfit.precision.points import LayerPoints, PointPair
from tightfit.precision.products import reusing_operands, rounding_again
from tightfit.precision.recipe import follows_the_forward, has_own_rounding
from tightfit.precision.sites import CallSite
from tightfit.precision.small.calls import plain_forms, small_call
from tightfit.precision.small.layers import SmallLayer, SmallLinear, SmallScaling
from tightfit.precision.small.products import SmallProducts
from tightfit.precision.tf32 import WithoutTF32, fits_tf32

_DEFAULT_HANDLER = vars(Tensor)["__torch_function__"].__func__


def _fits_tf32(operands: list[PointPair], points: LayerPoints) -> bool:
    """Whether TF32 keeps every bit of each product's factors."""
    factors = [operands[0].forward, operands[1].forward, points.result.backward]
    if points.again is not None:
        if points.again.hadamard is not None:
            return False
        again = points.again
        factors += [again.gradient_for_input, again.weight, again.gradient_for_weight, again.input]
    return all(fits_tf32(point.quantizer.format) for point in factors if point is not None)


@dataclass(frozen=True, eq=False)
class Layer:
    """A function of an input, a weight and a bias. Blocks run along the axis that it sums over."""

    places: dict[str, tuple[int, str]]  # each operand's position and keyword
    axis: int = -1
    weight_axis: int = -1
    kind: str | None = None  # of a product: "linear", "convolution" or "transposed"
    small: type[SmallLayer] | None = None  # if one autograd Function can do all of a small call

    def run(
        self,
        operator: Callable[..., Tensor],
        tensors: dict[str, Tensor],
        site: CallSite,
        settings: dict[str, Any],
    ) -> Tensor:
        """`operator` takes the `tensors`. `settings` are a convolution's other arguments."""
        recipe, operands = site.recipe, [*tensors.values()]
        if (
            self.small is not None
            and recipe.accumulator is None
            and (forms := plain_forms(operands))
        ):
            call = site.remembered((self, *forms), lambda: self._small_call(tensors, site))
            if call is not None:
                return call.run(*operands)
        points = self._points_of(tensors, site)
        pairs, result = points.operands, points.result
        if points.has_own_rounding:
            rounded = list(map(with_own_rounding, operands, pairs))
            operands, pairs = [x for x, _ in rounded], [pair for _, pair in rounded]
        if self.kind is None:
            return run_rounded(operator, operands, pairs, result)

        x, weight = tensors["input"], tensors["weight"]
        accumulates = self.kind == "linear" and recipe.accumulator is not None
        needs_derivatives = points.again or accumulates or self._is_mostly_weight(x, weight)
        no_tf32 = None if x.is_cpu or _fits_tf32(pairs, points) else WithoutTF32()
        if not (needs_derivatives and self._suits(x, weight)):
            return run_rounded(
                operator, operands, pairs, result, no_tf32, saves_operands=not points.again
            )

        _refuse_own_functions(x, weight, accumulates)
        derivatives: Derivatives
        if self.kind == "linear":
            derivatives = linear = LinearDerivatives(x, weight, site.accumulator)
            if accumulates:
                operator = linear.accumulated_output
        else:
            derivatives = ConvolutionDerivatives(x, weight, settings, self.kind == "transposed")
        if points.again is None:
            operator = partial(reusing_operands, operator, derivatives)
            return run_rounded(operator, operands, pairs, result, no_tf32)

        if points.has_own_rounding:
            if follows_the_forward(recipe, "input"):
                x = operands[0]
            if follows_the_forward(recipe, "weight"):
                weight = operands[1]
        how = derivatives, points.again, x, weight
        if points.rounds_only_factors and no_tf32 is None and all(map(has_no_extras, operands)):
            # No gradient is rounded on its way out, so the products' Function is all it takes.
            factors = [
                tensor if pair.forward is None else pair.forward.values(tensor)
                for tensor, pair in zip(operands, pairs, strict=True)
            ]
            return rounding_again(lambda *_: operator(*factors), *how, *operands)
        operator = partial(rounding_again, operator, *how)
        return run_rounded(operator, operands, pairs, result, no_tf32, saves_operands=False)

    def _points_of(self, tensors: dict[str, Tensor], site: CallSite) -> LayerPoints:
        axes = []
        for operand, tensor in tensors.items():
            check_operand(tensor, operand, site)
            axes.append(self._axis_of(operand, tensor))
        key = self, *tensors, *axes
        return site.remembered(key, lambda: self._points_at(site, [*tensors], axes))

    def _small_call(
        self, tensors: dict[str, Tensor], site: CallSite
    ) -> SmallLayer | SmallProducts | None:
        has_factors = "input" in tensors and "weight" in tensors
        if self.small is None or not has_factors or has_own_rounding(site.recipe):
            return None
        with no_function_modes():
            return small_call(self.small, list(tensors.values()), self._points_of(tensors, site))

    def _axis_of(self, operand: str, tensor: Tensor) -> int:
        if operand == "bias":
            return -1
        axis = self.axis if operand == "input" else self.weight_axis
        # If a tensor lacks the axis, the operator will say what is wrong with its shape.
        return axis if axis == -1 or -tensor.dim() <= axis < tensor.dim() else -1

    def _points_at(self, site: CallSite, operands: list[str], axes: list[int]) -> LayerPoints:
        pairs = list(map(site.points, operands, axes))
        result, again = site.points("output", self.axis), None
        if self.kind is not None and site.recipe.backward is not None:
            again = site.backward_points(output_axis=int(self.kind == "transposed"))
            result = result._replace(backward=None)
        return LayerPoints(
            operands=pairs,
            result=result,
            again=again,
            has_own_rounding=any(pair.forward and pair.forward.own for pair in pairs),
            rounds_only_factors=not (result.forward or any(pair.backward for pair in pairs)),
        )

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
    {"input": (0, "input"), "weight": (1, "weight"), "bias": (2, "bias")},
    kind="linear",
    small=SmallLinear,
)
SCALING = Layer({"input": (0, "input"), "weight": (1, "weight")}, small=SmallScaling)


class OperandError(TypeError):
    """A layer was given a kind of tensor that cannot be rounded."""


def check_operand(tensor: Tensor, operand: str, site: CallSite) -> None:
    is_usual = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    if is_usual and tensor.dtype in DTYPES and not tensor.is_nested:
        return
    what = f"the {operand} of an emulated {type(site.module).__name__}"
    try:
        check_tensor(tensor, what)
    except TypeError as error:
        raise OperandError(f"{error}; or leave the layer out with overrides=") from None
    if is_dtensor(tensor):
        raise OperandError(f"{what} cannot be a DTensor; leave the layer out with overrides=")


def _refuse_own_functions(x: Tensor, weight: Tensor, accumulates: bool) -> None:
    for kind in (type(x), type(weight)):
        if kind in PLAIN_TYPES:
            continue
        if getattr(kind.__torch_function__, "__func__", _DEFAULT_HANDLER) is not _DEFAULT_HANDLER:
            what = "an accumulator" if accumulates else "a backward that rounds its own operands"
            advice = "" if accumulates else "; set the recipe's backward to None"
            raise OperandError(f"{what} would bypass {kind.__name__}.__torch_function__{advice}")
