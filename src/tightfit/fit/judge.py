"""Compares a run's peaks with its budget, and makes the refusal if they pass it."""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

from tightfit.budget.amounts import BudgetError
from tightfit.budget.guard.guard import Peaks
from tightfit.core.cpu_allocator import NO_ALARM
from tightfit.core.views import is_paged
from tightfit.fit import wording
from tightfit.fit.figures import Breakdown, RunFigures
from tightfit.fit.heads import Heads
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.options import Options
from tightfit.fit.residents import Residents
from tightfit.fit.run_guard import RunGuard
from tightfit.fit.tensors import gradient_bytes

# Added to a least budget, for what a later step holds of the one before: its loss, and the like.
_MARGIN_SHARE, _MARGIN_BYTES = 1 / 1000, 4096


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
        self._moment: Breakdown | None = None  # of the highest least that has not been judged
        self._other_models = 0  # their bytes, as last counted

    def note_moment(self, place: str) -> None:
        if self._moment is None or self._moment.total < self._guard.peaks.least:
            self._moment = self._moment_now(self._guard.peaks.least, place)

    def _moment_now(self, total: int, place: str) -> Breakdown:
        model, guard, gauge = self._model(), self._guard, self._guard.gauge
        gradients = (weight.grad for weight in (model.parameters() if model else ()))
        unpaged = [each for each in gradients if each is not None and not is_paged(each)]
        in_use = Counter[str]()
        for holding in self._guard.live_holdings():
            if holding.is_saved and not (holding.is_away or gauge.has_missed(holding.storage)):
                in_use[holding.module] += holding.nbytes
        return Breakdown(
            total,
            place,
            gradients=gradient_bytes(unpaged, gauge.device),
            pages=0 if place == wording.IN_THE_UPDATE else gauge.live() - guard.unpaged_bytes(),
            logits=sum(storage.nbytes() for storage in self._heads.logits),
            in_use=in_use,
        )

    def check_training(self, peaks: Peaks) -> None:
        """Allows for the update that follows, and for the state that later steps will hold."""
        self._residents.leave_out_unused_weights()
        update = self._residents.update_bytes()
        least = peaks.least + self._guard.unallocated if peaks.least else 0
        if update > least:
            self._moment = None
        self._check(
            max(least, update), peaks.real, self._residents.plain_peak(peaks), is_a_whole_step=True
        )

    def check(self, peaks: Peaks) -> None:
        self._check(peaks.least, peaks.real, peaks.plain, is_a_whole_step=False)

    def _check(self, least: int, real: int, plain: int, is_a_whole_step: bool) -> None:
        guard, figures, budget = self._guard, self._figures, self._options.budget
        moment, self._moment = self._moment, None
        highest, others = max(least, real), self._other_models
        if highest - others > guard.budget_bytes() or plain - others > figures.plain_peak:
            others = self._other_models = self._optimizers.other_models_bytes(guard.gauge)
        least, real, plain = least - others, real - others, max(plain - others, figures.plain_peak)
        if budget is not None and budget.takes_the_least:
            if max(least, real) > figures.least_peak:
                figures.least_peak = _with_margin(max(least, real))
        elif budget is not None and not guard.has_room_for_the_plain_run:
            limit = guard.budget_bytes(plain)
            if least > limit:
                moment = moment or self._moment_now(least, wording.IN_THE_UPDATE)
                raise self._refusal(
                    moment, _with_margin(least), limit, plain if is_a_whole_step else 0
                )
            if real > limit:
                guard.gauge.forget_peak()
                raise BudgetError(wording.overrun(real, limit), _with_margin(real))
        figures.plain_peak, figures.real_peak = plain, max(figures.real_peak, real)

    def out_of_memory(self, place: str) -> BudgetError:
        """The refusal for a step that the device had no room for."""
        guard = self._guard
        least = max(guard.take_peaks().least, guard.gauge.live() + guard.largest_tensor)
        moment, self._moment = self._moment or self._moment_now(least, place), None
        capacity = min(guard.ceiling, guard.gauge.capacity(NO_ALARM))
        return self._refusal(moment, max(least, moment.total), capacity, plain=None)

    def _refusal(
        self, moment: Breakdown, least: int, budget: int, plain: int | None
    ) -> BudgetError:
        model, gauge = self._model(), self._guard.gauge
        gauge.forget_peak()
        facts = wording.Refusal(
            moment=moment,
            least=least,
            budget=budget,
            plain=plain,
            weights=wording.weights_by_part(model, gauge.device) if model else Counter(),
            figures=self._figures,
            update=self._residents.update_bytes(),
            largest_saved=self._guard.largest_tensor,
            needs=self._optimizers.needs,
            options=self._options,
            device=gauge.device,
            logits_can_go=self._heads.need_not_be_whole(),
        )
        return BudgetError(wording.refusal(facts), least)


def _with_margin(nbytes: int) -> int:
    return nbytes + int(_MARGIN_SHARE * nbytes) + _MARGIN_BYTES
