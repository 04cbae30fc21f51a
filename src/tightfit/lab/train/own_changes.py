"""Finds what a run has changed in the model and in the user's code, since it was built.

A resumed run builds everything again, so it lacks only those changes. What can be stored is.
Anything else is named in the snapshot, and a resume is then refused.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.torch_private.hooks import hooks_on
from tightfit.lab.own_code import Definition
from tightfit.lab.train.own_objects import is_a_librarys
from tightfit.lab.train.own_restore import StateRestorer
from tightfit.lab.train.own_state import OF_EVERY_MODULE, StateStorer, checksum_of_stored
from tightfit.replay.generators import GENERATOR_TYPES


class Place(NamedTuple):
    """An attribute that may hold state."""

    owner: Any
    name: str

    def get(self) -> Any:
        return vars(self.owner).get(self.name)

    def set(self, value: Any) -> None:
        if inspect.isclass(self.owner):
            setattr(self.owner, self.name, value)
        else:  # a module's own `__setattr__` would register a weight a second time
            vars(self.owner)[self.name] = value

    def restore(self, stored: Any, restorer: StateRestorer, key: str, device: torch.device) -> None:
        self.set(restorer.restored(stored, self.get(), key, device))


def shared_in(model: nn.Module) -> dict[str, object]:
    """What a snapshot holds with the model's weights, by name."""
    named = *model.named_modules(), *model.named_parameters(), *model.named_buffers()
    return {f"model.{name}": value for name, value in named}


def attributes_of(model: nn.Module) -> Iterator[tuple[str, Place]]:
    """A library's modules give only their public attributes, such as a dropout's `p`."""
    for path, module in model.named_modules():
        is_own = _is_own(module)
        for name in vars(module):
            is_ours = name in OF_EVERY_MODULE or "tightfit" in name or name.startswith("__")
            if not is_ours and (is_own or not name.startswith("_")):
                yield f"{path}.{name}".lstrip("."), Place(module, name)


def _is_own(module: nn.Module) -> bool:
    """Base classes count too, because FSDP makes a subclass."""
    classes = (each for each in type(module).__mro__ if issubclass(each, nn.Module))
    return not all(map(is_a_librarys, classes))


def _is_data(value: object) -> bool:
    if type(value) is Tensor:
        return not value.requires_grad
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, int, float)


def globals_in(definitions: Iterable[Definition]) -> Iterator[tuple[str, Place]]:
    """The global variables, and the attributes of the classes."""
    for definition in definitions:
        value = vars(definition.module).get(definition.name)
        yield str(definition), Place(*definition)
        if inspect.isclass(value) and value.__module__ == definition.module.__name__:
            for name, each in () if issubclass(value, enum.Enum) else vars(value).items():
                if not (name.startswith(("__", "_abc_")) or hasattr(type(each), "__get__")):
                    yield f"{definition}.{name}", Place(value, name)


