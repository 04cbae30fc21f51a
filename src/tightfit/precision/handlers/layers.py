"""The functions of torch's usual layers, which take an input, a weight and a bias."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.core.torch_private.modules import convolve_with, parameter_table
from tightfit.precision import coverage, origins
from tightfit.precision.layer_calls import LINEAR, Layer
from tightfit.precision.recipe import Recipe
from tightfit.precision.scope import (
    Arguments,
    Scope,
    refuse_a_custom_function,
)
from tightfit.precision.sites import CallSite, site_of

_SETTINGS: dict[str | None, tuple[str, ...]] = {
    "convolution": ("stride", "padding", "dilation", "groups"),
    "transposed": ("stride", "padding", "output_padding", "groups", "dilation"),
}


def _layer(*, weight_at: int, axis: int, weight_axis: int = -1, kind: str | None = None) -> Layer:
    positions = {"input": 0, "weight": weight_at, "bias": weight_at + 1}
    places = {name: (at, name) for name, at in positions.items()}
    return Layer(places, axis=axis, weight_axis=weight_axis, kind=kind)


CONVOLUTION = {
    n: _layer(weight_at=1, axis=-n - 1, weight_axis=1, kind="convolution") for n in (1, 2, 3)
}
TRANSPOSED = {
    n: _layer(weight_at=1, axis=-n - 1, weight_axis=0, kind="transposed") for n in (1, 2, 3)
}
BATCH_NORM = _layer(weight_at=3, axis=1)
GROUP_NORM = _layer(weight_at=2, axis=1)
LAYER_NORM = _layer(weight_at=2, axis=-1)
RMS_NORM = Layer({"input": (0, "input"), "weight": (2, "weight")})
PRELU = Layer({"input": (0, "input"), "weight": (1, "weight")})
_EMBEDDING = Layer({"weight": (1, "weight")})


def call_layer(
    layer: Layer, mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]
) -> Any:
    tensors, keys = {}, []  # and each one's position or keyword in this call
    for operand, (position, keyword) in layer.places.items():
        is_positional = position < len(args)
        if (tensor := args[position] if is_positional else kwargs.get(keyword)) is not None:
            tensors[operand] = tensor
            keys.append(position if is_positional else keyword)

    def operator(*rounded: Tensor) -> Any:
        positional, named = list(args), dict(kwargs)
        for key, tensor in zip(keys, rounded, strict=False):
            if isinstance(key, int):
                positional[key] = tensor
            else:
                named[key] = tensor
        return func(*positional, **named)

    site = _start(layer, mode, func, tensors.get("weight"))
    if site is None:
        result = func(*args, **kwargs)
    else:
        settings = {}
        if layer.kind in _SETTINGS:
            settings = dict(zip(_SETTINGS[layer.kind], args[3:], strict=False)) | kwargs
        result = layer.run(operator, tensors, site, settings)
    operands = origins.operands_of(func, args, kwargs)
    return origins.mark_output(result, operands, layer.axis if layer.kind else None)


def _start(layer: Layer, mode: Scope, func: Any, weight: Tensor | None) -> CallSite | None:
    """The call's site, or None if its recipe leaves it unrounded."""
    site, is_product = site_of(mode.module, mode.recipe, weight), layer.kind is not None
    if is_product:
        coverage.note_product(site.module)
        origins.note_use(parameter_table(site.module).values())  # a hook may have made the weight
    if not site.rounds(is_product):
        return None
    mode.check_backward(func, site, is_product or mode.rounds_every_weight)
    return site


def call_linear(mode: Scope, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a caller that has its arguments at hand."""
    return _linear_at(_start(LINEAR, mode, F.linear, weight), x, weight, bias)


def run_linear_module(
    layer: nn.Module, recipe: Recipe, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """In place of its forward. So the weight is its own, and no checkpoint can lie in between."""
    site = site_of(layer, recipe, weight)
    coverage.note_product(layer)
    origins.note_use(parameter_table(layer).values())
    if not site.rounds(is_product=True):
        return _linear_at(None, x, weight, bias)
    if torch.is_grad_enabled():
        refuse_a_custom_function(layer)
    return _linear_at(site, x, weight, bias)


def _linear_at(site: CallSite | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tensors = {"input": x, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    result = F.linear(x, weight, bias) if site is None else LINEAR.run(F.linear, tensors, site, {})
    return origins.mark_output(result, tensors.values(), LINEAR.axis)


def convolve_with_padding(module: Any, recipe: Recipe, x: Tensor) -> Tensor:
    """For a convolution with a `padding_mode`. It pads its input after rounding it."""
    coverage.note_product(module)
    origins.note_use(module.parameters())
    tensors = {"input": x, "weight": module.weight, "bias": module.bias}
    tensors = {operand: tensor for operand, tensor in tensors.items() if tensor is not None}
    operator, site = functools.partial(convolve_with, module), site_of(module, recipe, None)
    layer = CONVOLUTION[len(module.kernel_size)]
    return origins.mark_output(layer.run(operator, tensors, site, {}), tensors.values(), layer.axis)


def embedding(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("max_norm") is not None:  # it must shrink the weight itself, not a rounded copy
        with torch.no_grad():
            func(*args, **kwargs)
    return call_layer(_EMBEDDING, mode, func, args, {**kwargs, "max_norm": None})
