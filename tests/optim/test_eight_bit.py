"""`state_format="8bit"`, and the low scratch of every state format."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from back_ends import assert_same_updates_as_numba
from bits import assert_same_bits
from torch import nn
from twin import held_after

import tightfit
from tightfit.optim import moments, spans
from tightfit.optim.kernels import cpu, reference


def with_gradient(count, dtype=torch.float32):
    weight = nn.Parameter(torch.randn(count).to(dtype))
    weight.grad = torch.randn(count).to(dtype)
    return weight


def moment(optimizer, name):
    (state,) = optimizer.state.values()
    return reference.unpack(reference.Moment(*state[name]))


def test_the_reference_gives_numbas_bits():
    assert_same_updates_as_numba(reference, cases=slice(1))


@pytest.mark.slow
def test_the_reference_gives_numbas_bits_for_each_rule_and_dtype():
    assert_same_updates_as_numba(reference)


@pytest.mark.slow
def test_the_reference_gives_numbas_bits_for_stored_amsgrad_state():
    with mock.patch("tightfit.optim.optimizers.packing_of", moments.as_written):
        assert_same_updates_as_numba(reference, cases=slice(1, 2))


@pytest.mark.gpu
def test_cuda_gives_numbas_bits():
    from tightfit.optim.kernels import triton

    assert_same_updates_as_numba(triton, "cuda")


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
    found = reference.unpack(reference.Moment(codes.to(dtype), torch.full((4,), 3.0)))
    torch.testing.assert_close(found, 3 * levels / levels[-1], rtol=2e-7, atol=0)

    # One block for each gap between levels: its maximum, and then 63 tries with even noise.
    for share in (0, 10 / 63, 50 / 63):
        wanted = torch.lerp(levels[:-1], levels[1:], share)
        values = torch.cat([levels[-1:].expand(len(wanted), 1), wanted[:, None].expand(-1, 63)], 1)
        noise = F.pad((torch.arange(63) + 0.5) / 63, (1, 0), value=1 - 2**-16).repeat(len(wanted))
        packed = reference.Moment(torch.empty(len(noise), dtype=dtype), torch.empty(len(wanted)))
        reference.pack(packed, values.flatten() * 0.7, noise)
        assert (packed.codes[::64] == last).all()
        means = reference.unpack(packed).view(-1, 64)[:, 1:].mean(1) / 0.7
        assert ((means - wanted).abs() < 1e-3 * levels.diff()).all()


@pytest.mark.parametrize("count", [1, 63, 64, 1024 + 65])
def test_a_kernel_writes_nothing_past_the_end(count):
    floats, codes = torch.ones(4, count + 64), torch.ones(2, count + 64, dtype=torch.int8)
    blocks = -(-count // 64)
    both = [
        reference.Moment(codes[0, :count], floats[2, :blocks]),
        reference.Moment(codes[1, :count].view(torch.uint8), floats[3, :blocks]),
    ]
    weights, coefficients = floats[0, :count], reference.Coefficients(*[0.5] * 9)
    cpu.update(weights, weights, floats[1, :count], both, "adamw", coefficients, 0)
    assert (weights != 1).all()
    assert (codes[:, :count] != 1).all()
    for untouched in (floats[0, count:], floats[1], floats[2:, blocks:], codes[:, count:]):
        assert (untouched == 1).all()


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


FORMATS = [
    {},
    {"state_format": "e5m6_g32", "update": "stochastic"},
    *(
        pytest.param(options, marks=pytest.mark.slow)
        for options in (
            {"state_format": "8bit", "weight_format": "bf16", "update": "kahan"},
            {
                "state_format": "nvfp4",
                "update": "stochastic",
                "weight_format": "e6m5",
                "momentum": 0.9,
            },
            {"state_format": "e5m6_scaled", "update": "stochastic"},
            {"state_format": "int4_g48", "momentum": 0.9},
            {"state_format": "8bit", "amsgrad": True},
        )
    ),
]


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_pieces_change_no_bit_and_take_little_scratch(options, is_transposed):
    ends, peaks = [], []
    for piece in (10**9, 2048):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(96, 701).T if is_transposed else torch.randn(701, 96))
        with mock.patch.object(spans, "CPU_PIECE", piece):
            optimizer = (tightfit.SGD if "momentum" in options else tightfit.AdamW)(
                [weight], **options
            )
            for _ in range(2):
                weight.grad = torch.randn_like(weight)
                optimizer.step()
            peaks.append(tightfit.measure(optimizer.step).peak_bytes)
        ends.append((weight, optimizer.state[weight]))
    assert_same_bits(*ends)
    assert peaks[1] < weight.nbytes / 3 < peaks[0]
