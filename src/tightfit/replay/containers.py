"""Puts back what a trial changes in place in a module's lists, dicts, arrays and plain objects.

A checkpoint's replay does without this, since the search would cost too much in every step.
"""

from __future__ import annotations

import enum
import io
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import islice
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn

from tightfit.core.torch_private import forward_hooks_of
from tightfit.replay.module_state import DISTRIBUTED
from tightfit.replay.state import used_by

_TORCHS_OWN = vars(nn.Module()).keys()
# A subclass with an iterator of its own may make its items as they are read.
_ITERATORS = [kind.__iter__ for kind in (list, dict, OrderedDict, set, deque)]
_MOST_ITEMS = 1024  # of a container whose items are searched; a larger one is data, not state
_LARGEST_ARRAY = 1 << 20  # bytes
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, nn.Module, Tensor
# An object that holds one of these talks to other threads or to files, and so cannot be put back.
_SERVICES = type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase


def _is_plain_object(value: object) -> bool:
    kind = type(value)  # `isinstance` would ask the object itself, which may be a dead proxy
    is_ours_or_torchs = str(kind.__module__).startswith(("torch.", "tightfit."))
    if is_ours_or_torchs or issubclass(kind, _CODE) or not kind.__dictoffset__:
        return False
    return not any(issubclass(type(each), _SERVICES) for each in vars(value).values())


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, items: list[Any]) -> bool:
    now = _items_of(container)
    return len(now) == len(items) and all(map(is_, now, items))


def held_by(module: nn.Module) -> list[object]:
    """What DDP and FSDP hold describes their communication, which is not rewound."""
    if type(module).__module__.startswith(DISTRIBUTED):
        return []
    return [value for name, value in vars(module).items() if name not in _TORCHS_OWN]


def named_by_hooks(model: nn.Module) -> list[object]:
    """Such as a list in which a forward hook collects features."""
    hooks = [hook for module in model.modules() for hook in forward_hooks_of(module)]
    return [*hooks, *(used for hook in hooks for used in used_by(hook))]


class Containers:
    """The present contents of the containers among `values`.

    It follows containers to any depth, but only one level of other objects. That reaches a
    schedule's counter, and stops short of a whole trainer.
    """

    def __init__(self, values: Iterable[object], seen: set[int]):
        """`seen` has the ids of containers that were copied already, and gets the new ones."""
        self._seen = seen
        self._contents: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._add(values, enters_objects=True)

    def _add(self, values: Iterable[Any], enters_objects: bool) -> None:
        for value in values:
            if id(value) in self._seen:
                continue
            iterate = getattr(type(value), "__iter__", None)
            if iterate is tuple.__iter__:
                self._add(islice(value, _MOST_ITEMS), enters_objects)
            elif iterate in _ITERATORS:
                self._seen.add(id(value))
                self._contents.append((value, items := _items_of(value)))
                self._add(items if len(value) <= _MOST_ITEMS else (), enters_objects)
            elif type(value) is np.ndarray:
                if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                    self._seen.add(id(value))
                    self._arrays.append((value, value.copy()))
            elif enters_objects and _is_plain_object(value):
                self._add([vars(value)], enters_objects=False)

    def __bool__(self) -> bool:
        return bool(self._contents or self._arrays)

    def restore(self) -> None:
        for array, copy in self._arrays:
            if array.shape == copy.shape:
                np.copyto(array, copy)
        for container, items in self._contents:
            if _holds(container, items):
                continue
            container.clear()
            if isinstance(container, dict):
                count = len(items) // 2
                for key, value in zip(items[:count], items[count:], strict=True):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(items)
