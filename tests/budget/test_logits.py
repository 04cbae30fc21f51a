"""Losses in tiles: bit-equal in one copy of the logits, or reordered in none."""

import copy
import json
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from bits import assert_same_bits
from logits import (
    COPY,
    NO_COPY,
    ONE_COPY,
    WHOLE,
    WIDTH,
    Model,
    Tiled,
    assert_agrees,
    entropy,
    new_batch,
    picked,
    preference,
    results_of,
)
from plans import peak_of, step_of
from torch import nn
from torch.overrides import TorchFunctionMode

import tightfit

grades = pytest.mark.parametrize("reorder", [False, True], ids=["exact", "reordered"])
LOSSES = ONE_COPY | NO_COPY | WHOLE
QUICK = {"mean", "weighted, smoothed", "shifted", "preference", "soft cap", "sorted"}


def setup(loss=entropy, **options):
    model, (tokens, labels) = Model(**options), new_batch()
    return model, lambda: loss(model(tokens), labels)


@grades
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LOSSES]
)
def test_a_use_of_the_logits(name, reorder):
    model, forward = setup(LOSSES[name], bias=True)
    tiled = Tiled(forward, reorder)
    copies = assert_agrees(model, forward, tiled, reorder)
    if name in ONE_COPY or (reorder and name in NO_COPY):
        assert copies < (0.5 if reorder else 1.35)
        assert "made whole" not in tiled.report
    elif reorder or name in NO_COPY:
        assert "whole" in tiled.report.replace("never whole", "")


@grades
def test_a_plan_and_its_stored_form(reorder):
    model, forward = setup()
    step_of(forward)()
    plan = tightfit.plan(forward, "15%" if reorder else "45%", reorder=reorder)
    assert plan.frontier[-1].peak_bytes == pytest.approx(peak_of(forward), rel=0.01)
    loaded = tightfit.Plan.from_state_dict(json.loads(json.dumps(plan.state_dict())))
    assert str(loaded) == str(plan)
    assert ("(reordered)" if reorder else "(exact)") in str(plan)
    assert_agrees(model, forward, loaded, reorder)
    assert peak_of(forward, loaded) <= plan.peak_bytes <= plan.budget_bytes
    with torch.no_grad(), plan:
        assert type(model(new_batch()[0])) is torch.Tensor


@grades
def test_a_tied_gradient_is_held_twice(reorder):
    model, (tokens, labels) = Model(tied=True, features=128), new_batch(1, 16)

    def forward():
        return entropy(model(tokens), labels)

    gradient = model.head.weight.nbytes / COPY
    assert assert_agrees(model, forward, Tiled(forward, reorder), reorder) < 2.2 * gradient
    assert peak_of(forward) / COPY > 2.9 * gradient


@grades
@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "float16"])
def test_sixteen_bits(precision, reorder):
    model, (tokens, labels) = Model(bias=True, tied=True), new_batch()
    model.to(torch.float32 if precision == "autocast" else getattr(torch, precision))

    def forward():
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return entropy(model(tokens).float(), labels) * 128

    tiled = Tiled(forward, reorder)
    assert_agrees(model, forward, tiled, reorder, tolerance=0.02)
    assert (
        tiled.report.endswith("never whole" if reorder else "held once") or "float16" in precision
    )
    assert "made whole" not in tiled.report


def test_the_weights_gradient_is_added_up_in_float32():
    """Each block adds the same small amount, which a bfloat16 sum would round."""
    head, labels = nn.Linear(8, WIDTH, bias=False), torch.zeros(1000, dtype=torch.long)
    nn.init.zeros_(head.weight)
    hidden = torch.ones(1000, 8)

    def forward():
        with torch.autocast("cpu"):
            return F.cross_entropy(head(hidden), labels)

    _, gradient = results_of(head, forward, Tiled(forward, reorder=True))
    assert not torch.equal(gradient, gradient.bfloat16().float())
    assert gradient[1:].mean().item() == pytest.approx(1 / WIDTH, rel=2**-8)


HEADS = {
    "linear": lambda hidden, head: F.linear(hidden, weight=head.weight, bias=head.bias),
    "@": lambda hidden, head: hidden @ head.weight.T + head.bias,
    "einsum": lambda hidden, head: torch.einsum("bld,vd->blv", hidden, head.weight),
    "addmm": lambda hidden, head: torch.addmm(head.bias, hidden.flatten(0, 1), head.weight.t()),
    "normalised": lambda hidden, head: F.linear(hidden, F.normalize(head.weight)),
    "frozen": lambda hidden, head: F.linear(hidden, head.weight.detach()),
    "alone": lambda hidden, head: head(hidden.detach()),
}


