"""Torch computes a few functions otherwise under a dispatch mode. A plan and `fit` do not."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.budget.runtime.plain_formulas import PlainFormulas


def weighted_and_smoothed(y):
    generator = torch.Generator().manual_seed(int(1e4 * y[0, 0].abs()))
    labels = torch.randint(-1, 16, y.shape[:1], generator=generator)
    weights = torch.rand(16, generator=generator)
    return F.cross_entropy(y, labels, weights, ignore_index=-1, label_smoothing=0.1)


def slope_of_a_product(y):
    (slope,) = torch.autograd.grad((1 + y).cumprod(1).sum(), y, create_graph=True)
    return slope.square().mean()


LOSSES = {
    "a penalty": slope_of_a_product,
    "cross_entropy": weighted_and_smoothed,
    "svdvals": lambda y: (y * torch.linalg.svdvals(y.detach())).sum(),
    "eigvalsh": lambda y: (y * torch.linalg.eigvalsh(y.detach().T @ y.detach())).sum(),
    "nuclear norm": lambda y: y.sum() / y.detach().norm("nuc"),
    "prod": lambda y: (1 + y).prod(1).mean(),
}


class Network(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers = nn.Sequential(
            *[nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(8)]
        )
        self.loss = loss

    def forward(self, x):
        return self.loss(self.layers(x))


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(PlainFormulas, "were_needed", False)


@pytest.mark.parametrize("how", ["plan", "fit"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_bits_are_the_plain_ones(name, how):
    ends = []
    for is_saving in (False, True):
        torch.manual_seed(0)
        model, batches = Network(LOSSES[name]), torch.randn(6, 2048, 16)
        context = contextlib.nullcontext()
        if is_saving and how == "fit":
            tightfit.fit(model, "80%")
        elif is_saving:
            context = tightfit.plan(lambda model=model, x=batches[0]: model(x), "80%")
        for x in batches:
            with context:
                model(x).backward()
        ends.append([weight.grad for weight in model.parameters()])
    assert_same_bits(*ends)


def test_one_that_first_runs_in_a_later_step_is_an_error_once():
    model, x = Network(torch.sum), torch.randn(2048, 16)
    tightfit.fit(model, "80%")
    model(x).backward()
    model.loss = LOSSES["svdvals"]
    with pytest.raises(tightfit.CheckpointError, match="run the step again"):
        model(x)
    assert_same_bits(model(x).detach(), tightfit.undo(model)(x).detach())
