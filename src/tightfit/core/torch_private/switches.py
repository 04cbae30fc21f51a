"""The global switches that choose among kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tightfit.core.denormals import keeps_denormals
from tightfit.core.torch_private.binding import bind

_C: Any = torch._C


class Switch(NamedTuple):
    get: Callable[[], Any]  # gives None if it cannot tell
    set: Callable[[Any], object]


def _switch(name: str, setter: str | None = None) -> Switch:
    """A switch that this torch lacks reads as None, and so is never set."""
    get, set_ = getattr(_C, f"_get_{name}", _unknown), bind(f"_C._set_{setter or name}")
    return Switch(get, lambda to: set_(*to) if type(to) is tuple else set_(to))


def _unknown(*_: object) -> None:
    return None


def _older_tf32_switch(name: str) -> Switch:
    """Torch refuses to read one of these while the newer switches contradict it."""
    switch = _switch(name)

    def get() -> Any:
        try:
            return switch.get()
        except RuntimeError:
            return None

    return Switch(get, switch.set)


def _precision_switch(backend: str, operator: str) -> Switch:
    get = getattr(_C, "_get_fp32_precision_getter", _unknown)
    set_ = bind("_C._set_fp32_precision_setter")
    return Switch(
        functools.partial(get, backend, operator), functools.partial(set_, backend, operator)
    )


# `thread_settings` counts on the first two. A switch that also moves others comes before them.
KERNEL_SWITCHES = {
    # Reading it also gives a new thread the process's count, which its first product would ignore.
    "threads": Switch(torch.get_num_threads, torch.set_num_threads),
    "denormals": Switch(keeps_denormals, lambda keeps: torch.set_flush_denormal(not keeps)),
    **{
        f"{kernel} attention": _switch(f"{kernel}_sdp_enabled", f"sdp_use_{kernel}")
        for kernel in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
    },
    **{
        name: _switch(name)
        for name in (
            "sdp_priority_order",
            "math_sdp_allow_fp16_bf16_reduction",
            "cudnn_enabled",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "mkldnn_enabled",
            "mkldnn_deterministic",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
        )
    },
    "deterministic_algorithms": Switch(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda to: _C._set_deterministic_algorithms(to[0], warn_only=to[1]),
    ),
    **{n: _older_tf32_switch(n) for n in ("float32_matmul_precision", "cudnn_allow_tf32")},
    "generic all": _precision_switch("generic", "all"),
    **{
        f"{backend} {operator}": _precision_switch(backend, operator)
        for backend in ("cuda", "mkldnn")
        for operator in ("all", "matmul", "conv", "rnn")
    },
}
