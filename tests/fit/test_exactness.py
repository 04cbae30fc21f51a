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
    with pytest.raises(tightfit.CheckpointError, match="or NumPy before the backward"):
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


def weights_after(model_class, step, budget, steps=5):
    """From the third step on, the tape records only some operators."""
    torch.manual_seed(0)
    model = model_class()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if budget:
        tightfit.fit(model, budget)
    for _ in range(steps):
        step(model)
        optimizer.step()
        optimizer.zero_grad()
    return tightfit.undo(model).state_dict()


class WithHiddenStates(nn.ModuleList):
    """Autograd saves neither the states that it returns nor the shift that it is given."""

    def __init__(self):
        super().__init__(nn.Linear(64, 64) for _ in range(8))

    def forward(self, x, shift):
        states = []
        for layer in self:
            states.append(layer(x))
            x = (x + states[-1] + shift).tanh()
        return x, states


CHANGES = {"in place": lambda x: x.div_(2), "a row of its data": lambda x: x.data[5].zero_()}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("target", ["results", "argument"])
@pytest.mark.parametrize("budget", ["90%", "80%"])
def test_the_loop_may_change_an_activation_that_autograd_has_not_saved(change, target, budget):
    def loss_of(model):
        shift = torch.randn(2048, 64, requires_grad=True) * 0.5
        y, states = model(torch.randn(2048, 64), shift)
        for tensor in states if target == "results" else [shift]:
            CHANGES[change](tensor)
        return y.square().mean() + sum(state.mean() for state in states)

    def step(model):
        loss_of(model).backward()

    assert_same_bits(*(weights_after(WithHiddenStates, step, each) for each in (None, budget)))


class CentredBlock(nn.Module):
    """It reads statistics that are too large to be copied, and then has them moved."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1280)

    def forward(self, x):
        centred = (x - self.norm.running_mean).tanh()
        return (self.norm(x) / 2 + centred).softmax(-1) * 1000 + x


def centred_network():
    return nn.Sequential(nn.Linear(64, 1280), *[CentredBlock() for _ in range(6)])


def test_a_batch_norm_may_move_statistics_that_a_dropped_tensor_was_made_from():
    def step(model):
        model(torch.randn(128, 64)).square().mean().backward()

    assert_same_bits(*(weights_after(centred_network, step, each) for each in (None, "80%")))


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        first, second, _ = self.up(self.norm(x)).chunk(3, -1)
        return (x + self.down((first + second).tanh())).tanh()


def test_a_result_that_only_the_tape_holds_a_part_of_is_no_part_of_the_plain_peak():
    peaks = []
    for budget in ("1GiB", "70%"):
        model = nn.Sequential(*[Chunked() for _ in range(8)])
        optimizer, fit = torch.optim.SGD(model.parameters()), tightfit.fit(model, budget)
        for _ in range(5):
            model(torch.randn(1024, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(fit.total_bytes)
        tightfit.undo(model)
    assert peaks[1] <= 0.7 * peaks[0]


class Gated(nn.Linear):
    """Keeps a small result, each of whose elements reaches a single row of a large one."""

    def __init__(self, is_repeatable):
        super().__init__(256, 256)
        self.offsets, self.is_repeatable = nn.Parameter(torch.randn(512, 1)), is_repeatable

    def forward(self, x):
        rows, offsets = torch.arange(512), self.offsets
        self.gate = offsets + 1 if self.is_repeatable else offsets.index_add(0, rows, offsets)
        return super().forward((x + self.gate).sin() + self.gate.sin())


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_an_unseen_write_to_a_small_input_of_a_rebuild_is_an_error(is_repeatable):
    model = nn.Sequential(*[Gated(is_repeatable) for _ in range(8)])
    tightfit.fit(model, "75%")
    model(torch.randn(512, 256)).sum().backward()
    model.zero_grad()
    loss = model(torch.randn(512, 256)).sum()
    for layer in model:
        layer.gate.data[3] = 0
    with pytest.raises(RuntimeError, match=r"through `\.data`|modified by an inplace"):
        loss.backward()
