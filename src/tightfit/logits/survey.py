"""Finds a step's logits, with no list of architectures, and says what they cost.

Planning's first run defers every product that is wide enough to be a head, and sees which of them
reach a loss. So even that run never holds the three copies of the plain step.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tightfit.logits.calls import Head
from tightfit.logits.origin import BACKWARD, Outcome
from tightfit.logits.sites import Handling, LogitsPlan, Site
from tightfit.logits.tied import other_uses
from tightfit.logits.tiling import Tiling
from tightfit.storage.meter import format_bytes

_LEAST_WIDTH = 512
# A product is a candidate if it is wider than a usual feed-forward layer, or is this wide.
_FEED_FORWARD_RATIO = 4
_SURE_WIDTH = 16384


def may_be_a_head(width: int, features: int) -> bool:
    is_wide = width > _FEED_FORWARD_RATIO * features or width >= _SURE_WIDTH
    return width >= _LEAST_WIDTH and is_wide


class _Call(NamedTuple):
    outcome: Outcome
    handling: Handling
    nbytes: int


class Survey(Tiling):
    def __init__(self, reorders: bool):
        super().__init__(LogitsPlan({}, reorders))
        self._calls: dict[Site, list[_Call]] = defaultdict(list)

    @property
    def has_deferred(self) -> bool:
        return bool(self._calls)

    def _looks_here(self) -> bool:
        return True

    def _handling(self, site: Site, head: Head | None, rows: int) -> Handling | None:
        if not may_be_a_head(site.width, site.features) or self._is_ruled_out(site):
            return None
        is_tied = head is not None and site.needs_gradient and bool(other_uses(head))
        return Handling(defers=True, is_tied=is_tied, anticipates=False, whole_bytes=0)

    def _is_ruled_out(self, site: Site) -> bool:
        """What is deferred cannot wait outside memory, so only one of many like layers is tried."""
        return any(
            _likeness(other) == _likeness(site) and calls[0].outcome.is_no_head
            for other, calls in self._calls.items()
        )

    def _outcome(self, site: Site, handling: Handling, nbytes: int) -> Outcome:
        self._calls[site].append(_Call(Outcome(), handling, nbytes))
        return self._calls[site][-1].outcome

    def findings(self) -> LogitsPlan:
        """After the backward: what later steps are to do."""
        sites, reorders = {}, self._plan.reorders
        handlings = {site: _handling_of(calls) for site, calls in self._calls.items()}
        # A head whose logits were needed whole on their way to a loss shows only by its width.
        widths = {s.width for s, calls in self._calls.items() if not calls[0].outcome.is_no_head}
        report: list[str] = []
        for site, handling in handlings.items():
            if handling.defers or handling.is_tied:
                sites[site] = handling
            if site.width in widths or (reorders and not widths):
                report += _described(site, self._calls[site], handling, reorders)
        if reorders and not LogitsPlan(sites, reorders).is_reordered:
            report.append("reorder=True changes nothing: no head that it can tile leads to a loss")
        return LogitsPlan(sites, reorders, tuple(report))


def _handling_of(calls: list[_Call]) -> Handling:
    outcomes = [call.outcome for call in calls]
    is_compiled = any(outcome.met_the_compiler for outcome in outcomes)
    return Handling(
        defers=any(outcome.reached_a_loss for outcome in outcomes) and not is_compiled,
        is_tied=any(call.handling.is_tied for call in calls),
        # Each of several calls would hold a gradient of the weight until the backward.
        anticipates=len(calls) == 1 and outcomes[0].gradient_was_anticipated,
        whole_bytes=max(sum(size for _, size in outcome.made_whole) for outcome in outcomes),
    )


def _likeness(site: Site) -> Site:
    return site._replace(attribute=site.attribute.rstrip("0123456789"))


def _described(site: Site, calls: list[_Call], how: Handling, reorders: bool) -> Iterator[str]:
    reorders &= site.features > 0
    owner = site.attribute if site.attribute.isidentifier() else site.module or "the step"
    title = f"logits of {owner}" if site.features else f"logits for the loss in {owner}"
    if not site.needs_gradient:
        title += ", with no gradient"
    title += f" ({format_bytes(sum(call.nbytes for call in calls))})"
    outcomes = [call.outcome for call in calls]
    if not how.defers:
        cause = next((o.first_other_use for o in outcomes if o.first_other_use), "their use")
        if any(o.met_the_compiler for o in outcomes):
            cause = "compiled code"
        yield f"{title}: not tiled, since {cause} needs them whole"
        return
    wholes = Counter[str]()
    for outcome in outcomes:
        for cause, nbytes in outcome.made_whole:
            wholes[cause] += nbytes
    held = "never whole" if reorders else "held once"
    yield f"{title}: tiled, and {held}{' except as follows' if wholes else ''}"
    for cause, nbytes in wholes.items():
        yield f"  made whole for {cause}: {format_bytes(nbytes)}"
    passes = dict(max((o.passes for o in outcomes), key=lambda each: sum(each.values())))
    if how.anticipates:
        del passes[BACKWARD]
    if reorders and (count := round(sum(passes.values()))) > 1:
        yield f"  the head's product runs {count} times: for {', '.join(passes)}"
