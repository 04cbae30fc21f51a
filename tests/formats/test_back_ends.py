import os
import subprocess
import sys

import back_ends
import pytest

from tightfit.formats import reference

CASES = list(back_ends.each_rounding_and_dtype())
needs_triton = pytest.mark.skipif(
    sys.platform != "linux", reason="Triton comes with torch on Linux"
)


@pytest.mark.parametrize(("rounding", "dtype"), CASES, ids=str)
def test_the_reference_gives_numbas_bits(rounding, dtype):
    back_ends.assert_same_as_numba(reference, rounding, dtype)


def run_script(argument, **environment):
    command = [sys.executable, "-W", "ignore", back_ends.__file__, argument]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@needs_triton
def test_tritons_interpreter_gives_numbas_bits():
    assert run_script("interpret", TRITON_INTERPRET="1") == "interpreted\n"


@needs_triton
def test_triton_compiles_for_sm_90_with_exact_arithmetic(tmp_path):
    assert int(run_script("compile", TRITON_CACHE_DIR=str(tmp_path)).split()[1]) >= 20


@pytest.mark.gpu
@pytest.mark.parametrize(("rounding", "dtype"), CASES, ids=str)
def test_cuda_gives_numbas_bits(rounding, dtype):
    from tightfit.formats import gpu

    back_ends.assert_same_as_numba(gpu, rounding, dtype, "cuda")
    back_ends.assert_same_as_numba(reference, rounding, dtype, "cuda")
