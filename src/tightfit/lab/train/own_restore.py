"""Restores what `own_state` has stored.

It does so in place where that fits, because a part may refer to one thing by several names.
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
from tightfit.lab.train.own_objects import (
    definition_named,
    is_a_librarys,
    name_of,
)
from tightfit.lab.train.own_state import KIND, storages_in
from tightfit.replay.generators import GENERATOR_TYPES, set_state

_NEW_GENERATORS = torch.Generator, random.Random, np.random.default_rng, np.random.RandomState


class StateRestorer:
    """`shared` are the objects that a snapshot holds elsewhere, as `StateStorer` had them."""

    def __init__(self, shared: Mapping[str, object] | None = None):
        self._shared = dict(shared or {})
        self._storages = storages_in(self._shared)
        self._homes: dict[object, Tensor] = {}  # by a stored tensor's place, the one that it filled
        self._filled: set[object] = set()  # the places of those

    def restored(self, stored: Any, held: Any, name: str, device: torch.device) -> Any:
        """What `stored` stands for. Objects and containers in `held` are filled in place."""

        def inner(item: Any, before: Any = None, key: object = None) -> Any:
            return self.restored(item, before, name if key is None else f"{name}.{key}", device)

        if type(stored) in (list, tuple):
            befores = [*held] if isinstance(held, (list, tuple)) else []
            items = [inner(x, *befores[at : at + 1]) for at, x in enumerate(stored)]
            if isinstance(stored, tuple):
                is_named = hasattr(held, "_make") and len(held) == len(items)
                return held._make(items) if is_named else tuple(items)
            if isinstance(held, list):
                held[:] = items
            return held if isinstance(held, list) else items
        if not isinstance(stored, dict):
            return self._tensor(stored, held) if isinstance(stored, Tensor) else stored

        match stored.get(KIND):
            case None | "by shared" as kind:
                shared = [*{id(each): each for each in self._shared.values()}.values()]
                into = held if isinstance(held, dict) else {}
                pairs = (
                    ((shared[n], x) for n, x in stored["items"].items()) if kind else stored.items()
                )
                values = {key: inner(x, into.get(key), None if kind else key) for key, x in pairs}
                into.clear()
                dict.update(into, values) if type(into) is collections.Counter else into.update(
                    values
                )
                return into
            case "shared":
                return self._shared.get(stored["name"], held)
            case "on device":
                is_placed = isinstance(held, Tensor) and held.device.type == device.type
                return self._tensor(stored["tensor"], held, held.device if is_placed else device)
            case "enum":
                return _class_in(stored, name)(inner(stored["value"]))
            case "function":
                cells, present = cells_of(held), dict(held_by(held))
                for key in stored["held"].keys() & present.keys():
                    value = inner(stored["held"][key], present[key], key)
                    if key in cells:
                        cells[key].cell_contents = value
            case "subclass":
                if name_of(type(held)) != stored["class"]:
                    held = _new(stored, name)
                items = inner(stored["items"], held)
                held = tuple.__new__(type(held), items) if isinstance(held, tuple) else held
                self._restore_attributes(stored["attributes"], held, name, device)
            case "array":
                return self._array(stored["tensor"], held)
            case "scalar":
                return stored["tensor"].numpy()[()]
            case "set" | "deque" as kind:
                items = [*map(inner, stored["items"])]
                made: Any = (
                    set(items) if kind == "set" else collections.deque(items, stored["length"])
                )
                if (
                    not isinstance(held, type(made))
                    or getattr(held, "maxlen", None) != stored["length"]
                ):
                    return made
                held.clear()
                (held.update if kind == "set" else held.extend)(made)
            case "generator":
                is_held = isinstance(held, GENERATOR_TYPES)
                generator = held if is_held else _NEW_GENERATORS[stored["type"]]()
                set_state(generator, inner(stored["state"]))
                return generator
            case "object":
                is_another = "class" in stored and name_of(type(held)) != stored["class"]
                if held is None or is_another or isinstance(held, Packed):
                    held = _new(stored, name)
                if "state" in stored:
                    now = held.state_dict()
                    # The dict may be the object's own, and a load may compare the two.
                    load_in_place(held, inner(stored["state"], _copy_of(now)))
                self._restore_attributes(stored["attributes"], held, name, device)
        return held

    def _restore_attributes(
        self, stored: dict[str, Any], held: Any, name: str, device: torch.device
    ) -> None:
        # Objects come first, since other attributes may refer to their tensors.
        for key, item in sorted(stored.items(), key=_is_no_object):
            before = getattr(held, key, None)
            value = self.restored(item, before, f"{name}.{key}", device)
            if value is not before or not hasattr(held, key):
                object.__setattr__(held, key, value)  # also when a dataclass is frozen

    def _tensor(self, stored: Tensor, held: Any, device: torch.device | None = None) -> Tensor:
        value = stored.to(device or stored.device)
        is_trained = isinstance(held, Tensor) and held.requires_grad and held.is_leaf
        if not (is_trained or self._can_fill(held, value)):
            return self._homes.get(_place_of(stored), value)
        held.detach().copy_(value)
        self._filled.add(_place_of(held))
        self._homes[_place_of(stored)] = held
        return held  # type: ignore[no-any-return]

    def _array(self, stored: Tensor, held: Any) -> Any:
        array = stored.numpy()
        is_like = isinstance(held, np.ndarray) and held.dtype == array.dtype
        if not (is_like and held.flags.writeable and min(held.strides, default=1) > 0):
            return array
        if isinstance(held.base, Tensor) and storage_id(held.base) in self._storages:
            return array
        view = torch.from_numpy(held)
        return held if self._tensor(stored, view) is view else array

    def _can_fill(self, held: Any, value: Tensor) -> bool:
        """Not if `held` is the model's memory, or was one with a tensor that has since parted."""
        if type(held) not in (Tensor, nn.Parameter) or held.requires_grad or held.is_inference():
            return False
        forms = {(x.shape, x.dtype, x.device, x.layout) for x in (held, value)}
        if len(forms) > 1 or held.layout != torch.strided or 0 in held.stride():
            return False
        if storage_id(held) in self._storages:
            return False
        return _place_of(held) not in self._filled or torch.allclose(held, value, 0, 0, True)


