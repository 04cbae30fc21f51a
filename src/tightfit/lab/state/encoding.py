"""Encodes Python objects as data that `torch.load(weights_only=True)` can read.

A class that defines `state_dict` says itself what its state is. For any other, the state is its
attributes, at any depth, and for a function it is the variables that it encloses. Numbers, strings,
tensors, lists and dicts stay as they are. Anything else becomes a dict with a `KIND`:

    {"count": 3, "seen": {1, 2}}
    {"count": 3, "seen": {KIND: "set", "items": [1, 2], "length": None}}

What cannot be encoded, such as an iterator, is left out and gets a fingerprint. If the fingerprint
stays the same through a run, then building the object again restores it.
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
from tightfit.lab.state.classes import (
    definition_named,
    has_state_dict,
    hides_its_state,
    is_from_a_library,
    is_stateless,
    name_of,
)
from tightfit.replay.generators import GENERATOR_TYPES, get_state

KIND = "tightfit.kind"  # the key that marks a dict as standing for something else
OF_EVERY_MODULE = MODULE_BOOKKEEPING - {"training"}
_LEFT_ALONE = {KIND: "left alone"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_TORCHS_ATTRIBUTES = OF_EVERY_MODULE | {"state", "param_groups", "defaults", "_opt_called"}
# NumPy's bools, integers, floats and complex numbers, as far as a tensor can hold them.
_NUMERIC_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
_FINGERPRINT_DEPTH = 3  # objects within objects that cannot be encoded

_Parents = tuple[int, ...]  # the ids of the objects around a value, by which a cycle shows


class _LeftOut(NamedTuple):
    value: Any
    by_identity: bool  # whether it is enough that it stays the same object


class Encoder:
    """`shared` are the objects that a snapshot holds elsewhere, such as weights, by name.

    Each method's `name` is the value's path, as in `callbacks.mine.count`, for messages.
    """

    def __init__(self, shared: Mapping[str, object] | None = None):
        self._shared = dict(shared or {})
        self._shared_names = {id(each): name for name, each in self._shared.items()}
        self._shared_storages = storages_in(self._shared)
        self.left_out: dict[str, _LeftOut] = {}
        self._seen: dict[int, tuple[object, list[str]]] = {}  # each mutable object, and its names

    def encode(self, value: Any, name: str, parents: _Parents = ()) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._shared_names:
            return {KIND: "shared", "name": self._shared_names[id(value)]}
        if is_stateless(value):
            return _LEFT_ALONE
        if id(value) in parents or inspect.isclass(value):
            return self.leave_out(name, value, by_identity=True)
        parents = (*parents, id(value))
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if is_numeric_array(value):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {KIND: kind, "tensor": torch.from_numpy(np.array(value))}
        if isinstance(value, GENERATOR_TYPES):
            number = next(n for n, each in enumerate(GENERATOR_TYPES) if isinstance(value, each))
            state = Encoder().encode(get_state(value), name)
            return {KIND: "generator", "type": number, "state": state}
        if isinstance(value, enum.Enum):
            member = self.encode(value.value, name, parents)
            return {KIND: "enum", "class": name_of(type(value)), "value": member}
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return self._function(value, name, parents)
        if isinstance(value, CONTAINERS):
            return self._container(value, name, parents)
        if has_state_dict(value):
            state = self.encode_state_dict(value, name, parents)
            attributes = self._attributes(value, name, parents)
            return {KIND: "object", "state": state, "attributes": attributes}
        if hasattr(value, "__dict__") and not hides_its_state(type(value)):
            if not isinstance(value, Packed):  # which never changes
                self._note_name(value, name)
            attributes = self._attributes(value, name, parents)
            return {KIND: "object", "class": name_of(type(value)), "attributes": attributes}
        return self.leave_out(name, value)

    def encode_part(self, part: object, name: str) -> Any:
        """If the part itself is shared, its `state_dict` is elsewhere, and this is the rest."""
        if id(part) in self._shared_names:
            return {KIND: "object", "attributes": self._attributes(part, name, ())}
        return self.encode(part, name)

    def encode_state_dict(self, part: Any, name: str, parents: _Parents = ()) -> Any:
        """Loading it makes new objects, so aliases among its entries do not count."""
        seen_outside, self._seen = self._seen, {}
        state = self.encode(part.state_dict(), f"{name}.state_dict()", parents)
        self._seen = seen_outside
        return state

    def leave_out(self, name: str, value: object, by_identity: bool = False) -> Any:
        self.left_out[name] = _LeftOut(value, by_identity)
        return _LEFT_ALONE

    def aliases(self) -> list[list[str]]:
        """The names of each list, dict or object that was reached by more than one."""
        return sorted(sorted(names) for _, names in self._seen.values() if len(names) > 1)

    def fingerprints(self, depth: int = _FINGERPRINT_DEPTH) -> dict[str, object]:
        """For all that was left out: something that differs once it is changed or replaced."""
        return {name: self._fingerprint(each, depth) for name, each in self.left_out.items()}

    def _fingerprint(self, left_out: _LeftOut, depth: int) -> object:
        value = left_out.value
        if left_out.by_identity or depth == 0:
            return id(value)
        if isinstance(value, Tensor):
            weight = self._shared_storages.get(storage_id(value))
            if weight is None:
                return id(value)
            return weight, value.storage_offset(), value.shape, value.stride()
        if isinstance(value, dict) or getattr(value, "__dict__", None):
            contents = value if isinstance(value, dict) else vars(value)
            inner = Encoder(self._shared)
            encoded = inner.encode(list(contents.items()), "")
            return type(value), checksum_of_encoded(encoded), inner.fingerprints(depth - 1)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return zlib.crc32(pickle.dumps(value))
        if isinstance(value, Iterator):
            return object()  # there is no telling how far it has come, so it counts as changed
        return id(value), repr(value)

    def _note_name(self, value: object, name: str) -> None:
        _, names = self._seen.setdefault(id(value), (value, []))
        names.append(name)

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        if not _is_loadable(tensor):
            return self.leave_out(name, tensor)
        if not tensor.is_sparse and storage_id(tensor) in self._shared_storages:
            return self.leave_out(name, tensor)  # a view of a weight follows that weight
        if tensor.device.type == "cpu":
            return tensor.detach()
        return {KIND: "on device", "tensor": tensor.detach()}

    def _function(self, function: Any, name: str, parents: _Parents) -> Any:
        # Each use of a method makes a new object, so its function stands for it.
        code = function.__func__ if inspect.ismethod(function) else function
        self.leave_out(name, code, by_identity=True)
        held = {key: self.encode(x, f"{name}.{key}", parents) for key, x in held_by(function)}
        return {KIND: "function", "held": held}

    def _container(self, values: Any, name: str, parents: _Parents) -> Any:
        if not isinstance(values, tuple):
            self._note_name(values, name)
        if isinstance(values, dict):
            encoded = self._dict(values, name, parents)
        else:
            encoded = self._sequence(values, name, parents)
        if type(values) in CONTAINERS or encoded is _LEFT_ALONE:
            return encoded

        factory = getattr(values, "default_factory", None)
        if factory is not None and definition_named(name_of(factory)) is not factory:  # a lambda
            self.leave_out(f"{name}.default_factory", factory, by_identity=True)
        return {
            KIND: "subclass",
            "class": name_of(type(values)),
            "factory": None if factory is None else name_of(factory),
            "items": encoded,
            "attributes": self._attributes(values, name, parents),
        }

    def _sequence(self, values: Any, name: str, parents: _Parents) -> Any:
        items = [self.encode(x, f"{name}[{index}]", parents) for index, x in enumerate(values)]
        if isinstance(values, list):
            return items
        if isinstance(values, tuple):
            return tuple(items)
        kind = "set" if isinstance(values, set) else "deque"
        return {KIND: kind, "items": items, "length": getattr(values, "maxlen", None)}

    def _dict(self, values: dict[Any, Any], name: str, parents: _Parents) -> Any:
        if all(map(_is_plain_key, values)):
            return {key: self.encode(x, f"{name}.{key}", parents) for key, x in values.items()}
        if not all(id(key) in self._shared_names for key in values):
            return self.leave_out(name, values)
        # Its keys are the model's weights or modules, which stand in the same order after a resume.
        positions = {key: position for position, key in enumerate(self._shared_names)}
        items = {}
        for key, value in values.items():
            path = f"{name}[{self._shared_names[id(key)]}]"
            items[positions[id(key)]] = self.encode(value, path, parents)
        return {KIND: "by shared", "items": items}

    def _attributes(self, part: Any, name: str, parents: _Parents) -> dict[str, Any]:
        attributes = _attributes_with_state(part)
        return {key: self.encode(x, f"{name}.{key}", parents) for key, x in attributes.items()}


def _attributes_with_state(part: Any) -> dict[str, Any]:
    """Those that are not in its `state_dict`, and are no bookkeeping of torch's."""
    if has_state_dict(part) and not is_from_a_library(type(part).state_dict):
        return {}  # the user's own `state_dict` answers for everything
    attributes = dict(getattr(part, "__dict__", {}))
    if isinstance(part, (nn.Module, Optimizer)):
        attributes = {key: x for key, x in attributes.items() if not _is_torchs(key)}
    if not isinstance(part, nn.Module):
        return {} if hides_its_state(type(part)) else attributes
    if hides_its_state(type(part)):  # but a callback may set a layer's mode or a dropout's `p`
        public = {key: x for key, x in attributes.items() if not key.startswith("_")}
        attributes = {key: x for key, x in public.items() if type(x) in _PLAIN}
    return attributes | dict(part.named_children())


