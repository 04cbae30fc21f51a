"""What a refusal says, and the state in which it leaves the run."""

import functools
import weakref

import pytest
import torch
from torch import nn

import tightfit

SMALL, LARGE = 4, 8192  # rows


def layers(width=32):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def backward(model, rows):
    model(torch.ones(rows, model[0].in_features)).sum().backward()


@pytest.mark.parametrize("is_packed", [False, True])
def test_8_bit_state_is_advised_only_to_those_without_it(is_packed):
    model = layers(256)
    eight_bit = functools.partial(tightfit.AdamW, state_format="8bit")
    optimizer = (eight_bit if is_packed else tightfit.AdamW)(model.parameters())
    tightfit.fit(model, "100KiB", optimizer)
    with pytest.raises(tightfit.BudgetError) as refusal:
        backward(model, SMALL)
    assert ("8bit" in str(refusal.value)) != is_packed


def test_no_gradient_keeps_a_share_of_a_refused_batch():
    model = layers()
    tightfit.fit(model, "200KiB")
    backward(model, SMALL)
    with pytest.raises(tightfit.BudgetError, match="gradients are cleared, with any that had"):
        backward(model, LARGE)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_refused_validation_keeps_the_gradients():
    model = layers()
    tightfit.fit(model, "200KiB")
    backward(model, SMALL)
    expected = model[0].weight.grad.clone()
    with torch.no_grad(), pytest.raises(tightfit.BudgetError, match="gradients are kept"):
        model(torch.ones(LARGE, 32))
    assert torch.equal(model[0].weight.grad, expected)


def test_an_update_that_passed_the_budget_is_said_to_have_run():
    model = layers()
    optimizer = torch.optim.SGD(model.parameters())
    fit = tightfit.fit(model, "200KiB", optimizer)
    backward(model, SMALL)
    with optimizer.register_step_post_hook(lambda *_: torch.empty(2**18)):
        optimizer.step()
    assert fit.total_bytes > 2**20
    with pytest.raises(tightfit.BudgetError, match="The update before it passed the budget"):
        backward(model, SMALL)
    with pytest.raises(tightfit.BudgetError) as refusal:
        backward(model, LARGE)
    assert "The update before it" not in str(refusal.value)


def test_a_refusal_holds_no_tensor_of_a_backward_that_ran_out():
    class RunsOut(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            scratch = gradient * 2
            references.append(weakref.ref(scratch))
            raise torch.OutOfMemoryError("out of memory")

    model, references = layers(), []
    tightfit.fit(model, "1MiB")
    with pytest.raises(tightfit.BudgetError, match="ran out of memory") as _held:
        RunsOut.apply(model(torch.ones(SMALL, 32))).sum().backward()
    assert references[0]() is None


def test_the_table_has_gradients_that_were_cleared_soon_after_the_peak():
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tightfit.fit(model, "5MiB")
    model(torch.ones(1, 512)).sum().backward()
    optimizer.step()
    [torch.ones(4096) for _ in range(600)]
    optimizer.zero_grad()
    with pytest.raises(tightfit.BudgetError, match=r"1\.0 MiB  gradients"):
        model(torch.ones(1, 512)).sum().backward()
