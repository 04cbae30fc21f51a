"""The guard of a run under `offload=`, which can evict pages as well as saved tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable

from tightfit.budget.guard.pages import PageAccount
from tightfit.fit.figures import RunFigures
from tightfit.fit.options import Options
from tightfit.fit.run_guard import RESERVE, RunGuard
from tightfit.storage.gauge import Gauge
from tightfit.storage.live_timeline import LiveTimeline
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.phases import LoopPhase
from tightfit.storage.timeline import Role


class PagingGuard(RunGuard):
    pages: PageAccount

    def __init__(self, gauge: Gauge, pager: Pager, options: Options, figures: RunFigures):
        # The pager and the guard call each other, so they share a lock.
        super().__init__(LiveTimeline(gauge, pager.lock), pager.place, options, figures)
        self._pager = pager
        self._rise_between_steps = 0  # on an accelerator, in bytes
        self._is_updating = False
        self.pages = PageAccount(self, pager)
        self.evictions.allowance = self.pages.allowance

    # The parts of an iteration.

    def before_step(self) -> None:
        self._note_updating(False)  # the last update may have raised
        self._pager.begin(LoopPhase.FORWARD)

    def begin_step(self, kind: Hashable, size: int, gradients_to_come: int) -> None:
        super().begin_step(kind, size, gradients_to_come)
        self.pages.heap.skip()
        self.plain_at_start += self.pages.away_bytes()
        self._away_state = self.pages.away_bytes(Role.STATE)

    def note_backward(self, is_running: bool) -> None:
        self._pager.is_in_step = is_running
        self._pager.catch_up()
        if is_running and self.is_in_step:
            self._pager.begin(LoopPhase.BACKWARD)

    def end_step(self) -> None:
        super().end_step()
        self._pager.begin(LoopPhase.BETWEEN)

    def begin_update(self, scratch: int, is_in_pieces: bool) -> None:
        super().begin_update(scratch, is_in_pieces)
        self.pages.kept_free = scratch
        self._note_updating(is_in_pieces)
        self._pager.begin(LoopPhase.UPDATE)

    def end_update(self) -> None:
        super().end_update()
        self._note_updating(False)
        self._pager.begin(LoopPhase.BETWEEN)
        self.pages.allowance.end_iteration(self._figures.traffic, self._figures.weights)
        self.pages.kept_free = 0
        self.pages.make_room(0)

    def _note_updating(self, is_updating: bool) -> None:
        """An update's pieces are no part of the plain run."""
        self.timeline.mark()
        if is_updating != self._is_updating:
            self.timeline.own_depth += 1 if is_updating else -1
        self._is_updating = is_updating

    # Making room.

    def unpaged_bytes(self) -> int:
        return self.gauge.live() - self.pages.resident_bytes

    def room_to_rebuild(self, limit: int) -> int:
        return super().room_to_rebuild(limit) - self.pages.protected_bytes(limit)

    def evict_one(self, limit: int, most: float = math.inf) -> bool:
        self._pager.catch_up_with_autograd()
        return (
            super().evict_one(limit, most=self.pages.price(limit))  # what is cheaper than a page
            or self.pages.evict_one(limit)
            or super().evict_one(limit)
        )

    # On an accelerator. Pages take whatever room there is, so some must be kept for the loop.

    def has_room_to_prefetch(self, nbytes: int) -> bool:
        limit = min(self.limit(0), self.ceiling)
        needed = self.unpaged_bytes() + self.pages.protected_bytes(limit) + nbytes + self.reserve()
        return needed <= limit and self.pages.try_to_make_room(nbytes)

    def make_room_for_the_loop(self) -> None:
        self.make_room(0 if self.gauge.sees_each_allocation else self.reserve())

    def on_peak(self, peak: int) -> None:
        super().on_peak(peak)
        if self._has_checked and not (self.is_in_step or self.has_skipped_checks):
            rise = peak - self.count_at_last_check
            self._rise_between_steps = max(self._rise_between_steps, rise)

    def may_skip_checks(self) -> bool:
        return self.is_in_step and super().may_skip_checks()

    def reserve(self) -> int:
        if self.is_in_step:
            return super().reserve()
        self._has_checked = True
        unforeseen = self.pages.protected_bytes(min(self.limit(0), self.ceiling))
        return max(unforeseen, int(RESERVE * self._rise_between_steps), self.pages.kept_free)
