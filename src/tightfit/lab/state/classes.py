"""Which of the user's objects a snapshot can store, and how it names their classes."""

from __future__ import annotations

import io
import sys
import types
from pathlib import PurePath
from typing import Any

from torch.utils.hooks import RemovableHandle

from tightfit import Packed, RandomStreams
from tightfit.core.object_kinds import is_a_library

_STATELESS = (PurePath, io.IOBase, RemovableHandle, types.ModuleType)
# What these hold decides no number of a run: they record, wait, or run what they are given.
_STATELESS_MODULES = (
    *("wandb", "matplotlib", "tqdm", "rich", "logging", "csv", "_csv", "threading", "_thread"),
    *("torch.utils.tensorboard", "tensorboardX", "torch.distributed.fsdp", "tightfit.wrapping"),
)
_STATELESS_PREFIXES = tuple(f"{module}." for module in _STATELESS_MODULES)


def has_state_dict(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def is_stateless(value: object) -> bool:
    module = f"{type(value).__module__}."
    return isinstance(value, _STATELESS) or module.startswith(_STATELESS_PREFIXES)


def is_from_a_library(definition: Any) -> bool:
    """Whether a class or method comes with Python, torch or another package that the lab uses."""
    return is_a_library(definition.__module__)


def hides_its_state(kind: type) -> bool:
    """A library's attributes need not be all of an object's state, nor stay as they are."""
    return is_from_a_library(kind) and kind not in (Packed, RandomStreams, types.SimpleNamespace)


def name_of(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}:{getattr(definition, '__qualname__', '')}"


def definition_named(name: str) -> Any:
    """Undoes `name_of`, without importing anything. None if there is no such name."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    return found
