from unittest import mock

import pytest
import torch
from bits import same_bits
from oracle import assert_same_bits, rounded
from torch import nn

import tightfit
from tightfit.precision import accumulation


def by_gfloat(terms, format, chunk):
    """Adds along the first dimension."""

    def running_total(parts):
        total = torch.zeros(terms.shape[1:])
        for part in parts:
            total = rounded(total + part, format)
        return total

    return running_total(map(running_total, terms.split(chunk or len(terms))))


@pytest.mark.parametrize(("chunk", "total"), [(None, 1024), (64, 4096)])
def test_a_long_sum_stalls_unless_it_is_chunked(chunk, total):
    assert tightfit.Accumulator("e6m9", chunk=chunk).sum(torch.ones(64, 64)).item() == total


@pytest.mark.parametrize("chunk", [None, 1, 8, 99])
def test_a_sum_along_a_dimension(chunk):
    x = torch.randn(3, 21, 2, requires_grad=True)
    total = tightfit.Accumulator("e5m4", chunk=chunk).sum(x, dim=1)
    assert same_bits(total, by_gfloat(x.transpose(0, 1), "e5m4", chunk))
    total.sum().backward()
    assert x.grad.eq(1).all()


def test_an_empty_sum_is_zero():
    assert tightfit.Accumulator("e6m9").sum(torch.ones(2, 0), dim=1).tolist() == [0, 0]


@pytest.mark.parametrize("chunk", [None, 4])
def test_linear_adds_up_in_the_accumulator_in_both_passes(chunk):
    layer, x, gradient = (
        nn.Linear(10, 6),
        torch.randn(3, 3, 10, requires_grad=True),
        torch.randn(9, 6),
    )
    tightfit.emulate(layer, tightfit.Recipe(accumulator=tightfit.Accumulator("e5m4", chunk=chunk)))
    y = layer(x)
    y.backward(gradient.view(3, 3, 6))

    def product(left, right):
        return by_gfloat(left[:, :, None] * right[:, None, :], "e5m4", chunk)

    rows = x.view(9, 10)
    assert same_bits(y.view(9, 6), product(rows.T, layer.weight.T) + layer.bias)
    assert same_bits(x.grad.view(9, 10), product(gradient.T, layer.weight))
    assert same_bits(layer.weight.grad, product(gradient, rows))
    assert same_bits(layer.bias.grad, by_gfloat(gradient, "e5m4", chunk))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "mxfp8"}, "no scale"),
        ({"format": "bf8", "chunk": 0}, "from 1 to"),
        ({"format": "bf8", "chunk": 2**31}, "to 2,147,483,647"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        tightfit.Accumulator(**options)


@pytest.mark.parametrize(
    "accumulator",
    [
        tightfit.Accumulator("bf16", chunk=None),
        tightfit.Accumulator("e5m2", "stochastic", chunk=5),
        pytest.param(tightfit.Accumulator("posit8", "up", "saturate"), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 70), (128, 5)])
def test_the_kernel_gives_the_bits_of_adding_term_by_term(accumulator, rows, columns):
    def product():
        torch.manual_seed(0)
        left, right = torch.randn(rows, 67).T, torch.randn(67, columns)
        left[3, 1:3] = 3e38
        with mock.patch.object(accumulation, "_ELEMENTS_AT_ONCE", 4 * rows * columns):
            return accumulation.accumulated_product(accumulator, left, right), torch.rand(1)

    with mock.patch.object(accumulation, "_term_by_term", side_effect=AssertionError):
        in_kernel = product()
    with mock.patch.object(accumulation, "_has_a_kernel", return_value=False):
        for actual, expected in zip(in_kernel, product(), strict=True):
            assert_same_bits(actual, expected)