@pytest.mark.slow
@grades
@pytest.mark.parametrize("name", HEADS)
def test_any_way_to_write_a_head(name, reorder):
    model, (tokens, labels) = Model(bias=True, tied=True), new_batch()

    def forward():
        return entropy(HEADS[name](model.hidden(tokens), model.head), labels)

    copies = assert_agrees(model, forward, Tiled(forward, reorder), reorder)
    assert copies < (0.5 if reorder else 2.1 if name == "@" else 1.35)


@grades
def test_preference_training_with_a_reference_model(reorder):
    model, reference, (tokens, labels) = Model(), Model(), new_batch()

    def forward():
        logps = picked(model(tokens).log_softmax(-1), labels)
        with torch.no_grad():
            expected = picked(reference(tokens).log_softmax(-1), labels)
        return preference(logps - expected, labels)

    assert assert_agrees(model, forward, Tiled(forward, reorder), reorder) < (
        0.5 if reorder else 2.3
    )


@grades
def test_other_batches_and_a_loss_outside_the_plan(reorder):
    model, forward = setup()
    tiled = Tiled(forward, reorder)
    for rows, length in [(1, 1), (1, 2), (1, 3), (3, 11), (5, 67)]:
        tokens, labels = new_batch(rows, length)
        labels[0, 0] = 1
        expected = results_of(model, lambda: entropy(model(tokens), labels))  # noqa: B023
        model.zero_grad()
        with tiled:
            logits = model(tokens)
        entropy(logits, labels).backward()
        found = [weight.grad for weight in model.parameters()]
        (torch.testing.assert_close if reorder else assert_same_bits)(found, expected[1:])


@grades
def test_odd_targets_do_as_in_torch(reorder):
    model, (tokens, labels) = Model(), new_batch()

    def forward():
        return entropy(model(tokens), labels)

    tiled = Tiled(forward, reorder)
    labels.fill_(-100)
    loss, *gradients = results_of(model, forward, tiled)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)
    labels[2, 5] = WIDTH
    with pytest.raises(IndexError, match=f"Target {WIDTH} is out of bounds"), tiled:
        forward()
    labels = labels[:2]
    with pytest.raises(ValueError, match="batch_size"), tiled:
        forward()


@grades
def test_the_logits_can_be_read_like_any_tensor(reorder):
    model, (tokens, labels) = Model(), new_batch()
    expected, tiled = model(tokens).detach(), Tiled(setup()[1], reorder)
    readers = [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.cat([x[:1], x[1:]]),
        lambda x: torch.zeros_like(x).copy_(x),
        torch.from_dlpack,
        copy.deepcopy,
    ]
    for read in readers:
        with tiled:
            logits = model(tokens)
            loss = entropy(logits, labels)
        loss.backward()
        torch.testing.assert_close(read(logits.detach()), expected)
    assert f"{logits[1, 2, 3]:.3f}" == f"{expected[1, 2, 3]:.3f}"
    assert repr(logits).startswith("tensor([[[")


@grades
@pytest.mark.parametrize("fused", [False, True])
def test_a_late_read_gives_the_forwards_values_or_an_error(reorder, fused):
    model, (tokens, labels) = Model(), new_batch()
    expected, tiled = model(tokens).detach(), Tiled(setup()[1], reorder)
    with tiled:
        logits = model(tokens)
        loss = entropy(logits, labels)
    loss.backward()
    kept = logits.detach().clone()
    torch.optim.Adam(model.parameters(), 0.1, fused=fused).step()
    torch.testing.assert_close(kept + 0, expected)
    if reorder:
        with pytest.raises(RuntimeError, match="Read them before the optimiser steps"):
            logits.argmax(-1)
    else:
        assert_same_bits(logits.detach().numpy().tolist(), expected.tolist())


@pytest.mark.slow
@grades
@pytest.mark.parametrize("how", ["twice", "second order", "hook", "retain_grad", "two losses"])
def test_unusual_backwards(how, reorder):
    model, (tokens, labels) = Model(bias=True), new_batch()
    tiled = Tiled(setup()[1], reorder)

    def run(context):
        model.zero_grad()
        with context:
            logits = model(tokens)
            if how == "hook":
                logits.register_hook(lambda gradient: gradient.clamp(-1e-5, 1e-5) * 2)
            if how == "retain_grad":
                logits.retain_grad()
            loss = entropy(logits, labels)
            other = entropy(logits * 2, labels.flip(0)) if how == "two losses" else loss
        logits = logits if how == "retain_grad" else None
        if how == "second order":
            gradients = torch.autograd.grad(loss, model.parameters(), create_graph=True)
            loss = sum(gradient.square().sum() for gradient in gradients)
        if how in ("twice", "two losses"):
            other.backward(retain_graph=True)
        loss.backward()
        found = [*model.parameters(), *[logits] * (logits is not None)]
        return [torch.empty(each.shape).copy_(each.grad) for each in found]

    pairs = zip(run(tiled), run(torch.enable_grad()), strict=True)
    for found, expected in pairs:
        if reorder:
            assert (found - expected).norm() <= 1e-5 * expected.norm()
        else:
            assert_same_bits(found, expected)


