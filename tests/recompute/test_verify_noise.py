"""`verify` where the plain step does not repeat itself, as with atomics on a GPU."""

import itertools

import pytest
import torch
from hazards import Lambda
from torch import nn
from twin import Log, Unseen, batch, mlp

import tightfit
from tightfit.storage.saved import savings_are_on


def model_with(in_backward=lambda: 0, in_forward=lambda: 0):
    """Each function gives the relative error that a kernel makes in this call."""

    def noisy(_, y):
        y = y * (1 + in_forward())
        y.register_hook(lambda gradient: gradient * (1 + in_backward()))
        return y

    model = nn.Sequential(mlp(), Lambda(noisy), mlp())
    return tightfit.checkpoint_modules(model, "0"), batch()


def jitter(size=1e-6):
    calls = Unseen(itertools.count())
    return lambda: size * torch.rand(4, 8, generator=torch.Generator().manual_seed(next(calls)))


@pytest.mark.parametrize(
    ("where", "first"), [("in_backward", "gradient of 1.linear"), ("in_forward", "output of 1 ")]
)
def test_noise_is_not_blamed_on_the_savings(where, first):
    model, x = model_with(**{where: jitter()})
    verdict = tightfit.verify(model, lambda: model(x).square().sum())
    assert verdict
    assert first in verdict.noise
    assert "own noise" in str(verdict)
    assert "exact" not in str(verdict)


def test_a_fault_beyond_the_noise_is_still_found():
    noise = jitter()
    model, x = model_with(lambda: noise() + 0.01 * savings_are_on())
    verdict = tightfit.verify(model, lambda: model(x).square().sum())
    assert not verdict
    assert "more than the kernels' own noise" in str(verdict)


def test_noise_in_the_backward_does_not_excuse_the_forward():
    model, x = model_with(jitter(), lambda: 1e-6 * savings_are_on())
    assert "output of 1 differs" in tightfit.verify(model, lambda: model(x).sum()).first_difference


@pytest.mark.parametrize("where", ["in_backward", "in_forward"])
def test_a_step_that_is_far_from_repeating_cannot_be_verified(where):
    model, x = model_with(**{where: jitter(1.0)})
    verdict = tightfit.verify(model, lambda: model(x).square().sum())
    assert not verdict
    assert "does not repeat itself" in str(verdict)


def test_its_reading_of_outputs_does_not_make_a_replay_run_further():
    ends, model, x = Log(), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), batch()

    def block(x):
        y = model(x)
        ends.append(tightfit.is_recomputing())
        return y

    assert tightfit.verify(model, lambda: tightfit.checkpoint(block, x).sum())
    assert ends == [False] * 3


def test_it_runs_no_callback():
    calls, model, x = [], mlp(), batch()
    tightfit.checkpoint_modules(model, "0", tightfit.CheckpointOptions(after_backward=calls.append))
    assert tightfit.verify(model, lambda: model(x).sum()).noise is None
    assert calls == []
