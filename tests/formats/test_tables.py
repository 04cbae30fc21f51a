"""Formats that are tables or functions, integers of any width, and blocks of several rows."""

import itertools
import math
from unittest import mock

import pytest
import torch
from bits import same_bits
from oracle import MODES, assert_same_bits, hard_cases, rounded
from torch import nn

import tightfit
from tightfit.formats import operators
from tightfit.formats.kernels import reference
from tightfit.formats.names import RECIPE_NAMES, parse_format
from tightfit.precision.recipe import PRESETS

EIGHT = [-1.0, -0.55, -0.3, 0.0, 0.1, 0.4, 0.7, 3.0]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
tightfit.register_format("eight", values=reversed(EIGHT))
tightfit.register_format("many", values=torch.linspace(-3, 5, 300) ** 3)
tightfit.register_format("listed_e2m1", values={*E2M1, *(-value for value in E2M1)})
tightfit.register_format("cast", function=lambda x: x.bfloat16())
tightfit.register_format("signs", values=[-1, 0, 1], function=torch.Tensor.sign_)
tightfit.register_format("dithered", function=lambda x: (8 * x + torch.rand_like(x)).floor() / 8)


def every_bfloat16():
    return torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


@pytest.mark.parametrize("name", ["eight", "many"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_rounds_every_bfloat16_to_its_nearest_value(name, dtype):
    table, x = torch.tensor(parse_format(name).values).double(), every_bfloat16().to(dtype)
    found, numbers = tightfit.quantize(x, name), ~x.isnan()
    assert found[~numbers].isnan().all()
    distances = (x[numbers].double().clamp(table[0], table[-1])[:, None] - table).abs()
    is_nearest = distances == distances.amin(1, keepdim=True)
    assert (is_nearest & (table.to(dtype) == found[numbers, None])).any(1).all()
    assert_same_bits(tightfit.pack(x, name).unpack(), found)


@pytest.mark.parametrize("rounding", MODES)
def test_a_table_of_a_floats_values_rounds_as_gfloat(rounding):
    x = hard_cases("e2m1")
    assert_same_bits(
        tightfit.quantize(x, "listed_e2m1", rounding), rounded(x, "e2m1", rounding) + 0
    )


def awkward_tables():
    draw = torch.Generator().manual_seed(0)
    one = torch.tensor(1.0).view(torch.int32)
    neighbours = (one + torch.arange(-65_533, 1, dtype=torch.int32)).view(torch.float32)
    yield "crowded", torch.cat([neighbours, torch.tensor([-1e30, 1e-30])])
    yield "scattered", torch.randn(65_536, generator=draw).unique()
    yield "widest", torch.tensor([-3.4e38, -1e-45, 0, 1e-45, 3.4e38])
    yield "single", torch.zeros(1)


for awkward_name, awkward_values in awkward_tables():
    tightfit.register_format(awkward_name, awkward_values.tolist())


@pytest.mark.parametrize("name", ["crowded", "scattered", "widest", "single", "posit16"])
@pytest.mark.parametrize("rounding", ["nearest", "up", "stochastic"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str
)
def test_the_index_finds_what_a_search_of_the_whole_table_does(name, rounding, dtype):
    values = torch.tensor(parse_format(name).values, dtype=dtype)
    edges = torch.cat([values, values[1:] / 2 + values[:-1] / 2, every_bfloat16().to(dtype)])
    x = torch.cat([edges, *(edges.nextafter(torch.tensor(to).to(dtype)) for to in (-1e38, 1e38))])

    def results():
        torch.manual_seed(0)
        packed = tightfit.pack(x, name, rounding)
        return tightfit.quantize(x, name, rounding, "infinity"), packed.unpack()

    with mock.patch.object(operators, "_kernels", return_value=reference):
        expected = results()
    for found, wanted in zip(results(), expected, strict=True):
        assert_same_bits(found, wanted)


def test_stochastic_rounding_in_a_table_has_no_bias():
    found = tightfit.quantize(torch.full((100_000,), 1.0), "eight", "stochastic")
    assert found.unique().tolist() == pytest.approx([0.7, 3.0])
    assert found.mean() == pytest.approx(1, abs=0.01)


def test_overflow_starts_half_a_step_beyond_a_table():
    x = torch.tensor([-1.3, -1.2, 4.1, 4.2])
    assert tightfit.quantize(x, "eight", overflow="infinity").tolist() == [
        -math.inf,
        -1,
        3,
        math.inf,
    ]
    unpacked = tightfit.pack(x, "eight", overflow="nonfinite").unpack()
    assert unpacked.isnan().tolist() == [True, False, False, True]


@pytest.mark.parametrize(("name", "bits"), [("eight", 3), ("signs", 2), ("many", 16), ("nf4", 4.5)])
def test_a_table_is_packed_in_few_bits(name, bits):
    assert tightfit.pack(torch.randn(1024), name).nbytes == 1024 * bits / 8


def test_nf4_is_the_normal_quantiles_under_each_blocks_maximum():
    normal, top = torch.distributions.Normal(0, 1), 0.9677083
    sides = -normal.icdf(torch.linspace(top, 0.5, 8)), normal.icdf(torch.linspace(top, 0.5, 9)[:-1])
    table = torch.cat(sides) / sides[1][0]
    x = torch.randn(5, 64)
    scales = x.abs().amax(1, keepdim=True)
    expected = table[((x / scales)[..., None] - table).abs().argmin(-1)] * scales
    torch.testing.assert_close(tightfit.quantize(x, "nf4"), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("bits", [3, 5, 6, 12])
def test_integers_of_any_width(bits):
    x = torch.randn(5, 64)
    scales = x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    packed = tightfit.pack(x, f"int{bits}")
    torch.testing.assert_close(packed.unpack(), (x / scales).round() * scales)
    assert packed.nbytes == 5 * 4 + x.numel() * (bits if bits <= 8 else 16) / 8


def test_posits_follow_the_standard():
    assert parse_format("posit4es0").values[8:] == (0.25, 0.5, 0.75, 1, 1.5, 2, 4)
    assert parse_format("posit16").values[-1] == 2.0**56
    # Near 1 there are three bits of fraction. Near the ends, it is the exponent that is rounded.
    x = [0, 1e-30, 1.0625, 1.07, 1.1875, 2.0**21, 1.01 * 2**22, 1e30]
    expected = [0, 2.0**-24, 1, 1.125, 1.25, 2.0**20, 2.0**24, 2.0**24]
    for sign in (1, -1):
        found = tightfit.quantize(sign * torch.tensor(x), "posit8")
        assert found.tolist() == [sign * value for value in expected]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_block_of_several_rows_shares_one_scale(order, axis):
    x = torch.randn(7, 9, 10).permute(order).contiguous().permute(*map(order.index, range(3)))
    other, expected = abs(axis - 1), torch.empty_like(x)
    source, target = (t.movedim((other, axis), (1, 2)) for t in (x, expected))
    for row, column in itertools.product(range(0, 10, 3), range(0, 10, 4)):
        if (tile := source[:, row : row + 3, column : column + 4]).numel():
            scales = tile.abs().amax((1, 2), keepdim=True) / 7
            target[:, row : row + 3, column : column + 4] = (tile / scales).round() * scales
    found = tightfit.quantize(x, "int4_g3x4", axis=axis)
    torch.testing.assert_close(found, expected)
    assert same_bits(tightfit.pack(x, "int4_g3x4", axis=axis).unpack(), found)


def test_square_blocks_give_one_result_along_either_axis_and_store_one_scale():
    x = torch.randn(32, 48)
    packed = tightfit.pack(x, "nvfp4_g16x16")
    assert same_bits(packed.unpack(), tightfit.quantize(x, "nvfp4_g16x16", axis=0))
    assert packed.nbytes == x.numel() / 2 + 6 + 4


@pytest.mark.parametrize("name", ["posit16_g64", "posit16_scaled", "posit16_absmax_g64"])
def test_a_scale_takes_a_block_to_where_posits_are_finest(name):
    x = torch.randn(4, 64) * 1e6
    assert (tightfit.quantize(x, name) - x).norm() < 2**-11 * x.norm()


@pytest.mark.parametrize("suffix", ["_g4", "_scaled", "_absmax_g4"])
def test_under_a_scale_the_shorter_side_of_a_table_does_not_overflow(suffix):
    tightfit.register_format("lopsided", values=[-4, -2, -1, 0, 1, 2])
    x = torch.tensor([8.0, -8, 4, 0])
    assert torch.equal(tightfit.quantize(x, f"lopsided{suffix}"), x)


def test_a_function_gets_the_axis_last_and_cannot_hide_a_nan():
    tightfit.register_format("ranks", function=lambda x: x.argsort().argsort().to(x))
    x = torch.tensor([[3.0, 1.0], [2.0, torch.nan], [1.0, 0.0]])
    assert tightfit.quantize(x, "ranks", axis=0).nan_to_num(-1).tolist() == [
        [2, 1],
        [1, -1],
        [0, 0],
    ]


def test_a_function_rounds_in_place_of_ours_and_leaves_its_argument_alone():
    x = torch.randn(6, 5).T
    before = x.clone()
    for name, expected in [("cast", x.bfloat16().float()), ("signs", x.sign())]:
        assert same_bits(tightfit.quantize(x, name), expected)
        assert same_bits(tightfit.pack(x, name).unpack(), expected)
    assert same_bits(x, before)
    with pytest.raises(ValueError, match="rounds by its own function"):
        tightfit.quantize(x, "cast", "stochastic")
    tightfit.register_format("total", function=torch.sum)
    with pytest.raises(TypeError, match=r"shape \(5, 6\), not \(\)"):
        tightfit.quantize(x, "total")


@pytest.mark.parametrize(("own", "built_in"), [("cast", "bf16"), ("listed_e2m1_g16", "e2m1_g16")])
def test_an_own_format_trains_as_the_built_in_one_that_it_equals(own, built_in):
    def train(name):
        torch.manual_seed(0)
        model = tightfit.emulate(nn.Sequential(nn.Linear(20, 32), nn.Linear(32, 4)), name)
        optimizer = tightfit.SGD(model.parameters(), 0.1, 0.9, weight_format=name)
        for _ in range(3):
            model(torch.randn(16, 20)).square().mean().backward()
            optimizer.step()
        return [weight + 0 for weight in model.parameters()]  # a table has no -0

    assert all(map(same_bits, train(own), train(built_in)))


@pytest.mark.parametrize("name", ["cast", "listed_e2m1_g16"])
def test_an_own_format_holds_a_momentum(name):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = tightfit.SGD([weight], 1, 0.5, state_format=name)
    for gradient in (torch.tensor([6.0, -3, 1, 0]), torch.zeros(4)):
        weight.grad = gradient
        optimizer.step()
    assert weight.tolist() == [-9, 4.5, -1.5, 0]


def test_the_backward_sees_the_weights_that_a_random_function_chose():
    recipe = tightfit.Recipe(weights=tightfit.Quantizer("dithered"))
    layer, x = tightfit.emulate(nn.Linear(9, 9, bias=False), recipe), torch.eye(9).requires_grad_()
    (y := layer(x)).backward(torch.eye(9))
    assert same_bits(x.grad + 0, y.T + 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4", "listed_e2m1", "posit8", "int5"])
def test_a_lossy_plan_stores_in_it(name):
    model, x = nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)]), torch.randn(2048, 256)

    def gradient(loss):
        return torch.autograd.grad(loss, model[4].weight)[0]

    with tightfit.plan(lambda: model(x).square().mean(), "55%", lossy=name, repeatable=True):
        loss = model(x).square().mean()
    expected = gradient(model(x).square().mean())
    assert 0 < (gradient(loss) - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("new", [], "1 to 65,536 numbers"),
        ("new", itertools.count(), "1 to 65,536 numbers"),
        ("new", [0, math.nan], "nan is not"),
        ("new", [0, 1e39], r"1e\+39 is not"),
        ("new", [0.0, -0.0], "0.0 twice"),
        ("new", [1, 1 + 1e-9], "1.0 twice, in float32"),
        *((name, [0, 1], "is taken") for name in ("Eight", "e5m2", "int5", "posit7", *PRESETS)),
        ("new_g32", [0, 1], "cannot end in _g32"),
        ("my format", [0, 1], "letters, digits and underscores"),
    ],
)
def test_a_bad_table_is_explained(name, values, message):
    with pytest.raises(ValueError, match=message):
        tightfit.register_format(name, values)


def test_registering_the_same_format_again_does_nothing():
    before = parse_format("eight")
    tightfit.register_format("eight", EIGHT)
    assert parse_format("eight") is before
    assert set(RECIPE_NAMES) <= set(PRESETS)
