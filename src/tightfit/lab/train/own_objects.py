"""Tells the user's objects from a library's, and finds where each keeps its state."""

from __future__ import annotations

import functools
import inspect
import io
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from torch.utils.hooks import RemovableHandle

from tightfit import Packed, RandomStreams

_STATELESS = (PurePath, io.IOBase, RemovableHandle, types.ModuleType)
# What these hold decides no number of a run: they record, wait, or run what they are given.
_STATELESS_MODULES = (
    *("wandb", "matplotlib", "tqdm", "rich", "logging", "csv", "_csv", "threading", "_thread"),
    *("torch.utils.tensorboard", "tensorboardX", "torch._dynamo", "torch.distributed.fsdp"),
    "tightfit.wrapping",
)
_STATELESS_PREFIXES = tuple(f"{module}." for module in _STATELESS_MODULES)


def has_state_dict(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def is_stateless(value: object) -> bool:
    module = f"{type(value).__module__}."
    return isinstance(value, _STATELESS) or module.startswith(_STATELESS_PREFIXES)


def is_a_librarys(definition: Any) -> bool:
    """Whether a class or method comes with Python, torch or another package that the lab uses."""
    return _is_a_library(definition.__module__)


def _is_a_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "tightfit")


def hides_its_state(kind: type) -> bool:
    """A library's attributes need not be all of an object's state, nor stay as they are."""
    return is_a_librarys(kind) and kind not in (Packed, RandomStreams, types.SimpleNamespace)


def cells_of(function: Any) -> dict[str, types.CellType]:
    if not inspect.isfunction(function) or _is_a_library(function.__globals__.get("__name__", "")):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def held_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The values in which a function may keep state. Of a library's decorator, what it wraps."""
    if isinstance(function, functools.partial):
        yield from {"func": function.func, "args": function.args}.items()
        yield "keywords", function.keywords
    elif inspect.ismethod(function):
        yield "__self__", function.__self__
    elif inspect.isfunction(function) and not _is_a_library(
        function.__globals__.get("__name__", "")
    ):
        yield from {"__dict__": vars(function), "__defaults__": function.__defaults__}.items()
        for name, cell in cells_of(function).items():
            with suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
    elif hasattr(function, "__wrapped__"):
        yield "__wrapped__", function.__wrapped__


def name_of(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}:{getattr(definition, '__qualname__', '')}"


def definition_named(name: str) -> Any:
    """It imports nothing. None if there is no such name."""
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda x, y: getattr(x, y, None), path.split("."), sys.modules.get(module)
    )
