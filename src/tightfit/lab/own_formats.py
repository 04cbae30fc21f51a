"""Applies `precision.formats`. Being in the config, they reach every worker and every resume."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from torch import Tensor

import tightfit
from tightfit.formats.names import remove_format
from tightfit.lab.targets import building, look_for_modules_in

_of_the_last_job: list[str] = []


@dataclass(frozen=True)
class _Named:
    """A function that is imported when it is needed, so that reading a config runs no code."""

    path: str

    @functools.cached_property
    def _function(self) -> Callable[[Tensor], Tensor]:
        look_for_modules_in(Path.cwd())
        with building("precision.formats"):
            function: Callable[[Tensor], Tensor] = get_object(self.path)
        return function

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)


def functions_in(formats: object) -> list[str]:
    """The paths of the user's functions."""
    given = formats.values() if isinstance(formats, Mapping) else ()
    paths = (each.get("function") if isinstance(each, Mapping) else each for each in given)
    return [path for path in paths if isinstance(path, str)]


def register_formats(formats: object) -> None:
    """Each is a list of values, the path of a function, or a mapping with both."""
    while _of_the_last_job:  # the next job of a sweep may give a name other values
        remove_format(_of_the_last_job.pop())
    for name, given in formats.items() if isinstance(formats, Mapping) else ():
        kind = "function" if isinstance(given, str) else "values"
        arguments: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {kind: given}
        if isinstance(arguments.get("function"), str):
            arguments["function"] = _Named(arguments["function"])
        with building(f"precision.formats.{name}"):
            tightfit.register_format(name, **arguments)
        _of_the_last_job.append(name)
