"""Running an optimiser's own step on other tensors, and giving tensors to a kernel of ours."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def is_contiguous_cpu_memory(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a plain tensor of this dtype, whose elements lie in order from its address."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.dtype is dtype
        and value.is_cpu
        and value.layout is torch.strided
        and value.is_contiguous()
        and not (value.is_neg() or value._is_zerotensor())
    )


def optimizer_like(
    optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, Any]
) -> torch.optim.Optimizer:
    """One of the same class and options, for other weights, and with no hooks on its step."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict, state))
    vars(twin).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
    return twin


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Leaves out the global hooks too, which torch calls from a wrapper around each `step`."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
