"""Whatever the guard drops or parks, and whenever, the step keeps its bits."""

import ctypes

import pytest
import torch
from bits import assert_same_bits
from hazards import HAZARDS
from loops import Shifted, WithShifts, rows, size_of
from plans import under_a_guard, whimsical_tape
from torch import nn
from twin import assert_exact

import tightfit


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.parametrize("drops", [False, True])
def test_each_hazard_is_exact(name, drops):
    assert_exact(HAZARDS[name].step, under_a_guard(drops))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HAZARDS)
def test_each_hazard_is_exact_whichever_operators_are_recorded(name):
    for seed in range(2):
        assert_exact(HAZARDS[name].step, under_a_guard(drops=True, seed=seed))


class Overwriting(nn.Linear):
    """As a rotary embedding's kernel does, it changes a product in place, unseen by torch."""

    def forward(self, x):
        y = super().forward(x)
        ctypes.memset(y.data_ptr() + 4 * 4099, 0, 4)
        return (y * 2).tanh()


def test_a_custom_kernels_write_is_found_in_the_first_step_and_remembered():
    ends = []
    for budget in (None, "50%"):
        torch.manual_seed(0)
        model = nn.Sequential(*[Overwriting(32, 32) for _ in range(24)])
        if budget:
            tightfit.fit(model, budget)
        for _ in range(3):
            model(torch.randn(1024, 32)).sum().backward()
        ends.append([weight.grad for weight in model.parameters()])
    assert_same_bits(*ends)


def test_numpy_may_change_an_input_that_autograd_has_not_saved():
    ends = []
    for budget in (None, "45%"):
        torch.manual_seed(0)
        model, array = WithShifts(block=Shifted), rows().numpy()
        if budget:
            tightfit.fit(model, budget)
        for _ in range(2):
            loss = size_of(model(torch.from_numpy(array)))
            array[301, 7] += 1
            loss.backward()
        ends.append([weight.grad for weight in model.parameters()])
    assert_same_bits(*ends)


def test_under_a_plan_such_a_change_is_an_error():
    weight, array = torch.ones(24, requires_grad=True), rows().numpy()
    with whimsical_tape(None):
        loss = (torch.from_numpy(array) + weight).sin().sum()
    array[301, 7] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_frozen_encoder_keeps_torchs_fast_kernels():
    ends = []
    for budget in (None, "min"):
        torch.manual_seed(0)
        frozen = nn.TransformerEncoderLayer(16, 2, 512, batch_first=True).requires_grad_(False)
        model = nn.Sequential(frozen.eval(), nn.Linear(16, 1024))
        if budget:
            tightfit.fit(model, budget)
        for _ in range(2):
            model(torch.randn(4, 32, 16)).log_softmax(-1)[..., 0].sum().backward()
        ends.append(model[1].weight.grad)
    assert_same_bits(*ends)
