"""Applies `--baseline`: finds for each group of runs the one that it is compared with."""

from __future__ import annotations

from collections.abc import Sequence

from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.report.runs import Group


def paired(
    groups: Sequence[Group],
    baselines: Sequence[Group],
    columns: Sequence[str],
    averaged: Sequence[str],
) -> list[Group]:
    """Each group against its baseline. Where those differ, it gets the one that is like it."""
    if len(baselines) == len(groups):
        raise UsageError("--baseline: every run meets it, so none is left to compare")
    varied = [key for key in columns if len({x.runs[0].values_of([key]) for x in baselines}) > 1]

    def against_its_own(group: Group) -> Group:
        own = group.runs[0].values_of(varied)
        alike = [each for each in baselines if each.runs[0].values_of(varied) == own]
        if not alike:
            say_once(
                f"warning: --baseline: the baselines differ in {' and '.join(varied)}, and none "
                f"has {', '.join(value or '-' for value in own)}"
            )
        return group.against(alike[0], averaged) if alike else group

    return [group if group in baselines else against_its_own(group) for group in groups]
