"""A forward's records stay out of Python's oldest generation, at no cost in memory."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from fits import Network, Run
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


def settle(step):
    """Runs steps that leave no garbage."""
    for _ in range(3):
        gc.collect()
        step()


@pytest.mark.parametrize(("technique", "budget"), [("plan", "80%"), ("fit", "80%"), ("fit", "min")])
def test_only_young_objects_are_collected_during_a_forward(technique, budget):
    layer, seen = nn.Sequential(nn.Linear(32, 32), nn.GELU()), []
    step = step_of(technique, layer, budget)
    settle(step)
    layer.register_forward_hook(lambda *_: seen.append([g["collections"] for g in gc.get_stats()]))
    step()
    assert seen[-1][0] > seen[0][0] + THRESHOLDS[1]
    assert seen[-1][1:] == seen[0][1:]
    assert gc.get_threshold() == THRESHOLDS

    layer.register_forward_hook(lambda *_: gc.set_threshold(300, 20))
    step()
    assert gc.get_threshold()[:2] == (300, 20)


def leave_a_tensor_in_a_cycle(*_):
    cycle = [torch.empty(2**18)]  # 1 MiB
    cycle.append(cycle)
    _ = [[] for _ in range(3 * THRESHOLDS[0])]  # it survives the collections that these set off


def test_a_model_that_leaves_cycles_is_collected_as_usual():
    layer = nn.Linear(32, 32)
    layer.register_forward_hook(leave_a_tensor_in_a_cycle)
    step = step_of("fit", layer, "1GiB")
    layer.register_forward_hook(lambda *_: seen.add(gc.get_threshold()))
    seen = set()
    settle(step)
    assert seen == {THRESHOLDS}


def test_cycles_that_come_later_are_collected_before_a_budget_is_passed():
    """The 40 of a step would be a BudgetError."""

    def leave_one(*_):
        cycle = [torch.empty(2**18)]  # 1 MiB
        cycle.append(cycle)
        gc.collect(0)  # which it survives

    layer = nn.Linear(32, 32)
    step = step_of("fit", layer, "8MiB")
    settle(step)
    layer.register_forward_hook(leave_one)
    assert 2**22 < tightfit.measure(step).peak_bytes <= 2**23


@pytest.mark.parametrize("technique", ["plan", "fit"])
def test_a_steps_cycles_are_gone_in_the_next(technique):
    layer, cycles, alive = nn.Sequential(nn.Linear(32, 32), nn.GELU()), weakref.WeakSet(), []

    def leave_a_cycle(*_):
        alive.append(len(cycles))
        cycles.add(cycle := nn.Identity())
        vars(cycle)["itself"] = cycle
        gc.collect(0)

    step = step_of(technique, layer, "80%")
    settle(step)
    layer.register_forward_hook(leave_a_cycle)
    gc.collect()
    for _ in range(4):
        step()
    assert max(alive) < 80  # a step makes 40


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("words", [10, 4096], ids=["no head", "a head"])
@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_a_step_under_fit_leaves_no_cycle_of_its_own(words, budget):
    run = Run(build=lambda: Network(classes=words, depth=2))
    tightfit.fit(run.model, budget)
    for _ in range(3):
        run.iteration()
    gc.collect()
    run.iteration()
    assert gc.collect() == 0
