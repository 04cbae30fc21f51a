"""Short names for the variants of a sweep, from what differs between them, or the user's own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tightfit.lab.errors import UsageError
from tightfit.lab.metrics import WHAT_IS_ROUNDED
from tightfit.lab.report.runs import Run, as_text
from tightfit.lab.runs.origin import ROLES

VARIANT, ROLE, _FORMAT = "variant", "precision.roles", "precision.format"
_SPEAK_FOR_THEMSELVES = (_FORMAT, ROLE, "precision.rounding", "model.name")
Values = tuple[str, ...]


def short_names(runs: Sequence[Run], keys: Sequence[str]) -> dict[Values, str]:
    """By each variant's values of the `keys`. A name leaves out what is unset, or tells nothing."""
    variants = {run.values_of(keys): run for run in runs}
    if len(keys) < 2:
        return {values: "".join(value or "-" for value in values) for values in variants}
    words: dict[Values, list[str]] = {values: [] for values in variants}
    for key in keys:
        given = {values: run.settings.get(key, "") for values, run in variants.items()}
        is_always_set = all(value not in (None, "") for value in given.values())
        is_bare = is_always_set or "." not in key or key in _SPEAK_FOR_THEMSELVES
        for values, value in given.items():
            if value not in (None, "", []) and (key, value) != (ROLE, "none"):
                words[values].append(_word(_end_of(key, keys), value, is_bare))

    # A word such as `custom`, which all but the plain variants have, does not tell them apart.
    longer = [each for each in words.values() if len(each) > 1]
    if len(longer) > 1:
        for word in list(longer[0]):
            if all(word in each and len(each) > 1 for each in longer):
                for each in longer:
                    each.remove(word)
    names = {x: ", ".join(words[x]) or _of_nothing_set(run, keys) for x, run in variants.items()}
    if len(set(names.values())) < len(names):
        return {values: ", ".join(value or "-" for value in values) for values in variants}
    return names


def _end_of(key: str, keys: Sequence[str]) -> str:
    end = key.partition(".")[2] or key
    return end if sum(other.endswith(f".{end}") for other in keys) < 2 else key


def _word(name: str, value: Any, is_bare: bool) -> str:
    if isinstance(value, bool):
        return name if value else f"no {name}"
    return as_text(value) if is_bare else f"{name}={as_text(value)}"


def _of_nothing_set(run: Run, keys: Sequence[str]) -> str:
    option = run.settings.get(keys[0].partition(".")[0])
    is_plain = keys[0].startswith("precision") and run.summary.get(WHAT_IS_ROUNDED) == "nothing"
    return "fp32" if is_plain else str(option or "default")


def title_of(keys: Sequence[str], labels: Mapping[str, str]) -> str:
    return ", ".join(labels.get(key, key) for key in keys)


def by_role(run: Run) -> Run:
    """`weights=int3` is `format=int3 roles=weights`, so role and format can each be an axis."""
    settings, overridden = dict(run.settings), run.overridden
    keys = [f"precision.{role}" for role in ROLES]
    own = {role: settings[key] for role, key in zip(ROLES, keys, strict=True) if settings.get(key)}
    if own and settings.get(_FORMAT) is None:
        settings |= dict.fromkeys(keys)
        settings |= {ROLE: "+".join(own), _FORMAT: "+".join(dict.fromkeys(own.values()))}
        overridden = [ROLE, _FORMAT, *overridden]
    is_plain = run.summary.get(WHAT_IS_ROUNDED) == "nothing"
    settings[ROLE] = settings.get(ROLE) or ("none" if is_plain else "all")
    if is_plain:
        settings[_FORMAT] = "fp32"
    return dataclasses.replace(run, settings=settings, overridden=overridden)


def named(
    runs: Sequence[Run], columns: Sequence[str], placed: Collection[str], own: Mapping[str, str]
) -> tuple[list[Run], list[str]]:
    """The runs with the settings that a report shows, and the columns for those.

    Keys that only make sense together become one column of short names, unless they are `placed`
    in a plot. `own` maps what would be shown to the user's name for it.
    """
    shown, columns = [dataclasses.replace(x, settings=dict(x.settings)) for x in runs], [*columns]
    for column, keys in _to_merge(runs, columns, placed, own).items():
        names = short_names(runs, keys)
        for run, original in zip(shown, runs, strict=True):
            run.settings[column] = names[original.values_of(keys)]
        columns = [*dict.fromkeys(column if key in keys else key for key in [*columns, column])]

    texts = [*dict.fromkeys(text for run in shown for text in run.values_of(columns))]
    for name in own.keys() - texts:
        raise UsageError(f"--name: nothing is called {name!r}; there are {'; '.join(texts)}")
    count = len({run.values_of(columns) for run in shown})
    for run in shown:
        values = zip(columns, run.values_of(columns), strict=True)
        run.settings.update({key: own[text] for key, text in values if text in own})
    if len({run.values_of(columns) for run in shown}) < count:
        raise UsageError("--name: two variants would have one name")
    return shown, columns


def _to_merge(
    runs: Sequence[Run], columns: Sequence[str], placed: Collection[str], own: Collection[str]
) -> dict[str, list[str]]:
    def has_own_name(keys: Sequence[str]) -> bool:
        values = {value for run in runs for value in run.values_of(keys)}
        return any(name in own for name in {*short_names(runs, keys).values()} - values)

    free = [key for key in columns if key not in placed]
    if VARIANT in placed and not free:
        raise UsageError(f"{VARIANT} stands for the settings that vary, and none is left for it")
    merged = {}
    for group in dict.fromkeys(key.partition(".")[0] for key in free):
        keys = [key for key in columns if key.partition(".")[0] == group]
        grid = math.prod(len({run.values_of([key]) for run in runs}) for key in keys)
        is_sparse = len({run.values_of(keys) for run in runs}) < grid
        if {*keys} <= {*free} and (is_sparse or has_own_name(keys)):
            merged[group] = keys
    is_across_groups = len({key.partition(".")[0] for key in free}) > 1 and has_own_name(free)
    return {VARIANT: free} if VARIANT in placed or is_across_groups else merged
