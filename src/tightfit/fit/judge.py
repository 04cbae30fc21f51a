"""Compares a run's peaks with its budget, and makes the refusal if they pass it.

A step that cannot fit is not stopped. It runs to its end with everything evicted, and its peak is
then its *least* budget. So a refusal can name a budget that works.
"""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

from tightfit.budget.amounts import BudgetError
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.fit.figures import Breakdown, RunFigures
from tightfit.fit.heads import Heads
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.refusal import (
    BETWEEN_STEPS,
    IN_THE_UPDATE,
    Cause,
    Refusal,
    explain,
    overrun,
    weights_by_part,
)
from tightfit.fit.residents import Residents
from tightfit.fit.run_guard import HEADROOM, RunGuard
from tightfit.storage.live_timeline import Peaks
from tightfit.storage.timeline import Fate, Role

# Added to a least budget, for what a later step holds of the one before: its loss, and the like.
_MARGIN_SHARE = 1 / 1000
_MARGIN_BYTES = 4096
_RECOUNT_AT = 1 + 2 * HEADROOM  # times the total at which a breakdown's rows were last true


class Judge:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        guard: RunGuard,
        optimizers: Optimizers,
        residents: Residents,
        heads: Heads,
        figures: RunFigures,
    ):
        self._model, self._options, self._guard = weakref.ref(model), options, guard
        self._optimizers, self._residents = optimizers, residents
        self._heads, self._figures = heads, figures
        self._breakdown: Breakdown | None = None  # at the highest least peak that is not judged yet
        self._rows_held_at = 0  # its total when its rows were last known to be true
        self._other_models_bytes = 0  # as last counted

    def record_breakdown(self, when: str, is_in_own_loss: bool) -> None:
        """The guard has nothing left to evict. A refusal would say what is held just now."""
        least, last = self._guard.timeline.peaks.least, self._breakdown
        if last is not None and last.total >= least:
            return
        # Another model's step raises it with each allocation, and none of the rows is its own.
        is_alike = last is not None and last.when == when == BETWEEN_STEPS
        has_other_gradients = self._guard.timeline.has_lost_any(Role.GRADIENT)
        if not (is_alike and has_other_gradients):
            self._rows_held_at = least
        # A peak within the guard's headroom is heard of late, when the gradients may have gone.
        if last is not None and is_alike and least <= _RECOUNT_AT * self._rows_held_at:
            last.total = least
        else:
            self._breakdown = self._breakdown_now(least, when, is_in_own_loss)

    def _breakdown_now(self, total: int, when: str, is_in_own_loss: bool = False) -> Breakdown:
        model, guard, gauge = self._model(), self._guard, self._guard.gauge
        self._residents.hold_gradients([] if model is None else model.parameters())
        in_use = Counter[str]()
        for holding in guard.live_holdings():
            if holding.is_saved and not (holding.is_away or gauge.has_missed(holding.storage)):
                in_use[holding.module] += holding.nbytes
        return Breakdown(
            total=total,
            when=when,
            gradients=guard.timeline.bytes_of(Role.GRADIENT, Fate.KEPT),
            pages=0 if when == IN_THE_UPDATE else gauge.live() - guard.unpaged_bytes(),
            logits=sum(storage.nbytes() for storage in self._heads.logits),
            in_use=in_use,
            is_in_own_loss=is_in_own_loss,
        )

    def check_training(self, peaks: Peaks) -> None:
        """Allows for the update that follows, and for the state that later steps will hold."""
        self._residents.leave_out_unused_weights()
        in_the_update = self._residents.update_bytes()
        in_the_step = 0  # a step that always had more to evict does not set the least budget
        if peaks.has_run_out_of_evictions:
            in_the_step = peaks.least + self._guard.future_state_on_device
        if in_the_update > in_the_step:
            self._breakdown = None
        least, plain = max(in_the_step, in_the_update), self._residents.plain_peak(peaks)
        self._check(Peaks(real=peaks.real, least=least, plain=plain), Cause.A_STEP)

    def check(self, peaks: Peaks) -> None:
        """For what is no training step."""
        self._check(peaks, Cause.OUTSIDE_A_STEP)

    def _check(self, peaks: Peaks, cause: Cause) -> None:
        guard, figures, budget = self._guard, self._figures, self._options.budget
        breakdown, self._breakdown = self._breakdown, None
        peaks = self._without_other_models(peaks)
        plain = max(peaks.plain, figures.plain_peak)
        if budget is not None and budget.takes_the_least:
            if (needed := max(peaks.least, peaks.real)) > figures.least_peak:
                figures.least_peak = _with_margin(needed)
                figures.own_loss_sets_the_least = breakdown is not None and breakdown.is_in_own_loss
        elif budget is not None and not guard.has_room_for_the_plain_run:
            limit = guard.budget_bytes(plain)
            if peaks.least > limit:
                breakdown = breakdown or self._breakdown_now(peaks.least, IN_THE_UPDATE)
                least = _with_margin(peaks.least)
                raise self._refusal(cause, breakdown, least=least, budget=limit, plain=plain)
            if peaks.real > limit:  # though more could have been evicted
                guard.gauge.forget_peak()
                raise BudgetError(overrun(peaks.real, limit), _with_margin(peaks.real))
        figures.plain_peak = plain
        figures.real_peak = max(figures.real_peak, peaks.real)

    def record_real_peak(self, peaks: Peaks) -> None:
        """For peaks that are judged later, so that `total_bytes` shows them at once."""
        real = self._without_other_models(peaks).real
        self._figures.real_peak = max(self._figures.real_peak, real)

    def is_over_budget(self, peaks: Peaks) -> bool:
        return self._without_other_models(peaks).real > self._guard.budget_bytes()

    def _without_other_models(self, peaks: Peaks) -> Peaks:
        """Counting their gradients and state is slow, so it is done only when it may matter."""
        own = peaks.without(self._other_models_bytes)
        is_over = max(own.least, own.real) > self._guard.budget_bytes()
        if is_over or own.plain > self._figures.plain_peak:
            self._other_models_bytes = self._optimizers.other_models_bytes(self._guard.gauge)
        return peaks.without(self._other_models_bytes)

    def out_of_memory(self, when: str) -> BudgetError:
        """The refusal for a step that the device had no room for."""
        guard = self._guard
        least = max(guard.take_peaks().least, guard.gauge.live() + guard.largest_tensor)
        breakdown, self._breakdown = self._breakdown or self._breakdown_now(least, when), None
        return self._refusal(
            Cause.OUT_OF_MEMORY,
            breakdown,
            least=max(least, breakdown.total),
            budget=min(guard.ceiling, guard.gauge.capacity(NO_ALARM)),
            plain=self._figures.plain_peak,
        )

    def _refusal(
        self, cause: Cause, breakdown: Breakdown, *, least: int, budget: int, plain: int
    ) -> BudgetError:
        model, gauge = self._model(), self._guard.gauge
        gauge.forget_peak()
        facts = Refusal(
            cause=cause,
            breakdown=breakdown,
            least=least,
            budget=budget,
            plain=plain,
            weights=Counter() if model is None else weights_by_part(model, gauge.device),
            figures=self._figures,
            update=self._residents.update_bytes(),
            largest_saved=self._guard.largest_tensor,
            needs=self._optimizers.needs,
            options=self._options,
            device=gauge.device,
            reorder_would_shrink_logits=self._heads.loss_can_run_in_tiles(),
            has_packed_state=self._optimizers.has_packed_state,
        )
        return BudgetError(explain(facts), least)


def _with_margin(nbytes: int) -> int:
    return nbytes + int(_MARGIN_SHARE * nbytes) + _MARGIN_BYTES
