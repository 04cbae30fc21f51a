"""Makes one plan for a fitted model: turns the total budget into one for the step, and plans."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from tightfit.budget.amounts import Budget
from tightfit.budget.planner import plan_within
from tightfit.budget.plans import Plan, allow_for_results, set_advice
from tightfit.budget.report import Tradeoff
from tightfit.core.torch_private import no_autocast
from tightfit.fit.calls import Call
from tightfit.fit.compiled import compiled_blocks, with_checkpoints
from tightfit.fit.habits import Habits, OutputSizes
from tightfit.fit.rehearsal import Rehearsal
from tightfit.fit.totals import Fixed, Totals
from tightfit.replay.containers import Containers, named_by_hooks
from tightfit.storage.offload import HOST
from tightfit.wrapping import Forward

# Nominal bytes a second. They only decide whether to offload when the budget is met either way.
_TO_THE_HOST, _TO_A_FOLDER = 12e9, 2e9
_ADVICE = (
    "That is the step's part of the total. fit plans again only when the arguments grow, so leave "
    "room in the budget for steps like this one."
)
_ADVICE_ON_A_GUESS = (
    "That is the step's part of the total. If the cause is what the loop does with the model's "
    "output, fit allows for it from the next call on."
)


class Options(NamedTuple):
    budget: Budget
    reorder: bool
    lossy: str | None
    offload: str | Path | None


class Situation(NamedTuple):
    """How the run stands when a plan is needed."""

    options: Options
    fixed: Fixed
    habits: Habits | None  # if a backward has shown them
    plain_total: int  # of the largest batch so far
    is_away: bool  # whether an earlier plan counts on the optimiser's state being elsewhere
    unallocated: int  # the bytes of optimiser state that the first update is yet to make


@dataclass(eq=False)
class Entry:
    """A plan, and what it was made for. It may be over its budget, if it is the least."""

    plan: Plan
    kind: Hashable
    sizes: Counter[Any]
    habits: Habits
    outputs: OutputSizes
    checkpoints: list[str]  # the names of compiled blocks
    is_cautious: bool  # whether it is slower for fear that the habits were guessed wrong
    loan: int  # of the plan's budget, from optimiser state that the first step does not meet
    is_away: bool
    plain: Totals
    fitted: Totals
    budget_bytes: int

    @property
    def is_plain(self) -> bool:
        return self.plan.peak_bytes >= self.plan.frontier[-1].peak_bytes and not self.checkpoints

    @property
    def excess(self) -> int:
        return self.fitted.total - self.budget_bytes


class _Allowance:
    """What the total budget leaves for the step. The planner asks once it knows its choices."""

    takes_the_least = True  # so that `fit` can word the refusal

    def __init__(
        self, situation: Situation, rehearsal: Rehearsal, batch: int, plain_peak: int | None
    ):
        """`plain_peak` is given if the planner's own will be that of a step with checkpoints."""
        self._situation, self._rehearsal, self._batch = situation, rehearsal, batch
        self._plain_peak, needs = plain_peak, situation.fixed.needs
        self._movable = needs.state - needs.state_that_stays
        self._choices = [situation.is_away, True] if self._movable else [False]
        self.is_cautious = False

    def plain(self, peak: int) -> Totals:
        step_peak = self._rehearsal.habits.calls * (self._plain_peak or peak)
        return self._situation.fixed.plain(self._batch, step_peak)

    def fitted(self, peak: int, is_away: bool) -> Totals:
        habits, sizes = self._rehearsal.habits, self._rehearsal.sizes
        carried = habits.calls * habits.carries * sizes.in_memory
        return self._situation.fixed.fitted(self._batch, habits.calls * peak, carried, is_away)

    def total_budget(self, plain_peak: int) -> int:
        plain_total = max(self.plain(plain_peak).total, self._situation.plain_total)
        return self._situation.options.budget.in_bytes(plain_total)

    def for_the_step(self, total: int, is_away: bool) -> int:
        rest = self.fitted(0, is_away)
        return (total - rest.held) // self._rehearsal.habits.calls if rest.total <= total else 0

    def in_bytes(self, plain_peak: int) -> int:
        total = self.total_budget(plain_peak)
        return max(self.for_the_step(total, is_away) for is_away in self._choices)

    def limit_among(self, frontier: Sequence[Tradeoff]) -> int:
        total = self.total_budget(frontier[-1].peak_bytes)
        options = self._situation.options
        rate = _TO_THE_HOST if options.offload == HOST else _TO_A_FOLDER
        # Where the plan changes the results, timings must not choose it.
        choices = frontier[-1:] if options.reorder or options.lossy else frontier

        def seconds(is_away: bool) -> tuple[float, int]:
            limit = self.for_the_step(total, is_away)
            step = min((t.seconds for t in choices if t.peak_bytes <= limit), default=math.inf)
            return step + is_away * 2 * self._movable / rate, -limit

        is_away = min(self._choices, key=seconds)
        limit = self.for_the_step(total, is_away)
        # A guess may be too hopeful. So the first step gets room for that, if a plan can give it.
        doubt = self._rehearsal.doubt() - (0 if is_away else self._situation.unallocated)
        cautious = max(limit - max(doubt, 0), min(frontier[0].peak_bytes, limit))
        self.is_cautious = any(cautious < each.peak_bytes <= limit for each in frontier)
        return cautious

    def offloads(self, peak: int, total: int) -> bool:
        """The state stays at home if that fits the budget."""
        return min(self._choices, key=lambda away: max(self.fitted(peak, away).total, total))