def load_in_place(part: Any, state: Any) -> None:
    """Torch's load gives an optimiser new groups and a new `state`, but others may hold the old.

    A `load_state_dict` of the user's answers for such references itself.
    """
    if not (isinstance(part, Optimizer) and is_a_librarys(type(part).load_state_dict)):
        part.load_state_dict(state)
        return
    groups, of_weights = part.param_groups, part.state
    part.load_state_dict(state)
    pairs: list[Any] = [(of_weights, part.state), *zip(groups, part.param_groups, strict=True)]
    for old, new in pairs:
        if old is not new:
            old.clear()
            old.update(new)
    vars(part).update(param_groups=groups, state=of_weights)


def _place_of(tensor: Tensor) -> object:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_no_object(attribute: tuple[str, Any]) -> bool:
    return not (isinstance(attribute[1], dict) and attribute[1].get(KIND) == "object")


def _copy_of(state: Any) -> Any:
    return state.copy() if isinstance(state, (dict, list)) else state


def _class_in(stored: dict[str, Any], name: str) -> Any:
    if not inspect.isclass(kind := definition_named(stored.get("class", ""))):
        raise UsageError(
            f"cannot restore {name}, which does not exist before the first step; "
            "make it in __init__"
        )
    return kind


def _new(stored: dict[str, Any], name: str) -> Any:
    """An empty object of the stored class, made as pickle would make it."""
    kind = _class_in(stored, name)
    built_in = (*CONTAINERS, collections.defaultdict, types.SimpleNamespace, object)
    base: Any = next(each for each in kind.__mro__ if each in built_in)
    new = base.__new__(kind)
    if stored.get("factory"):
        new.default_factory = definition_named(stored["factory"])
    return new
