"""`state_format="8bit"`."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn
from twin import held_after

import tightfit
from tightfit.optim.kernels import eight_bit


def with_gradient(count, dtype=torch.float32):
    weight = nn.Parameter(torch.randn(count).to(dtype))
    weight.grad = torch.randn(count).to(dtype)
    return weight


def moment(optimizer, name):
    (state,) = optimizer.state.values()
    return eight_bit.unpack(eight_bit.Moment(*state[name]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.01, "weight_decay": 0.5}),
        pytest.param("AdamW", {"amsgrad": True, "maximize": True}, marks=pytest.mark.slow),
        pytest.param("SGD", {"momentum": 0.9, "dampening": 0.5}, marks=pytest.mark.slow),
        pytest.param(
            "SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.5}, marks=pytest.mark.slow
        ),
        ("SGD", {"lr": 0.1}),
    ],
    ids=str,
)
def test_the_weights_move_as_torchs_do(name, options):
    moves = []
    for family, format in ((torch.optim, {}), (tightfit, {"state_format": "8bit"})):
        torch.manual_seed(0)
        weight = with_gradient(1003)
        start, optimizer = (
            weight.detach().clone(),
            getattr(family, name)([weight], **options, **format),
        )
        for _ in range(40):
            weight.grad = (torch.randn(1003) + 0.5) * torch.logspace(-8, 0, 1003)
            optimizer.step()
        moves.append(weight.detach() - start)
    assert (moves[1] - moves[0]).norm() < 0.03 * moves[0].norm()


def level(code, shift):
    """Above the knee, each octave of codes spans 2^shift of levels."""
    knee = 2**shift
    if code <= knee:
        return code
    octave = math.floor(math.log2(code))
    whole, part = divmod((octave - shift + code / 2**octave - 1) * knee, 1)
    return knee * 2**whole * (1 + part)


@pytest.mark.parametrize(
    ("dtype", "shift", "first", "last"), [(torch.int8, 1, -127, 127), (torch.uint8, 2, 1, 255)]
)
def test_codes_stand_for_their_levels_and_round_without_bias(dtype, shift, first, last):
    codes = torch.arange(first, last + 1)
    levels = torch.tensor([math.copysign(level(abs(c), shift), c) for c in codes.tolist()])
    found = eight_bit.unpack(eight_bit.Moment(codes.to(dtype), torch.full((4,), 3.0)))
    torch.testing.assert_close(found, 3 * levels / levels[-1], rtol=2e-7, atol=0)

    # One block for each gap between levels: its maximum, and then 63 tries with even noise.
    for share in (0, 10 / 63, 50 / 63):
        wanted = torch.lerp(levels[:-1], levels[1:], share)
        values = torch.cat([levels[-1:].expand(len(wanted), 1), wanted[:, None].expand(-1, 63)], 1)
        noise = F.pad((torch.arange(63) + 0.5) / 63, (1, 0), value=1 - 2**-16).repeat(len(wanted))
        packed = eight_bit.Moment(torch.empty(len(noise), dtype=dtype), torch.empty(len(wanted)))
        eight_bit.pack(packed, values.flatten() * 0.7, noise)
        assert (packed.codes[::64] == last).all()
        means = eight_bit.unpack(packed).view(-1, 64)[:, 1:].mean(1) / 0.7
        assert ((means - wanted).abs() < 1e-3 * levels.diff()).all()


def test_the_second_moment_does_not_stall():
    """Its neighbour in the block stays large, so that the block's scale cannot do the work."""
    weight = with_gradient(6400)
    optimizer = tightfit.AdamW([weight], state_format="8bit")
    for size in (1, 0.1):
        weight.grad = torch.full((6400,), float(size))
        weight.grad[::64] = 1
        for _ in range(1000):
            optimizer.step()
    share = 1 - 0.999**1000
    expected = share * 0.999**1000 + share * 0.01
    found = moment(optimizer, "exp_avg_sq").view(-1, 64)[:, 1:].mean().item()
    assert found == pytest.approx(expected, rel=0.02)


def test_a_tiny_gradient_beside_a_huge_one_takes_no_huge_step():
    weight = with_gradient(6400)
    optimizer = tightfit.AdamW([weight], 1, eps=1e-20, weight_decay=0, state_format="8bit")
    for step in range(50):
        weight.grad = torch.logspace(-9, 0, 64).repeat(100) * (step < 10)
        before = weight.detach().clone()
        optimizer.step()
        assert (moment(optimizer, "exp_avg_sq") > 0).all()
        assert (weight - before).abs().max() < 10


def test_a_gradient_whose_square_overflows_leaves_the_state_finite_as_in_torch():
    weight = with_gradient(64)
    weight.grad[0] = 1e20
    optimizer = tightfit.AdamW([weight], state_format="8bit")
    optimizer.step()
    assert moment(optimizer, "exp_avg_sq")[0].item() == pytest.approx(1e37)


def test_it_takes_17_bits_for_each_weight_no_scratch_and_no_random_numbers():
    weight = with_gradient(64_000)
    optimizer, random_state = tightfit.AdamW([weight], state_format="8bit"), torch.get_rng_state()
    assert held_after(optimizer.step) == 64_000 * 17 / 8
    assert tightfit.measure(optimizer.step).peak_bytes < 100
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_saved_state_continues_bit_for_bit_and_fits_no_other_weight():
    weight = with_gradient(1000)
    optimizer = tightfit.AdamW([weight], state_format="8bit")
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    twin, other = copy.deepcopy(weight), with_gradient(1001)
    twin.grad, resumed, wrong = weight.grad, tightfit.AdamW([twin]), tightfit.AdamW([other])
    for each in (resumed, wrong):
        each.load_state_dict(saved)
    optimizer.step()
    resumed.step()
    assert_same_bits(twin, weight)
    with pytest.raises(ValueError, match="does not belong to this weight"):
        wrong.step()


def test_a_group_may_change_to_and_from_it():
    weight = with_gradient(100)
    optimizer = tightfit.AdamW([weight])
    for format in (None, "8bit", None):
        optimizer.param_groups[0]["state_format"] = format
        optimizer.step()
    expected = weight.grad * (1 - 0.9**3)
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], expected, atol=0.02, rtol=0)


def test_a_backward_notices_that_the_weight_has_changed():
    weight = with_gradient(10)
    loss = weight.square().sum()
    tightfit.AdamW([weight], state_format="8bit").step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
