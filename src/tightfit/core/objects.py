"""Finds the Python objects that some code can reach, without running it.

A model's code can reach almost anything: a hook holds a callback, which holds a trainer, which
holds a data set. So the walk follows an attribute only once it has met code that names it:

    def hook(module, inputs, output):
        recorder.features.append(output)    # leads to `recorder.features`, not to `recorder.loader`

Containers are followed whole. The code of torch, NumPy, Python and tightfit looks after its own
state, so it is searched only for the user's functions and modules that it wraps.
"""

from __future__ import annotations

import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from tightfit.core.class_cache import cached_by_class
from tightfit.core.code_names import CodeNames, names_in
from tightfit.core.object_kinds import (
    ATOMS,
    CONTAINERS,
    DISTRIBUTED,
    are_of_a_service,
    container_class,
    is_a_library,
    is_installed,
    is_users_function,
    kind_of,
    open_attributes,
    own_classes,
)
from tightfit.core.object_parts import (
    CHANGING_PARTS,
    FIXED_PARTS,
    Globals,
    Parts,
    Variables,
    attributes_of_module,
    cells_of,
    items_of,
    value_in,
    wrapped_by,
)
from tightfit.core.torch_private.hooks import forward_hooks_of
from tightfit.core.torch_private.modules import is_set_up, module_tables, script_attributes

Found = Iterator[tuple["Location", Any]]

_CALLED_BY_SYNTAX = frozenset(
    {"__call__", "__getitem__", "__setitem__", "__iadd__", "__enter__", "__exit__"}
)
_NEAR = 3  # global names: as far as a helper's helper's helper


class Location(NamedTuple):
    """Where a value was found."""

    holder: Location | None  # None for a root
    key: Any
    distance: int  # the number of global names on the way
    is_distant: bool  # whether the way leads through code that is more than `_NEAR` away

    def path(self) -> list[Any]:
        """The keys, from the root's on."""
        return [self.key] if self.holder is None else [*self.holder.path(), self.key]

    def root_key(self) -> Any:
        """Which of the walk's starting points leads here. For a module, that is its id."""
        return self.path()[1]

    def further(self, steps: int) -> Location:
        return Location(self.holder, self.key, self.distance + steps, self.is_distant)


ROOT = Location(None, None, 0, False)


class Service(NamedTuple):
    """Stands for an object that holds a lock, a thread or a file. The walk ends there."""

    value: Any


class GlobalsOf(NamedTuple):
    """The global variables that one function reads and assigns."""

    code: CodeNames
    variables: dict[str, Any]


@cached_by_class
def _is_a_librarys_layer(kind: type) -> bool:
    return not (kind_of(kind).own_bases or issubclass(kind, torch.jit.ScriptModule))


def _leads_nowhere(module: nn.Module) -> bool:
    """As most layers do, such as a Linear with no hooks."""
    if not _is_a_librarys_layer(type(module)):
        return False
    return not (attributes_of_module(module) or forward_hooks_of(module))