def _attempt(
    model: nn.Module,
    forward: Forward,
    call: Call,
    situation: Situation,
    blocks: list[str],
    plain_peak: int | None = None,
) -> Entry:
    options, device = situation.options, situation.fixed.device
    checkpointed = with_checkpoints(model, forward, blocks)
    rehearsal = Rehearsal(model, checkpointed, call, situation.habits, device)
    batch = situation.fixed.batch_bytes(call.batch())
    allowance = _Allowance(situation, rehearsal, batch, plain_peak)
    # A lossy plan changes the results, so it must not depend on timings.
    choices = {"reorder": options.reorder, "repeatable": options.lossy is not None}
    # The user's hooks expect only the loop's calls. A caller of `plan` knows of its trials.
    collected = Containers(named_by_hooks(model), set())
    with no_autocast():  # the rehearsal turns it on for the forward alone
        try:
            plan = plan_within(rehearsal.run, allowance, options.lossy, **choices)
        finally:
            rehearsal.end()
            collected.restore()
    peak, planners_plain = plan.peak_bytes, plan.frontier[-1].peak_bytes
    budget = allowance.total_budget(planners_plain)
    is_away = allowance.offloads(peak, budget)
    plan.budget_bytes = max(allowance.for_the_step(budget, is_away), peak)
    loan = 0 if is_away or situation.habits else situation.unallocated
    plan.budget_bytes += loan
    set_advice(plan, _ADVICE if situation.habits else _ADVICE_ON_A_GUESS)
    allow_for_results(plan, rehearsal.sizes.in_memory)
    return Entry(
        plan,
        call.kind,
        call.sizes,
        rehearsal.habits,
        rehearsal.sizes,
        checkpoints=blocks,
        is_cautious=allowance.is_cautious,
        loan=loan,
        is_away=is_away,
        plain=allowance.plain(planners_plain),
        fitted=allowance.fitted(peak, is_away),
        budget_bytes=budget,
    )


def make_entry(model: nn.Module, forward: Forward, call: Call, situation: Situation) -> Entry:
    """Checkpoints as few compiled blocks as the budget needs, and plans the rest."""
    with_none, blocks = _attempt(model, forward, call, situation, []), list(compiled_blocks(model))
    if with_none.excess <= 0 or not blocks:
        return with_none
    plain_peak = with_none.plan.frontier[-1].peak_bytes
    with_all = _attempt(model, forward, call, situation, blocks, plain_peak)
    if with_all.excess >= 0:
        return min(with_none, with_all, key=lambda entry: entry.excess)
    # Each block is taken to save as much as any other. One more makes up for that.
    count = math.ceil(len(blocks) * with_none.excess / (with_none.excess - with_all.excess)) + 1
    if count >= len(blocks):
        return with_all
    with_some = _attempt(model, forward, call, situation, blocks[:count], plain_peak)
    return with_some if with_some.excess <= 0 else with_all
