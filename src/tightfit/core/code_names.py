"""Reads from a function's bytecode which attributes and globals it names, and which it assigns."""

from __future__ import annotations

import dis
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

# A constant counts too, since a string may be meant for `getattr`.
_NAMING = (
    "LOAD_ATTR",
    "LOAD_METHOD",
    "LOAD_SUPER_ATTR",
    "LOAD_GLOBAL",
    "LOAD_CONST",
    "IMPORT_FROM",
)
_MOST_CACHED = 8192


class CodeNames(NamedTuple):
    """Of a function, together with those that are defined within it."""

    code: types.CodeType  # which keeps its `id` from being used again
    names: frozenset[str]
    read_globals: list[str]
    set_attributes: frozenset[str]
    set_globals: list[str]
    set_cells: frozenset[str]


_cache: dict[int, CodeNames] = {}  # by `id`, because a code object is slow to hash


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def names_in(code: types.CodeType) -> CodeNames:
    if (known := _cache.get(id(code))) is not None:
        return known
    used: dict[str, set[str]] = defaultdict(set)
    for instruction in _instructions(code):
        if isinstance(instruction.argval, str):
            used[instruction.opname].add(instruction.argval)
    names = {name for operation in _NAMING for name in used[operation] if name.isidentifier()}
    if len(_cache) > _MOST_CACHED:
        _cache.clear()
    known = _cache[id(code)] = CodeNames(
        code,
        names=frozenset(names - {"__init__"}),
        read_globals=sorted(used["LOAD_GLOBAL"]),
        set_attributes=frozenset(used["STORE_ATTR"]),
        set_globals=sorted(used["STORE_GLOBAL"]),
        set_cells=frozenset(used["STORE_DEREF"]),
    )
    return known
