import gfloat
import numpy as np
import pytest
import torch
from bits import same_bits
from oracle import NAMED, assert_same_bits, hard_cases, info
from twin import held_after

import tightfit
from tightfit.formats import operators
from tightfit.formats.format import DTYPES
from tightfit.formats.quantize import pack_without_waiting
from tightfit.formats.rounder import Quantizer, Rounder

FORMATS = [
    *NAMED,
    "e1m1",
    "e2m0",
    "e2m2",
    "e4m2",
    "e8m0",
    "e6m9",
    "e7m12",
    "e8m23",
    "e4m3fnuz",
    "e5m4fnuz",
]


@pytest.mark.parametrize("rounding", ["nearest", "truncate", "stochastic"])
@pytest.mark.parametrize("name", FORMATS)
def test_unpacking_gives_what_quantize_gives(name, rounding):
    for dtype in DTYPES if rounding == "nearest" else [torch.float32]:
        for overflow in ("saturate", "nonfinite"):
            x = hard_cases(name, dtype)
            torch.manual_seed(0)
            expected = tightfit.quantize(x, name, rounding, overflow)
            torch.manual_seed(0)
            assert_same_bits(tightfit.pack(x, name, rounding, overflow).unpack(), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_codes_are_the_formats_own_bit_patterns(name):
    x = hard_cases(name)
    x = x[~x.isnan()]
    codes = operators.encode(x, name, "nearest", "saturate", None, None, ())
    values = gfloat.decode_ndarray(info(name), codes.long().numpy() & (2 ** info(name).k - 1))
    assert_same_bits(torch.from_numpy(values).float(), tightfit.quantize(x, name))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("e2m1", 4),
        ("e3m2", 6),
        ("bf8", 8),
        ("e6m5", 16),
        ("mxfp4", 4.25),
        ("mxfp6", 6.25),
        ("mxint8", 8.25),
        ("int2", 2.5),
        ("int4", 4.5),
        ("int8_g1000", 8.032),
        ("nvfp4", 4.504),
        ("e4m3_scaled", 8.001),
    ],
)
def test_a_packed_tensor_is_really_that_small(name, bits):
    x = torch.randn(8000)
    assert (
        tightfit.pack(x, name).nbytes
        == held_after(lambda: tightfit.pack(x, name))
        == round(1000 * bits)
    )


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 70_001])
@pytest.mark.parametrize("width", range(1, 8))
def test_narrow_fields_lie_end_to_end(width, count):
    codes = torch.randint(2**width, (count,), dtype=torch.uint8)
    packed = operators.pack_bits(codes, width)
    bits = np.unpackbits(codes.numpy()[:, None], axis=1, count=width, bitorder="little")
    expected = np.packbits(bits, bitorder="little")
    assert packed[: len(expected)].tolist() == expected.tolist()
    assert same_bits(operators.unpack_bits(packed, width, count), codes)


@pytest.mark.parametrize("count", [3, 70_001])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mask_does_what_relus_backward_does(dtype, count):
    x, gradient = torch.randn(count).relu().to(dtype), torch.randn(count).to(dtype)
    x[0] = torch.nan
    expected = torch.ops.aten.threshold_backward(gradient, x, 0)
    assert_same_bits(operators.apply_mask(gradient, operators.positive_mask(x)), expected)


NO_NAN_CODE = ["e2m1", "e5m0", "q2.6", "mxfp4", "nvfp4", "int4", "e2m1_scaled"]


class OffTheCpu(torch.Tensor):
    """Its numbers are the CPU's, but it takes the branches for an accelerator."""

    is_cpu = False


@pytest.mark.parametrize("overflow", ["saturate", "nonfinite"])
@pytest.mark.parametrize("name", NO_NAN_CODE)
def test_packing_without_waiting_reads_nothing_and_always_stores_the_mask(name, overflow):
    x = torch.randn(5, 64).clamp(-1, 1)
    unreadable = pack_without_waiting(x.to("meta"), name, overflow)
    assert unreadable.unpack().shape == x.shape
    assert unreadable.nbytes == tightfit.pack(x, name, overflow=overflow).nbytes + x.numel() // 8
    assert pack_without_waiting(x, name, overflow).nbytes == unreadable.nbytes - x.numel() // 8


@pytest.mark.parametrize("may_wait", [False, True])
@pytest.mark.parametrize("overflow", ["saturate", "nonfinite"])
@pytest.mark.parametrize("name", NO_NAN_CODE)
def test_an_accelerators_mask_holds_the_nans_that_rounding_gives(name, overflow, may_wait):
    x = torch.randn(5, 67) * 4
    x[1, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -0.0])
    rounding = Rounder(x, Quantizer(name, "stochastic", overflow), torch.tensor(7))
    packed = rounding.packed(x.as_subclass(OffTheCpu), may_wait)
    assert_same_bits(packed.unpack(), rounding.values(x))


def test_pack_stores_no_empty_mask_on_an_accelerator():
    assert tightfit.pack(torch.randn(64).as_subclass(OffTheCpu), "e2m1").nbytes == 32


def test_infinity_needs_a_code():
    with pytest.raises(ValueError, match="no code for infinity"):
        tightfit.pack(torch.ones(1), "e4m3", overflow="infinity")
