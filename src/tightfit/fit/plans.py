"""The plans that a fitted model has collected: which serves a call, and which are out of date."""

from __future__ import annotations

import dataclasses

from torch import nn

from tightfit.budget.planner import BudgetError
from tightfit.fit.calls import Call, growth
from tightfit.fit.habits import Habits
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.planning import Entry, Options, Situation, make_entry
from tightfit.fit.totals import Fixed, main_device
from tightfit.fit.wording import refusal
from tightfit.wrapping import Forward


class Plans:
    def __init__(self, options: Options, optimizers: Optimizers):
        self.options, self._optimizers = options, optimizers
        self.entries: list[Entry] = []
        self.largest: Entry | None = None  # it stays until a plan takes its place
        self.fixed: Fixed | None = None
        self.budget_bytes = self.count = 0

    def serving(self, call: Call) -> Entry | None:
        """The plan for the smallest batch that is at least as large, since it is the fastest."""
        serving = [e for e in self.entries if e.kind == call.kind and self._covers(e, call)]
        return min(serving, key=lambda entry: entry.plain.step_peak, default=None)

    def nearest(self, call: Call) -> Entry | None:
        alike = [e for e in (*self.entries, self.largest) if e and e.kind == call.kind]
        return min(alike, key=lambda entry: growth(call.sizes, entry.sizes), default=None)

    def _covers(self, entry: Entry, call: Call) -> bool:
        if (factor := growth(call.sizes, entry.sizes)) == 1:
            return True
        # The plain step needs no plan while there is room for it, even if it grows with the cube.
        more = (factor**3 - 1) * (entry.fitted.step_peak + entry.fitted.batch)
        return entry.is_plain and entry.fitted.total + more <= self.budget_bytes

    def keep_those_for(self, habits: Habits) -> None:
        for entry in self.entries:
            entry.plan.budget_bytes, entry.loan = entry.plan.budget_bytes - entry.loan, 0
        self.entries = [entry for entry in self.entries if self._suits(entry, habits)]

    def _suits(self, entry: Entry, habits: Habits) -> bool:
        """A guess that was too high matters too: it slows the plan, and inflates a share."""
        if entry.is_cautious or habits.calls != entry.habits.calls:
            return False
        more = habits.extra_bytes(entry.outputs) - entry.habits.extra_bytes(entry.outputs)
        if entry.is_plain and not self.options.budget.is_share:
            return entry.fitted.total + habits.calls * more <= self.budget_bytes
        if (habits.is_cross_entropy, habits.is_tiled) != (
            entry.habits.is_cross_entropy,
            entry.habits.is_tiled,
        ):
            more = abs(more) + habits.extra_bytes(entry.outputs)
        assert self.fixed is not None
        return 2 * abs(more) <= self.fixed.margin

    def _count_fixed(self, model: nn.Module) -> Fixed:
        optimizers = self._optimizers
        weights, needs = (
            [*model.parameters(), *optimizers.weights()],
            optimizers.needs(main_device(model)),
        )
        self.fixed = Fixed.of(model, weights, needs, optimizers.buckets)
        return self.fixed

    def _check(self, entry: Entry, fixed: Fixed) -> None:
        if entry.excess > 0 and not self.options.budget.takes_the_least:
            raise BudgetError(refusal(entry, fixed, self.options), entry.fitted.total)

    def start_over(self, model: nn.Module) -> None:
        """For an optimiser that the plans did not allow for. It raises if no plan can."""
        fixed, old, self.entries = self._count_fixed(model), self.largest, []
        is_away = self.options.offload is not None
        if old is not None:
            plain = fixed.plain(old.plain.batch, old.plain.step_peak)
            least_peak = old.habits.calls * old.plan.frontier[0].peak_bytes
            least = fixed.fitted(old.plain.batch, least_peak, 0, is_away)
            budget = self.options.budget.in_bytes(plain.total)
            self._check(
                dataclasses.replace(old, plain=plain, fitted=least, budget_bytes=budget), fixed
            )
        self._optimizers.keep_state_away(is_away)

    def add(self, model: nn.Module, forward: Forward, call: Call, habits: Habits | None) -> Entry:
        options, optimizers, device = self.options, self._optimizers, main_device(model)
        is_away = any(entry.is_away for entry in self.entries)
        if optimizers.state_bytes(device):  # as after resuming; planning may need its room
            optimizers.keep_state_away(options.offload is not None)
        fixed = self._count_fixed(model)
        earlier = self._earlier_largest(call, fixed, habits)
        plain_total = max((entry.plain.total for entry in (*self.entries, *earlier)), default=0)
        unallocated = max(fixed.needs.state - optimizers.state_bytes(device), 0)
        situation = Situation(options, fixed, habits, plain_total, is_away, unallocated)
        entry = make_entry(model, forward, call, situation)
        self._check(entry, fixed)
        optimizers.keep_state_away(entry.is_away)

        for each in (*self.entries, *earlier):  # weights may have been unfrozen since
            each.fitted = fixed.fitted(each.fitted.batch, each.fitted.step_peak, 0, entry.is_away)
            each.is_away = entry.is_away
        known = [*self.entries, entry, *earlier]
        self.budget_bytes = entry.budget_bytes or max(each.fitted.total for each in known)
        self.entries = [e for e in (*self.entries, entry) if e.fitted.total <= self.budget_bytes]
        self.largest = max((*self.entries, *earlier), key=lambda each: each.plain.total)
        self.count += 1
        return entry

    def _earlier_largest(self, call: Call, fixed: Fixed, habits: Habits | None) -> list[Entry]:
        """A share is of the largest batch so far, also if the plan for that is out of date."""
        old = self.largest
        if old is None or old in self.entries or growth(old.sizes, call.sizes) == 1:
            return []
        habits = habits or old.habits
        # Outputs that the loop carries over are gone before the plain step's peak.
        now, then = (
            x._replace(carries=False).extra_bytes(old.outputs) for x in (habits, old.habits)
        )
        step_peak = habits.calls * (old.plain.step_peak // old.habits.calls + now - then)
        plain = fixed.plain(old.plain.batch, step_peak)
        return [dataclasses.replace(old, plain=plain, habits=habits)]
