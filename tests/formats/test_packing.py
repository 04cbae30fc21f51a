import gfloat
import pytest
import torch
from oracle import NAMED, assert_same_bits, hard_cases, info
from twin import held_after

import tightfit
from tightfit.formats import operators, reference
from tightfit.formats.format import DTYPES, parse_format

FORMATS = [*NAMED, "e1m1", "e2m0", "e2m2", "e4m2", "e8m0", "e6m9", "e7m12", "e8m23"]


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
    x, format = hard_cases(name), parse_format(name)
    x = x[~x.isnan()]
    codes = operators.encode(x, name, "nearest", "saturate", None)
    values = gfloat.decode_ndarray(info(name), codes.long().numpy() & (2 ** info(name).k - 1))
    assert_same_bits(torch.from_numpy(values).float(), tightfit.quantize(x, name))
    assert torch.equal(reference.encode(x, format, "nearest", "saturate", 0), codes)
    assert_same_bits(reference.decode(codes, format, torch.float32), tightfit.quantize(x, name))


@pytest.mark.parametrize(("name", "bits"), [("e2m1", 4), ("e3m2", 6), ("bf8", 8), ("e6m5", 16)])
def test_a_packed_tensor_is_really_that_small(name, bits):
    x = torch.randn(8000)
    assert (
        tightfit.pack(x, name).nbytes == held_after(lambda: tightfit.pack(x, name)) == 1000 * bits
    )


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 70_001])
@pytest.mark.parametrize("width", range(1, 8))
def test_narrow_fields_match_the_reference(width, count):
    codes = torch.randint(2**width, (count,), dtype=torch.uint8)
    packed = operators.pack_bits(codes, width)
    assert torch.equal(packed, reference.pack_bits(codes, width))
    assert torch.equal(operators.unpack_bits(packed, width, count), codes)
    assert torch.equal(reference.unpack_bits(packed, width, count), codes)


@pytest.mark.parametrize("count", [3, 70_001])
@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_match_the_reference(dtype, count):
    x, gradient = torch.randn(count).relu().to(dtype), torch.randn(count).to(dtype)
    x[0] = torch.nan
    mask = operators.positive_mask(x)
    assert torch.equal(mask, reference.positive_mask(x))
    expected = torch.ops.aten.threshold_backward(gradient, x, 0)
    assert_same_bits(operators.apply_mask(gradient, mask), expected)
    assert_same_bits(reference.apply_mask(gradient, mask), expected)


def test_infinity_needs_a_code():
    with pytest.raises(ValueError, match="no code for infinity"):
        tightfit.pack(torch.ones(1), "e4m3", overflow="infinity")
