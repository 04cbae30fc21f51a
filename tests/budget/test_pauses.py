"""The tape stands aside in module calls that keep everything, and the step stays exact."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from bits import same_bits
from plans import gradients_of, peak_of, step_of
from torch import nn

import tightfit
from tightfit.budget.runtime.instructions import Instruction, ModuleCall, Program, Treatment
from tightfit.budget.runtime.tape import Tape

RECOMPUTE = Treatment(position=0, builds=1, is_packed=False, as_mask=False)


class Dropping(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        for _ in range(6):
            y = y.sin()
        self.latest = y.exp()
        output = self.latest + 1
        if not self.training:
            return output
        del self.latest
        return output


class Keeping(nn.Module):
    """It saves only what is too small to plan for."""

    def __init__(self):
        super().__init__()
        self.watched, self.action = [], lambda: None

    def forward(self, x):
        self.watched.append(torch._C._len_torch_dispatch_stack() > 0)
        self.action()
        return x[:1].sum(0).index_add(0, torch.arange(1), x[0, :1]) + 1 + 1


class Tail(nn.Module):
    def forward(self, x):
        for _ in range(20):
            x = x + 1
        return x.sum()


@pytest.fixture
def planned():
    model, x = (
        nn.Sequential(Dropping(64, 64), Dropping(64, 64), Keeping(), Tail()),
        torch.randn(512, 64),
    )

    def forward():
        return model(x)

    step_of(forward)()
    plan = tightfit.plan(forward, "min")
    model[2].watched.clear()
    return model, forward, plan


def test_a_call_that_keeps_all_is_not_watched_after_the_first_step(planned):
    model, forward, plan = planned
    found = [gradients_of(model, forward, plan) for _ in range(2)]
    assert peak_of(forward, plan) <= plan.budget_bytes
    assert model[2].watched == [True, False, False]
    assert all(same_bits(each, gradients_of(model, forward)) for each in found)


class Parent(nn.Module):
    """What its child reads is dropped, and alive while the child runs."""

    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x.sin().exp())


class Watched(nn.Linear):
    """The tape cannot know what a subclass does."""


@pytest.mark.parametrize(("kind", "is_watched"), [(nn.Linear, False), (Watched, True)])
def test_torchs_own_layers_may_read_a_dropped_tensor_unwatched(kind, is_watched, monkeypatch):
    model, x = Parent(kind(8, 8)), torch.randn(4, 8, requires_grad=True)
    dropping = [Instruction(name, 32, False, (RECOMPUTE,)) for name in ("aten::sin", "aten::exp")]
    calls = [ModuleCall("Parent", 0, 2, 2), ModuleCall(kind.__name__, 2, 2, 2, keeps_all=True)]
    expected = gradients_of(model, lambda: model(x).sum())
    linear, inputs, watched = F.linear, [], []

    def noting(input, *rest):
        inputs.append(weakref.ref(input.untyped_storage()))
        watched.append(torch._C._len_torch_dispatch_stack() > 0)
        return linear(input, *rest)

    def forward():
        with Tape(Program(dropping, calls), None, may_pause=True):
            loss = model(x).sum()
        assert inputs[0]() is None
        return loss

    monkeypatch.setattr(F, "linear", noting)
    assert same_bits(gradients_of(model, forward), expected)
    assert watched == [is_watched]


def test_an_error_within_a_pause_leaves_nothing_open(planned):
    model, forward, plan = planned
    step_of(forward, plan)()
    model[2].action = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        step_of(forward, plan)()
    assert model[2].watched == [True, False]
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_an_unplanned_write_to_a_dropped_tensor_is_not_missed(planned):
    model, forward, plan = planned
    state = plan.state_dict()
    state["budget_bytes"] *= 4
    for name, _, _, treatments in state["operators"]:
        if name == "aten::exp":
            treatments[:] = [RECOMPUTE]
    plan.load_state_dict(state)
    step_of(forward, plan)()
    model.eval()  # which makes each layer hold on to a tensor that it has saved
    model[2].action = lambda: [layer.latest.data.zero_() for layer in model[:2]]
    assert same_bits(gradients_of(model, forward, plan), gradients_of(model, forward))
