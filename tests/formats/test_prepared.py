"""A prepared rounding gives the bits of the general kernels, and leaves the rest to them."""

from unittest import mock

import pytest
import torch
from bits import assert_same_bits

import tightfit
from tightfit.formats import operators, packed, quantize
from tightfit.formats.kernels.cpu.small_tensors import MOST_BLOCKS, MOST_ELEMENTS

QUICK = ["e5m2", "mxfp8", "nvfp4_g16x16"]
OTHERS = ["nvfp4", "nf4", "int8", "mxfp6_ceil", "e4m3_scaled", "e4m3_absmax_g8x8", "int2_g8"]


def results(x, name, axis):
    torch.manual_seed(0)
    stored = tightfit.pack(x, name, "stochastic", axis=axis)
    return [tightfit.quantize(x, name, "stochastic", axis=axis), stored.unpack(), *stored._tensors]


def from_the_general_kernels(x, name, axis):
    with (
        mock.patch.object(quantize, "prepared_for", return_value=None),
        mock.patch.object(packed, "prepared_unpacking", return_value=None),
    ):
        return results(x, name, axis)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_tensor_takes_no_operator_and_gets_their_bits(name, axis):
    spread = torch.randn(35, 70) * torch.logspace(-44, 37, 70, dtype=torch.float64).float()
    for x in (spread, spread.T, torch.randn(32, 64), torch.zeros(3, 5), torch.randn(120, 128)):
        expected = from_the_general_kernels(x, name, axis)
        with mock.patch.object(operators, "_scaling", side_effect=AssertionError("an operator")):
            assert_same_bits(results(x, name, axis), expected)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_an_infinity_or_a_large_tensor_goes_to_the_general_kernels(name):
    with_infinity = torch.randn(4, 64)
    with_infinity[1, 3] = torch.inf
    for x in (with_infinity, torch.randn(2, MOST_ELEMENTS), torch.randn(MOST_BLOCKS + 1, 1)):
        assert_same_bits(results(x, name, 1), from_the_general_kernels(x, name, 1))
