"""Applies `allow=`. What would make a run's numbers wrong is refused, unless the user means it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from tightfit.core.names import check_choice
from tightfit.lab.errors import UsageError, blaming, say_once

_OF_A_RUN = (
    "dropped_outputs",
    "overwritten_rate",
    "piece_means",
    "repeated_stream",
    "unshifted_targets",
)
_REFUSED_SINCE = dict.fromkeys(_OF_A_RUN, 2) | {"raw_records": 3}
NAMES = ("changed_code", "changed_data", "unstored_state", *_REFUSED_SINCE)

RULES_VERSION = 3
"""A snapshot has this, so that a stored run goes on as it began.

`_REFUSED_SINCE` has the version that each refusal came with. Version 1 also took every loss for a
mean over its targets.
"""


def names_in(given: object) -> tuple[str, ...]:
    """The key takes one name, or a list of them."""
    names = [] if given is None else given if isinstance(given, list) else [given]
    with blaming("allow"):
        for name in names:
            check_choice("name", str(name), NAMES)
    return tuple(map(str, names))


@dataclass(frozen=True)
class Allowed:
    names: tuple[str, ...] = ()
    rules_version: int = RULES_VERSION

    def check(self, name: str, problem: str | None) -> None:
        """Raises if there is a `problem`, unless the user has allowed it by its `name`."""
        if problem is None or name in self.names:
            return
        if self.rules_version < _REFUSED_SINCE.get(name, 1):
            say_once(f"warning: this run goes on as it began, but {problem}")
            return
        value = f"[{','.join([*self.names, name])}]" if self.names else name
        raise UsageError(f"{problem}. If you mean it, add {shlex.quote(f'allow={value}')}")
