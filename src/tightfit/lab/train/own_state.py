"""Stores the state of the user's own objects as data that `weights_only=True` can load.

A class that defines `state_dict` says itself what its state is. For any other, the state is its
attributes, at any depth, and for a function it is the variables that it encloses.

What cannot be stored is left out, and gets a token. If that token stays the same through a run,
then building the object again restores it.
"""

from __future__ import annotations

import enum
import functools
import inspect
import pickle
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.serialization import get_safe_globals

from tightfit import Packed
from tightfit.core.object_kinds import CONTAINERS
from tightfit.core.object_parts import held_by
from tightfit.core.torch_private.modules import MODULE_BOOKKEEPING
from tightfit.core.views import is_paged, is_plain, storage_id
from tightfit.lab.train.own_objects import (
    definition_named,
    has_state_dict,
    hides_its_state,
    is_a_librarys,
    is_stateless,
    name_of,
)
from tightfit.replay.generators import GENERATOR_TYPES, get_state

KIND = "tightfit.kind"  # the key that marks a dict as standing for something else
_LEFT_ALONE = {KIND: "left alone"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
OF_EVERY_MODULE = MODULE_BOOKKEEPING - {"training"}
_TORCHS_ATTRIBUTES = OF_EVERY_MODULE | {"state", "param_groups", "defaults", "_opt_called"}
_DEEPEST_TOKEN = 3  # objects within objects that cannot be stored


class _LeftOut(NamedTuple):
    value: Any
    by_identity: bool  # whether it is enough that it stays the same object


class StateStorer:
    """`shared` are the objects that a snapshot holds elsewhere, by name."""

    def __init__(self, shared: Mapping[str, object] | None = None):
        self._shared = dict(shared or {})
        self._names = {id(each): name for name, each in self._shared.items()}
        self._storages = storages_in(self._shared)
        self.left_out: dict[str, _LeftOut] = {}
        self._met: dict[int, tuple[object, list[str]]] = {}  # each mutable object, and its names

    def of_part(self, part: object, name: str) -> Any:
        """If the part itself is shared, its `state_dict` is elsewhere, and this is the rest."""
        if id(part) in self._names:
            return {KIND: "object", "attributes": self._of_attributes(part, name, ())}
        return self.stored(part, name)

    def of_state_dict(self, part: Any, name: str, parents: tuple[int, ...] = ()) -> Any:
        """Its load makes new objects, so which of them are one object does not count."""
        met, self._met = self._met, {}
        state = self.stored(part.state_dict(), f"{name}.state_dict()", parents)
        self._met = met
        return state

    def stored(self, value: Any, name: str, parents: tuple[int, ...] = ()) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._names:
            return {KIND: "shared", "name": self._names[id(value)]}
        if is_stateless(value):
            return _LEFT_ALONE
        if id(value) in parents or inspect.isclass(value):
            return self.leave_out(name, value, by_identity=True)
        parents = (*parents, id(value))
        if isinstance(value, Tensor):
            return self._of_tensor(value, name)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {KIND: kind, "tensor": torch.from_numpy(np.array(value))}
        if isinstance(value, GENERATOR_TYPES):
            kind_of = [isinstance(value, each) for each in GENERATOR_TYPES].index(True)
            state = StateStorer().stored(get_state(value), name)
            return {KIND: "generator", "type": kind_of, "state": state}
        if isinstance(value, enum.Enum):
            member = self.stored(value.value, name, parents)
            return {KIND: "enum", "class": name_of(type(value)), "value": member}
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return self._of_function(value, name, parents)
        if isinstance(value, CONTAINERS):
            return self._of_container(value, name, parents)
        if has_state_dict(value):
            state = self.of_state_dict(value, name, parents)
            attributes = self._of_attributes(value, name, parents)
            return {KIND: "object", "state": state, "attributes": attributes}
        if hasattr(value, "__dict__") and not hides_its_state(type(value)):
            if not isinstance(value, Packed):  # which never changes
                self._meet(value, name)
            attributes = self._of_attributes(value, name, parents)
            return {KIND: "object", "class": name_of(type(value)), "attributes": attributes}
        return self.leave_out(name, value)

    def leave_out(self, name: str, value: object, by_identity: bool = False) -> Any:
        self.left_out[name] = _LeftOut(value, by_identity)
        return _LEFT_ALONE

    def _meet(self, value: object, name: str) -> None:
        self._met.setdefault(id(value), (value, []))[1].append(name)

    def aliases(self) -> list[list[str]]:
        """The names of each list, dict or object that was met more than once."""
        return sorted(sorted(names) for _, names in self._met.values() if len(names) > 1)

    def tokens(self, depth: int = _DEEPEST_TOKEN) -> dict[str, object]:
        """For all that was left out: something that differs once it is changed or replaced."""
        return {name: self._token_of(*each, depth) for name, each in self.left_out.items()}

    def _token_of(self, value: Any, by_identity: bool, depth: int) -> object:
        if by_identity or not depth:
            return id(value)
        if isinstance(value, Tensor):
            if (weight := self._storages.get(storage_id(value))) is None:
                return id(value)
            return weight, value.storage_offset(), value.shape, value.stride()
        if isinstance(value, dict) or getattr(value, "__dict__", None):
            inner = StateStorer(self._shared)
            state = inner.stored([*(value if isinstance(value, dict) else vars(value)).items()], "")
            return type(value), checksum_of_stored(state), inner.tokens(depth - 1)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return zlib.crc32(pickle.dumps(value))
        # There is no telling how far a generator has come, so it counts as changed.
        return object() if isinstance(value, Iterator) else (id(value), repr(value))

    def _of_tensor(self, tensor: Tensor, name: str) -> Any:
        kind = type(tensor)
        is_loadable = kind.__module__.partition(".")[0] == "torch" or kind in get_safe_globals()
        is_loadable |= is_paged(tensor)  # it is saved as a plain one
        if not is_loadable or (not tensor.is_sparse and storage_id(tensor) in self._storages):
            return self.leave_out(name, tensor)
        if tensor.device.type == "cpu":
            return tensor.detach()
        return {KIND: "on device", "tensor": tensor.detach()}

    def _of_function(self, function: Any, name: str, parents: tuple[int, ...]) -> Any:
        if inspect.ismethod(function):  # each use of a method makes a new object
            self.leave_out(name, function.__func__, by_identity=True)
        else:
            self.leave_out(name, function, by_identity=True)
        held = {key: self.stored(x, f"{name}.{key}", parents) for key, x in held_by(function)}
        return {KIND: "function", "held": held}

    def _of_container(self, values: Any, name: str, parents: tuple[int, ...]) -> Any:
        if not isinstance(values, tuple):
            self._meet(values, name)
        if isinstance(values, dict):
            stored = self._of_dict(values, name, parents)
        else:
            items = [self.stored(x, f"{name}[{at}]", parents) for at, x in enumerate(values)]
            if isinstance(values, (list, tuple)):
                stored = items if isinstance(values, list) else tuple(items)
            else:
                kind = "set" if isinstance(values, set) else "deque"
                stored = {KIND: kind, "items": items, "length": getattr(values, "maxlen", None)}
        if type(values) in CONTAINERS or stored is _LEFT_ALONE:
            return stored
        factory = getattr(values, "default_factory", None)
        if (
            factory is not None and definition_named(name_of(factory)) is not factory
        ):  # such as a lambda
            self.leave_out(f"{name}.default_factory", factory, by_identity=True)
        return {
            KIND: "subclass",
            "class": name_of(type(values)),
            "factory": factory and name_of(factory),
            "items": stored,
            "attributes": self._of_attributes(values, name, parents),
        }

    def _of_dict(self, values: dict[Any, Any], name: str, parents: tuple[int, ...]) -> Any:
        if all(map(_is_plain_key, values)):
            return {key: self.stored(x, f"{name}.{key}", parents) for key, x in values.items()}
        if not all(id(key) in self._names for key in values):
            return self.leave_out(name, values)
        # Its keys are the model's weights or modules, which stand in the same order after a resume.
        places = {key: place for place, key in enumerate(self._names)}
        items = {
            places[id(key)]: self.stored(x, f"{name}[{self._names[id(key)]}]", parents)
            for key, x in values.items()
        }
        return {KIND: "by shared", "items": items}

    def _of_attributes(self, part: Any, name: str, parents: tuple[int, ...]) -> dict[str, Any]:
        if has_state_dict(part) and not is_a_librarys(type(part).state_dict):
            return {}
        is_of_torch = isinstance(part, (nn.Module, Optimizer))
        attributes = {
            key: value
            for key, value in getattr(part, "__dict__", {}).items()
            if not (is_of_torch and (key in _TORCHS_ATTRIBUTES or key.startswith("_optimizer_")))
        }
        if hides_its_state(type(part)):  # but a callback may set a layer's mode or a dropout's `p`
            public = attributes.items() if isinstance(part, nn.Module) else ()
            attributes = {k: x for k, x in public if type(x) in _PLAIN and not k.startswith("_")}
        attributes |= dict(part.named_children()) if isinstance(part, nn.Module) else {}
        return {key: self.stored(x, f"{name}.{key}", parents) for key, x in attributes.items()}


def storages_in(shared: Mapping[str, object]) -> dict[int, str]:
    """The name of a shared tensor for each storage."""
    tensors = {name: x for name, x in shared.items() if isinstance(x, Tensor) and is_plain(x)}
    return {storage_id(x): name for name, x in tensors.items() if x.numel()}


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _PLAIN


def checksum_of_stored(stored: Any, checksum: int = 0) -> int:
    if isinstance(stored, (dict, list, tuple)):
        checksum = zlib.crc32(f"{type(stored)}{len(stored)}".encode(), checksum)
        for item in stored.items() if isinstance(stored, dict) else stored:
            checksum = checksum_of_stored(item, checksum)
        return checksum
    if isinstance(stored, Tensor) and (is_plain(stored) or is_paged(stored)):
        checksum = checksum_of_stored([stored.dtype, *stored.shape], checksum)
        values = torch.empty(stored.shape, dtype=stored.dtype, device="cpu").copy_(stored)
        return zlib.crc32(values.flatten().view(torch.uint8).numpy().data, checksum)
    return zlib.crc32(repr(stored).encode(errors="replace"), checksum)
