"""Builds the user's own parts, each of which a config names by `_target_`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from tightfit.core.names import suggestion
from tightfit.lab.errors import UsageError, first_line
from tightfit.lab.own_code import is_users_file
from tightfit.lab.schema import Choice, keys_of

ARGUMENTS = "arguments"


@dataclass(kw_only=True)
class WithTarget(Choice):
    """An option that names a class or function. Keys that are not its own go to that target."""

    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def own_values(cls, given: dict[str, Any]) -> dict[str, Any]:
        own = set(keys_of(cls)) - {ARGUMENTS}
        others = {key: value for key, value in given.items() if key not in own}
        return {key: given[key] for key in own & given.keys()} | {ARGUMENTS: others}

    def target(self, key: str, **more: Any) -> functools.partial[Any]:
        return find_target(key, {"_target_": self._target_, **self.arguments, **more})


def look_for_modules_in(*folders: Path) -> None:
    sys.path += [name for name in dict.fromkeys(map(str, folders)) if name not in sys.path]


@contextmanager
def building(key: str) -> Iterator[None]:
    """Reports any error in the user's code as one line, under the key of the part."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{key}: {with_its_place(error)}") from error


def with_its_place(error: BaseException) -> str:
    """The cause beneath Hydra's wrappers, and the last line of the user's code that led to it."""
    message = first_line(error)
    while error.__cause__ is not None and _is_hydras(error):
        error = error.__cause__
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    cause = first_line(error)
    if isinstance(error, SyntaxError):
        places, cause = [*places, (error.filename or "", error.lineno)], error.msg
    if own := [(file, line) for file, line in places if is_users_file(file)]:
        return f"{type(error).__name__}: {cause} ({own[-1][0]}, line {own[-1][1]})"
    target = re.search(r"(?:locating target|Error loading) ('.+')", message)
    return f"cannot load {target[1]}: {cause}" if target else cause


def _is_hydras(error: BaseException) -> bool:
    is_import = isinstance(error, ImportError) and str(error).startswith("Error loading")
    return is_import or isinstance(error, InstantiationException)


def targets_in(config: Any) -> Iterator[str]:
    """Every `_target_` in a config, at any depth."""
    if isinstance(config, Mapping):
        if isinstance(target := config.get("_target_"), str):
            yield target
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            yield from targets_in(value)


def find_target(key: str, config: Mapping[str, Any]) -> functools.partial[Any]:
    """The class or function that `config` names, with the other keys as its arguments."""
    if not config.get("_target_"):
        raise UsageError(f"{key}._target_ must name a class or function, such as my_module.Name")
    look_for_modules_in(Path.cwd())
    with building(key):
        make: functools.partial[Any] = instantiate(config, _partial_=True, _convert_="all")
        taken = parameters_of(make.func)
        if taken and all(each.kind is not each.VAR_KEYWORD for each in taken.values()):
            for name in sorted(make.keywords.keys() - taken.keys()):
                raise ValueError(f"unknown key {name!r}{suggestion(name, taken)}")
    return make


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """It is empty for a function in C that does not tell."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def offering(make: functools.partial[Any], offers: Mapping[str, Any]) -> functools.partial[Any]:
    """Adds the `offers` that the target has a parameter for, unless the config has set them."""
    unset = parameters_of(make.func).keys() - make.keywords.keys()
    return functools.partial(make, **{name: x for name, x in offers.items() if name in unset})


def makes_its_part(make: functools.partial[Any]) -> bool:
    """True of a class, and of a function that needs no more arguments.

    Any other function is the part itself, as a loss is that still needs outputs and targets.
    """
    if inspect.isclass(make.func):
        return True
    try:
        inspect.signature(make).bind()
    except (TypeError, ValueError):
        return False
    return True
