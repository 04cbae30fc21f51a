"""The search's simulator says what the runtime then does, on plans drawn at random."""

import math
import random

import pytest
import torch
from torch import nn

from tightfit.budget.probe.probe import Probe
from tightfit.budget.probe.tiled_trial import TiledTrial
from tightfit.budget.runtime import values
from tightfit.budget.runtime.tape import Tape
from tightfit.budget.search.simulate import BUILDS, MASKED, PACKED, keeping_all, simulate
from tightfit.budget.search.solution import program_of
from tightfit.budget.search.twins import later_twins
from tightfit.storage.meter import measurement_of, traced


class Block(nn.Module):
    """It has a branch, a mask, a dropout's noise, and a write in place."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(16, 48), nn.Linear(16, 48), nn.Linear(48, 16)
        self.relu, self.dropout = nn.ReLU(), nn.Dropout()

    def forward(self, x):
        y = self.relu(self.up(x)) * self.gate(x).tanh()
        return self.dropout(self.down(y)).add_(x).sin()


def drawn_plan(arrays, choices):
    state, share_kept = keeping_all(len(arrays.values)), choices.random()
    for v, value in enumerate(arrays.values):
        if value["is_overwritten"] or choices.random() > share_kept:
            builds = choices.choice([1, 1, 2, 3, values.NEVER])
            is_packed = value["packed_bytes"] and choices.random() < 0.5
            if value["can_repeat"] or is_packed:
                state[BUILDS, v] = values.NEVER if value["is_overwritten"] else builds
                state[PACKED, v] = is_packed
        state[MASKED, v] = choices.random() < 0.5
    return state


def counting_reruns(arrays):
    """Prices under which a plan's seconds are the number of operators that run again."""
    operators = arrays.operators.copy()
    operators["seconds"] = 1
    return arrays._replace(operators=operators)


@pytest.mark.parametrize("seed", range(2))
def test_the_predicted_peak_and_reruns_are_the_real_ones(seed, monkeypatch):
    model, x = nn.Sequential(*[Block() for _ in range(3)]), torch.randn(512, 16)
    choices, reruns, run_again = random.Random(seed), [], values._run_again
    monkeypatch.setattr(values, "_run_again", lambda *call: reruns.append(1) or run_again(*call))

    with TiledTrial(lambda: model(x).sum(), reorder=False) as trial:
        trial.survey(lambda: Probe(None))
        problem, _ = trial.problem(Probe(None))
        for _ in range(10):
            state = drawn_plan(problem.arrays, choices)
            peak, _, seconds = simulate(state, 0, math.inf, tuple(counting_reruns(problem.arrays)))
            reruns.clear()
            tape = Tape(program_of(problem, state), None, may_pause=choices.random() < 0.7)
            measured = measurement_of(traced(trial.step(tape)), "cpu").peak_bytes
            assert measured == peak
            assert len(reruns) <= seconds <= 1.5 * len(reruns)  # a copy before a write counts half


def test_twins_are_a_block_apart_though_a_block_repeats_its_own_layers():
    kinds = "s" + "ababc" * 3 + "h"
    assert later_twins(kinds).tolist() == [-1, *range(6, 16), *[-1] * 6]
    assert later_twins("abcd").tolist() == [-1] * 4
