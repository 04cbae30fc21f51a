"""The torch functions that `emulate` intercepts, and what it does with each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import no_function_modes, without_own_dispatch
from tightfit.core.torch_private.modules import convolve_with, module_tables
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import is_plain, is_weight
from tightfit.formats.format import DTYPES
from tightfit.precision import coverage, equations, origins, recurrent
from tightfit.precision.attention import rounded_attention, rounded_matmul
from tightfit.precision.contraction import contract, grouped_product, weight_of
from tightfit.precision.diagnostics import note_unrounded
from tightfit.precision.elementwise import apply_weights
from tightfit.precision.layer_calls import LINEAR, SCALING, Layer, OperandError
from tightfit.precision.layers import round_result
from tightfit.precision.origins import Origin
from tightfit.precision.points import PointPair
from tightfit.precision.recipe import NOTHING, Recipe
from tightfit.precision.scope import Scope, is_under_torchs_checkpoint, refuse_torchs_checkpoint
from tightfit.precision.sites import CallSite, site_of
from tightfit.replay.effects import RAW_ACCESS
from tightfit.storage.pooling import Pooling
from tightfit.storage.relu import BitReLU
from tightfit.storage.saved import savings_are_on, storing
from tightfit.storage.shared_codes import note_raw_access

_Arguments = tuple[Any, ...]
# Torch would replace a TypeError in one of these by Python's "unsupported operand".
_OPERATORS = frozenset({"matmul", "rmatmul", "mul", "add", "sub", "rsub", "div", "rdiv", "pow"})
# On other devices, such as MPS, the backward of max-pooling reads the input's values.
POOLING_BY_INDICES = {"cpu", "cuda"}


class Emulation(Scope, TorchFunctionMode):
    """Active during one module's forward."""

    @left_uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():  # in a compiled function that the forward calls
            return torch.compiler.disable(self.__torch_function__)(func, types, args, kwargs)
        handler, kwargs = _handler_of(func, self.rounds_every_weight), kwargs or {}
        if handler is None:
            return func(*args, **kwargs)
        scaling = self.scaling
        is_simple = handler is _simple or self._comes_to_simple(handler, func)
        if is_simple and (operands := origins.usual_operands(args, kwargs)):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor):
                origins.mark_activation(result, operands)
                coverage.follow_scores(args, result)
                self.scaling = None
            else:
                origins.follow(func, args, kwargs, result)
            return result
        try:
            result = handler(self, func, args, kwargs)
        except OperandError as error:
            if origins.name_of_function(func) in _OPERATORS:
                raise ValueError(str(error)) from None
            raise
        origins.follow(func, args, kwargs, result)
        if self.scaling is scaling and (result is None or isinstance(result, Tensor)):
            self.scaling = None
        return result

    def _comes_to_simple(self, handler: _Handler, func: Any) -> bool:
        if handler is _add:
            return not self.recipe.residuals and func not in _ADDING_IN_PLACE
        return handler is _sum and self.scaling is None


@functools.lru_cache(maxsize=4096)
def _handler_of(func: Any, rounds_every_weight: bool) -> _Handler | None:
    """None for a function that reads no values, and makes no tensor."""
    if func in _DESCRIBING:
        return None
    if handler := (_EVERY_HANDLER if rounds_every_weight else _HANDLERS).get(func):
        return handler
    is_special = coverage.is_product(func) or coverage.is_foreign(func) or func in RAW_ACCESS
    return _simple if not is_special and origins.may_be_usual(func) else _other


