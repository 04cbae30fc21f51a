"""What matters only on an accelerator, shown with mocks: Triton failing, graphs, and costs."""

import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from oracle import assert_same_bits, rounded
from torch.utils._python_dispatch import TorchDispatchMode

import tightfit
from tightfit.core import devices
from tightfit.formats import operators
from tightfit.formats.kernels.cpu import backend as numba_kernels
from tightfit.formats.kernels.fallback import TritonOrReference
from tightfit.formats.quantize import round_in_place
from tightfit.formats.rounder import Quantizer

NO_COMPILER = RuntimeError("Failed to find C compiler")


@pytest.fixture
def on_cuda():
    """CPU tensors get the kernels that CUDA tensors do in a new process."""
    with mock.patch.object(operators, "_kernels", return_value=TritonOrReference()):
        yield


@pytest.fixture
def triton_run(on_cuda):
    triton = pytest.importorskip("triton")
    with mock.patch.object(triton.JITFunction, "run") as run:
        yield run


def test_a_triton_that_fails_gives_one_warning_and_is_not_tried_again(triton_run):
    triton_run.side_effect, x = NO_COMPILER, torch.randn(4, 64)
    with pytest.warns(RuntimeWarning, match="find C compiler.*slower.*scratch memory") as caught:
        found = tightfit.quantize(x, "bf8"), tightfit.pack(x, "e2m1").unpack()
    assert (len(caught), triton_run.call_count) == (1, 1)
    assert_same_bits(found[0], rounded(x, "bf8"))
    assert_same_bits(found[1], rounded(x, "e2m1"))


def test_a_later_kernel_may_be_the_first_to_fail(triton_run):
    triton_run.side_effect, x = [None, NO_COMPILER], torch.randn(9)
    tightfit.quantize(x, "bf8")
    with pytest.warns(RuntimeWarning, match="find C compiler"):
        found = round_in_place(x.clone(), Quantizer("e4m3"))
    assert_same_bits(found, rounded(x, "e4m3"))


def test_a_triton_that_cannot_be_imported_is_named(on_cuda):
    x = torch.randn(9)
    with mock.patch.dict(sys.modules, triton=None):
        sys.modules.pop("tightfit.formats.kernels.triton.backend", None)
        with pytest.warns(RuntimeWarning, match="ModuleNotFoundError.*triton"):
            found = tightfit.quantize(x, "bf8")
    assert_same_bits(found, rounded(x, "bf8"))


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=repr,
)
def test_a_lack_of_memory_is_raised_and_triton_is_kept(triton_run, error):
    triton_run.side_effect = [error, None]
    with warnings.catch_warnings(action="error"):
        with pytest.raises(type(error)):
            tightfit.quantize(torch.ones(9), "bf8")
        tightfit.quantize(torch.ones(9), "bf8")
    assert triton_run.call_count == 2


def test_a_kernel_that_may_have_run_is_not_run_again(triton_run):
    import triton

    triton_run.side_effect, x = KeyError("in a profiler's hook"), torch.full((9,), 1.1)
    with (
        mock.patch.object(triton.knobs.runtime.launch_exit_hook, "calls", [print]),
        pytest.raises(KeyError),
    ):
        round_in_place(x, Quantizer("bf8"))
    assert x.eq(1.1).all()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "int8", "e4m3_scaled"])
@pytest.mark.parametrize("axis", [0, 1])
def test_tritons_kernels_pack_with_no_float_scratch(triton_run, name, axis):
    triton_run.side_effect = lambda *_, **__: triton_run.reset_mock()  # or it keeps the tensors
    x = torch.randn(512, 512)
    peak = tightfit.measure(lambda: tightfit.pack(x, name, axis=axis)).peak_bytes
    assert x.nbytes / 4 <= peak < 0.55 * x.nbytes


@pytest.fixture
def capturing():
    accelerator = types.SimpleNamespace(is_current_stream_capturing=lambda: True)
    with mock.patch.object(devices, "accelerator_in_use", return_value=accelerator):
        yield


@pytest.mark.parametrize("function", [tightfit.quantize, tightfit.pack])
def test_stochastic_rounding_alone_is_refused_in_a_graph(capturing, function):
    function(torch.ones(64), "mxfp4")
    with pytest.raises(RuntimeError, match=r"cannot be captured.*repeat its noise"):
        function(torch.ones(64), "mxfp4", "stochastic")


def test_a_seed_that_compiled_code_drew_is_refused_in_a_graph(capturing):
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(operators, "_kernels", return_value=numba_kernels),
        pytest.raises(RuntimeError, match="cannot be captured"),
    ):
        torch.ops.tightfit.round(
            torch.ones(9), "e5m2", "stochastic", "saturate", torch.tensor(1), None, []
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("name", ["e5m2", "e4m3_scaled", "mxfp4"])
def test_stochastic_rounding_compiles(name):
    x, found = torch.randn(99, 64), []
    for function in (tightfit.quantize, torch.compile(tightfit.quantize, backend="aot_eager")):
        torch.manual_seed(0)
        found.append(function(x, name, "stochastic"))
    assert_same_bits(*found)


@pytest.mark.parametrize(
    ("name", "to_round", "to_unpack"), [("bf8", 1, 1), ("e4m3_scaled", 4, 2), ("mxfp8", 3, 2)]
)
def test_a_scale_costs_few_launches(name, to_round, to_unpack):
    class Counting(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            self.launches += not operator.is_view
            return operator(*args, **kwargs or {})

    x = torch.randn(99, 64)
    packed = tightfit.pack(x, name)
    with Counting() as rounding:
        tightfit.quantize(x, name)
    with Counting() as unpacking:
        packed.unpack()
    assert (rounding.launches, unpacking.launches) == (to_round, to_unpack)
