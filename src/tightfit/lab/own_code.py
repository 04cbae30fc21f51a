"""Finds the user's own code that a run depends on, starting from the names in its config.

A name such as `mine.Net` leads to the statements that define it, to the names that those use, and
so on through the user's modules. The rest of a file makes no difference, and nor do its comments.
"""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tightfit.core.object_kinds import is_in_a_package

_PYTHON_AND_TIGHTFIT = sysconfig.get_path("stdlib"), Path(__file__).parents[1]


class Definition(NamedTuple):
    """A name at the top level of one of the user's modules."""

    module: ModuleType
    name: str

    def __str__(self) -> str:
        return f"{self.module.__name__}.{self.name}"

    @property
    def statements(self) -> list[ast.stmt]:
        return _statements_by_name(self.module).get(self.name, [])

    @property
    def checksum(self) -> int:
        own = (x for x in self.statements if not isinstance(x, (ast.Import, ast.ImportFrom)))
        return zlib.crc32("\n".join(map(ast.unparse, own)).encode())


@functools.cache
def is_users_file(path: str) -> bool:
    file = Path(path).resolve()
    if file.suffix != ".py" or is_in_a_package(path):
        return False
    return not any(file.is_relative_to(Path(each).resolve()) for each in _PYTHON_AND_TIGHTFIT)


def _is_users(module: object) -> bool:
    return isinstance(module, ModuleType) and is_users_file(vars(module).get("__file__") or "")


def definitions_behind(targets: Iterable[str]) -> list[Definition]:
    """It imports the targets. One that fails is left for its builder to report."""
    waiting = [each for target in targets for each in _located(target)]
    found: dict[Definition, None] = {}
    while waiting:
        definition = waiting.pop()
        if definition not in found and _is_users(definition.module):
            found[definition] = None
            waiting += _used_by(definition)
    return [definition for definition in found if definition.statements]


def _located(target: str) -> Iterator[Definition]:
    path, *names = target.split(".")
    with suppress(Exception):
        module = importlib.import_module(path)
        for name in names:
            if hasattr(module, name) and not inspect.ismodule(getattr(module, name)):
                yield Definition(module, name)
                return
            module = importlib.import_module(f"{module.__name__}.{name}")


def _used_by(definition: Definition) -> Iterator[Definition]:
    module = definition.module
    for statement in definition.statements or _statements_by_name(module).get("*", []):
        if isinstance(statement, ast.ImportFrom):
            yield from _imported(definition, statement)
            continue
        nodes = list(ast.walk(statement))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for name in sorted({node.id for node in nodes if isinstance(node, ast.Name)}):
            if name in vars(module) or name in _statements_by_name(module):
                yield Definition(module, name)
                yield from _within(vars(module).get(name), attributes)


def _imported(definition: Definition, statement: ast.ImportFrom) -> Iterator[Definition]:
    relative = "." * statement.level + (statement.module or "")
    source = sys.modules.get(importlib.util.resolve_name(relative, definition.module.__package__))
    for alias in statement.names:
        if source is not None and (alias.asname or alias.name) in (definition.name, "*"):
            yield Definition(source, definition.name if alias.name == "*" else alias.name)


def _within(module: object, attributes: set[str]) -> Iterator[Definition]:
    """For code such as `layers.norms.Mine`, where `layers` is a module."""
    if isinstance(module, ModuleType):
        for name in sorted(attributes & vars(module).keys()):
            yield Definition(module, name)
            yield from _within(vars(module)[name], attributes - {name})


@functools.cache
def _statements_by_name(module: ModuleType) -> dict[str, list[ast.stmt]]:
    """It reads a file once, because Python too goes on with the code that it has imported."""
    by_name = defaultdict(list)
    with suppress(OSError, SyntaxError):
        for statement in ast.parse(Path(str(module.__file__)).read_bytes()).body:
            for name in set(_names_set_by(statement)):
                by_name[name].append(statement)
    return dict(by_name)


def _names_set_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
        for inner in ast.walk(node):
            if isinstance(inner, ast.Global):
                yield from inner.names
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):  # whose variables are its own
        for child in ast.iter_child_nodes(node):
            yield from _names_set_by(child)
