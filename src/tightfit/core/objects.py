"""Finds the Python objects that some code can reach, without running it.

A model's code can reach almost anything: a hook holds a callback, which holds a trainer, which
holds a data set. So the walk follows an attribute only once it has met code that names it:

    def hook(module, inputs, output):
        recorder.features.append(output)    # leads to `recorder.features`, not to `recorder.loader`

Containers are followed whole. The code of torch, NumPy, Python and tightfit looks after its own
state, so it is searched only for the user's functions and modules that it wraps.
"""

from __future__ import annotations

import argparse
import contextvars
import dis
import enum
import functools
import io
import sys
import threading
import types
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tightfit.core.torch_private import (
    MODULE_BOOKKEEPING,
    forward_hooks_of,
    is_set_up,
    module_tables,
    script_attributes,
)

_T = TypeVar("_T")
Place = tuple[Any, Any]
"""Where a value was found: the place of its holder, or None for a root, and its key there."""

# The attributes of DDP and FSDP describe their communication, which is not rewound.
DISTRIBUTED = ("torch.distributed", "torch.nn.parallel")

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "numba", "tightfit"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local, UserDict, UserList)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, Tensor, nn.Parameter, torch.dtype})
_CONTAINERS = (tuple, list, dict, OrderedDict, set, deque)
# An object that holds one of these talks to other threads or to files, and so cannot be put back.
_SERVICES = type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase
_CALLED_BY_SYNTAX = ("__call__", "__getitem__", "__setitem__", "__iadd__", "__enter__", "__exit__")
_WRITTEN_IN_C = 1 << 8  # Python's flag for a class that cannot be changed
_LIBRARY_STEPS = 3  # from one piece of the user's code to the next
# Global names lead to all of a package, and every region takes a walk. So they are followed only
# this far in search of code: to a helper's helper's helper, and then to the data that it names.
_FARTHEST_CODE = 3


def cached_by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(maxsize=1024)(function)


def root_of(place: Place) -> Any:
    while place[0] is not None:
        place = place[0]
    return place[1]


class Variables:
    """Some attributes that code assigns, of an owner whose others are none of our business."""

    def __init__(self, owner: Any, names: Iterable[str]):
        self.owner, self.names = owner, list(names)

    def read(self) -> dict[str, Any]:
        values = {}
        for name in self.names:
            with suppress(AttributeError, ValueError):  # not assigned yet
                values[name] = getattr(self.owner, name)
        return values


class _Globals:
    def __init__(self, function: types.FunctionType):
        self.__dict__ = function.__globals__


class _Code(NamedTuple):
    """What a function, with those that are defined within it, names and assigns."""

    code: types.CodeType  # which keeps its `id` from being used again
    names: frozenset[str]
    read_globals: list[str]
    set_attributes: frozenset[str]
    set_globals: list[str]
    set_cells: frozenset[str]


_codes: dict[int, _Code] = {}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _read_code(code: types.CodeType) -> _Code:
    if (known := _codes.get(id(code))) is not None:
        return known
    used: dict[str, set[str]] = {}
    for instruction in _instructions(code):
        if isinstance(instruction.argval, str):  # a string, too, may be meant for `getattr`
            used.setdefault(instruction.opname, set()).add(instruction.argval)
    named_by = "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR LOAD_GLOBAL LOAD_CONST IMPORT_FROM".split()  # noqa: SIM905
    names = {name for operation in named_by for name in used.get(operation, ())}
    if len(_codes) > 8192:
        _codes.clear()
    known = _codes[id(code)] = _Code(
        code,
        names=frozenset(filter(str.isidentifier, names)) - {"__init__"},
        read_globals=sorted(used.get("LOAD_GLOBAL", ())),
        set_attributes=frozenset(used.get("STORE_ATTR", ())),
        set_globals=sorted(used.get("STORE_GLOBAL", ())),
        set_cells=frozenset(used.get("STORE_DEREF", ())),
    )
    return known


@functools.lru_cache(maxsize=4096)
def _is_a_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


class _Kind(NamedTuple):
    """What follows from a value's class alone."""

    has_open_attributes: bool
    own_classes: list[type]  # it and its bases, without the libraries'
    slots: list[str]


