"""`emulate`: runs any model in low precision, by intercepting the torch functions that it calls.

Working on functions rather than replacing modules also reaches `F.relu`, subclasses with a forward
of their own, and parametrised weights.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tightfit.formats.format import DTYPES
from tightfit.memory.pooling import Windows, narrow_indices
from tightfit.memory.relu import BitReLU
from tightfit.memory.saved import savings_are_on, storing
from tightfit.memory.views import is_plain
from tightfit.precision.layers import run_rounded
from tightfit.precision.recipe import Recipe, as_recipe
from tightfit.torch_private import (
    base_of,
    convolve_with,
    function_modes,
    inside_functorch,
    set_function_modes,
)
from tightfit.wrapping import Forward, ModuleT, wrap_forward

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (*_CONVOLUTIONS, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_Handler = Callable[[Recipe, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def emulate(model: ModuleT, recipe: Recipe | str) -> ModuleT:
    """Makes `model` compute as if in a low-precision format, in place, and returns it.

    Convolutions, Linear and BatchNorm round their input, weight, bias and output, and all four
    gradients, and save codes in place of floats. ReLU saves bits and max-pooling bytes. The
    parameters stay as they are. `recipe` is a `Recipe`, or a name such as "bf8" or "bf8_truncate".
    A warning names any layer with parameters that is not rounded. `undo` reverses this.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"emulate takes an nn.Module, not {type(model).__name__}")
    wrapper = _Emulated(as_recipe(recipe))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("emulate cannot see into TorchScript; pass the model before scripting it")
    if unrounded := _unrounded_layers(model):
        warnings.warn(
            f"emulate rounds convolutions, Linear and BatchNorm, but not {', '.join(unrounded)}",
            stacklevel=2,
        )
    # Every module, so that a part rounds when it is called, or recomputed, by itself.
    for module in model.modules():
        wrap_forward(module, "emulate", wrapper)
    return model


def _unrounded_layers(model: nn.Module) -> list[str]:
    parts = {
        part for layer in model.modules() if isinstance(layer, _LAYERS) for part in layer.modules()
    }
    return [
        f"{name or 'the model itself'} ({type(module).__name__})"
        for name, module in model.named_modules()
        if module not in parts and any(True for _ in module.parameters(recurse=False))
    ]


@dataclass(frozen=True)
class _Emulated:
    recipe: Recipe

    def __call__(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(module, forward, args, kwargs)
        if inside_functorch():
            raise RuntimeError("an emulated model cannot run within torch.func; use torch.autograd")
        before = function_modes()
        others = [mode for mode in before if not isinstance(mode, _Emulation)]
        try:
            if _pads_by_itself(module):
                # The padding belongs between the rounding points, as zero padding is.
                set_function_modes(others)
                given: list[Any] = [*args, *kwargs.values(), module.weight, module.bias]
                tensors = [tensor for tensor in given if tensor is not None]
                return run_rounded(functools.partial(convolve_with, module), tensors, self.recipe)
            set_function_modes([*others, _Emulation(self.recipe)])
            return forward(*args, **kwargs)
        finally:
            set_function_modes(before)


def _pads_by_itself(module: nn.Module) -> bool:
    return (
        isinstance(module, _CONVOLUTIONS)
        and module.padding_mode != "zeros"
        and any(type(module).forward is layer.forward for layer in _CONVOLUTIONS)
    )


class _Emulation(TorchFunctionMode):
    def __init__(self, recipe: Recipe):
        self.recipe = recipe

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        handler = _HANDLERS.get(func)
        if handler is None:
            return func(*args, **(kwargs or {}))
        return handler(self.recipe, func, args, kwargs or {})


def _layer(weight_position: int) -> _Handler:
    """For a function whose input comes first, and whose bias follows its weight."""
    places = {"input": 0, "weight": weight_position, "bias": weight_position + 1}

    def handle(recipe: Recipe, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [place if place < len(args) else name for name, place in places.items()]
        keys = [key for key in keys if arguments.get(key) is not None]
        tensors = [arguments[key] for key in keys]
        for tensor in tensors:
            if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
                raise TypeError(
                    f"cannot emulate {func.__name__} of {tensor.dtype}, {tensor.layout}"
                )

        def operator(*rounded: Tensor) -> Any:
            merged = {**arguments, **dict(zip(keys, rounded, strict=True))}
            return func(*[merged.pop(place) for place in range(len(args))], **merged)

        return run_rounded(operator, tensors, recipe)

    return handle


def _saves(args: tuple[Any, ...]) -> bool:
    """Whether a call saves its first argument, as a tensor that our kernels can read."""
    x = args[0] if args else None
    return (
        isinstance(x, Tensor)
        and torch.is_grad_enabled()
        and savings_are_on()
        and x.requires_grad
        and x.dtype in DTYPES
        and is_plain(x)
    )


def _relu(_: Recipe, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    in_place = func.__name__ == "relu_" or bool(kwargs.get("inplace"))
    # In place on a leaf is an error, which torch raises before it changes anything.
    if not _saves(args) or (in_place and base_of(args[0]).is_leaf):
        return func(*args, **kwargs)
    return BitReLU.apply(args[0], in_place)


def _max_pool(dimensions: int) -> _Handler:
    def handle(_: Recipe, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The backward of other devices, such as MPS, reads the input's values.
        if not _saves(args) or args[0].device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        with storing(functools.partial(narrow_indices, Windows.of(dimensions, *args, **kwargs))):
            return func(*args, **kwargs)

    return handle


_WEIGHT_POSITIONS = {F.conv1d: 1, F.conv2d: 1, F.conv3d: 1, F.linear: 1, F.batch_norm: 3}
_RELUS: tuple[Any, ...] = F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_
_HANDLERS: dict[Any, _Handler] = {
    **{function: _layer(position) for function, position in _WEIGHT_POSITIONS.items()},
    **dict.fromkeys(_RELUS, _relu),
    **{
        getattr(namespace, f"max_pool{dimensions}d{suffix}"): _max_pool(dimensions)
        for dimensions in (1, 2, 3)
        for namespace, suffix in ((F, ""), (F, "_with_indices"), (torch, ""))
    },
}
