"""What the user asks of a report: which runs, and which of their settings and metrics."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

from tightfit.core.names import suggestion
from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.metrics import is_number
from tightfit.lab.report.runs import Run, as_text

_MOST_VALUES = 10  # in a message
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def settings_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def metrics_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(k for run in runs for k, x in run.summary.items() if is_number(x)))


def find_key(option: str, name: str, keys: Collection[str]) -> str:
    """The end of a key is enough if no other ends so, as `lr` is for `optim.lr`.

    A setting goes before a metric such as `train/lr`.
    """
    name = "roles" if name == "role" and name not in keys else name
    if name in keys:
        return name
    ending = [key for key in keys if key.endswith((f".{name}", f"/{name}"))]
    ending = [key for key in ending if "/" not in key] or ending
    if len(ending) > 1:
        ending = [key for key in ending if not key.startswith("best/")] or ending
    if len(ending) > 1:
        raise UsageError(f"{option}: {name!r} could be {' or '.join(ending)}")
    if not ending:
        raise UsageError(f"{option}: these runs have no {name!r}{suggestion(name, keys)}")
    return ending[0]


def filtered(runs: Sequence[Run], conditions: Sequence[str], option: str = "--where") -> list[Run]:
    """The runs that meet every condition, such as `precision=fp32,bf8` or `optim.lr<0.1`."""
    kept = list(runs)
    for condition in conditions:
        if (parts := re.fullmatch(r"\s*(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*?)\s*", condition)) is None:
            raise UsageError(f"{option}: {condition!r} is not of the form KEY=VALUE, or KEY<NUMBER")
        name, sign, wanted = parts.groups()
        key = find_key(option, name, [*settings_of(runs), *metrics_of(runs), "status"])
        values = [(run.summary | run.settings).get(key, "") for run in kept]
        kept = [run for run, x in zip(kept, values, strict=True) if _meets(x, sign, wanted)]
        if not kept:
            raise UsageError(
                f"{option}: no run is left after {condition}; {key} is {_shown(values)}"
            )
        if sign not in _ORDERINGS:
            _warn_of_absent(key, wanted, [(x.summary | x.settings).get(key, "") for x in runs])
    return kept


def _warn_of_absent(key: str, wanted: str, values: Sequence[Any]) -> None:
    """It may be a typing error, or a job that has not begun."""
    if wanted in map(as_text, values):
        return
    for word in map(str.strip, wanted.split(",")):
        if not any(_meets(value, "=", word) for value in values):
            say_once(f"warning: --where: no run has {key}={word}; it is {_shown(values)}")


def _shown(values: Sequence[Any]) -> str:
    found = list(dict.fromkeys(map(as_text, values)))
    if len(found) > _MOST_VALUES:
        found[_MOST_VALUES:] = ["..."]
    return ", ".join(found)


def _meets(value: Any, sign: str, wanted: str) -> bool:
    if sign in _ORDERINGS:
        if (limit := _as_number(wanted)) is None:
            raise UsageError(f"--where: {sign} needs a number, not {wanted!r}")
        return is_number(value) and _ORDERINGS[sign](value, limit)
    words = [wanted, *map(str.strip, wanted.split(","))]  # a list's own commas do not split it
    if is_number(value):
        is_listed = value in map(_as_number, words)
    elif value is None or isinstance(value, bool):
        is_listed = as_text(value) in map(str.lower, words)
    else:
        is_listed = as_text(value) in words
    return not is_listed if sign == "!=" else is_listed


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
