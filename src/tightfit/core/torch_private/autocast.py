"""Gives an operator's kernel the autocast that it would have had without `__torch_dispatch__`.

Autocast stays on within an operator that has no rule of its own, and casts whatever that kernel
calls. But torch switches it off for a dispatch mode or a subclass, which would change the result.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from tightfit.core.torch_private.binding import bind
from tightfit.core.torch_private.compiler import left_uncompiled

_C: Any = torch._C
_as_on_entering_the_dispatcher = bind("_C._RestorePythonTLSSnapshot")
_has_kernel_for = bind("_C._dispatch_has_kernel_for_dispatch_key")
_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
# Torch's own whose kernels call something that autocast has a rule for.
_CALLING_OTHERS = {
    "aten::_euclidean_dist",
    "aten::_trilinear",
    "aten::affine_grid_generator",
    "aten::embedding_renorm_",
    "aten::ldexp.Tensor",
    "aten::linalg_lstsq",
    "aten::linalg_matrix_exp",
    "aten::linalg_pinv.atol_rtol_tensor",
    "aten::linalg_polar",
    "aten::mvlgamma",
}


class _Reached(threading.local):
    operator: Any = None  # one of those, while it runs with autocast on


_reached = _Reached()


def may_autocast_within(operator: Any) -> bool:
    name = operator.name()
    if name.startswith("aten::"):
        return name in _CALLING_OTHERS
    return bool(_C._dispatch_has_kernel(name))


def with_its_autocast(operator: Any) -> Callable[..., Any]:
    """Call it within `__torch_dispatch__`. The function that it returns may also run later."""
    if not (dtypes := _hidden_autocast(operator)):
        return operator._op  # type: ignore[no-any-return]
    caches = torch.is_autocast_cache_enabled()

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for device, dtype in dtypes.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=caches))
            return operator._op(*args, **kwargs)

    return call


def _hidden_autocast(operator: Any) -> dict[str, torch.dtype]:
    name = operator.name()
    is_torchs = name in _CALLING_OTHERS
    if is_torchs and _reached.operator is not operator:
        return {}
    with _as_on_entering_the_dispatcher():
        devices = list(filter(torch.is_autocast_enabled, _KEYS))
    if not is_torchs:  # a rule switches autocast off
        devices = [device for device in devices if not _has_kernel_for(name, _KEYS[device])]
    return {device: torch.get_autocast_dtype(device) for device in devices}


@functools.cache
def watch_autocast() -> torch.library.Library:
    """Call it before any `__torch_dispatch__` runs. The cache keeps the kernels alive.

    Torch's operators also run within others, whose rule may have switched autocast off. Only a
    kernel of autocast's own can tell.
    """
    library = torch.library.Library("aten", "IMPL")
    for name in filter(_C._dispatch_has_kernel, _CALLING_OTHERS):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        for key in _KEYS.values():
            if not _has_kernel_for(name, key):
                kernel = functools.partial(_pass_on, operator, getattr(_C.DispatchKey, key))
                library.impl(operator, kernel, key, with_keyset=True)
    return library


@left_uncompiled
def _pass_on(operator: Any, key: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    outer, _reached.operator = _reached.operator, operator
    try:
        return operator.redispatch(keys.remove(key), *args, **kwargs)
    finally:
        _reached.operator = outer
