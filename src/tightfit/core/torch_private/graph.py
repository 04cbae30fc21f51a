"""Autograd's nodes, and what they have saved."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.class_cache import cached_by_class
from tightfit.core.torch_private.binding import bind
from tightfit.core.torch_private.modes import inside_functorch

_C: Any = torch._C
next_node_number: Callable[[], int] = bind("_C._autograd._get_sequence_nr")
unpack_saved_tensors: Callable[[Any], tuple[Any, ...]] = bind(
    "_C._FunctionBase.saved_tensors.__get__"
)
push_saved_tensor_hooks: Callable[..., None] = bind(
    "_C._autograd._push_saved_tensors_default_hooks"
)
pop_saved_tensor_hooks: Callable[[], None] = bind("_C._autograd._pop_saved_tensors_default_hooks")
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")
"""Nodes are numbered as they are made, and a backward runs ready ones from the highest down."""


def recording_gradients() -> AbstractContextManager[None]:
    """`inference_mode(False)` and `enable_grad()` in one, without their Python."""
    return _C._InferenceMode(False)  # type: ignore[no-any-return]


def function_of(node: Node) -> type | None:
    """The custom autograd Function that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


@cached_by_class
def _saved_names(kind: type) -> list[tuple[str, str | None]]:
    names = [name for name in dir(kind) if name.startswith("_saved_")]
    return [(name, f"_raw{name}" if hasattr(kind, f"_raw{name}") else None) for name in names]


def saved_tensor_names(node: Node) -> set[str]:
    """What a node may save, such as "self" and "result". A custom Function's are "tensors"."""
    prefix = "_raw_saved_"
    return {name.removeprefix(prefix) for name in dir(type(node)) if name.startswith(prefix)}


def tensors_held_by(node: Node) -> list[Tensor]:
    """What a node has saved as it is. What hooks have stored is not unpacked, but left out."""
    try:
        saved = [getattr(node, raw_name) for _, raw_name in _saved_names(type(node)) if raw_name]
    except RuntimeError:  # a backward has freed them
        return []
    singles = (each for raw in saved for each in (raw if type(raw) is tuple else [raw]))
    return [each.data for each in singles if isinstance(getattr(each, "data", None), Tensor)]


def result_bytes_of(node: Node) -> list[int]:
    """The size of each result of the forward's operator that made this node."""
    forms: list[Any] = node._input_metadata
    return [0 if f.is_nested_tensor else math.prod(f.shape) * f.dtype.itemsize for f in forms]


def settings_of(node: Node) -> list[object]:
    """The numbers and options that one of torch's own nodes holds for its backward.

    A Python number that stood for a tensor is saved as one, but never through the hooks.
    """
    settings = []
    for name, raw_name in _saved_names(type(node)):
        if raw_name is None:
            settings.append(getattr(node, name))
        elif getattr(raw := getattr(node, raw_name), "unpack_hook", True) is None:
            number = raw.data
            if number is not None and number.is_cpu and number.dim() == 0:
                settings.append(number.item())
    return settings


def inside_a_custom_function() -> bool:
    """Whether the caller runs in the forward of a custom autograd Function."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def innermost_saved_tensor_hooks() -> (
    tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None
):
    hooks: Any = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks  # type: ignore[no-any-return]


def saved_tensor_hooks_are_allowed() -> bool:
    autograd: Any = torch._C._autograd
    return bool(autograd._saved_tensors_hooks_is_enabled()) and not inside_functorch()


def is_of_torch_ops(function: object) -> bool:
    """Whether it is an operator as `torch.ops` holds them, and so may be an extension's."""
    return str(getattr(function, "__module__", "")).startswith("torch._ops")


def inside_torchs_checkpoint() -> bool:
    hooks = innermost_saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def early_stop_override() -> bool | None:
    """What torch's `set_checkpoint_early_stop` asks for, if one is open."""
    return torch.utils.checkpoint._enable_checkpoint_early_stop
