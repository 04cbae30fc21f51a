"""What follows from a Python object's class: whose it is, and where it keeps its state."""

from __future__ import annotations

import argparse
import enum
import functools
import io
import sys
import threading
import types
from collections import OrderedDict, UserDict, UserList, deque
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.class_cache import cached_by_class, is_written_in_c

ATOMS = frozenset({type(None), bool, int, float, str, bytes, Tensor, nn.Parameter, torch.dtype})
"""The usual classes of values that hold no Python state."""
CONTAINERS = (tuple, list, dict, OrderedDict, set, deque)
# The attributes of DDP and FSDP describe their communication, which is not rewound.
DISTRIBUTED = ("torch.distributed", "torch.nn.parallel")

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "numba", "triton", "tightfit"}
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local, UserDict, UserList)
_SERVICES = type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase


@functools.lru_cache(maxsize=4096)
def is_a_library(module_name: object) -> bool:
    """Whether it is part of Python, torch or their like, which look after their own state."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_users_function(value: object) -> bool:
    """By its globals, since a library's decorator copies `__module__` from what it wraps."""
    return type(value) is types.FunctionType and not is_a_library(value.__globals__.get("__name__"))


def is_installed(function: types.FunctionType) -> bool:
    """Whether it is of a package from pip or its like, and not of the user's own project."""
    return is_in_a_package(function.__code__.co_filename)


@functools.lru_cache(maxsize=4096)
def is_in_a_package(file: str) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(PurePath(file).parts)


class Kind(NamedTuple):
    has_open_attributes: bool  # whether they are state that we may read and put back
    own_bases: list[int]  # where in `__mro__` those are that are not a library's
    slots: list[str]


@cached_by_class
def kind_of(kind: type) -> Kind:
    bases = [base for base in kind.__mro__ if not is_written_in_c(base)]
    own = [base for base in bases if not is_a_library(base.__module__)]
    slots = [
        name
        for base in own
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if type(value) is types.MemberDescriptorType
    ]
    is_open = bool(own) or issubclass(kind, _NAMESPACES)
    return Kind(
        has_open_attributes=is_open and not issubclass(kind, (Tensor, enum.Enum, torch.Generator)),
        own_bases=list(map(kind.__mro__.index, own)),
        slots=slots,
    )


def own_classes(kind: type) -> list[type]:
    """It and its bases, without the libraries'."""
    return [kind.__mro__[position] for position in kind_of(kind).own_bases]


@cached_by_class
def container_class(kind: type) -> Any:
    """The built-in container that `kind` is or derives from, or None."""
    return next((base for base in kind.__mro__ if base in CONTAINERS), None)


def open_attributes(value: Any) -> dict[str, Any] | None:
    """Its `vars`, unless it has none or they are a library's business."""
    kind = type(value)
    has_any = kind.__dictoffset__ or issubclass(kind, threading.local)
    return vars(value) if has_any and kind_of(kind).has_open_attributes else None


def are_of_a_service(attributes: dict[str, Any]) -> bool:
    """Whether they hold a lock, a thread or a file. Others may then have seen their changes."""
    return any(map(_is_a_service, set(map(type, attributes.values()))))


@cached_by_class
def _is_a_service(kind: type) -> bool:
    return issubclass(kind, _SERVICES)
