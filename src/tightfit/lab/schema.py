"""What the typed configs are made of: a base class for choices, and limits on values.

A config is a dataclass whose fields are its keys. A field states its limit in its type, as in
`size: Annotated[int, Bounds(most=4096)]`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_type_hints

from tightfit.core.names import check_choice
from tightfit.lab.errors import UsageError, blaming


@dataclass(kw_only=True)
class Choice:
    """One option of a config group, such as `ckpt=block`.

    Each group has a base class that derives from this one. The `name` in the option's YAML file
    selects the subclass that lists it in `names`. That subclass holds the option's keys, and
    builds its part of the run.
    """

    names: ClassVar[tuple[str, ...]] = ()
    name: str = ""

    @classmethod
    def options(cls) -> dict[str, type[Self]]:
        """The classes below this one, by name."""
        options = dict.fromkeys(vars(cls).get("names", ()), cls)
        for subclass in cls.__subclasses__():
            options |= subclass.options()
        return options

    @classmethod
    def own_values(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Turns the values of the group into those of the fields. Any other key is then refused."""
        return given


@dataclass(frozen=True)
class Bounds:
    """The numbers that a key may take. By default, those above 0 that float32 can hold."""

    with_zero: bool = False
    below: float = 1e38
    most: float = math.inf

    def check(self, key: str, value: float) -> None:
        if not (value > 0 or (value == 0 and self.with_zero)):
            limit = "0 or more" if self.with_zero else "above 0"
        elif value > self.most:
            limit = f"at most {self.most:,}"
        elif value >= self.below:
            limit = f"below {self.below:,}"
        else:
            return
        raise UsageError(f"{key} must be {limit}, not {value}")


@dataclass(eq=False)
class OneOf:
    """The words that a key may take."""

    words: Collection[str]

    def check(self, key: str, value: str) -> None:
        with blaming(key):
            check_choice(key.rpartition(".")[2], value, self.words)


Number = TypeVar("Number")
Positive = Annotated[Number, Bounds()]
NotNegative = Annotated[Number, Bounds(with_zero=True)]


def keys_of(config_class: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config_class)]


@functools.cache
def _hints_of(config_class: Any) -> dict[str, Any]:
    return get_type_hints(config_class, include_extras=True)


def check_limits(config: object, prefix: str = "") -> None:
    """Checks each value of a typed config, and of the configs within it. Null always passes."""
    config_class: Any = type(config)
    hints = _hints_of(config_class)
    for key in keys_of(config):
        if dataclasses.is_dataclass(value := getattr(config, key)):
            check_limits(value, f"{prefix}{key}.")
        elif value is not None:
            for limit in getattr(hints[key], "__metadata__", ()):
                limit.check(prefix + key, value)