def _torchs_checkpoint(function, *args):
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def _compiled(function, *args):
    return torch.compile(function, backend="aot_eager")(*args)


@pytest.mark.slow
@grades
@pytest.mark.parametrize("part", ["model", "loss"])
@pytest.mark.parametrize("run", [tightfit.checkpoint, _torchs_checkpoint, _compiled])
def test_beside_checkpoints_and_the_compiler(run, part, reorder):
    model, (tokens, labels) = Model(), new_batch()

    def forward():
        if part == "model":
            return entropy(run(model, tokens), labels)
        return run(entropy, model(tokens), labels)

    torch.compiler.reset()
    step_of(forward)()
    plan = tightfit.plan(forward, "min", reorder=reorder)
    copies = assert_agrees(model, forward, plan, reorder)
    # In planning, a checkpoint shares its copy of the CPU generator's state with the trial.
    assert copies * COPY <= plan.peak_bytes + torch.get_rng_state().nbytes
    if run is _compiled and part == "loss":
        assert not any(how.defers for how in plan._logits.sites.values())
    else:
        assert copies < 1.35


@pytest.mark.slow
def test_an_emulated_head_stays_exact():
    model, forward = setup()
    tightfit.emulate(model, "bf8")
    step_of(forward)()
    assert_agrees(model, forward, tightfit.plan(forward, "min", reorder=True), reorder=False)


def test_a_users_mode_still_sees_the_head():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (
                func(*args, **(kwargs or {})) * 2
                if func is F.linear
                else func(*args, **(kwargs or {}))
            )

    model, plain = setup()

    def forward():
        with Doubling(), torch.device("cpu"):
            return plain()

    assert assert_agrees(model, forward, Tiled(forward, True), reorder=True) < 0.5


def test_a_step_that_needs_a_plain_tensor_is_planned_without_tiles():
    def picky(logits, labels):
        if type(logits) is not torch.Tensor:
            raise TypeError("only plain tensors")
        return entropy(logits, labels)

    model, forward = setup(picky)
    plan = tightfit.plan(forward, "min", reorder=True)
    assert_agrees(model, forward, plan, reorder=False)
    assert "not tiled, since that gave TypeError: only plain tensors" in str(plan)


@grades
def test_a_use_that_was_not_planned_keeps_the_budget_or_is_refused(reorder):
    model, forward = setup()
    plan, (tokens, labels) = tightfit.plan(forward, "min", reorder=reorder), new_batch()

    def step():
        with plan:
            logits = model(tokens)
            loss = entropy(logits, labels)
        if reorder:
            logits.detach().sort()
        loss.backward()
        return logits

    if reorder:
        with pytest.raises(tightfit.BudgetError, match="the loop holds more"):
            step()
    else:  # the logits wait on disk while their gradient has their memory
        held = []
        assert tightfit.measure(lambda: held.append(step())).peak_bytes <= plan.budget_bytes
        assert_same_bits(held[0].detach().clone(), model(tokens).detach())


def test_logits_that_change_after_their_loss_are_an_error():
    logits, labels = torch.randn(64, WIDTH, requires_grad=True), torch.randint(WIDTH, (64,))
    with Tiled(lambda: F.cross_entropy(logits * 2, labels), reorder=False):
        doubled = logits * 2
        loss = F.cross_entropy(doubled, labels)
    doubled.detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place after the loss"):
        loss.backward()


@grades
@pytest.mark.usefixtures("no_collector")
def test_a_forward_with_no_backward_leaves_nothing(reorder):
    model, (tokens, labels) = Model(), new_batch()
    with Tiled(setup()[1], reorder):
        logits = model(tokens)
    watched = [weakref.ref(logits.cell.origin), weakref.ref(logits.cell.formula)]
    loss = entropy(logits, labels)
    del logits, loss
    assert [each() for each in watched] == [None, None]


@pytest.mark.slow
def test_threads_do_not_change_a_bit():
    model, (tokens, labels) = Model(width=50257), new_batch(1, 97, 50257)

    def forward():
        return entropy(model(tokens)[:, :-1], labels[:, 1:], label_smoothing=0.1)

    before = torch.get_num_threads()
    try:
        for threads in (2, 5):
            torch.set_num_threads(threads)
            assert_agrees(model, forward, Tiled(forward, False), reorder=False)
    finally:
        torch.set_num_threads(before)
