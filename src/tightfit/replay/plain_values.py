"""Notes the numbers, flags and strings that a function can reach, to tell if one has changed.

This serves where a replay's tensors cannot be compared bit for bit with the first forward's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from tightfit.core.object_parts import Parts
from tightfit.core.objects import Location, Walk
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.modules import MODULE_BOOKKEEPING
from tightfit.core.torch_private.tensors import version_of
from tightfit.replay.contents import contents_of
from tightfit.replay.repeats import describe

_PLAIN = (type(None), bool, int, float, complex, str, np.generic)


class PlainValues(Walk):
    def __init__(self, function: object, arguments: Iterable[object]):
        super().__init__()
        self._readings: dict[Location, tuple[type, object]] = {}
        modules = list(function.modules()) if isinstance(function, nn.Module) else []
        values = [function, *(each for each in arguments if not isinstance(each, Tensor))]
        with no_function_modes():
            for found in self.from_modules(modules), self.from_values(values):
                for location, value in found:
                    if type(value) is np.ndarray and not location.is_distant:
                        self._readings[location] = np.ndarray, hash(value.tobytes())
        del self._seen, self._tables, self._scopes  # they may hold the graph, which holds this

    def _add(self, location: Location, parts: Iterable[tuple[Any, Any]]) -> None:
        parts = list(parts)
        self._note(location, parts)
        super()._add(location, parts)

    def _add_parts(self, location: Location, value: Any, read: Callable[[Any], Parts]) -> None:
        """`read` passes over plain values."""
        if issubclass(type(value), nn.Module):
            own = vars(value).keys() - MODULE_BOOKKEEPING
            self._note(location, [(name, vars(value)[name]) for name in own])
        elif isinstance(contents := value if type(value) is tuple else contents_of(value), dict):
            self._note(location, contents.items())
        elif contents is not None:
            self._note(location, enumerate(contents))
        super()._add_parts(location, value, read)

    def _note(self, holder: Location, parts: Iterable[tuple[Any, Any]]) -> None:
        if holder.is_distant:  # what is found there is not rewound
            return
        for key, part in parts:
            if (reading := _reading_of(key, part)) is not None:
                self._readings[Location(holder, key, distance=0, is_distant=False)] = reading

    def first_difference(self, at_start: PlainValues, at_end: PlainValues) -> str | None:
        """Describes a value that is now as it was neither before a forward nor after it."""
        for location, now in self._readings.items():
            before = at_start._readings.get(location)
            if before is not None and now not in (before, at_end._readings.get(location)):
                return describe(location, now[0])
        return None


def _reading_of(key: object, value: Any) -> tuple[type, object] | None:
    kind = type(value)
    is_plain_tuple = kind is tuple and all(issubclass(type(item), _PLAIN) for item in value)
    if is_plain_tuple or issubclass(kind, _PLAIN):
        return kind, repr(value)
    if kind is Tensor and not value.requires_grad and type(key) is str:
        return kind, (id(value), version_of(value))
    return None
