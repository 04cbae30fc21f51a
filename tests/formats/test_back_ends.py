import os
import subprocess
import sys
from unittest import mock

import back_ends
import pytest
import torch
from oracle import assert_same_bits

import tightfit
from tightfit.formats import operators
from tightfit.formats.format import DTYPES
from tightfit.formats.kernels import reference

CASES = list(back_ends.each_rounding_and_dtype())
QUICK_CASES = [("nearest", torch.float32), ("stochastic", torch.float32)]
needs_triton = pytest.mark.skipif(
    sys.platform != "linux", reason="Triton comes with torch on Linux"
)


@pytest.mark.parametrize(
    ("rounding", "dtype"),
    [pytest.param(*case, marks=() if case in QUICK_CASES else pytest.mark.slow) for case in CASES],
    ids=str,
)
def test_the_reference_gives_numbas_bits(rounding, dtype):
    back_ends.assert_same_as_numba(reference, rounding, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_reference_gives_numbas_maxima_and_scales(dtype):
    back_ends.assert_same_maxima_and_scales(reference, dtype)


def test_a_block_longer_than_its_row_takes_no_scratch_for_the_rest():
    x = torch.randn(50, 40)
    expected = tightfit.quantize(x, "int4_g40")
    assert_same_bits(tightfit.quantize(x, "int4_g2147483647"), expected)
    with mock.patch.object(operators, "_kernels", return_value=reference):
        assert tightfit.measure(lambda: tightfit.quantize(x, "int4_g99999")).peak_bytes < 10**6
        assert_same_bits(tightfit.quantize(x, "int4_g2147483647"), expected)


def run_script(argument, **environment):
    command = [sys.executable, "-W", "ignore", back_ends.__file__, argument]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@needs_triton
def test_tritons_interpreter_gives_numbas_bits():
    assert run_script("interpret", TRITON_INTERPRET="1") == "interpreted\n"


@pytest.mark.slow
@needs_triton
def test_triton_compiles_for_sm_90_with_exact_arithmetic_and_vector_loads(tmp_path):
    assert int(run_script("compile", TRITON_CACHE_DIR=str(tmp_path)).split()[1]) >= 20


@pytest.mark.gpu
@pytest.mark.parametrize(("rounding", "dtype"), CASES, ids=str)
def test_cuda_gives_numbas_bits(rounding, dtype):
    from tightfit.formats.kernels.triton import backend

    back_ends.assert_same_as_numba(backend, rounding, dtype, "cuda")
    back_ends.assert_same_as_numba(reference, rounding, dtype, "cuda")


@pytest.mark.gpu
def test_cuda_gives_numbas_checksums():
    back_ends.assert_same_checksums_as_numba("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cuda_gives_numbas_maxima_and_scales(dtype):
    from tightfit.formats.kernels.triton import backend

    back_ends.assert_same_maxima_and_scales(backend, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf8", "e4m3_scaled", "mxfp4", "nvfp4", "int8"])
@pytest.mark.parametrize("axis", [1, -1])
def test_cudas_vector_loads_give_numbas_bits(name, axis):
    """The other cases have odd sizes, for which Triton compiles other kernels."""
    x = torch.randn(8, 64, 4, 64) * torch.rand(8, 64, 4, 64) ** 8
    expected = tightfit.quantize(x, name, axis=axis)
    assert_same_bits(tightfit.quantize(x.cuda(), name, axis=axis).cpu(), expected)
    assert_same_bits(tightfit.pack(x.cuda(), name, axis=axis).unpack().cpu(), expected)
