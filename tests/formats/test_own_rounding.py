"""A function's own backward, and a rule for a block format's scales."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.abs() <= 1)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    ("name", "function", "gradient"),
    [
        ("as_class", Clipped, [0, 1, 1, 0]),
        ("as_apply", Clipped.apply, [0, 1, 1, 0]),
        ("within", lambda x: Clipped.apply(x / 2), [0.5, 0.5, 0.5, 0]),
        ("cut_off", lambda x: Clipped.apply(x.detach()), [1, 1, 1, 1]),
        ("plain_sign", torch.sign, [1, 1, 1, 1]),
        ("in_numpy", lambda x: torch.from_numpy(x.numpy()).sign(), [1, 1, 1, 1]),
    ],
)
def test_only_a_custom_function_keeps_its_backward(name, function, gradient):
    tightfit.register_format(name, function=function)
    for _ in range(2):  # the first call finds out
        x = torch.tensor([-1.5, -0.5, 0.5, 3], requires_grad=True)
        (rounded := tightfit.quantize(x, name)).sum().backward()
        assert (rounded.tolist(), x.grad.tolist()) == ([-1, -1, 1, 1], gradient)


def test_the_first_call_draws_as_later_ones_do():
    tightfit.register_format("noisy", function=lambda x: Clipped.apply(x + torch.randn_like(x)))

    def results():
        torch.manual_seed(0)
        return [tightfit.quantize(torch.zeros(99), "noisy"), torch.rand(1)]

    assert_same_bits(results(), results())


def mean_magnitude(blocks):
    return blocks.abs().mean(1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(("axis", "rows"), [(0, 1), (1, 3), (2, 1), (2, 3)])
def test_a_rule_gets_each_block_as_a_row(order, axis, rows):
    tightfit.register_format("by_block_mean", like="int4_g4", scale=mean_magnitude)
    x = torch.randn(7, 9, 10).permute(order).contiguous().permute(*map(order.index, range(3)))
    other, expected = abs(axis - 1), torch.empty_like(x)
    source, target = (t.movedim((other, axis), (1, 2)) for t in (x, expected))
    for row, column in itertools.product(range(0, 10, rows), range(0, 10, 4)):
        if (tile := source[:, row : row + rows, column : column + 4]).numel():
            scales = tile.abs().sum((1, 2), keepdim=True) / (4 * rows)  # zeros fill a short block
            rounded = (tile / scales).round().clamp(-8, 7) * scales
            target[:, row : row + rows, column : column + 4] = rounded
    found = tightfit.quantize(x, f"by_block_mean_g{rows}x4", axis=axis)
    torch.testing.assert_close(found, expected)
    assert_same_bits(tightfit.pack(x, f"by_block_mean_g{rows}x4", axis=axis).unpack(), found)


@pytest.mark.parametrize(
    ("like", "top"), [("nvfp4", 6), ("mxfp4", 6), ("mxfp8_fit", 448), ("int8", 127), ("nf4", 1)]
)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_the_usual_rule_gives_the_usual_format(like, top, rounding):
    name = f"usual_{like}_{rounding}_rule"
    tightfit.register_format(name, like=like, scale=lambda x: x.abs_().amax(1) * (1 / top))
    x = torch.randn(9, 100) * torch.logspace(-3, 3, 9)[:, None]
    x[0], x[1, :2] = 0, torch.tensor([math.nan, math.inf])

    def results(format):
        torch.manual_seed(0)
        packed = tightfit.pack(x, format, rounding)
        return [tightfit.quantize(x, format, rounding), packed.unpack(), packed.nbytes]

    assert_same_bits(results(name), results(like))


def test_a_rule_is_heard_where_a_kernel_would_choose_the_scales_itself():
    x = torch.linspace(-1, 1, 64)
    for like, step in [("mxfp4", 0.5), ("int8", 1), ("nvfp4", 0.5)]:
        tightfit.register_format(f"unit_{like}", like=like, scale=lambda x: x.new_ones(len(x)))
        scaled = x * 42 / 32  # for which an E4M3 holds nvfp4's scale of 1
        expected = (scaled / step).round() * step
        torch.testing.assert_close(tightfit.quantize(scaled, f"unit_{like}"), expected)
        torch.testing.assert_close(tightfit.pack(scaled, f"unit_{like}").unpack(), expected)


@pytest.mark.parametrize(
    ("name", "rule", "error", "message"),
    [
        ("one_scale", torch.max, TypeError, r"each of 2 rows, not \(\)"),
        ("negative", lambda x: -x.amax(1), ValueError, "gave -1.0"),
        ("undefined", lambda x: F.relu(-x).amax(1) / 0, ValueError, "gave nan"),
    ],
)
def test_a_bad_scale_is_explained(name, rule, error, message):
    tightfit.register_format(name, like="nvfp4", scale=rule)
    assert not tightfit.quantize(torch.zeros(0), name).numel()
    with pytest.raises(error, match=message):
        tightfit.quantize(torch.ones(32), name)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "needs values= or function="),
        ({"like": "nvfp4"}, TypeError, "like= with scale=, not like="),
        ({"function": abs, "module": nn.ReLU}, TypeError, "not function= with module="),
        ({"like": "e4m3_scaled", "scale": abs}, ValueError, "a format with blocks"),
        ({"like": "nvfp4", "scale": 2}, TypeError, "scale must be callable"),
        ({"module": nn.ReLU()}, TypeError, r"give ReLU and not ReLU\(\)"),
        ({"function": nn.ReLU}, TypeError, "give it as module="),
    ],
)
def test_a_bad_definition_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        tightfit.register_format("new", **arguments)
