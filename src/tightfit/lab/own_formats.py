"""Applies `precision.formats`. Being in the config, they reach every worker and every resume."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.utils import get_object

import tightfit
from tightfit.core.names import suggestion
from tightfit.formats.computed import as_function
from tightfit.formats.names import remove_format
from tightfit.lab.targets import building, look_for_modules_in, parameters_of

_CODE = ("function", "module", "scale")
_KEYS = ("values", "like", *_CODE)
_of_the_last_job: list[str] = []


@dataclass(frozen=True)
class _Named:
    """Code that is imported when it is needed, so that reading a config runs none."""

    path: str
    key: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        look_for_modules_in(Path.cwd())
        with building(self.key):
            function: Callable[..., Any] = as_function(get_object(self.path))
            taken = parameters_of(function)
            if all(each.kind is not each.VAR_KEYWORD for each in taken.values()):
                for name in sorted(self.arguments.keys() - taken.keys()):
                    raise ValueError(f"unknown key {name!r}{suggestion(name, [*_KEYS, *taken])}")
        return function

    def __call__(self, *tensors: Any) -> Any:
        return self._function(*tensors, **self.arguments)


def _keys_of(given: object) -> dict[str, Any]:
    kind = "function" if isinstance(given, str) else "values"
    return dict(given) if isinstance(given, Mapping) else {kind: given}


def functions_in(formats: object) -> list[str]:
    """The paths of the user's functions and modules."""
    if not isinstance(formats, Mapping):
        return []
    given = map(_keys_of, formats.values())
    return [keys[key] for keys in given for key in _CODE if isinstance(keys.get(key), str)]


def register_formats(formats: object) -> None:
    """Each is a list of values, the path of a function, or the arguments of `register_format`.

    Any further keys go to its function, module or scale rule.
    """
    while _of_the_last_job:  # the next job of a sweep may give a name other values
        remove_format(_of_the_last_job.pop())
    if not isinstance(formats, Mapping):
        return
    for name, given in formats.items():
        place, keys = f"precision.formats.{name}", _keys_of(given)
        arguments = {key: value for key, value in keys.items() if key in _KEYS}
        further = {key: value for key, value in keys.items() if key not in _KEYS}
        paths = {key: keys[key] for key in _CODE if isinstance(keys.get(key), str)}
        with building(place):
            if further and not paths:  # there is no code to take them
                key = next(iter(further))
                raise ValueError(f"unknown key {key!r}{suggestion(str(key), _KEYS)}")
            arguments |= {key: _Named(path, place, further) for key, path in paths.items()}
            tightfit.register_format(name, **arguments)
        _of_the_last_job.append(name)
