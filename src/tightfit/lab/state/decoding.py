"""Turns what `encoding.py` has stored back into objects.

A resumed run has built its objects again, so most stored values have a *live* counterpart. That one
is filled in place where it fits, because other objects may refer to it.
"""

from __future__ import annotations

import collections
import inspect
import random
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit import Packed
from tightfit.core.object_kinds import CONTAINERS
from tightfit.core.object_parts import cells_of, held_by
from tightfit.core.views import storage_id
from tightfit.lab.errors import UsageError
from tightfit.lab.state.classes import definition_named, is_from_a_library, name_of
from tightfit.lab.state.encoding import KIND, storages_in
from tightfit.replay.generators import GENERATOR_TYPES, set_state

# In the order of GENERATOR_TYPES.
_NEW_GENERATORS = torch.Generator, random.Random, np.random.default_rng, np.random.RandomState


class Decoder:
    """`device` gets the tensors that were on a device. `shared` is what the `Encoder` had."""

    def __init__(self, device: torch.device, shared: Mapping[str, object] | None = None):
        self.device = device
        self._shared = dict(shared or {})
        self._shared_storages = storages_in(self._shared)
        # Two names for one stored tensor must end as two names for one live tensor.
        self._filled_from: dict[object, Tensor] = {}  # by the memory of the stored tensor
        self._filled_memory: set[object] = set()

    def decode(self, stored: Any, live: Any, name: str) -> Any:
        """The value that `stored` stands for. That is `live` itself, if it could be filled."""
        if type(stored) in (list, tuple):
            return self._sequence(stored, live, name)
        if isinstance(stored, Tensor):
            return self._tensor(stored, live, stored.device)
        if not isinstance(stored, dict):
            return stored
        match stored.get(KIND):
            case None:
                return self._dict(stored, live, name)
            case "by shared":
                return self._dict(self._with_shared_keys(stored["items"]), live, name)
            case "shared":
                return self._shared.get(stored["name"], live)
            case "on device":
                is_placed = isinstance(live, Tensor) and live.device.type == self.device.type
                device = live.device if is_placed else self.device
                return self._tensor(stored["tensor"], live, device)
            case "array":
                return self._array(stored["tensor"], live)
            case "scalar":
                return stored["tensor"].numpy()[()]
            case "enum":
                return _class_in(stored, name)(self.decode(stored["value"], None, name))
            case "set" | "deque":
                return self._set_or_deque(stored, live, name)
            case "subclass":
                return self._subclass(stored, live, name)
            case "generator":
                return self._generator(stored, live, name)
            case "function":
                return self._function(stored, live, name)
            case "object":
                return self._object(stored, live, name)
        return live  # it was left out

    def _sequence(self, stored: Any, live: Any, name: str) -> Any:
        live_items = dict(enumerate(live)) if isinstance(live, (list, tuple)) else {}
        items = [self.decode(x, live_items.get(index), name) for index, x in enumerate(stored)]
        if isinstance(stored, tuple):
            is_named_tuple = hasattr(live, "_make") and len(live) == len(items)
            return live._make(items) if is_named_tuple else tuple(items)
        if not isinstance(live, list):
            return items
        live[:] = items
        return live

    def _dict(self, stored: dict[Any, Any], live: Any, name: str) -> Any:
        if not isinstance(live, dict):
            live = {}
        values = {}
        for key, item in stored.items():
            path = f"{name}.{key}" if isinstance(key, (str, int)) else name
            values[key] = self.decode(item, live.get(key), path)
        live.clear()
        if type(live) is collections.Counter:  # whose own `update` adds
            dict.update(live, values)
        else:
            live.update(values)
        return live

    def _with_shared_keys(self, by_position: dict[int, Any]) -> dict[object, Any]:
        distinct = list({id(each): each for each in self._shared.values()}.values())
        return {distinct[position]: item for position, item in by_position.items()}

    def _set_or_deque(self, stored: dict[str, Any], live: Any, name: str) -> Any:
        items = [self.decode(item, None, name) for item in stored["items"]]
        if stored[KIND] == "set":
            if not isinstance(live, set):
                live = set()
            live.clear()
            live.update(items)
            return live
        if not (isinstance(live, collections.deque) and live.maxlen == stored["length"]):
            live = collections.deque(maxlen=stored["length"])
        live.clear()
        live.extend(items)
        return live

    def _subclass(self, stored: dict[str, Any], live: Any, name: str) -> Any:
        """Of a container, such as a `defaultdict`."""
        if name_of(type(live)) != stored["class"]:
            live = _empty_object(stored, name)
        items = self.decode(stored["items"], live, name)
        if isinstance(live, tuple):
            live = tuple.__new__(type(live), items)
        self._fill_attributes(stored["attributes"], live, name)
        return live

    def _generator(self, stored: dict[str, Any], live: Any, name: str) -> Any:
        if not isinstance(live, GENERATOR_TYPES):
            live = _NEW_GENERATORS[stored["type"]]()
        set_state(live, self.decode(stored["state"], None, name))
        return live

    def _function(self, stored: dict[str, Any], live: Any, name: str) -> Any:
        cells, held = cells_of(live), dict(held_by(live))
        for key in stored["held"].keys() & held.keys():
            value = self.decode(stored["held"][key], held[key], f"{name}.{key}")
            if key in cells:
                cells[key].cell_contents = value
        return live

    def _object(self, stored: dict[str, Any], live: Any, name: str) -> Any:
        is_of_another_class = "class" in stored and name_of(type(live)) != stored["class"]
        if live is None or is_of_another_class or isinstance(live, Packed):
            live = _empty_object(stored, name)
        if "state" in stored:
            state = live.state_dict()
            if isinstance(state, (dict, list)):
                state = state.copy()  # it may be the object's own, and a load may compare the two
            load_in_place(live, self.decode(stored["state"], state, name))
        self._fill_attributes(stored["attributes"], live, name)
        return live

    def _fill_attributes(self, stored: dict[str, Any], live: Any, name: str) -> None:
        # Objects come first, since other attributes may refer to their tensors.
        for key in sorted(stored, key=lambda key: not _is_an_object(stored[key])):
            before = getattr(live, key, None)
            value = self.decode(stored[key], before, f"{name}.{key}")
            if value is not before or not hasattr(live, key):
                object.__setattr__(live, key, value)  # also when a dataclass is frozen

    def _tensor(self, stored: Tensor, live: Any, device: torch.device) -> Tensor:
        value = stored.to(device)
        is_trained = isinstance(live, Tensor) and live.requires_grad and live.is_leaf
        if not (is_trained or self._can_fill(live, value)):
            return self._filled_from.get(_memory_of(stored), value)
        live.detach().copy_(value)
        self._filled_memory.add(_memory_of(live))
        self._filled_from[_memory_of(stored)] = live
        return live  # type: ignore[no-any-return]

    def _can_fill(self, live: Any, value: Tensor) -> bool:
        if type(live) not in (Tensor, nn.Parameter) or live.requires_grad or live.is_inference():
            return False
        forms = {(x.shape, x.dtype, x.device, x.layout) for x in (live, value)}
        if len(forms) > 1 or live.layout != torch.strided or 0 in live.stride():
            return False
        if storage_id(live) in self._shared_storages:  # it is the model's memory
            return False
        if _memory_of(live) in self._filled_memory:  # by another name, which may have parted
            return torch.allclose(live, value, rtol=0, atol=0, equal_nan=True)
        return True

    def _array(self, stored: Tensor, live: Any) -> Any:
        array = stored.numpy()
        is_alike = isinstance(live, np.ndarray) and live.dtype == array.dtype
        if not (is_alike and live.flags.writeable and min(live.strides, default=1) > 0):
            return array
        if isinstance(live.base, Tensor) and storage_id(live.base) in self._shared_storages:
            return array
        view = torch.from_numpy(live)
        is_filled = self._tensor(stored, view, stored.device) is view
        return live if is_filled else array


