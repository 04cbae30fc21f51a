"""The codes that fused kernels read and write, with and without the CPU's float16 conversions."""

import numpy as np
import pytest
import torch
from bits import assert_same_bits
from gfloat import decode_ndarray
from numba import types
from oracle import info

import tightfit
from tightfit.formats.kernels.cpu import lane_formats, lanes
from tightfit.formats.kernels.cpu.lanes import FLOAT, INT, LanesInMemory, register_code, run_code
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import address_of
from tightfit.formats.names import parse_format

GROUP = 16
FORMATS = ["fp16", "e5m6", "e5m2", "e4m3", "e4m3fnuz", "e5m2fnuz", "e3m4", "e2m1", "e2m3", "e4m11"]


def decoded_and_encoded(format, codes):
    def write(builder, addresses):
        source, values, again = (
            LanesInMemory(builder, address, kind, GROUP)
            for address, kind in zip(addresses, (INT, FLOAT, INT), strict=True)
        )
        values.store(decoded := lane_formats.decoded(source.load(), format))
        again.store(lane_formats.encoded(decoded, format))

    key = register_code(write, (format.name, lane_formats.converts_halves()))

    def loop(source, values, again, _, start, stop):
        for at in range(4 * start, 4 * stop, 4 * GROUP):
            run_code(
                key, (address_of(source) + at, address_of(values) + at, address_of(again) + at)
            )

    values, again = torch.empty(len(codes)), torch.empty_like(codes)
    compiled = compile_loop(loop, key, types.int32, types.float32, types.int32)
    launch(compiled, codes.data_ptr(), values.data_ptr(), again.data_ptr(), 0, len(codes))
    return values, again


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("converts", [False, True])
def test_each_code_has_gfloats_value_and_comes_back(name, converts, monkeypatch):
    converts &= lanes.converts_halves()
    monkeypatch.setattr(lane_formats, "converts_halves", lambda: converts)
    format = parse_format(name)
    codes = torch.arange(2**format.bits, dtype=torch.int32)
    values, again = decoded_and_encoded(format, codes)
    expected = decode_ndarray(info(name), codes.numpy().astype(np.int64))
    assert_same_bits(values, torch.from_numpy(expected).float())
    is_nan = values.isnan()
    assert torch.equal(again[~is_nan], codes[~is_nan])
    assert {code | format.sign_code for code in again[is_nan].tolist()} <= {
        (format.nan_code or 0) | format.sign_code
    }


def rounded_in_lanes(x, format, rounding, overflow):
    def write(builder, addresses):
        source, target = (LanesInMemory(builder, address, FLOAT, GROUP) for address in addresses)
        values = source.load()
        target.store(lane_formats.rounded(values, format, rounding, overflow, values.bits()))

    key = register_code(write, (format.name, rounding, overflow))

    def loop(source, target, _, __, start, stop):
        for at in range(4 * start, 4 * stop, 4 * GROUP):
            run_code(key, (address_of(source) + at, address_of(target) + at))

    out = torch.empty_like(x)
    compiled = compile_loop(loop, key, types.float32, types.float32, types.int32)
    launch(compiled, x.data_ptr(), out.data_ptr(), 0, 0, len(x))
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fp16", "bf16", "e4m3", "e4m3fnuz", "e2m1", "e7m1", "e7m22", "e5m23", "q1.6"]
)
@pytest.mark.parametrize("rounding", ["nearest", "truncate", "up"])
def test_lanes_round_each_binade_and_tie_as_the_general_kernels_do(name, rounding):
    format = parse_format(name)
    leading = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12  # of every float32
    x = torch.cat([leading + low for low in (0, 1, 2, 3, 4095)]).view(torch.float32)
    for overflow in ["saturate", "nonfinite"] if format.infinity_code else ["saturate"]:
        found = rounded_in_lanes(x, format, rounding, overflow)
        assert_same_bits(found, tightfit.quantize(x, name, rounding, overflow))
