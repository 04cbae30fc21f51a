"""A write to one element that raises no version: each saving is exact, or an error."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from plans import under_a_guard, under_whims, whimsical_tape
from torch import nn

import tightfit

SHAPE = 512, 256  # far more than a sample reads
ELEMENT = 4099


def through_data(tensor):
    tensor.data.view(-1)[ELEMENT] = 0.25


def through_a_pointer(tensor):
    ctypes.memset(tensor.data_ptr() + 4 * ELEMENT, 0, 4)


class Rows(nn.Module):
    """No operator spreads a change beyond its row."""

    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.randn(SHAPE)), nn.LayerNorm(SHAPE[1])
        self.register_buffer("buffer", torch.randn(SHAPE))

    def forward(self, x, made):
        made["sum"] = x + self.weight + self.buffer
        made["unsaved"] = made["sum"].sin()
        made["result"] = (made["unsaved"] * 2).tanh()
        made["gate"] = made["result"].add(2).relu()
        made["output"] = self.norm(made["gate"] + 1).exp()
        return made["output"] + 1


def gradients(run, target, write, is_freed):
    torch.manual_seed(0)
    model, x, made = Rows(), torch.randn(SHAPE), {}
    loss = run(lambda: model(x, made).cos().sum())
    write({"weight": model.weight, "buffer": model.buffer, "input": x, **made}[target])
    if is_freed:
        made.clear()
    loss.backward()
    return [weight.grad for weight in model.parameters()]


SAVINGS = {
    "fit": under_a_guard(drops=True),
    "plan": under_whims(None),
    **{f"random plan {seed}": under_whims(seed) for seed in range(3)},
    "checkpoint": tightfit.checkpoint,
}
TARGETS = "weight", "buffer", "input", "sum", "unsaved", "result", "gate", "output"


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_freed", [False, True])
def test_a_write_before_the_backward_is_exact_or_an_error(saving, target, is_freed):
    for write in through_data, through_a_pointer:
        expected = gradients(lambda forward: forward(), target, write, is_freed)
        try:
            actual = gradients(SAVINGS[saving], target, write, is_freed)
        except tightfit.CheckpointError as error:
            assert ".data" in str(error)  # noqa: PT017
        else:
            assert_same_bits(actual, expected)


def with_new_data(tensor):
    tensor.data = tensor.data / 2


def through_a_late_alias(tensor):
    """The tensor dies first."""
    alias = tensor.detach()
    return lambda: through_a_pointer(alias)


@pytest.mark.parametrize("saving", ["fit", "plan"])
@pytest.mark.parametrize("write", [through_a_pointer, with_new_data, through_a_late_alias])
@pytest.mark.parametrize("saver", [torch.sin, torch.exp, torch.relu])
def test_a_write_to_a_saved_tensor_that_dies_in_the_forward_is_exact_or_an_error(
    saving, write, saver
):
    def forward(x):
        operand = x.abs() + 1
        result = saver(operand)
        total = result.sum()
        write_later = write(operand if saver is torch.sin else result)
        del operand, result
        if write_later:
            write_later()
        return total

    x = torch.randn(SHAPE, requires_grad=True)
    expected = torch.autograd.grad(forward(x), x)
    try:
        actual = torch.autograd.grad(SAVINGS[saving](forward, x), x)
    except tightfit.CheckpointError as error:
        assert ".data" in str(error)  # noqa: PT017
    else:
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("write", [through_a_pointer, with_new_data])
@pytest.mark.parametrize("budget", ["100%", "50%"])
def test_a_write_that_planning_did_not_see_is_exact_or_an_error(write, budget):
    x = torch.randn(SHAPE, requires_grad=True)

    def forward(write=lambda _: None):
        total = 0
        for shift in range(8):
            operand = x + shift
            total = total + operand.sin().sum()
            write(operand)
        return total

    with tightfit.plan(forward, budget):
        loss = forward(write)
    if budget == "100%":
        assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(forward(write), x))
    else:
        with pytest.raises(tightfit.CheckpointError, match=r"`\.data`"):
            loss.backward()


def test_a_lossy_plan_finds_a_write_to_a_weight():
    model = Rows()
    with whimsical_tape(None, lossy="int8"):
        loss = model(torch.randn(SHAPE), {}).sum()
    through_data(model.weight)
    with pytest.raises(tightfit.CheckpointError, match=r"A weight or an input.*`\.data`"):
        loss.backward()


def test_a_lossy_plan_lets_the_next_batch_be_loaded_beside_this_one():
    model, batches = Rows(), torch.randn(2, *SHAPE).numpy()
    with whimsical_tape(None, lossy="int8"):
        loss = model(torch.from_numpy(batches)[0], {}).sum()
    batches[1] = 0
    loss.backward()
    assert model.weight.grad.any()


@pytest.mark.parametrize("saving", ["plan", "random plan 0", "checkpoint"])
def test_numpy_may_write_to_a_saved_tensor_within_the_forward(saving):
    def forward(x):
        y = x.exp()
        z = y + 1
        y.detach().numpy()[3, 5] = 0.25
        return z.sin().sum()

    torch.manual_seed(0)
    x = torch.randn(SHAPE, requires_grad=True)
    expected = torch.autograd.grad(forward(x), x)
    assert_same_bits(torch.autograd.grad(SAVINGS[saving](forward, x), x), expected)


def test_new_data_after_a_plans_forward_is_an_error_only_where_autograd_would_see_it():
    x = torch.randn(SHAPE, requires_grad=True)
    with whimsical_tape(None):
        operand = x + 1
        result = operand.sin().exp()
    result.data = result.data / 2
    (gradient,) = torch.autograd.grad(result.sum(), x, retain_graph=True)
    assert_same_bits(gradient, (x + 1).sin().exp().mul((x + 1).cos()).detach())
    operand.data = operand.data / 2
    with pytest.raises(tightfit.CheckpointError, match=r"through `\.data`"):
        result.sum().backward()


@pytest.mark.parametrize("saving", ["plan", "checkpoint"])
def test_new_data_is_an_error_though_its_tensor_is_gone(saving):
    x, made = torch.randn(SHAPE, requires_grad=True), []

    def forward():
        made.append(x + 1)
        return made[0].sin().sum()

    loss = SAVINGS[saving](forward)
    made.pop().data = torch.zeros(SHAPE)
    with pytest.raises(tightfit.CheckpointError, match=r"\.data"):
        loss.backward()


@pytest.mark.parametrize("write", [through_data, through_a_pointer, with_new_data])
@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("is_freed", [False, True])
@pytest.mark.parametrize("rows", [SHAPE[0], 16 * SHAPE[0]], ids=["activation", "slice of data"])
def test_a_write_to_a_checkpoints_saved_input_is_an_error(
    write, is_offloaded, is_freed, rows, tmp_path
):
    options = tightfit.CheckpointOptions(offload=tmp_path if is_offloaded else None)
    x = torch.randn(rows, SHAPE[1], requires_grad=True)[: SHAPE[0]]
    x = x + 1 if rows == SHAPE[0] else x
    loss = tightfit.checkpoint(lambda x: x.sin().exp().sum(), x, checkpoint_options=options)
    write(x)
    if is_freed:
        del x
    with pytest.raises(tightfit.CheckpointError, match=r"\.data"):
        loss.backward()


def test_a_checkpoint_finds_a_difference_that_reaches_no_later_tensor():
    scale, mask = torch.ones(SHAPE), torch.ones(SHAPE)
    mask.view(-1)[ELEMENT] = 0
    x, gate = torch.randn(SHAPE, requires_grad=True), mask.requires_grad_()
    loss = tightfit.checkpoint(lambda x: ((x + scale) * gate).sin().sum(), x)
    through_data(scale)  # which changes the gate's gradient, and nothing else
    with pytest.raises(tightfit.CheckpointError, match=r"\.data"):
        loss.backward()


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(SHAPE[1], SHAPE[1])
        self.shift = nn.Parameter(torch.randn(SHAPE[0], 1))

    def forward(self, x):
        return super().forward((x + self.shift).sin().tanh().exp())


@pytest.mark.parametrize("interface", ["fit", "plan"])
def test_a_write_to_one_element_of_a_weight_is_an_error(interface):
    model, x = nn.Sequential(*[Shifted() for _ in range(8)]), torch.randn(SHAPE)
    if interface == "fit":
        tightfit.fit(model, "60%")
        context = contextlib.nullcontext()
    else:
        context = tightfit.plan(lambda: model(x).sum(), "40%")
    for _ in range(3):
        with context:
            loss = model(x).sum()
        loss.backward()
    with context:
        loss = model(x).sum()
    for layer in model:
        layer.shift.data[3] = 0
    with pytest.raises(tightfit.CheckpointError, match=r"through `\.data`"):
        loss.backward()


@pytest.mark.parametrize("saving", ["fit", "plan"])
@pytest.mark.parametrize("tokens_are_rows", [True, False])
def test_the_unwritten_padding_of_a_grouped_product_is_no_write(saving, tokens_are_rows):
    def gradient(run):
        torch.manual_seed(0)
        experts = torch.randn(2, 64, 64, dtype=torch.bfloat16, requires_grad=True)
        x, ends = torch.randn(512, 64, dtype=torch.bfloat16), torch.tensor([200, 496]).int()

        def forward():
            if tokens_are_rows:
                return F.grouped_mm(x, experts, offs=ends).sin()[:496].sum()
            return F.grouped_mm(experts, x.t(), offs=ends).sin()[:, :496].sum()

        loss = run(forward)
        litter = [torch.randn_like(x) for _ in range(8)]
        del litter
        return torch.autograd.grad(loss, experts)

    assert_same_bits(gradient(SAVINGS[saving]), gradient(lambda forward: forward()))