def load_in_place(part: Any, state: Any) -> None:
    """Torch's load gives an optimiser new groups and a new `state`, but others may hold the old.

    A `load_state_dict` of the user's answers for such references itself.
    """
    if not (isinstance(part, Optimizer) and is_from_a_library(type(part).load_state_dict)):
        part.load_state_dict(state)
        return
    old_groups, old_state = part.param_groups, part.state
    part.load_state_dict(state)
    pairs: list[Any] = [(old_state, part.state), *zip(old_groups, part.param_groups, strict=True)]
    for old, new in pairs:
        if old is not new:
            old.clear()
            old.update(new)
    vars(part).update(param_groups=old_groups, state=old_state)


def _memory_of(tensor: Tensor) -> object:
    """Equal for two tensors that are the same view of the same memory."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_an_object(stored: object) -> bool:
    return isinstance(stored, dict) and stored.get(KIND) == "object"


def _class_in(stored: dict[str, Any], name: str) -> Any:
    kind = definition_named(stored.get("class", ""))
    if not inspect.isclass(kind):
        raise UsageError(
            f"cannot restore {name}, which does not exist before the first step; "
            "make it in __init__"
        )
    return kind


def _empty_object(stored: dict[str, Any], name: str) -> Any:
    """Of the stored class, and made as pickle would make it."""
    kind = _class_in(stored, name)
    built_in = (*CONTAINERS, collections.defaultdict, types.SimpleNamespace, object)
    base: Any = next(each for each in kind.__mro__ if each in built_in)
    new = base.__new__(kind)
    if stored.get("factory"):
        new.default_factory = definition_named(stored["factory"])
    return new
