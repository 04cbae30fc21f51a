"""One call of the model: what kind of batch it has, how large that is, and copies for trials."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.devices import accelerator_type
from tightfit.core.identity import Identity
from tightfit.core.nested import map_leaves
from tightfit.core.torch_private import versions_of
from tightfit.core.views import exact_copy, is_weight

_DEEPEST = 8


def _is_object(value: object) -> bool:
    """Whether it is data with attributes, such as a cache of keys and values."""
    is_code = callable(value) or isinstance(value, (enum.Enum, types.ModuleType, Tensor))
    return bool(getattr(value, "__dict__", None)) and not is_code


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Items of one list share a path, since their number may change from batch to batch."""
    if isinstance(value, list):
        parts = [("[]", item) for item in value]
    elif isinstance(value, (tuple, dict)):
        parts = list(value.items() if isinstance(value, dict) else enumerate(value))  # type: ignore[arg-type]
    elif _is_object(value):
        parts = list(vars(value).items())
    elif dataclasses.is_dataclass(value) and not callable(value):
        parts = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        yield path, value
        return
    for name, part in parts if depth else ():
        yield from _walk(part, f"{path}/{name}", depth - 1)


def tensors_within(value: Any) -> list[Tensor]:
    """As `tensors_in`, and also those among the attributes of other objects."""
    found = (leaf for _, leaf in _walk(value, "", _DEEPEST) if isinstance(leaf, Tensor))
    return list({id(tensor): tensor for tensor in found}.values())


def _autocast() -> tuple[tuple[str, torch.dtype, bool], ...]:
    devices = filter(torch.is_autocast_enabled, filter(None, ("cpu", accelerator_type())))
    is_cached = torch.is_autocast_cache_enabled()
    return tuple((device, torch.get_autocast_dtype(device), is_cached) for device in devices)


class Call:
    """Calls of one `kind` run the same operators, and differ only in their `sizes`."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.arguments, self.autocast = (args, kwargs), _autocast()
        self.sizes: Counter[tuple[str, Hashable]] = Counter()
        forms: set[object] = set()
        for path, value in _walk(self.arguments, "", _DEEPEST):
            if not isinstance(value, Tensor):  # a number may be a step's index, or a temperature
                forms.add((path, value if isinstance(value, bool) else type(value)))
                self.sizes[path, "count"] += 1
                continue
            forms.add((path, value.dtype, value.device, value.dim(), value.requires_grad))
            self.sizes[path, "count"] += 1
            shape = [value.numel()] if value.is_nested else value.shape
            for dimension, size in enumerate(shape):
                self.sizes[path, dimension] = max(self.sizes[path, dimension], size)
            # Attention often skips a mask that hides nothing, and then takes less memory.
            if "mask" in path and value.layout is torch.strided and not value.is_nested:
                is_uniform = not value.numel() or bool(value.max() == value.min())
                self.sizes[path, "padding"] |= not is_uniform
        modes = tuple((m.training, "forward" in vars(m)) for m in model.modules())
        weights = tuple((w.requires_grad, w.dtype, w.device, w.shape) for w in model.parameters())
        self.kind = frozenset(forms), self.autocast, modes, weights

    def batch(self) -> list[Tensor]:
        return [tensor for tensor in tensors_within(self.arguments) if not is_weight(tensor)]


def growth(sizes: Counter[Any], planned: Counter[Any]) -> float:
    """How many times larger the most grown argument is. It is 1 if none is larger in any way."""
    factors: dict[str, float] = {}
    for key, size in sizes.items():
        if size > planned[key]:
            factors[key[0]] = factors.get(key[0], 1) * (size / planned[key] if planned[key] else 2)
    return max(factors.values(), default=1)


class Copies:
    """Arguments for trials, so that a forward which changes them leaves the real ones alone."""

    def __init__(self, call: Call, model: nn.Module):
        self._arguments, self._originals = call.arguments, call.batch()
        self._shared = {id(each): each for each in (*model.modules(), *model.parameters())}
        self._copies = list(map(_copy_of, self._originals))
        self._versions = versions_of(self._copies)

    def fresh(self) -> Any:
        """A tensor is copied again only if it has changed, for that counts as the step's memory."""
        for number, version in enumerate(versions_of(self._copies)):
            if version != self._versions[number]:
                self._copies[number] = _copy_of(self._originals[number])
        self._versions = versions_of(self._copies)
        memo = self._shared | dict(zip(map(id, self._originals), self._copies, strict=True))

        def replace(leaf: Any) -> Any:
            if not _is_object(leaf):
                return memo.get(id(leaf), leaf)
            memo.update({id(t): t for t in tensors_within(leaf) if id(t) not in memo})
            try:
                return copy.deepcopy(leaf, memo)
            except TypeError:  # it holds a lock or a file, and so is a service and no batch
                return leaf

        return map_leaves(self._arguments, replace)


def _copy_of(tensor: Tensor) -> Tensor:
    duplicate = exact_copy(tensor).requires_grad_(tensor.requires_grad)
    # The model may change a result in place, but not a leaf.
    return Identity(tensor).give_to(duplicate if tensor.is_leaf else duplicate.clone())
