"""The derivatives of Linear and of convolutions, written out as separate products.

Torch computes all of a layer's gradients in one node, from one rounding of each tensor. Here each
product takes its own operands. Inputs and gradients come *batched*: as (tokens, features) for a
Linear, and as (batch, channels, ...) for a convolution. The weight's gradient sums over axis 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.precision.accumulation import Accumulator, accumulated_product

_INPUT, _WEIGHT = range(2)  # among the results of a convolution's backward


class Derivatives(Protocol):
    def batched_input(self, x: Tensor) -> Tensor: ...
    def batched_gradient(self, gradient: Tensor) -> Tensor: ...
    def of_input(self, gradient: Tensor, weight: Tensor) -> Tensor: ...
    def of_weight(self, gradient: Tensor, x: Tensor) -> Tensor: ...
    def of_bias(self, gradient: Tensor) -> Tensor:
        """Takes the gradient as it came. Autograd sums the result down to the bias's shape."""


class LinearDerivatives:
    def __init__(self, x: Tensor, weight: Tensor, accumulator: Accumulator | None):
        self._input_shape, self._weight_shape = x.shape, weight.shape
        self._tokens, self._accumulator = math.prod(x.shape[:-1]), accumulator
        self._is_matrix = weight.dim() == 2  # or else a vector
        self._is_transposed = not weight.is_contiguous()

    def batched_input(self, x: Tensor) -> Tensor:
        return x.reshape(self._tokens, self._input_shape[-1])

    def batched_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(self._tokens, self._weight_shape[0] if self._is_matrix else 1)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if self._accumulator is None:
            return left.mm(right)
        if torch.is_grad_enabled():
            raise RuntimeError("a low-precision accumulator cannot be differentiated twice")
        return accumulated_product(self._accumulator, left.T, right)

    def accumulated_output(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The bias is added last."""
        output = self._product(self.batched_input(x), torch.atleast_2d(weight).T)
        output = output.view(self._input_shape[:-1] + self._weight_shape[:-1])
        return output if bias is None else output.add_(bias)

    def of_input(self, gradient: Tensor, weight: Tensor) -> Tensor:
        matrix = weight if self._is_matrix else weight[None]
        return self._product(gradient, matrix).view(*self._input_shape)

    def of_weight(self, gradient: Tensor, x: Tensor) -> Tensor:
        if not self._is_matrix:
            return self._product(gradient.t(), x).view(self._weight_shape)
        if self._is_transposed:  # in the weight's own layout
            return self._product(x.t(), gradient).t()
        return self._product(gradient.t(), x)

    def of_bias(self, gradient: Tensor) -> Tensor:
        if self._accumulator is None:
            return gradient
        rows = self.batched_gradient(gradient)
        return self._product(rows.T, rows.new_ones(len(rows), 1))[:, 0]


class ConvolutionDerivatives:
    def __init__(self, x: Tensor, weight: Tensor, settings: dict[str, Any], transposed: bool):
        """`settings` has the arguments that the call gave after the bias, by name."""
        dimensions = weight.dim() - 2

        def for_each_dimension(name: str, default: int) -> list[int]:
            value = settings.get(name, default)
            values = [*value] if isinstance(value, Sequence) else [value]
            return values * dimensions if len(values) == 1 else values

        dilation, self._extra = for_each_dimension("dilation", 1), [0] * dimensions
        if settings.get("padding") == "same":  # an odd total puts one more at the end
            totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
            padding, self._extra = [t // 2 for t in totals], [t % 2 for t in totals]
        elif settings.get("padding") == "valid":
            padding = [0] * dimensions
        else:
            padding = for_each_dimension("padding", 0)
        self._settings = (
            *(for_each_dimension("stride", 1), padding, dilation, transposed),
            *(for_each_dimension("output_padding", 0), settings.get("groups", 1)),
        )
        self._input_shape, self._weight_shape = x.shape, weight.shape

    def batched_input(self, x: Tensor) -> Tensor:
        return x if x.dim() == len(self._weight_shape) else x[None]

    batched_gradient = batched_input

    def _padded(self, x: Tensor, sign: int) -> Tensor:
        widths = [width for extra in reversed(self._extra) for width in (0, sign * extra)]
        return F.pad(x, widths) if any(widths) else x

    def _backward(self, gradient: Tensor, x: Tensor, weight: Tensor, place: int) -> Tensor:
        wanted = [place == _INPUT, place == _WEIGHT, False]
        backward = torch.ops.aten.convolution_backward
        result: Tensor = backward(gradient, x, weight, None, *self._settings, wanted)[place]
        return result

    def of_input(self, gradient: Tensor, weight: Tensor) -> Tensor:
        channels, *sizes = self._input_shape[1 - len(self._weight_shape) :]
        sizes = [size + extra for size, extra in zip(sizes, self._extra, strict=True)]
        shape_only = gradient.new_zeros(1).expand(len(gradient), channels, *sizes)
        result = self._padded(self._backward(gradient, shape_only, weight, _INPUT), sign=-1)
        return result.view(self._input_shape)

    def of_weight(self, gradient: Tensor, x: Tensor) -> Tensor:
        shape_only = gradient.new_zeros(1).expand(self._weight_shape)
        return self._backward(gradient, self._padded(x, sign=1), shape_only, _WEIGHT)

    def of_bias(self, gradient: Tensor) -> Tensor:
        return self.batched_gradient(gradient).movedim(1, -1)
