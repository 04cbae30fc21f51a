"""A walk that goes through a model's code once for all the blocks that share it.

Most of a walk leads through classes, their methods and the globals that those name. That part is
the same for each of a model's repeated blocks. So it is walked apart, as a `Reach`, which notes
everything that it reads. The next block uses that result, if all of those reads give the same.
So does the next step, if the code is an installed package's.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sized
from operator import call, is_
from typing import Any

from tightfit.core.class_cache import globals_around, lasts
from tightfit.core.object_kinds import ATOMS, is_in_a_package, is_installed, is_users_function
from tightfit.core.object_parts import Parts, items_of, value_in
from tightfit.core.objects import ROOT, Found, GlobalsOf, Location, Walk

Wanted = Callable[[type], object]
_CONSTANTS = ATOMS | {types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type}


def _objects_among(parts: Parts) -> list[object]:
    return [part for _, part in parts if type(part) not in ATOMS]


def _is_installed(code: object) -> bool:
    if type(code) is GlobalsOf:
        return is_in_a_package(str(code.variables.get("__file__")))
    if isinstance(code, type):
        return is_in_a_package(str(globals_around(code).get("__file__")))
    return type(code) is types.FunctionType and is_installed(code)


def _is_never_freed(installed: list[object]) -> bool:
    """A class that a function has made may be freed, unless the package holds an instance of it."""
    passing = {code for code in installed if isinstance(code, type) and not lasts(code)}
    if not passing:
        return True
    their_parts = {id(part) for kind in passing for part in (kind, *vars(kind).values())}
    lasting_code = [code for code in installed if id(code) not in their_parts]
    with_an_instance = {type(value) for _, value in Walk().from_values(lasting_code)}
    return passing <= with_an_instance


class Reach(Walk):
    """What some code leads to. It holds all of that, so only `keep` holds it beyond a step."""

    def __init__(
        self,
        code: dict[object, object],
        names: frozenset[str],
        assigned: frozenset[str],
        wanted: Wanted,
    ):
        super().__init__()
        self._wanted = wanted
        self.names, self._assigned = names, assigned
        # Each read is a function written in C, so that a loop in C can repeat them all.
        self._atom_reads: list[Callable[[], object]] = []
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._noted_names: dict[int, set[str]] = {}  # by the id of each table
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._holders: list[tuple[Callable[[Any], Parts], Any, list[object]]] = []
        self._add(ROOT, code.items())
        self._found: list[tuple[Location, Any]] = []
        self._code = list(code.values())
        self._may_be_kept = all(map(_is_installed, self._code))

    def keep(self) -> None:
        """Call this after the forward. If it is current, it holds nothing that could be freed."""
        if self._may_be_kept:
            self._may_be_kept = False  # it has had its one chance
            if self.is_current() and _is_never_freed(self._code):
                _kept.append(self)

    def walk(self) -> Found:
        """Only the first call has anything to read."""
        yield from self._found
        for found in self._run():
            if self._wanted(type(found[1])):
                self._found.append(found)
                yield found

    def is_current(self) -> bool:
        try:
            return (
                all(map(is_, map(call, self._reads), self._values))
                and ATOMS.issuperset(map(type, map(call, self._atom_reads)))
                and list(map(len, self._sized)) == self._sizes
                and self._holders_are_current()
            )
        except ValueError:  # a closure's variable has been deleted
            return False

    def _holders_are_current(self) -> bool:
        for read, holder, before in self._holders:
            if (parts := read(holder)) or before:
                now = _objects_among(parts)
                if len(now) != len(before) or not all(map(is_, now, before)):
                    return False
        return True

    def _note(self, location: Location, read: Callable[[], object], value: object) -> None:
        # These are most reads. If that code assigns one, its `Variables` show it.
        if location.is_distant and type(value) in _CONSTANTS:
            return
        if type(value) in ATOMS:  # which atom does not matter, and a tensor must not be held
            self._atom_reads.append(read)
        else:
            self._reads.append(read)
            self._values.append(value)

    def _note_size(self, sized: Sized) -> None:
        self._sized.append(sized)
        self._sizes.append(len(sized))

    def _add_entries(
        self, location: Location, table: Mapping[str, Any], names: Iterable[str]
    ) -> None:
        if (noted := self._noted_names.get(id(table))) is None:
            noted = self._noted_names[id(table)] = set()
            self._note_size(table)  # which stands for the names that it lacks
        for name in names:
            if name not in noted and name in table:
                noted.add(name)
                self._note(location, functools.partial(table.get, name), table[name])
        super()._add_entries(location, table, names)

    def _add_cell(self, location: Location, name: str, cell: types.CellType) -> None:
        self._note(location, functools.partial(getattr, cell, "cell_contents"), value_in(cell))
        super()._add_cell(location, name, cell)

    def _add_parts(self, location: Location, value: Any, read: Callable[[Any], Parts]) -> None:
        parts = read(value)
        if type(value) is not tuple:
            self._holders.append((read, value, _objects_among(parts)))
        self._add(location, parts)

    def _enter_function(self, location: Location, function: types.FunctionType) -> None:
        if not location.is_distant:
            self._note_size(vars(function))
        if not location.distance:  # a method, or what its decorator wraps
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                read = functools.partial(getattr, function, name)
                self._note(location, read, read())
            if function.__kwdefaults__ and is_users_function(function):
                self._add_parts(location, function.__kwdefaults__, items_of)
        super()._enter_function(location, function)


_reaches = weakref.WeakValueDictionary[object, Reach]()
_kept: deque[Reach] = deque(maxlen=16)


class SharedWalk(Walk):
    """Finds what a `Walk` finds. Later ones are quicker for as long as its `reaches` are held."""

    def __init__(self, wanted: Wanted, changes_values: bool = False):
        """It may leave out values of a class that is not `wanted`.

        If the caller `changes_values` as they are yielded, no earlier result can serve.
        """
        super().__init__()
        self._wanted = wanted
        self.reaches: list[Reach] = []
        self._known = {} if changes_values else _reaches
        self._code: dict[object, object] = {}
        self._covered = self._extent()  # by the last reach

    def _add_code(self, location: Location, key: object, code: object) -> None:
        if code is not None and id(code) not in self._seen:
            self._code[key] = code
            self._seen[id(code)] = code  # or each block's bound method would lead through it again

    def _run(self) -> Found:
        yield from super()._run()
        # Code leads to names, those to more of the instances' attributes, and those to more code.
        while self._code and self._extent() != self._covered:
            yield from self._walk_the_code()
            yield from super()._run()

    def _walk_the_code(self) -> Found:
        methods = [code for code in self._code.values() if type(code) is types.FunctionType]
        key = self._wanted, *self._code, *methods, self.names, self._assigned
        reach = self._known.get(key)
        if reach is None or not reach.is_current():
            reach = Reach(self._code, self.names, self._assigned, self._wanted)
        for found in reach.walk():
            if id(found[1]) not in self._seen:
                yield found
        self._known[key] = reach
        self.reaches.append(reach)
        self._seen.update(reach._seen)
        for location, scope in self._scopes:
            self._add_variables(location, scope, reach._assigned - self._assigned)
        self.names, self._assigned = reach.names, reach._assigned
        self._covered = self._extent()
        self._follow(self.names)

    def _extent(self) -> tuple[int, int, int]:
        """These only grow, so their sizes show any change."""
        return len(self._code), len(self.names), len(self._assigned)
