"""Where a run may keep state beside its weights: in the model's attributes, and in globals."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.compiler import compiled_module_class
from tightfit.lab.own_code import Definition
from tightfit.lab.state.classes import is_from_a_library
from tightfit.lab.state.decoding import Decoder
from tightfit.lab.state.encoding import OF_EVERY_MODULE


class Attribute(NamedTuple):
    """Of an `nn.Module`, a class or a Python module."""

    owner: Any
    name: str

    def get(self) -> Any:
        return vars(self.owner).get(self.name)

    def set(self, value: Any) -> None:
        if inspect.isclass(self.owner):
            setattr(self.owner, self.name, value)
        else:  # a module's own `__setattr__` would register a weight a second time
            vars(self.owner)[self.name] = value

    def restore(self, stored: Any, decoder: Decoder, path: str) -> None:
        self.set(decoder.decode(stored, self.get(), path))


def shared_in(model: nn.Module) -> dict[str, object]:
    """What a snapshot holds with the model's weights, by name. Other state only refers to these."""
    named = *model.named_modules(), *model.named_parameters(), *model.named_buffers()
    return {f"model.{name}": value for name, value in named}


def attributes_of(model: nn.Module) -> Iterator[tuple[str, Attribute]]:
    """A library's modules give only their public attributes, such as a dropout's `p`."""
    for path, module in model.named_modules():
        if type(module) is compiled_module_class():  # its state is that of the module within
            continue
        is_users = _is_users(module)
        for name in vars(module):
            if name in OF_EVERY_MODULE or "tightfit" in name or name.startswith("__"):
                continue
            if is_users or not name.startswith("_"):
                yield f"{path}.{name}".lstrip("."), Attribute(module, name)


def _is_users(module: nn.Module) -> bool:
    """Base classes count too, because FSDP makes a subclass."""
    classes = (each for each in type(module).__mro__ if issubclass(each, nn.Module))
    return not all(map(is_from_a_library, classes))


def globals_in(definitions: Iterable[Definition]) -> Iterator[tuple[str, Attribute]]:
    """The global variables, and the attributes of the classes among them."""
    for definition in definitions:
        variable = Attribute(owner=definition.module, name=definition.name)
        yield str(definition), variable
        value = variable.get()
        if not inspect.isclass(value) or issubclass(value, enum.Enum):
            continue
        if value.__module__ != definition.module.__name__:  # it is only imported there
            continue
        for name, member in vars(value).items():
            is_method_or_property = hasattr(type(member), "__get__")
            if not (is_method_or_property or name.startswith(("__", "_abc_"))):
                yield f"{definition}.{name}", Attribute(value, name)


def restore_attributes(model: nn.Module, stored: Mapping[str, Any], device: torch.device) -> None:
    decoder = Decoder(device, shared_in(model))
    for key, value in stored.items():
        path, _, name = key.rpartition(".")
        attribute = Attribute(model.get_submodule(path), name)
        attribute.restore(_beside(attribute.get(), value, device), decoder, f"model.{key}")


def restore_buffers(model: nn.Module, stored: Mapping[str, Tensor], device: torch.device) -> None:
    decoder = Decoder(device)
    for key, value in stored.items():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        live = getattr(module, name, None)
        setattr(module, name, decoder.decode(_beside(live, value, device), live, f"model.{key}"))


def _beside(live: Any, stored: Any, device: torch.device) -> Any:
    """Moves a stored tensor to where its live one is, since the run may have changed devices."""
    if isinstance(stored, Tensor):
        return stored.to(getattr(live, "device", device))
    return stored
