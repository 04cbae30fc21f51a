"""The tables in which modules, tensors and optimisers keep their hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.restoring import Restoring


def next_hook_number() -> int:
    """Hooks of every kind, on modules, tensors and nodes, are numbered as they are registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def has_hooks_since(start: int, module: nn.Module) -> bool:
    """Whether the module, its parts or their weights hold a hook numbered `start` or higher."""
    tables: list[Any] = []
    for part in module.modules():
        tables += part._forward_pre_hooks, part._forward_hooks
        tables += part._backward_pre_hooks, part._backward_hooks
    for weight in module.parameters():
        tables += weight._backward_hooks, weight._post_accumulate_grad_hooks
    return any(number >= start for table in tables for number in table or ())


def has_gradient_hooks(tensor: Tensor) -> bool:
    """From `register_hook`."""
    return bool(tensor._backward_hooks)


class without_gradient_hooks(Restoring):
    """Silences what `register_hook` added, or else `register_post_accumulate_grad_hook`."""

    def __init__(self, tensors: Sequence[Tensor], after_accumulation: bool = False):
        name = "_post_accumulate_grad_hooks" if after_accumulation else "_backward_hooks"
        self._tables = [hooks for tensor in tensors if (hooks := getattr(tensor, name))]

    def start(self) -> None:
        for hooks in self._tables:
            self.defer(hooks.update, dict(hooks))
            hooks.clear()


def set_global_module_hooks(key: str, hooks: tuple[Callable[..., None], ...] | None) -> None:
    """Sets or removes a hook before, and one after, every module's forward, even one that raises.

    The public functions make a new key each time, on which compiled code would compile again.
    """
    tables: Any = nn.modules.module
    before, after = tables._global_forward_pre_hooks, tables._global_forward_hooks
    if hooks is None:
        for table in (before, after, tables._global_forward_hooks_always_called):
            table.pop(key, None)
    else:
        before[key], after[key] = hooks
        tables._global_forward_hooks_always_called[key] = True


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Its own, before and after its forward."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    return [*before.values(), *after.values()] if before or after else []


def has_call_hooks(module: nn.Module) -> bool:
    """Whether hooks of its own run when the module is called, or in that call's backward."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return any((*forward, module._backward_pre_hooks, module._backward_hooks))


_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


def hooks_on(owner: object) -> Iterator[Any]:
    """Those of a module, a tensor or an optimiser."""
    for table in _HOOK_TABLES:
        yield from (getattr(owner, table, None) or {}).values()


def remove_gradient_hook(weight: torch.Tensor, hook: object) -> None:
    """One from `register_post_accumulate_grad_hook`. Its handle would have to be kept."""
    hooks = weight._post_accumulate_grad_hooks or {}
    for number in [number for number, each in hooks.items() if each is hook]:
        del hooks[number]