@cached_by_class
def _kind_of(kind: type) -> _Kind:
    bases = [base for base in kind.__mro__ if not base.__flags__ & _WRITTEN_IN_C]
    own = [base for base in bases if not _is_a_library(base.__module__)]
    slots = [
        name
        for base in own
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if type(value) is types.MemberDescriptorType
    ]
    is_open = bool(own) or issubclass(kind, _NAMESPACES)
    return _Kind(
        has_open_attributes=is_open and not issubclass(kind, (Tensor, enum.Enum, torch.Generator)),
        own_classes=own,
        slots=slots,
    )


@cached_by_class
def container_class(kind: type) -> Any:
    """The built-in container that `kind` is or derives from, or None."""
    return next((base for base in kind.__mro__ if base in _CONTAINERS), None)


def _is_a_service(value: Any) -> bool:
    attributes = _attributes_of(value)
    return attributes is not None and _has_a_service(frozenset(map(type, attributes.values())))


def _attributes_of(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    has_any = kind.__dictoffset__ or issubclass(kind, threading.local)
    return vars(value) if has_any and _kind_of(kind).has_open_attributes else None


class Walk:
    """Yields each value once, with its place. Later calls go on from what earlier ones found.

    A value is yielded before its parts are read, so the caller may change them. An object's
    attributes come as its `vars`, or as `Variables`. Functions and classes are not yielded.
    """

    def __init__(self, names: Collection[str] | None = None, most_items: int = sys.maxsize):
        """With `names`, it follows just those attributes, and does not look into functions.

        The items of a container with more than `most_items` are passed over.
        """
        self._enters_code, self._most_items = names is None, most_items
        self.names = set(_CALLED_BY_SYNTAX if names is None else names)
        """Every name that the code found so far uses."""
        self._assigned: set[str] = set()
        self._new_names: set[str] = set()
        self._new_assigned: set[str] = set()
        self._seen: dict[int, object] = {}
        # Each `int` is a distance: the number of global names on the way there.
        self._pending: deque[tuple[Place, Any, int]] = deque()
        self._tables: list[tuple[Place, Mapping[str, Any], int]] = []  # names may yet lead here
        self._scopes: list[tuple[Place, Any]] = []  # classes and Python modules

    def from_values(self, values: Iterable[object]) -> Iterator[tuple[Place, Any]]:
        self._add(None, enumerate(values), 0)
        return self._run()

    def from_modules(self, modules: Iterable[nn.Module]) -> Iterator[tuple[Place, Any]]:
        """What calls of these modules can reach. A root's key is the `id` of its module."""
        for module in modules:
            place = None, id(module)
            if id(module) not in self._seen:
                self._seen[id(module)] = module
                self._enter_module(place, module, 0)
            if hooks := forward_hooks_of(module):
                self._add((place, "hooks"), enumerate(hooks), 0)
            if classes := _kind_of(type(module)).own_classes:
                forwards = [vars(each).get("forward") for each in classes]
                self._add((place, "forwards"), enumerate(forwards), 0)
        return self._run()

    def _add(self, place: Place | None, parts: Iterable[tuple[Any, Any]], distance: int) -> None:
        for key, part in parts:
            if type(part) not in _ATOMS and id(part) not in self._seen:
                self._pending.append(((place, key), part, distance))

    def _run(self) -> Iterator[tuple[Place, Any]]:
        pending, seen = self._pending, self._seen
        while pending or self._follow_new_names():
            place, value, distance = pending.popleft()
            kind = type(value)  # `isinstance` would ask the object, which may be a dead proxy
            if id(value) in seen or (kind is types.FunctionType and distance > _FARTHEST_CODE):
                continue
            seen[id(value)] = value
            if kind is types.FunctionType:
                self._enter_function(place, value, distance)
            elif (enter := _ENTRANCES.get(kind)) is not None:
                yield place, value
                enter(self, place, value, distance)
            elif issubclass(kind, type):
                self._enter_class(place, value, distance)
            elif issubclass(kind, nn.Module):
                if is_set_up(value):  # its `__init__` may be running
                    yield place, value
                    self._enter_module(place, value, distance)
                    self._add_table(place, module_tables(value)[2], distance)
            elif not _is_a_service(value):
                yield place, value
                self._enter_object(place, value, distance)
                if (attributes := _attributes_of(value)) is not None:
                    seen[id(attributes)] = attributes
                    yield (place, "vars"), attributes
                    self._add_table(place, attributes, distance)

    def _follow_new_names(self) -> bool:
        """Returns whether they lead anywhere."""
        if names := self._new_names - self.names:
            self.names |= names
            for place, table, distance in self._tables:
                if named := table.keys() & names:
                    self._add(place, [(name, table[name]) for name in named], distance)
        if assigned := self._new_assigned - self._assigned:
            self._assigned |= assigned
            for place, scope in self._scopes:
                self._add_variables(place, scope, assigned)
        self._new_names, self._new_assigned = set(), set()
        return bool(self._pending)

    def _add_table(self, place: Place, table: Mapping[str, Any], distance: int) -> None:
        self._tables.append((place, table, distance))
        if named := table.keys() & self.names:
            self._add(place, [(name, table[name]) for name in named], distance)

    def _add_variables(self, place: Place, scope: Any, assigned: set[str]) -> None:
        for name in vars(scope).keys() & assigned:
            if not hasattr(type(vars(scope)[name]), "__get__"):
                self._add(place, [(f"{name}=", Variables(scope, [name]))], 0)

    def _enter_scope(self, place: Place, scope: Any, distance: int) -> None:
        self._add_table(place, vars(scope), distance)
        self._scopes.append((place, scope))
        if self._assigned:
            self._add_variables(place, scope, self._assigned)

    def _enter_python_module(self, place: Place, module: types.ModuleType, distance: int) -> None:
        if not _is_a_library(vars(module).get("__name__")):
            self._enter_scope(place, module, distance)

    def _enter_class(self, place: Place, kind: type, distance: int) -> None:
        if classes := _kind_of(kind).own_classes:
            self._add(place, enumerate(classes), distance)
            self._enter_scope(place, kind, distance + 1 if distance else 0)
            if issubclass(kind, torch.autograd.Function):  # torch's `apply` calls it
                self._add(place, [("forward", vars(kind).get("forward"))], distance)

    def _enter_module(self, place: Place, module: nn.Module, distance: int) -> None:
        kind = type(module)
        if _kind_of(kind).own_classes:
            self._add(place, [("class", kind)], distance)
        elif kind.__module__.startswith(DISTRIBUTED):
            return
        elif issubclass(kind, torch.jit.ScriptModule):
            self._add(place, [("script", Variables(module, script_attributes(module)))], distance)
            return
        # Whatever their names, since a forward may compute one.
        for name, value in vars(module).items():
            if name not in MODULE_BOOKKEEPING and type(value) not in _ATOMS:  # noqa: SIM102
                if type(value) is not tuple or not _ATOMS.issuperset(map(type, value)):
                    self._pending.append(((place, name), value, distance))

    def _enter_object(self, place: Place, value: Any, distance: int) -> None:
        if container_class(type(value)) is not None:
            self._enter_container(place, value, distance)
        kind = _kind_of(type(value))
        if kind.has_open_attributes:
            self._add(place, [("class", type(value))], distance)
            if kind.slots:
                self._add(place, [("slots", Variables(value, kind.slots))], distance)
            if issubclass(type(value), (UserDict, UserList)):
                self._add(place, [("data", vars(value).get("data"))], distance)
        elif self._enters_code and callable(value):
            self._add(place, enumerate(_wrapped_by(value)), distance)

    def _enter_container(self, place: Place, container: Any, distance: int) -> None:
        if container_class(type(container)).__len__(container) <= self._most_items:
            # A global table of functions is often a registry, of which few will run.
            self._add(place, _items_of(container), distance + 2 if distance else 0)

    def _enter_variables(self, place: Place, variables: Variables, distance: int) -> None:
        self._add(place, variables.read().items(), distance)

    def _enter_function(self, place: Place, function: types.FunctionType, distance: int) -> None:
        if not self._enters_code:
            return
        known = function.__globals__
        if _is_a_library(known.get("__name__")):
            self._add(place, enumerate(_wrapped_by(function)), distance)
            return
        code = _read_code(function.__code__)
        self._new_names |= code.names
        self._new_assigned |= code.set_attributes
        self._add(place, [(name, known.get(name)) for name in code.read_globals], distance + 1)
        parts: list[tuple[Any, Any]] = []
        if function.__defaults__:
            parts += enumerate(function.__defaults__)
        if function.__kwdefaults__:
            parts += function.__kwdefaults__.items()
        if code.set_globals:
            parts.append(("globals=", Variables(_Globals(function), code.set_globals)))
        if function.__dict__ and function.__dict__.keys() != {"__wrapped__"}:
            parts.append(("vars", function.__dict__))
        for name, cell in _cells_of(function) if function.__closure__ else ():
            is_set = name in code.set_cells
            parts.append((name, Variables(cell, ["cell_contents"]) if is_set else _within(cell)))
        self._add(place, parts, distance)

    def _enter_method(self, place: Place, method: Any, distance: int) -> None:
        self._add(place, enumerate((getattr(method, "__func__", None), method.__self__)), distance)

    def _enter_partial(self, place: Place, partial: functools.partial[Any], distance: int) -> None:
        parts = [*partial.args, *partial.keywords.values()]
        if type(partial.func) is types.FunctionType and not _is_users_code(partial.func):
            parts = list(_code_among(parts))
        self._add(place, enumerate([partial.func, *parts]), distance)


def _items_of(container: Any) -> list[tuple[Any, Any]]:
    """Its keys and items, unless all are atoms. Another thread may be changing it."""
    plain = container_class(type(container))
    is_dict = issubclass(plain, dict)
    items = dict.values(container) if is_dict else plain.__iter__(container)
    if _ATOMS.issuperset(map(type, items)):
        return []
    return list(dict.items(container) if is_dict else enumerate(plain.__iter__(container)))


def _wrapped_by(value: Any, steps: int = _LIBRARY_STEPS) -> Iterator[Any]:
    """The user's code within a library's function, container or callable object."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from _code_among(map(_within, value.__closure__ or ()), steps)
    elif container_class(kind) is not None:
        yield from _code_among([item for _, item in _items_of(value)], steps)
    elif callable(value) and kind.__dictoffset__ and not issubclass(kind, type):
        yield from _code_among(list(vars(value).values()), steps)


def _code_among(values: Iterable[Any], steps: int = _LIBRARY_STEPS) -> Iterator[Any]:
    for value in values:
        if type(value) in _ATOMS:
            continue
        if issubclass(type(value), nn.Module) or _is_users_code(value):
            yield value
        elif steps > 1:
            yield from _wrapped_by(value, steps - 1)


def _is_users_code(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return not _is_a_library(value.__globals__.get("__name__"))
    if kind is types.MethodType or kind is functools.partial:
        return True  # what it is made of decides
    return callable(value) and _kind_of(kind).has_open_attributes


@functools.lru_cache(maxsize=1024)
def _has_a_service(kinds: frozenset[type]) -> bool:
    return any(issubclass(kind, _SERVICES) for kind in kinds)


def _cells_of(function: types.FunctionType) -> Iterable[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _within(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _behind_proxy(proxy: Any) -> object:
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


_Entrance = Callable[[Walk, Place, Any, int], None]


def _leading_to(part: Callable[[Any], object]) -> _Entrance:
    return lambda walk, place, value, distance: walk._add(place, [(None, part(value))], distance)


_ENTRANCES: dict[type, _Entrance] = {
    **dict.fromkeys(_CONTAINERS, Walk._enter_container),
    **dict.fromkeys((types.MethodType, types.BuiltinMethodType), Walk._enter_method),
    **dict.fromkeys((staticmethod, classmethod), _leading_to(lambda method: method.__func__)),
    **dict.fromkeys(weakref.ProxyTypes, _leading_to(_behind_proxy)),
    weakref.ref: _leading_to(lambda reference: reference()),
    property: _leading_to(lambda accessors: (accessors.fget, accessors.fset)),
    contextvars.ContextVar: _leading_to(lambda variable: variable.get(None)),
    functools.partial: Walk._enter_partial,
    types.ModuleType: Walk._enter_python_module,
    Variables: Walk._enter_variables,
}
