"""Gives an operator's kernel the autocast that it would have had without `__torch_dispatch__`.

Autocast stays on within an operator that has no rule of its own, and casts whatever that kernel
calls. But torch switches it off for a dispatch mode or a subclass, which would change the result.
So an operator that may call others is *watched*, by a kernel that notes autocast just before that.
"""

from __future__ import annotations

import functools
import re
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
_BEFORE_TORCH_DISPATCH = "Python"
_AUTOCAST_KEYS = {device: f"Autocast{device.upper()}" for device in ("cpu", "cuda", "xpu", "mps")}
_BUILT_IN = re.compile(
    r"(aten|prims?|_?quantized|_?c10d\w*|symm_mem|fsdp|inductor|profiler|streams|tightfit)::"
)
# The built-in ones whose kernels call something that autocast has a rule for.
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


class _Running(threading.local):
    """The innermost watched operator."""

    name = ""
    autocast: tuple[str, ...] = ()  # the types of device for which it is on


_running = _Running()
_watchers: dict[str, torch.library.Library] = {}  # by the operator's name; they keep kernels alive
_lock = threading.RLock()


def may_autocast_within(name: str) -> bool:
    is_a_candidate = name in _CALLING_OTHERS or not _BUILT_IN.match(name)
    return is_a_candidate and bool(_C._dispatch_has_kernel(name))


def with_its_autocast(operator: Any) -> Callable[..., Any]:
    """Call it within `__torch_dispatch__`. The function that it returns may also run later."""
    if not (devices := _hidden_autocast(operator.name())):
        return operator._op  # type: ignore[no-any-return]
    dtypes = {device: torch.get_autocast_dtype(device) for device in devices}
    caches = torch.is_autocast_cache_enabled()

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for device, dtype in dtypes.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=caches))
            return operator._op(*args, **kwargs)

    return call


def _hidden_autocast(name: str) -> tuple[str, ...]:
    if name in _watchers:
        return _running.autocast if _running.name == name else ()
    # As for one that has been defined since `watch_operators`, go by its caller's autocast.
    _watch(name)
    with _as_on_entering_the_dispatcher():
        devices = _devices_with_autocast()
    return tuple(device for device in devices if not _has_kernel_for(name, _AUTOCAST_KEYS[device]))


def _devices_with_autocast() -> tuple[str, ...]:
    if not _C._is_any_autocast_enabled():
        return ()
    return tuple(filter(torch.is_autocast_enabled, _AUTOCAST_KEYS))


def watch_operators() -> None:
    """All that are defined by now. It takes some 10 ms, so call it before a first step."""
    for name in _C._dispatch_get_all_op_names():
        is_new = name not in _watchers and may_autocast_within(name)
        if is_new and _has_a_schema(name):
            _watch(name)


watch_operators_once = functools.cache(watch_operators)


def _has_a_schema(name: str) -> bool:
    """A library may register a kernel, and leave its operator undefined."""
    own_name, _, overload = name.partition(".")
    schemas = _C._jit_get_schemas_for_operator(own_name)
    return any(schema.overload_name == overload for schema in schemas)


def _watch(name: str) -> None:
    with _lock:
        if _has_kernel_for(name, _BEFORE_TORCH_DISPATCH):  # ours, or one of its library's
            return
        namespace, _, own_name = name.partition("::")
        torchs = torch.library.get_kernel(name, _BEFORE_TORCH_DISPATCH).call_boxed
        _watchers[name] = library = torch.library.Library(namespace, "IMPL")
        kernel = functools.partial(_note_autocast, name, torchs)
        library.impl(own_name, kernel, _BEFORE_TORCH_DISPATCH, with_keyset=True)


@left_uncompiled
def _note_autocast(name: str, torchs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _running.name, _running.autocast
    try:
        _running.name, _running.autocast = name, _devices_with_autocast()
        return torchs(*args, **kwargs)
    finally:
        _running.name, _running.autocast = outer
