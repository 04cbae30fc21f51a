import pytest
import torch
from hazards import finish
from plans import peak_of, step_of
from stacks import Loop, couplings, noisy, reversing
from steps import classifying, counts_of
from torch import nn
from twin import Unseen, assert_exact, batch, call, mlp

import tightfit
from tightfit import CheckpointError, Coupling, ReversibleSequential
from tightfit.lab.models.revnet import RevNet
from tightfit.lab.reversal import reverse_blocks

pytestmark = pytest.mark.usefixtures("by_default")


class Swap(nn.Module):
    def forward(self, a, b):
        return b, a

    inverse = forward


class Mix(nn.Module):
    """It has no inverse."""

    def forward(self, a, b):
        return a.tanh() + b, b * 0.5


class Spike(nn.Module):
    def __init__(self, height):
        super().__init__()
        self.branch, self.height = noisy(), height

    def forward(self, x):
        return self.branch(x) + self.height * (torch.arange(8) == 3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf8"])
def test_is_bit_equal_to_a_loop(device, precision):
    def step(run):
        model, x = couplings(16), batch(32, 8)
        if precision == "bf8":
            tightfit.emulate(model, "bf8")
        with torch.autocast(device.type, torch.bfloat16, precision == "bf16"):
            y1, y2 = run(model, x, x * 2)
        return finish(y1 * y2, model, x)

    assert_exact(step, reversing)


@pytest.mark.parametrize("height", [5000, torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, 3, 6])
@pytest.mark.parametrize("within", [call, tightfit.checkpoint])
def test_sums_beyond_the_exact_range(place, height, within):
    def step(run):
        blocks = [*couplings(2).blocks, Swap(), *couplings(1).blocks, Mix(), *couplings(2).blocks]
        blocks.insert(place, Coupling(Spike(height), noisy()))
        model, x = Loop(blocks), batch(32, 8)
        y1, y2 = (call if run is call else within)(run, model, x, x * 2)
        return finish(y1 * y2, model, x)

    assert_exact(step, reversing)


@pytest.mark.simulated
def test_a_revnet_takes_few_launches_two_waits_and_little_memory(device):
    model = RevNet((3, 32, 32), classes=10, units=3, channels=(32, 32, 64, 112))
    _, forward = classifying(model, device)
    plain, plain_peak = counts_of(step_of(forward)), peak_of(forward)
    reverse_blocks(model)
    ours = counts_of(step_of(forward))
    assert ours.launches <= 3 * plain.launches
    assert ours.waits.total() == 2
    assert peak_of(forward) < 0.22 * plain_peak


@pytest.mark.simulated
def test_float_couplings_wait_once():
    stack = ReversibleSequential(*[Coupling(mlp(), mlp(), exact=False) for _ in range(8)])
    x = batch()
    assert counts_of(lambda: sum(stack(x, x)).sum().backward()).waits.total() == 1


def test_the_peak_does_not_grow_with_the_depth():
    def peak(depth):
        stack, x = ReversibleSequential(*couplings(depth, lambda: mlp(64)).blocks), batch(4096, 64)
        step_of(forward := lambda: sum(stack(x, x)).sum())()
        return peak_of(forward)

    assert peak(32) < 1.03 * peak(4)


@pytest.mark.parametrize("saves", [True, False])
def test_a_branch_that_changes_is_an_error(saves):
    def backward(exact):
        shifts, x = Unseen([1, 50]), batch(4096, 8)
        changing = Coupling(torch.sin, lambda x: (x.sin() if saves else x) + next(shifts), exact)
        stack = ReversibleSequential(Coupling(mlp(), mlp(), exact), changing)
        sum(stack(x, x)).sum().backward()

    with pytest.raises(CheckpointError, match=r"branch g of block 1.*other values"):
        backward(exact=True)
    with pytest.raises(CheckpointError, match="very different"):
        backward(exact=False)


def test_an_inverse_that_drifts_still_gives_the_plain_gradients():
    class Squeezing(nn.Linear):
        def forward(self, a, b):
            return b * 0.1 + super().forward(a).relu(), a

        def inverse(self, y, a):
            return a, (y - super().forward(a).relu()) / 0.1

    def step(run):
        model, x = Loop(Squeezing(8, 8) for _ in range(24)), batch()
        return finish(sum(run(model, x, x * 2)), model, x)

    assert_exact(step, reversing, up_to_order=True)


def test_hidden_states_that_the_grid_would_round_away_are_refused():
    with pytest.raises(ValueError, match="too small for its grid"):
        reversing(couplings(1), batch() * 1e-5, batch())


def test_a_wrong_inverse_is_an_error_and_drift_is_measured():
    class Doubling(nn.Module):
        def forward(self, x):
            return x.sin() * 0 + x * 2

        def inverse(self, y):
            return y / 1.5

    x = batch()
    with pytest.raises(CheckpointError, match=r"does not undo its forward.* by 33\.3%"):
        ReversibleSequential(Doubling())(x).sum().backward()
    assert ReversibleSequential(*couplings(4).blocks).drift(x, x * 5000).relative == 0
