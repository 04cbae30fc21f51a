"""Tensors that are more than their values, bad shapes, and interrupts."""

import contextlib
import gc
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn
from torch.distributed.tensor import distribute_module, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import tightfit
from tightfit.core.torch_private.graph import innermost_saved_tensor_hooks
from tightfit.core.torch_private.modes import function_modes
from tightfit.storage.shared_codes import running_forward


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Holds no memory of its own, and passes each operator on to the tensor within."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        wrapper.wrapped = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.wrapped, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


KINDS = {"subclass": lambda x: x.as_subclass(Tagged), "wrapper": Wrapper}
ACCUMULATING = tightfit.Recipe(accumulator=tightfit.Accumulator("e6m9"))


def values_of(x):
    return getattr(x, "wrapped", x).detach().as_subclass(torch.Tensor)


def network():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 32), nn.LeakyReLU(0.1, True), nn.Linear(32, 3)),
    )


@pytest.mark.parametrize("recipe", ["bf8", "mxfp8", ACCUMULATING], ids=["bf8", "mxfp8", "sums"])
@pytest.mark.parametrize("place", ["input", "weight", "buffer"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_subclass_is_rounded_like_a_plain_tensor_and_keeps_its_class(kind, place, recipe):
    def step(convert, recipe):
        torch.manual_seed(0)
        model, x = network(), torch.randn(3, 2, 6, 6)
        if place == "input":
            x = convert(x)
        elif place == "weight":
            model[5].weight = nn.Parameter(convert(model[5].weight.detach()))
        else:
            model[1].running_mean = convert(model[1].running_mean)
        y = (tightfit.emulate(model, recipe) if recipe else model)(x.requires_grad_())
        y.square().sum().backward()
        tensors = y, x.grad, *(weight.grad for weight in model.parameters()), *model.buffers()
        return type(y), list(map(values_of, tensors))

    found_class, found = step(KINDS[kind], recipe)
    assert found_class is step(KINDS[kind], None)[0]
    assert_same_bits(found, step(torch.clone, recipe)[1])


@pytest.mark.parametrize("format", ["bf8", "mxfp4", "nvfp4", "e4m3_scaled"])
@pytest.mark.parametrize("kind", KINDS)
def test_quantize_and_pack_keep_a_subclass(kind, format):
    x = KINDS[kind](torch.randn(4, 64))
    for found in (tightfit.quantize(x, format), tightfit.pack(x, format).unpack()):
        assert type(found) is type(x)
        assert_same_bits(values_of(found), tightfit.quantize(values_of(x), format))


def test_a_subclasss_own_linear_gets_the_attributes_and_may_save_its_result():
    class Gated(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func is F.linear:
                result = (result * getattr(args[1], "gain", 1)).tanh()
                result.is_gated = True
            return result

    layer, x = nn.Linear(8, 8, bias=False), tightfit.quantize(torch.randn(4, 8), "bf8")
    weight = tightfit.quantize(layer.weight.detach(), "bf8").requires_grad_()
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Gated))
    layer.weight.gain = 3
    recipe = tightfit.Recipe(**dict.fromkeys(["weights", "activations"], tightfit.Quantizer("bf8")))
    found, expected = tightfit.emulate(layer, recipe)(x), (F.linear(x, weight) * 3).tanh()
    (found.sum() + expected.sum()).backward()
    assert found.is_gated
    assert_same_bits(values_of(found), tightfit.quantize(expected.detach(), "bf8"))
    assert_same_bits(values_of(layer.weight.grad), weight.grad)
    with pytest.raises(TypeError, match="accumulator would bypass Gated"):
        tightfit.emulate(layer, ACCUMULATING)(x)


def test_another_mode_sees_a_weights_attributes():
    class Reading(TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            if func is F.linear:
                self.found = args[1].note
            return func(*args, **kwargs or {})

    layer = tightfit.emulate(nn.Linear(2, 2), "bf8")
    layer.weight.note = "mine"
    with Reading() as mode:
        layer(torch.ones(2))
    assert mode.found == "mine"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("convert", "name"),
    [
        (torch.Tensor.to_sparse, "sparse_coo"),
        (torch.Tensor.to_sparse_csr, "sparse_csr"),
        (torch.Tensor.cfloat, "complex64"),
        (lambda x: torch.nested.as_nested_tensor([x, x[:1]]), "nested"),
        (lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=torch.jagged), "nested"),
    ],
)
def test_what_cannot_be_rounded_is_refused_by_name(convert, name):
    x, layer = convert(torch.ones(2, 2)), tightfit.emulate(nn.Linear(2, 2), "bf8")
    for function in (tightfit.quantize, tightfit.pack):
        with pytest.raises(TypeError, match=name):
            function(x, "bf8")
    with pytest.raises(TypeError, match=f"the input of an emulated Linear .*{name}"):
        layer(x)
    if name != "nested":
        layer.weight = nn.Parameter(x)
        with pytest.raises(TypeError, match=f"the weight of an emulated Linear .*{name}"):
            layer(torch.ones(2, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_layer_on_dtensors_is_refused_unless_it_is_left_out(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        model = distribute_module(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), mesh)
        x = distribute_tensor(torch.randn(9, 2), mesh)
        expected = model(x).to_local()
        with pytest.raises(TypeError, match="cannot be a DTensor"):
            tightfit.emulate(model, "bf8")(x)
        assert_same_bits(tightfit.emulate(model, "bf8", {"0": None})(x).to_local(), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("recipe", ["mxfp8", ACCUMULATING], ids=["blocks", "sums"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: nn.Conv2d(2, 2, 1), (2, 2)), *[(lambda: nn.Linear(2, 2), s) for s in ((), (4, 3))]],
)
def test_a_wrong_shape_gets_torchs_own_error(build, shape, recipe):
    messages = []
    for layer in (build(), tightfit.emulate(build(), recipe)):
        with pytest.raises(RuntimeError) as caught:
            layer(torch.ones(shape))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@contextlib.contextmanager
def interrupting(moment):
    """Python handles a signal as a function starts, and after a built-in one returns."""
    moments = iter(range(sys.maxsize))

    def profile(frame, event, _):
        is_a_moment = event in ("call", "c_return") and frame.f_code.co_name != "__del__"
        if is_a_moment and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield moments
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_step_after_an_interrupt_at_any_moment_is_right(stride):
    model = tightfit.emulate(nn.Sequential(nn.MaxPool1d(2), nn.Linear(4, 4), nn.ReLU()), "bf8")
    x, weight = torch.randn(2, 8, requires_grad=True), torch.randn(3, 8)

    def step():
        unrounded = F.linear(x, weight)
        return unrounded, torch.autograd.grad(model(x).sum() + unrounded.sin().sum(), x)

    expected = step()
    with interrupting(None) as moments:
        model(x)
    for moment in range(0, next(moments), stride):
        with contextlib.suppress(KeyboardInterrupt), interrupting(moment):
            model(x)
        gc.collect(0)
        assert_same_bits(step(), expected)
        assert (function_modes(), innermost_saved_tensor_hooks()) == ([], None)
        assert running_forward.codes is None