def _simple(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """No product, and nothing in place. The mode itself runs those calls that read no weight."""
    result = _with_weights(mode, func, args, kwargs)
    coverage.follow_scores(args, result)
    return result


def _other(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """Any call that is not one of torch's usual layers."""
    if coverage.is_product(func) or coverage.is_foreign(func):
        return _product(mode, func, args, kwargs)
    result = _with_weights(mode, func, args, kwargs)
    coverage.follow(mode.module, func, args, kwargs, result)
    return result


def _with_weights(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    if mode.rounds_every_weight:
        return apply_weights(mode, func, args, kwargs)
    return func(*args, **kwargs)


def _product(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """A product is rounded, or reads no weight, or is refused."""
    name = origins.name_of_function(func)
    equation, result = equations.equation_of(name, args, kwargs), None
    if _only_prepares_a_weight(mode, name, args):
        return func(*args, **kwargs)
    if mode.rounds_every_weight and equation is not None:
        result = contract(mode, func, equation)
    elif mode.rounds_every_weight and name in _COMPOSITES:
        result = _COMPOSITES[name](mode, func, *args, **kwargs)
    if result is not None:
        if origins.works_in_place(func):
            return args[0].copy_(result)
        out = kwargs.get("out")
        return result if out is None else out.resize_(result.shape).copy_(result)

    result = func(*args, **kwargs)  # first, so that a mistake in the call gets torch's own error
    if equation is None or not mode.rounds_every_weight:
        _refuse_any_weight(mode, name, origins.operands_of(func, args, kwargs))
    coverage.follow(mode.module, func, args, kwargs, result)
    return result


def _only_prepares_a_weight(mode: Emulation, name: str, args: _Arguments) -> bool:
    """As a parametrization does, or the power iteration of the older `spectral_norm`."""
    is_with_a_vector = name in ("mv", "dot", "vdot") and all(isinstance(x, Tensor) for x in args)
    if is_with_a_vector and {*map(origins.origin_of, args)} == {Origin.WEIGHT, Origin.CONSTANT}:
        return True
    return "parametrizations." in coverage.name_of(mode.module)


def _refuse_any_weight(mode: Emulation, name: str, operands: list[Tensor]) -> None:
    with no_function_modes():
        matrices = [weight for weight in origins.weights_among(operands) if weight.dim() > 1]
    if matrices and max(map(origins.origin_of, operands)) > Origin.WEIGHT:
        layer = mode.site_of(matrices[0]).module
        coverage.note_product(layer)
        coverage.refuse(layer, f"it multiplies by its weight in {name}")


def _sum(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """`(x * weight).sum(-1)` is a product too, and is computed again as one."""
    given = dict(zip(("input", "dim", "keepdim"), args, strict=False)) | kwargs
    if mode.scaling is None or mode.scaling.result() is not given.get("input"):
        return _simple(mode, func, args, kwargs)
    _, x, weight = mode.scaling
    plain = func(*args, **kwargs)
    if not x.dim() or "out" in given:
        return plain
    factors = x.to(plain.dtype), weight.to(plain.dtype)
    origins.follow(Tensor.to, (weight,), {}, factors[1])
    equation = equations.summed_product(*factors, given.get("dim"))
    product = contract(mode, func, equation) if _sums_over_both(equation) else None
    if product is None:
        return plain
    terms = given["input"].numel() // max(plain.numel(), 1)
    product = product / terms if origins.name_of_function(func) == "mean" else product
    return origins.mark_output(product.reshape(plain.shape).to(plain.dtype), (x, weight))


def _sums_over_both(equation: equations.Equation) -> bool:
    """A mean over the tokens, after a scale for each feature, does not."""
    x, weight = equation.factors
    summed = set(x.axes) & set(weight.axes) - set(equation.output)
    return math.prod(min(x.size(axis), weight.size(axis)) for axis in summed) > 1


def _call_layer(
    layer: Layer, mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]
) -> Any:
    tensors, keys = {}, []  # and each one's position or keyword in this call
    for operand, (position, keyword) in layer.places.items():
        is_positional = position < len(args)
        if (tensor := args[position] if is_positional else kwargs.get(keyword)) is not None:
            tensors[operand] = tensor
            keys.append(position if is_positional else keyword)
    site = site_of(mode.module, mode.recipe, tensors.get("weight"))
    if layer.kind is not None:
        coverage.note_product(site.module)
        origins.note_use(module_tables(site.module)[0].values())  # a hook may have made the weight

    def operator(*rounded: Tensor) -> Any:
        positional, named = list(args), dict(kwargs)
        for key, tensor in zip(keys, rounded, strict=False):
            if isinstance(key, int):
                positional[key] = tensor
            else:
                named[key] = tensor
        return func(*positional, **named)

    if site.rounds(is_product=layer.kind is not None):
        mode.check_backward(func, site, layer.kind is not None or mode.rounds_every_weight)
        settings = {}
        if layer.kind in _SETTINGS:
            settings = dict(zip(_SETTINGS[layer.kind], args[3:], strict=False)) | kwargs
        result = layer.run(operator, tensors, site, settings)
    else:
        result = func(*args, **kwargs)
    operands = origins.operands_of(func, args, kwargs)
    return origins.mark_output(result, operands, layer.axis if layer.kind else None)


def _layer(
    weight_position: int, axis: int, weight_axis: int = -1, kind: str | None = None
) -> Layer:
    positions = {"input": 0, "weight": weight_position, "bias": weight_position + 1}
    return Layer({name: (at, name) for name, at in positions.items()}, axis, weight_axis, kind)


_SETTINGS: dict[str | None, tuple[str, ...]] = {
    "convolution": ("stride", "padding", "dilation", "groups"),
    "transposed": ("stride", "padding", "output_padding", "groups", "dilation"),
}
_CONVOLUTIONS = {n: _layer(1, -n - 1, 1, "convolution") for n in (1, 2, 3)}
_RMS_NORM = Layer({"input": (0, "input"), "weight": (2, "weight")}, -1, -1)
_EMBEDDING = Layer({"weight": (1, "weight")}, -1, -1)
_linear = functools.partial(_call_layer, LINEAR)


def call_linear(mode: Emulation, x: Tensor) -> Any:
    """The forward of the running `nn.Linear`."""
    return _linear(mode, F.linear, (x, mode.module.weight, mode.module.bias), {})


def convolve_with_padding(module: Any, recipe: Recipe, x: Tensor) -> Tensor:
    """For a convolution with a `padding_mode`. It pads its input after rounding it."""
    coverage.note_product(module)
    origins.note_use(module.parameters())
    tensors = {"input": x, "weight": module.weight, "bias": module.bias}
    tensors = {operand: tensor for operand, tensor in tensors.items() if tensor is not None}
    operator, site = functools.partial(convolve_with, module), site_of(module, recipe, None)
    layer = _CONVOLUTIONS[len(module.kernel_size)]
    return origins.mark_output(layer.run(operator, tensors, site, {}), tensors.values(), layer.axis)


def _addmm(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """With a parameter as its last factor, this is GPT-2's Linear with a transposed weight."""
    if len(args) != 3 or kwargs or args[0].dim() != 1 or not is_weight(args[2]):
        return _other(mode, func, args, kwargs)
    bias, x, weight = args
    return _linear(mode, F.linear, (x, weight.T, bias), {})


def _matmul(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """Treats `x @ weight.T` as a Linear, because a tied head is often written that way."""
    if len(args) != 2 or kwargs or not isinstance(args[1], Tensor) or is_weight(args[0]):
        return _other(mode, func, args, kwargs)
    left, right = args
    if is_weight(right) and right.dim() == 2 and (left.dim() == 2 or "matmul" in func.__name__):
        return _linear(mode, F.linear, (left, right.T), {})
    if not _are_attentions(mode, left, right):
        return _other(mode, func, args, kwargs)
    if not _rounds_attention(mode, func):
        return coverage.note_inner_product(args, func(*args))
    product = rounded_matmul(CallSite(mode.module, mode.recipe, None), left, right)
    return coverage.note_inner_product(args, product)


def _are_attentions(mode: Emulation, *operands: Tensor) -> bool:
    if not coverage.is_inner_product(operands) or origins.weights_among(operands):
        return False
    equation = equations.equation_of("matmul", operands, {}) if mode.rounds_every_weight else None
    if equation is None:
        return True
    left, right = equation.factors
    return weight_of(left, right, equation.output) is None


def _baddbmm(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("input", "batch1", "batch2"), args, strict=False)) | kwargs
    alpha, beta = given.pop("alpha", 1), given.pop("beta", 1)
    is_usual = given.keys() == {"input", "batch1", "batch2"}
    operands = (given["batch1"], given["batch2"]) if is_usual else ()
    if not (operands and _are_attentions(mode, *operands)):
        return _other(mode, func, args, kwargs)
    if not _rounds_attention(mode, func):
        return coverage.note_inner_product(operands, _with_weights(mode, func, args, kwargs))
    product = rounded_matmul(CallSite(mode.module, mode.recipe, None), *operands) * alpha
    total = product  # a beta of 0 ignores even NaN
    if beta:
        total = _with_weights(mode, torch.add, (product, given["input"]), {"alpha": beta})
    return coverage.note_inner_product(operands, total)


def _fused_attention(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
    found = {origins.origin_of(given[name]) for name in ("query", "key", "value") if name in given}
    is_generated = Origin.GENERATED in found and max(found) >= Origin.GIVEN
    has_weights = Origin.WEIGHT in found or is_generated  # such as learned queries
    if has_weights and mode.rounds_every_weight and mode.recipe != NOTHING:
        with mode:  # which then sees each of the two products
            return rounded_attention(torch.matmul, *args, **kwargs)
    if not _rounds_attention(mode, func):
        return _with_weights(mode, func, args, kwargs)
    matmul = functools.partial(rounded_matmul, CallSite(mode.module, mode.recipe, None))
    return _with_weights(mode, functools.partial(rounded_attention, matmul), args, kwargs)


def _rounds_attention(mode: Emulation, func: Any) -> bool:
    if mode.recipe.attention:
        refuse_torchs_checkpoint(func)
    else:
        note_unrounded(mode.module, "attention's inner products")
    return mode.recipe.attention


def _add(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    if not mode.recipe.residuals or "out" in kwargs or not _are_alike_activations(args):
        return _other(mode, func, args, kwargs)
    refuse_torchs_checkpoint(func)
    site, recipe = CallSite(mode.module, mode.recipe, None), mode.recipe
    forward = site.point(recipe.activations, "sum", -1, False)
    backward = site.point(recipe.activation_gradients, "sum gradient", -1, True)
    total = _with_weights(mode, torch.add, args, kwargs)
    total = round_result(total, PointPair(forward, backward, "output"), None, in_place=True)
    return args[0].copy_(total) if func in _ADDING_IN_PLACE else total


def _are_alike_activations(args: _Arguments) -> bool:
    return (
        len(args) == 2
        and all(isinstance(x, Tensor) and x.dtype in DTYPES and not is_weight(x) for x in args)
        and args[0].dim() > 1
        and args[0].shape == args[1].shape
        and not coverage.has_scores(args)
    )


def _embedding(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("max_norm") is not None:  # it must shrink the weight itself, not a rounded copy
        with torch.no_grad():
            func(*args, **kwargs)
    return _call_layer(_EMBEDDING, mode, func, args, {**kwargs, "max_norm": None})


def _attention(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs the function's body under the mode, which then sees each projection's `F.linear`."""
    with mode:
        return without_own_dispatch(func)(*args, **kwargs)


def _saves(args: _Arguments) -> bool:
    """Whether a call saves its first argument, as a tensor that our kernels can read."""
    x = args[0] if args else None
    return (
        isinstance(x, Tensor)
        and torch.is_grad_enabled()
        and savings_are_on()
        and x.requires_grad
        and x.dtype in DTYPES
        and is_plain(x)
        and not is_under_torchs_checkpoint()
    )


def _relu(_: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    in_place = func.__name__ == "relu_" or bool(kwargs.get("inplace"))
    # In place on a leaf is an error, which torch raises before it changes anything.
    if not _saves(args) or (in_place and base_of(args[0]).is_leaf):
        return func(*args, **kwargs)
    return BitReLU.apply(args[0], in_place)


def _max_pool(
    dimensions: int, _: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]
) -> Any:
    if not _saves(args) or args[0].device.type not in POOLING_BY_INDICES:
        return func(*args, **kwargs)
    with storing(Pooling.of(dimensions, *args, **kwargs).store):
        return func(*args, **kwargs)


def _raw_access(mode: Emulation, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    note_raw_access(args[0])
    return _other(mode, func, args, kwargs)


_DESCRIBING = {
    *(vars(Tensor.__base__)[name].__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__),
    *(Tensor.is_contiguous, Tensor.is_floating_point),
}
_ADDING_IN_PLACE = (Tensor.add_, Tensor.__iadd__)
_NORMS = {F.batch_norm: _layer(3, 1), F.layer_norm: _layer(2, -1), F.group_norm: _layer(2, 1)}

_Handler = Callable[[Emulation, Any, _Arguments, dict[str, Any]], Any]
_HANDLERS: dict[Any, _Handler] = {
    F.linear: _linear,
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.bmm, Tensor.bmm), _matmul),
    **dict.fromkeys((torch.baddbmm, Tensor.baddbmm), _baddbmm),
    F.scaled_dot_product_attention: _fused_attention,
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, *_ADDING_IN_PLACE), _add),
    F.multi_head_attention_forward: _attention,
    F.embedding: _embedding,
    **{norm: functools.partial(_call_layer, layer) for norm, layer in _NORMS.items()},
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), _relu),
    vars(Tensor.__base__)["data"].__get__: _raw_access,
    Tensor.data_ptr: _raw_access,
    Tensor.__dlpack__: _raw_access,
}
for _n, _convolution in _CONVOLUTIONS.items():
    _transposed = _layer(1, -_n - 1, 0, "transposed")
    _HANDLERS[getattr(F, f"conv{_n}d")] = functools.partial(_call_layer, _convolution)
    _HANDLERS[getattr(F, f"conv_transpose{_n}d")] = functools.partial(_call_layer, _transposed)
    for _space, _suffix in ((F, ""), (F, "_with_indices"), (torch, "")):
        _HANDLERS[getattr(_space, f"max_pool{_n}d{_suffix}")] = functools.partial(_max_pool, _n)

# `_HANDLERS` alone serve models and runs that were stored before every weight was rounded.
_EVERY_HANDLER: dict[Any, _Handler] = {
    **_HANDLERS,
    F.embedding_bag: _embedding,
    F.instance_norm: functools.partial(_call_layer, _layer(3, 1)),
    torch.layer_norm: _HANDLERS[F.layer_norm],
    torch.group_norm: _HANDLERS[F.group_norm],
    **dict.fromkeys((F.rms_norm, torch.rms_norm), functools.partial(_call_layer, _RMS_NORM)),
    **dict.fromkeys((torch.prelu, Tensor.prelu), functools.partial(_call_layer, SCALING)),
    **dict.fromkeys((torch.sum, Tensor.sum, torch.mean, Tensor.mean), _sum),
}
# By name, since torch keeps some of these private, and transformers has its own grouped product.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "grouped_mm": grouped_product,
    "grouped_mm_fallback": grouped_product,
}
for _name, _gates in recurrent.GATES.items():
    _COMPOSITES[_name] = functools.partial(recurrent.run_layers, _gates)
    _COMPOSITES[f"{_name}_cell"] = functools.partial(recurrent.run_cell, _gates)
