"""Applies `allow=`. What would make a run's numbers wrong is refused, unless the user means it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from tightfit.core.names import check_choice
from tightfit.lab.errors import UsageError, blaming, say_once
from tightfit.lab.runs.upgrade import Versions

NAMES = (
    "changed_code",
    "changed_data",
    "unstored_state",
    "dropped_outputs",
    "overwritten_rate",
    "piece_means",  # a loss whose means over a batch's pieces do not add up to the batch's
    "repeated_stream",
    "unshifted_targets",
    "raw_records",
)


def names_in(given: object) -> tuple[str, ...]:
    """The key takes one name, or a list of them."""
    if given is None:
        return ()
    names = given if isinstance(given, list) else [given]
    with blaming("allow"):
        for name in names:
            check_choice("name", str(name), NAMES)
    return tuple(map(str, names))


@dataclass(frozen=True)
class Allowed:
    names: tuple[str, ...] = ()
    versions: Versions = Versions()  # noqa: RUF009, as it is a tuple

    def raise_if(self, problem: str | None, *, unless: str) -> None:
        """`problem` is an error's message, or None. `unless` is the name that allows it."""
        if problem is None or unless in self.names:
            return
        if self.versions.only_warns_of(unless):
            say_once(f"warning: this run goes on as it began, but {problem}")
            return
        value = f"[{','.join([*self.names, unless])}]" if self.names else unless
        raise UsageError(f"{problem}. If you mean it, add {shlex.quote(f'allow={value}')}")
