"""Plans for tests: the planner's, and ones drawn at random, under which a step is just as exact."""

import random

import pytest
import torch
from hazards import HAZARDS
from twin import assert_exact, observe

import tightfit
from tightfit.budget.guard.guard import EVERYTHING, Guard
from tightfit.budget.runtime.findings import TapeFindings
from tightfit.budget.runtime.instructions import Instruction, Program, Treatment
from tightfit.budget.runtime.open_tape import OpenTape
from tightfit.budget.runtime.tape import Tape
from tightfit.budget.runtime.values import NEVER
from tightfit.core.module_calls import listen
from tightfit.storage.gauge import gauge_for
from tightfit.storage.live_timeline import LiveTimeline
from tightfit.storage.places import place_for
from tightfit.storage.saved import storing

# Python never runs twice, so nearly all that is an error for a checkpoint is exact under a plan.
ERRORS = {"changed_bias": "modified by an inplace operation"}
REFUSED_BY_THE_PLANNER = "saved_activation_given_new_data"


class _Whims:
    def __init__(self, seed):
        self._random = None if seed is None else random.Random(seed)

    def advance(self, *_):
        return Instruction("", 0, True, tuple(filter(None, map(self._treatment, range(3)))))

    def _treatment(self, position):
        if self._random is None:
            return Treatment(position, 1, False, True)
        builds = self._random.choice([0, 1, 1, 2, NEVER, NEVER])
        packed, masked = self._random.random() < 0.3, self._random.random() < 0.5
        return Treatment(position, builds, packed and builds > 0, masked)

    def check(self, *_):
        pass

    finish = note_a_backward = check


def whimsical_tape(seed, lossy=None):
    """Treats each tensor at random, or for no seed recomputes all that it can."""
    tape = Tape(Program([]), lossy)
    tape.cursor = _Whims(seed)
    return tape


def under_whims(seed):
    def run(function, /, *args, **kwargs):
        with whimsical_tape(seed):
            return function(*args, **kwargs)

    return run


def assert_hazard_under_whims(name):
    if name in ERRORS:
        with pytest.raises(RuntimeError, match=ERRORS[name]):
            observe(HAZARDS[name].step, under_whims(None))
    else:
        for seed in (None, 0, 1, 2):
            assert_exact(HAZARDS[name].step, under_whims(seed))


def least_budget(forward, lossy=None):
    try:
        tightfit.plan(forward, 2, lossy)
    except tightfit.BudgetError as error:
        return error.minimum
    raise AssertionError("two bytes were enough")


def step_of(forward, plan=None):
    def step():
        if plan is None:
            loss = forward()
        else:
            with plan:
                loss = forward()
        loss.backward()
        return loss.detach()

    return step


def peak_of(forward, plan=None):
    """Gradients must have been allocated."""
    return tightfit.measure(step_of(forward, plan)).peak_bytes


def gradients_of(model, forward, plan=None):
    model.zero_grad()
    torch.manual_seed(1)
    step_of(forward, plan)()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_fits_exactly(model, forward, budget):
    step_of(forward)()
    plan = tightfit.plan(forward, budget)
    verdict = tightfit.verify(model, forward, plan)
    assert verdict, str(verdict)
    assert peak_of(forward, plan) <= plan.peak_bytes <= plan.budget_bytes
    return plan


class _Evicting(Guard):
    """At each control point it evicts all that it can."""

    def __init__(self, drops):
        super().__init__(LiveTimeline(gauge_for(torch.device("cpu"))), place_for(None))
        self._room = 2**40 if drops else 0

    def limit(self, wanted):
        return 2**40

    def room_to_rebuild(self, limit):
        return self._room

    def control_point(self, wanted=0):
        self.make_room(EVERYTHING)


class _SomeOperators:
    """Whether it holds an operator is drawn anew each time."""

    def __init__(self, seed):
        self._random = random.Random(seed)

    def __contains__(self, operator):
        return self._random.random() < 0.7


def under_a_guard(drops, seed=None):
    """As `fit` runs a call. If it `drops`, it recomputes what it can; all else is parked.

    With a `seed`, only some of the operators are recorded.
    """

    def run(function, /, *args, **kwargs):
        guard = _Evicting(drops)
        only = None if seed is None else {guard.module: _SomeOperators(seed)}
        tape = OpenTape(guard, TapeFindings(), None, audits=seed is None, only=only)
        with storing(guard.save), tape:
            if tape.formulas.is_on:
                listen(tape.formulas, until=tape)
            result = function(*args, **kwargs)
        guard.control_point()
        return result

    return run
