"""What a module holds, scripted or not, and how it is called."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
"""Quicker than `module_tables`. Of a TorchScript module they give wrappers, and no dicts."""
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
"""The attributes in which every module holds its tables and hooks."""
CALL_OVERRIDE = "_compiled_call_impl"
"""An attribute that a module calls in place of its hooks and forward. Copies leave it behind."""


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dictionaries in which a module holds its own parameters, buffers and children."""
    tables = module._parameters, module._buffers, module._modules
    if isinstance(module, torch.jit.ScriptModule):  # holds them in C++, so these are copies
        return dict(tables[0].items()), dict(tables[1].items()), dict(tables[2].items())
    return tables


def modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, which takes five times as long, but level by level."""
    parts, seen = [model], {model}
    for part in parts:  # it grows as children are found
        for child in part._modules.values():
            if child is not None and child not in seen:
                parts.append(child)
                seen.add(child)
    return parts


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """As `model.parameters()`, in the order of `modules_of`."""
    weights = (weight for part in modules_of(model) for weight in part._parameters.values())
    return list({id(weight): weight for weight in weights if weight is not None}.values())


def is_set_up(module: nn.Module) -> bool:
    """Whether torch's own `__init__` has finished."""
    if isinstance(module, torch.jit.ScriptModule):
        return "_concrete_type" in vars(module) or "_actual_script_module" in vars(module)
    return "_modules" in vars(module)


def script_attributes(module: Any) -> list[str]:
    """The names of what a TorchScript module holds in C++, other than parameters and children."""
    attributes = module._concrete_type.get_attributes().items()
    names = [name for name, (_, is_parameter) in attributes if not is_parameter]
    return [name for name in names if name not in MODULE_BOOKKEEPING]


def convolve_with(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution module's forward, padding included, with other parameters."""
    output: Tensor = module._conv_forward(x, weight, bias)
    return output


def parametrizations_are_cached() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


def own_call(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs if it has no `CALL_OVERRIDE`."""
    return module._call_impl


def has_first_buckets(replica: nn.parallel.DistributedDataParallel) -> bool:
    """DDP replaces its buckets once, after its first backward."""
    return not replica._has_rebuilt_buckets
