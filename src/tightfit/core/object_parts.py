"""One step of a walk: the values that a container, a function or a module holds directly."""

from __future__ import annotations

import contextvars
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from tightfit.core.object_kinds import ATOMS, container_class, is_users_function, kind_of
from tightfit.core.torch_private.modules import MODULE_BOOKKEEPING

Parts = list[tuple[Any, Any]]
"""Values, each after the key under which it is held."""

_LIBRARY_STEPS = 3  # from one piece of the user's code to the next


class Variables:
    """Some attributes that code assigns, of an owner whose others are none of our business."""

    def __init__(self, owner: Any, names: Iterable[str]):
        self.owner, self.names = owner, list(names)

    def read(self) -> dict[str, Any]:
        values = {}
        for name in self.names:
            try:
                values[name] = getattr(self.owner, name)
            except (AttributeError, ValueError):  # not assigned yet
                continue
        return values


class Globals:
    """A function's global variables, as attributes."""

    def __init__(self, variables: dict[str, Any]):
        self.__dict__ = variables


def items_of(container: Any) -> Parts:
    """Empty if all are atoms. Another thread may be changing it."""
    plain = container_class(type(container))
    is_dict = issubclass(plain, dict)
    items = dict.values(container) if is_dict else plain.__iter__(container)
    if ATOMS.issuperset(map(type, items)):
        return []
    return list(dict.items(container) if is_dict else enumerate(plain.__iter__(container)))


def attributes_of_module(module: nn.Module) -> Parts:
    """Without torch's own tables, and without atoms and tuples of them, such as a stride."""
    attributes, parts = vars(module), []
    for name in _own_names(tuple(attributes)):
        value: Any = attributes.get(name)  # another thread may have deleted it
        kind = type(value)
        if kind not in ATOMS and not (kind is tuple and ATOMS.issuperset(map(type, value))):
            parts.append((name, value))
    return parts


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name not in MODULE_BOOKKEEPING]


def cells_of(function: Any) -> dict[str, types.CellType]:
    """The variables that a function of the user's encloses."""
    if not is_users_function(function) or function.__closure__ is None:
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))


def value_in(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def held_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The values in which a callable may keep state. Of a library's decorator, what it wraps."""
    if isinstance(function, functools.partial):
        yield "func", function.func
        yield "args", function.args
        yield "keywords", function.keywords
    elif isinstance(function, types.MethodType):
        yield "__self__", function.__self__
    elif is_users_function(function):
        yield "__dict__", vars(function)
        yield "__defaults__", function.__defaults__
        for name, cell in cells_of(function).items():
            with suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents
    elif hasattr(function, "__wrapped__"):
        yield "__wrapped__", function.__wrapped__


def parts_of_partial(partial: functools.partial[Any]) -> Parts:
    """A library's function changes no argument of the user's, though it may call one."""
    arguments = [*partial.args, *partial.keywords.values()]
    if type(partial.func) is types.FunctionType and not is_users_function(partial.func):
        arguments = list(_code_among(arguments, _LIBRARY_STEPS))
    return list(enumerate([partial.func, *arguments]))


def wrapped_by(value: Any, steps: int = _LIBRARY_STEPS) -> Iterator[Any]:
    """The user's code within a library's function, container or callable object."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from _code_among(map(value_in, value.__closure__ or ()), steps)
    elif container_class(kind) is not None:
        yield from _code_among([item for _, item in items_of(value)], steps)
    elif callable(value) and kind.__dictoffset__ and not issubclass(kind, type):
        yield from _code_among(list(vars(value).values()), steps)


def _code_among(values: Iterable[Any], steps: int) -> Iterator[Any]:
    for value in values:
        if type(value) in ATOMS:
            continue
        if issubclass(type(value), nn.Module) or _is_users_code(value):
            yield value
        elif steps > 1:
            yield from wrapped_by(value, steps - 1)


def _is_users_code(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return is_users_function(value)
    if kind is types.MethodType or kind is functools.partial:
        return True  # what it is made of decides
    return callable(value) and kind_of(kind).has_open_attributes


def _behind_proxy(proxy: Any) -> Parts:
    try:
        return [(None, proxy.__repr__.__self__)]
    except (ReferenceError, AttributeError):
        return []


def _parts_of_method(method: Any) -> Parts:
    return [("__func__", getattr(method, "__func__", None)), ("__self__", method.__self__)]


FIXED_PARTS: dict[type, Callable[[Any], Parts]] = {
    types.MethodType: _parts_of_method,
    types.BuiltinMethodType: _parts_of_method,
    staticmethod: lambda method: [(None, method.__func__)],
    classmethod: lambda method: [(None, method.__func__)],
    property: lambda accessors: [("fget", accessors.fget), ("fset", accessors.fset)],
    functools.partial: parts_of_partial,
}
"""How to read the built-in objects that always hold the same values."""

CHANGING_PARTS: dict[type, Callable[[Any], Parts]] = {
    weakref.ProxyType: _behind_proxy,
    weakref.CallableProxyType: _behind_proxy,
    weakref.ref: lambda reference: [(None, reference())],
    contextvars.ContextVar: lambda variable: [(None, variable.get(None))],
    Variables: lambda variables: list(variables.read().items()),
}
"""And those that may hold others later."""
