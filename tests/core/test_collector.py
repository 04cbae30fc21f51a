"""A forward's records stay out of Python's oldest generation, at no cost in memory."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import tightfit

THRESHOLDS = 100, 2, 10_000


@pytest.fixture(autouse=True)
def frequent_collections():
    thresholds = gc.get_threshold()
    gc.set_threshold(*THRESHOLDS)
    yield
    gc.set_threshold(*thresholds)


def step_of(technique, layer, budget):
    model, x, context = nn.Sequential(*[layer] * 40), torch.randn(64, 32), nullcontext()
    if technique == "plan":
        context = tightfit.plan(lambda: model(x).sum(), budget)
    else:
        tightfit.fit(model, budget)

    def step():
        with context:
            loss = model(x).sum()
        loss.backward()

    return step


@pytest.mark.parametrize("technique", ["plan", "fit"])
def test_only_young_objects_are_collected_during_a_forward(technique):
    layer, seen = nn.Sequential(nn.Linear(32, 32), nn.GELU()), []
    step = step_of(technique, layer, "80%")
    step()
    layer.register_forward_hook(lambda *_: seen.append([g["collections"] for g in gc.get_stats()]))
    step()
    assert seen[-1][0] > seen[0][0] + THRESHOLDS[1]
    assert seen[-1][1:] == seen[0][1:]
    assert gc.get_threshold() == THRESHOLDS

    layer.register_forward_hook(lambda *_: gc.set_threshold(300, 20))
    step()
    assert gc.get_threshold()[:2] == (300, 20)


class Wasteful(nn.Linear):
    def forward(self, x):
        cycle = [torch.empty(2**18)]  # 1 MiB
        cycle.append(cycle)
        gc.collect(0)  # which it survives
        return super().forward(x)


def test_cycles_that_hold_tensors_are_collected_before_a_budget_is_passed():
    """The 40 of a step would be a BudgetError."""
    step = step_of("fit", Wasteful(32, 32), "8MiB")
    for _ in range(2):
        gc.collect()
        step()


@pytest.mark.parametrize("technique", ["plan", "fit"])
def test_a_steps_cycles_are_gone_in_the_next(technique):
    layer, cycles, alive = nn.Sequential(nn.Linear(32, 32), nn.GELU()), weakref.WeakSet(), []

    def leave_a_cycle(*_):
        alive.append(len(cycles))
        cycles.add(cycle := nn.Identity())
        vars(cycle)["itself"] = cycle
        gc.collect(0)

    step = step_of(technique, layer, "80%")
    layer.register_forward_hook(leave_a_cycle)
    gc.collect()
    for _ in range(4):
        step()
    assert max(alive) < 80  # a step makes 40
