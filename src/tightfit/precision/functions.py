"""The torch functions that `emulate` intercepts, and the handler of each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.precision import coverage, origins
from tightfit.precision.elementwise import scale_if_usual
from tightfit.precision.handlers import general, layers, lossless, matmuls, residuals
from tightfit.precision.layer_calls import LINEAR, Layer, OperandError
from tightfit.precision.scope import (
    Arguments,
    Scope,
)
from tightfit.replay.effects import RAW_ACCESS

# Torch would replace a TypeError in one of these by Python's "unsupported operand".
_OPERATORS = frozenset({"matmul", "rmatmul", "mul", "add", "sub", "rsub", "div", "rdiv", "pow"})
_MULTIPLYING = frozenset({torch.mul, Tensor.mul, Tensor.__mul__})


class Emulation(Scope):
    """Active during one module's forward."""

    @left_uncompiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():  # in a compiled function that the forward calls
            return torch.compiler.disable(self.__torch_function__)(func, types, args, kwargs)
        handler = _handler_of(func, self.rounds_every_weight)
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, scaling = kwargs or {}, self.scaling
        if handler is general.simple_call or self._comes_to_simple(handler, func):
            result = origins.call_if_usual(func, args, kwargs)
            if result is not origins.UNUSUAL:
                if result is None or isinstance(result, Tensor):
                    self.scaling = None
                    if coverage.this_forward.scores:
                        coverage.follow_scores(args, result)
                return result
        try:
            if func in _MULTIPLYING and self.rounds_every_weight and not kwargs:
                result = scale_if_usual(self, func, args)
                if result is not None:
                    return result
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
        if handler is residuals.add:
            return not self.recipe.residuals and func not in residuals.ADDING_IN_PLACE
        return handler is general.sum_or_mean and self.scaling is None


@functools.lru_cache(maxsize=4096)
def _handler_of(func: Any, rounds_every_weight: bool) -> _Handler | None:
    """None for a function that reads no values, and makes no tensor."""
    if func in _DESCRIBING:
        return None
    if handler := (_EVERY_HANDLER if rounds_every_weight else _HANDLERS).get(func):
        return handler
    is_special = coverage.is_product(func) or coverage.is_foreign(func) or func in RAW_ACCESS
    if is_special or not origins.may_be_usual(func):
        return general.other_call
    return general.simple_call


_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__),
    *(Tensor.is_contiguous, Tensor.is_floating_point),
}


_Handler = Callable[[Scope, Any, Arguments, dict[str, Any]], Any]


def _of(layer: Layer) -> _Handler:
    return functools.partial(layers.call_layer, layer)


_MATMULS = (
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul),
    *(torch.mm, Tensor.mm, torch.bmm, Tensor.bmm),
)
_ADDING = (torch.add, Tensor.add, Tensor.__add__, *residuals.ADDING_IN_PLACE)
_HANDLERS: dict[Any, _Handler] = {
    F.linear: _of(LINEAR),
    F.embedding: layers.embedding,
    F.batch_norm: _of(layers.BATCH_NORM),
    F.layer_norm: _of(layers.LAYER_NORM),
    F.group_norm: _of(layers.GROUP_NORM),
    **dict.fromkeys((torch.addmm, Tensor.addmm), matmuls.addmm),
    **dict.fromkeys(_MATMULS, matmuls.matmul_or_attention),
    **dict.fromkeys((torch.baddbmm, Tensor.baddbmm), matmuls.baddbmm),
    F.scaled_dot_product_attention: matmuls.fused_attention,
    F.multi_head_attention_forward: matmuls.multi_head_attention,
    **dict.fromkeys(_ADDING, residuals.add),
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), lossless.relu),
    Tensor.data.__get__: general.raw_access,  # type: ignore[attr-defined]
    Tensor.data_ptr: general.raw_access,
    Tensor.__dlpack__: general.raw_access,
}
for _n in (1, 2, 3):
    _HANDLERS[getattr(F, f"conv{_n}d")] = _of(layers.CONVOLUTION[_n])
    _HANDLERS[getattr(F, f"conv_transpose{_n}d")] = _of(layers.TRANSPOSED[_n])
    for _space, _suffix in ((F, ""), (F, "_with_indices"), (torch, "")):
        _pool = getattr(_space, f"max_pool{_n}d{_suffix}")
        _HANDLERS[_pool] = functools.partial(lossless.max_pool, _n)

# `_HANDLERS` alone serve models and runs that were stored before every weight was rounded.
_EVERY_HANDLER: dict[Any, _Handler] = {
    **_HANDLERS,
    F.embedding_bag: layers.embedding,
    F.instance_norm: _of(layers.BATCH_NORM),
    torch.layer_norm: _of(layers.LAYER_NORM),
    torch.group_norm: _of(layers.GROUP_NORM),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), _of(layers.RMS_NORM)),
    **dict.fromkeys((torch.prelu, Tensor.prelu), _of(layers.PRELU)),
    **dict.fromkeys((torch.sum, Tensor.sum, torch.mean, Tensor.mean), general.sum_or_mean),
}