def _hooks_in(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Those that the user has registered, and not those of a saving or of `parallel=`."""
    owners = shared_in(model) | {"optim": optimizer}
    return {
        f"{name.removesuffix('.')}: hook {number}": hook
        for name, owner in owners.items()
        for number, hook in enumerate(x for x in hooks_on(owner) if not _is_the_labs(x))
    }


def _is_the_labs(hook: Any) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("tightfit.", "torch.distributed.", "torch._"))


class _Reading(NamedTuple):
    stored: dict[str, dict[str, Any]]  # by section, and by key
    tokens: dict[str, object]  # by name, for what cannot be stored
    storer: StateStorer


class OwnChanges:
    """Make it once all is built, and before a snapshot is restored."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        parts: Mapping[str, object],
        definitions: list[Definition],
    ):
        """`parts` are the user's objects beside the model, by the names of their keys."""
        self._model, self._optimizer = model, optimizer
        self._parts, self._definitions = parts, definitions
        first = self._read()
        self._first_tokens = first.tokens
        self._first_objects = first.storer.left_out  # alive, so that no other gets their `id`s
        self._first_checksums = {
            section: {key: checksum_of_stored(x) for key, x in first.stored[section].items()}
            for section in ("attributes", "globals", "hooks")
        }

    def note_switch(self) -> None:
        """A switch to float32 takes the lab's wrapper off each `forward`, and a resume does too."""
        first = self._first_checksums["attributes"]
        for key in [key for key in first if key.rpartition(".")[2] == "forward"]:
            del first[key]

    def _shared(self) -> dict[str, object]:
        return shared_in(self._model) | {"optim": self._optimizer}

    def _read(self) -> _Reading:
        storer, hooks = StateStorer(self._shared()), _hooks_in(self._model, self._optimizer)
        stored: dict[str, dict[str, Any]] = {"attributes": {}}
        for key, place in attributes_of(self._model):
            value = place.get()
            has_own_state = type(place.owner).get_extra_state is not nn.Module.get_extra_state
            # `rank_state` stores the model's generators with the global ones.
            if _is_data(value) or not (has_own_state or isinstance(value, GENERATOR_TYPES)):
                stored["attributes"][key] = storer.stored(value, f"model.{key}")
        stored["parts"] = {key: storer.of_part(x, key) for key, x in self._parts.items()}
        places = globals_in(self._definitions)
        stored["globals"] = {key: storer.stored(place.get(), key) for key, place in places}
        stored["hooks"] = {key: storer.stored(hook, key) for key, hook in hooks.items()}
        storer.of_state_dict(self._optimizer, "optim")  # for its tokens

        # Only building them again brings back the modules and hooks, so those must be the same.
        # A change of precision puts the user's quantisers into new containers of ours.
        modules = (x for x in self._model.named_modules() if "tightfit" not in x[0].split(".")[-1])
        structure = {f"model.{path}": module for path, module in modules} | hooks
        for name, value in structure.items():
            storer.leave_out(name, value, by_identity=True)
        tokens = storer.tokens() | {f"model.{x}": None for x, _ in self._model.named_parameters()}
        return _Reading(stored, tokens, storer)

    def capture(self) -> dict[str, Any]:
        now, state = self._read(), dict[str, Any]()
        # An evaluation may build the model from another seed, so it gets these even if unchanged.
        always = {key for key, x in attributes_of(self._model) if _is_data(x.get())}
        for section, checksums in self._first_checksums.items():
            state[section] = {
                key: stored
                for key, stored in now.stored[section].items()
                if key in always or checksum_of_stored(stored) != checksums.get(key)
            }
        before = self._first_tokens
        changed = [key for key, x in now.tokens.items() if key not in before or x != before[key]]
        removed = self._first_checksums["hooks"].keys() - now.stored["hooks"].keys()
        deleted = self._first_checksums["attributes"].keys() - now.stored["attributes"].keys()
        return state | {
            "parts": now.stored["parts"],
            "unstored": sorted({*changed, *removed, *(f"model.{key}" for key in deleted)}),
            "aliases": now.storer.aliases(),
        }

    def restore(self, state: Mapping[str, Any], device: torch.device) -> None:
        """The model's attributes are left to `restore_attributes`. Older snapshots lack keys."""
        restorer, hooks = StateRestorer(self._shared()), _hooks_in(self._model, self._optimizer)
        for section, held in ("parts", self._parts), ("hooks", hooks):
            for key, stored in state.get(section, {}).items():
                if key in held:
                    restorer.restored(stored, held[key], key, device)
        places = dict(globals_in(self._definitions))
        for key, stored in state.get("globals", {}).items():
            owner, _, name = key.rpartition(".")
            if key in places or owner in places:  # the run may have added it to a class
                place = places.get(key) or Place(places[owner].get(), name)
                place.restore(stored, restorer, key, device)

    def wrongly_joined(self, state: Mapping[str, Any]) -> list[str]:
        """After `restore`: names for one object that the run had parted, or the reverse."""
        now = self._read().storer.aliases()
        stored = state.get("aliases", now)
        differing = {*map(tuple, now)} ^ {*map(tuple, stored)}
        return [f"whether {' and '.join(names)} are one object" for names in sorted(differing)]


def restore_attributes(model: nn.Module, stored: Mapping[str, Any], device: torch.device) -> None:
    restorer = StateRestorer(shared_in(model))
    for key, value in stored.items():
        path, _, name = key.rpartition(".")
        place = Place(model.get_submodule(path), name)
        if isinstance(value, Tensor):  # the run may have moved to another device
            value = value.to(getattr(place.get(), "device", device))
        place.restore(_migrated(value), restorer, f"model.{key}", device)


def _migrated(stored: Any) -> Any:
    """The first two releases stored a model's arrays in a form of their own."""
    if isinstance(stored, dict) and stored.keys() == {"numpy", "is_scalar"}:
        array = stored["numpy"].numpy()
        return StateStorer().stored(array[()] if stored["is_scalar"] else array, "")
    return stored