def _is_torchs(attribute: str) -> bool:
    return attribute in _TORCHS_ATTRIBUTES or attribute.startswith("_optimizer_")


def _is_loadable(tensor: Tensor) -> bool:
    """A paged tensor is saved as a plain one."""
    is_torchs_class = type(tensor).__module__.partition(".")[0] == "torch"
    return is_torchs_class or is_paged(tensor) or type(tensor) in get_safe_globals()


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in _PLAIN


def is_numeric_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype in _NUMERIC_DTYPES


def storages_in(shared: Mapping[str, object]) -> dict[int, str]:
    """The name of a shared tensor for each storage."""
    tensors = {name: x for name, x in shared.items() if isinstance(x, Tensor) and is_plain(x)}
    return {storage_id(x): name for name, x in tensors.items() if x.numel()}


def checksum_of_encoded(encoded: Any, checksum: int = 0) -> int:
    if isinstance(encoded, (dict, list, tuple)):
        checksum = zlib.crc32(f"{type(encoded)}{len(encoded)}".encode(), checksum)
        items = encoded.items() if isinstance(encoded, dict) else encoded
        for item in items:
            checksum = checksum_of_encoded(item, checksum)
        return checksum
    if isinstance(encoded, Tensor) and (is_plain(encoded) or is_paged(encoded)):
        checksum = checksum_of_encoded([encoded.dtype, *encoded.shape], checksum)
        values = torch.empty(encoded.shape, dtype=encoded.dtype, device="cpu").copy_(encoded)
        return zlib.crc32(values.flatten().view(torch.uint8).numpy().data, checksum)
    return zlib.crc32(repr(encoded).encode(errors="replace"), checksum)
