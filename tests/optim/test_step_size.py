"""Packed state takes steps of torch's size or is refused, and survives loading and restarts."""

import copy
import io
import pickle

import pytest
import torch
from bits import assert_same_bits
from torch import nn

import tightfit


def late_steps(make, steps, gradient):
    """The mean size of each element's last 100 steps."""
    generator, weight = torch.Generator().manual_seed(0), nn.Parameter(torch.zeros(512))
    optimizer, total = make([weight]), torch.zeros(512)
    for step in range(steps):
        weight.grad = gradient(step, torch.randn(512, generator=generator))
        weight.detach().zero_()
        optimizer.step()
        total += weight.detach().abs() * (step >= steps - 100)
    return total


def falling(step, noise):
    return noise * torch.logspace(-6, -4, 512) * (1 if step < 400 else 0.1)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"state_format": "bf16"}, 0.02),
        pytest.param({"state_format": "fp16_scaled"}, 0.02, marks=pytest.mark.slow),
        pytest.param({"state_format": "e5m6_g32"}, 0.01, marks=pytest.mark.slow),
        pytest.param({"state_format": "8bit", "amsgrad": True}, 0.003, marks=pytest.mark.slow),
        pytest.param({"state_format": "bf16", "amsgrad": True}, 0.003, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_adamw_keeps_torchs_step_size(options, tolerance):
    amsgrad = options.get("amsgrad", False)
    found = late_steps(lambda w: tightfit.AdamW(w, **options), 2000, falling)
    expected = late_steps(lambda w: torch.optim.AdamW(w, amsgrad=amsgrad), 2000, falling)
    assert (found / expected).mean().item() == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("format", ["e5m2", "mxfp8", "mxfp4"])
def test_a_momentum_reaches_its_limit(format):
    def make(weights):
        return tightfit.SGD(weights, 1, 0.9, state_format=format)

    found = late_steps(make, 200, lambda *_: torch.full((512,), 0.19))
    assert found.mean().item() / 100 == pytest.approx(0.19 / (1 - 0.9), rel=0.03)


@pytest.mark.parametrize("format", ["e5m6_g32", "e5m6_scaled"])
def test_a_second_moment_below_its_scales_range_makes_no_huge_step(format):
    weight = nn.Parameter(torch.zeros(640))
    optimizer = tightfit.AdamW([weight], 1, eps=1e-20, weight_decay=0, state_format=format)
    for step in range(5):
        weight.grad = torch.logspace(-7, 0, 32).repeat(20) * (step == 0)
        optimizer.step()
    assert weight.abs().max() < 10


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        *(("AdamW", {"state_format": f}, "more range") for f in ("fp16", "int8", "mxfp8", "e8m1")),
        ("AdamW", {"state_format": "mxfp8_e5m2"}, "or precision"),
        ("AdamW", {"state_format": "bf16", "update": "truncate"}, "stalls"),
        ("SGD", {"state_format": "e4m3", "update": "down", "momentum": 0.9}, "stalls"),
    ],
    ids=str,
)
def test_a_setting_that_gives_another_size_is_refused_before_any_change(name, options, cause):
    weight = nn.Parameter(torch.ones(4))
    optimizer, weight.grad = getattr(tightfit, name)([weight], **options), torch.ones(4)
    with pytest.raises(ValueError, match=f"wrong size: .*{cause}"):
        optimizer.step()
    assert (weight == 1).all()


def stepped(kind=tightfit.AdamW, steps=1, **options):
    weight = nn.Parameter(torch.linspace(-1, 1, 200))
    optimizer, weight.grad = kind([weight], weight_decay=0, **options), weight.detach().sin()
    for _ in range(steps):
        optimizer.step()
    return weight, optimizer


def test_the_states_noise_draws_from_no_generator():
    before = torch.get_rng_state()
    stepped(state_format="bf16")
    stepped(tightfit.SGD, momentum=0.9, state_format="int8")
    assert torch.equal(torch.get_rng_state(), before)


def test_state_that_was_stored_before_these_rules_goes_on_as_it_began():
    _, old = stepped(steps=0, state_format="fp16")
    old.param_groups[0]["keeps_step_size"] = False
    old.step()
    stored = copy.deepcopy(old.state_dict())
    del stored["param_groups"][0]["keeps_step_size"]
    weight, new = stepped(steps=0, state_format="fp16")
    with pytest.warns(match="goes on as it was stored"):
        new.load_state_dict(stored)
    new.step()
    square = (weight.grad.square() * (1 - 0.999)).half().float()
    expected = (square * 0.999 + weight.grad.square() * (1 - 0.999)).half()
    assert_same_bits(new.state[weight]["exp_avg_sq"][0].view(torch.float16), expected)


@pytest.mark.parametrize("stored_in", [None, "bf16"])
def test_loading_keeps_the_formats_that_the_optimiser_was_given(stored_in):
    _, old = stepped(state_format=stored_in)
    weight, new = stepped(steps=0, state_format="8bit", weight_format="bf16", update="kahan")
    new.load_state_dict(old.state_dict())
    new.step()
    assert sum(part.nbytes for part in new.state[weight]["exp_avg_sq"]) == 200 + 4 * 4
    assert_same_bits(weight.detach(), weight.detach().bfloat16().float())
    assert new.param_groups[0]["update"] == "kahan"
    assert new.state[weight]["step"] == 2


def loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return optimizer


@pytest.mark.parametrize("format", ["8bit", "bf16", "mxfp8", "nf4"])
@pytest.mark.parametrize("then", [lambda x: x, loaded, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("in_place", [True, False])
def test_packed_state_can_be_reset(format, then, in_place):
    optimizer = then(stepped(tightfit.SGD, momentum=0.9, state_format=format)[1])
    ((weight, state),) = optimizer.state.items()
    if in_place:
        state["momentum_buffer"].zero_()
    else:
        state["momentum_buffer"] = torch.zeros(200)
    before, weight.grad = weight.detach().clone(), torch.zeros(200)
    optimizer.step()
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda held: held.mul_(0.5),
        lambda held: held.data.zero_(),
        lambda held: held.__imul__(0),
        lambda held: held.__setitem__(slice(None), 0),
        lambda held: held.__setitem__(torch.ones(200, dtype=torch.bool), 0),
        torch.zeros_like,
    ],
)
def test_any_other_change_to_packed_state_says_why_it_fails(change):
    weight, optimizer = stepped(state_format="8bit")
    with pytest.raises((AttributeError, TypeError), match=r"packed.*zero_\(\)"):
        change(optimizer.state[weight]["exp_avg"])