class Walk:
    """Yields each value once, with its location. Later calls go on from what earlier ones found.

    A value is yielded before its parts are read, so the caller may change them. An object's
    attributes come as its `vars`, or as `Variables`. Functions and classes are not yielded.
    """

    def __init__(self, names: Collection[str] | None = None, most_items: int = sys.maxsize):
        """With `names`, it follows just those attributes, and does not look into functions.

        The items of a container with more than `most_items` are passed over.
        """
        self._enters_code, self._most_items = names is None, most_items
        self.names = _CALLED_BY_SYNTAX if names is None else frozenset(names)
        """Every name that the code found so far uses."""
        self._assigned = frozenset[str]()
        self._new_names: set[str] = set()
        self._new_assigned: set[str] = set()
        self._seen: dict[int, object] = {}
        self._pending: deque[tuple[Location, Any]] = deque()
        self._tables: list[tuple[Location, Mapping[str, Any]]] = []  # later names may lead here
        self._scopes: list[tuple[Location, Any]] = []  # classes and Python modules

    def from_values(self, values: Iterable[object]) -> Found:
        self._add(ROOT, enumerate(values))
        return self._run()

    def from_modules(self, modules: Iterable[nn.Module]) -> Found:
        """What calls of these modules can reach. The first key after the root is a module's id."""
        locations = {}  # one for each class
        for module in modules:
            if _leads_nowhere(module):
                self._seen[id(module)] = module
                continue
            location = locations[type(module)] = Location(ROOT, id(module), 0, False)
            if id(module) not in self._seen:
                self._seen[id(module)] = module
                self._enter_module(location, module)
            if hooks := forward_hooks_of(module):
                self._add(Location(location, "hooks", 0, False), enumerate(hooks))
        for kind, location in locations.items():
            for each in own_classes(kind):
                self._add_code(location, (each, "forward"), vars(each).get("forward"))
        return self._run()

    def _run(self) -> Found:
        pending, seen = self._pending, self._seen
        while pending or ((self._new_names or self._new_assigned) and self._follow_new_names()):
            location, value = pending.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            kind = type(value)  # `isinstance` would ask the object, which may be a dead proxy
            if kind is types.FunctionType:
                self._enter_function(location, value)
            elif kind is GlobalsOf:
                self._enter_globals(location, value)
            elif issubclass(kind, type):
                self._enter_class(location, value)
            elif issubclass(kind, nn.Module):
                if is_set_up(value):  # its `__init__` may be running
                    yield location, value
                    self._enter_module(location, value)
                    self._add_table(location, module_tables(value)[2])
            elif (attributes := open_attributes(value)) is None:
                yield location, value
                self._enter_object(location, value)
            elif are_of_a_service(attributes):
                yield location, Service(value)
            else:
                yield location, value
                self._enter_object(location, value)
                seen[id(attributes)] = attributes
                yield Location(location, "vars", location.distance, location.is_distant), attributes
                self._add_table(location, attributes)

    # Whatever may hold something else later is read by one of the next four methods.

    def _add_entries(
        self, location: Location, table: Mapping[str, Any], names: Iterable[str]
    ) -> None:
        self._add(location, [(name, table.get(name)) for name in names])

    def _add_table(self, location: Location, table: Mapping[str, Any]) -> None:
        self._tables.append((location, table))
        self._add_entries(location, table, self.names.intersection(table))

    def _add_cell(self, location: Location, name: str, cell: types.CellType) -> None:
        self._add(location, [(name, value_in(cell))])

    def _add_parts(self, location: Location, value: Any, read: Callable[[Any], Parts]) -> None:
        self._add(location, read(value))

    def _add_code(self, location: Location, key: object, code: object) -> None:
        """For a class, a method or a function's globals. Other instances lead to them too."""
        self._add(location, [(key, code)])

    def _add(self, location: Location, parts: Iterable[tuple[Any, Any]]) -> None:
        for key, part in parts:
            if type(part) not in ATOMS and id(part) not in self._seen:
                self._pending.append(
                    (Location(location, key, location.distance, location.is_distant), part)
                )

    def _follow_new_names(self) -> bool:
        """Returns whether they lead anywhere."""
        if names := frozenset(self._new_names - self.names):
            self.names = self.names | names
            self._follow(names)
        if assigned := frozenset(self._new_assigned - self._assigned):
            self._assigned |= assigned
            for location, scope in self._scopes:
                self._add_variables(location, scope, assigned)
        self._new_names.clear()
        self._new_assigned.clear()
        return bool(self._pending)

    def _follow(self, names: frozenset[str]) -> None:
        for location, table in self._tables:
            if named := names.intersection(table):
                self._add_entries(location, table, named)

    def _add_variables(self, location: Location, scope: Any, assigned: frozenset[str]) -> None:
        for name in vars(scope).keys() & assigned:
            if not hasattr(type(vars(scope)[name]), "__get__"):
                self._add(location, [(f"{name}=", Variables(scope, [name]))])

    def _enter_scope(self, location: Location, scope: Any) -> None:
        self._add_table(location, vars(scope))
        self._scopes.append((location, scope))
        self._add_variables(location, scope, self._assigned)

    def _enter_class(self, location: Location, kind: type) -> None:
        if classes := own_classes(kind):
            self._add(location, enumerate(classes))
            self._enter_scope(location.further(1) if location.distance else location, kind)
            if issubclass(kind, torch.autograd.Function):  # torch's `apply` calls it
                self._add_entries(location, vars(kind), ["forward"])

    def _enter_module(self, location: Location, module: nn.Module) -> None:
        kind = type(module)
        if kind_of(kind).own_bases:
            self._add_code(location, kind, kind)
        elif kind.__module__.startswith(DISTRIBUTED):
            return
        elif issubclass(kind, torch.jit.ScriptModule):
            self._add(location, [("script", Variables(module, script_attributes(module)))])
            return
        # Whatever their names, since a forward may compute one.
        self._add_parts(location, module, attributes_of_module)

    def _enter_object(self, location: Location, value: Any) -> None:
        kind = type(value)
        if kind in CONTAINERS:
            self._enter_container(location, value)
        elif kind in FIXED_PARTS:
            self._add(location, FIXED_PARTS[kind](value))
        elif kind in CHANGING_PARTS:
            self._add_parts(location, value, CHANGING_PARTS[kind])
        elif kind is types.ModuleType:
            if not is_a_library(vars(value).get("__name__")):
                self._enter_scope(location, value)
        else:
            self._enter_instance(location, value)

    def _enter_instance(self, location: Location, value: Any) -> None:
        if container_class(type(value)) is not None:
            self._enter_container(location, value)
        kind = kind_of(type(value))
        if kind.has_open_attributes:
            self._add_code(location, type(value), type(value))
            if kind.slots:
                self._add(location, [("slots", Variables(value, kind.slots))])
            if issubclass(type(value), (UserDict, UserList)):
                self._add_entries(location, vars(value), ["data"])
        elif self._enters_code and callable(value):
            self._add(location, enumerate(wrapped_by(value)))

    def _enter_container(self, location: Location, container: Any) -> None:
        if container_class(type(container)).__len__(container) <= self._most_items:
            # A global table of functions is often a registry, of which few will run.
            self._add_parts(
                location.further(2) if location.distance else location, container, items_of
            )

    def _enter_function(self, location: Location, function: types.FunctionType) -> None:
        if not self._enters_code:
            return
        if location.distance > _NEAR:
            if is_installed(function):  # global names lead on to all of a package, and to others
                return
            location = location._replace(is_distant=True)
        if not is_users_function(function):
            self._add(location, enumerate(wrapped_by(function)))
            return
        code, variables = names_in(function.__code__), function.__globals__
        self._new_names |= code.names
        self._new_assigned |= code.set_attributes
        if code.read_globals or code.set_globals:
            key = id(code.code), id(variables)
            self._add_code(location, key, GlobalsOf(code, variables))
        self._add(location, enumerate(function.__defaults__ or ()))
        self._add(location, (function.__kwdefaults__ or {}).items())
        # Decorators leave attributes on many functions. A distant one must name its own.
        attributes = vars(function).keys() - {"__wrapped__"}
        if attributes and not (location.is_distant and attributes.isdisjoint(code.names)):
            self._add(location, [("vars", function.__dict__)])
        for name, cell in cells_of(function).items():
            if name in code.set_cells:
                self._add(location, [(name, Variables(cell, ["cell_contents"]))])
            else:
                self._add_cell(location, name, cell)

    def _enter_globals(self, location: Location, used: GlobalsOf) -> None:
        self._add_entries(location.further(1), used.variables, used.code.read_globals)
        if used.code.set_globals:
            assigned = Variables(Globals(used.variables), used.code.set_globals)
            self._add(location, [("globals=", assigned)])
