import copy

import own_examples  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from hazards import finish
from oracle import assert_same_bits
from plans import peak_of, step_of
from steps import counts_of, resnet20, scratch_of, torchs_checkpoint
from torch import nn
from twin import Log, batch, held_after

import tightfit
from tightfit.core.torch_private.modes import TorchDispatchMode
from tightfit.core.torch_private.switches import KERNEL_SWITCHES
from tightfit.storage.saved import savings_off

RECIPES = [
    "bf8",
    "bf8_stochastic",
    "hfp8",
    "fp8",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int8",
    "q4.4",
    "bf16",
]


@pytest.mark.parametrize("format", ["e5m2", "e2m1", "bf16", "mxfp8", "mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_formats_give_the_cpus_bits(device, format, rounding):
    x = torch.randn(35, 70) * 10
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])

    def results(x):
        torch.manual_seed(0)
        return tightfit.quantize(x, format, rounding), tightfit.pack(x, format, rounding).unpack()

    for found, expected in zip(results(x.to(device)), results(x), strict=True):
        assert_same_bits(found.cpu(), expected)


@pytest.mark.parametrize("format", ["e5m2", "mxfp8", "mxfp4", "e4m3_scaled"])
def test_packing_takes_little_scratch(device, format):
    x = torch.randn(1024, 1024, device=device)
    assert scratch_of(lambda: tightfit.pack(x, format), device) < 0.5 * x.nbytes


@pytest.mark.parametrize("name", ["lsq", "quest", "fours"])
def test_a_quantiser_of_the_users_own_gives_the_cpus_gradients(device, name):
    def gradients(device):
        torch.manual_seed(0)
        layer, x = nn.Linear(32, 16).to(device), torch.randn(16, 32).to(device)
        tightfit.emulate(layer, name)(x).square().mean().backward()
        return [weight.grad.cpu() for weight in layer.parameters()]

    torch.testing.assert_close(gradients(device), gradients("cpu"), rtol=1e-3, atol=1e-4)


class Attention(nn.Module):
    """Three layers read one tensor, and the last reads one that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.query, self.key, self.value, self.out = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        x = self.norm(x)
        return self.out((self.query(x) + self.key(x) + self.value(x)).transpose(0, 1))


def mixed_model():
    convolutions = nn.Conv2d(3, 8, 3, padding_mode="reflect", padding=1), nn.BatchNorm2d(8)
    layers = *convolutions, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2), Attention()
    return nn.Sequential(*layers)


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_packing_is_exact_and_never_waits(device, recipe, autocast):
    model, x = tightfit.emulate(mixed_model(), recipe), batch(4, 3, 16, 16)
    model[5].key.requires_grad_(False)

    def forward():
        with torch.autocast(device.type, torch.bfloat16, autocast):
            return model(x).float().square().sum()

    assert str(tightfit.verify(model, forward)).startswith("exact")
    if device.type == "sim":
        assert not counts_of(step_of(forward)).waits


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", "q4.4"])
def test_a_nan_that_has_no_code_keeps_its_place(recipe):
    layer, x = tightfit.emulate(nn.Linear(64, 8), recipe), torch.randn(4, 64)
    x[1, 5] = torch.nan
    (gradient,) = torch.autograd.grad(layer(x), layer.weight, torch.ones(4, 8))
    assert gradient.isnan().any(0).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_it_holds_as_little_as_on_the_cpu(device, autocast, frozen):
    def held(device):
        with torch.device(device):
            model, x = tightfit.emulate(Attention(), "fp8"), batch(16, 32, 64)
            model.key.requires_grad_(not frozen)

            def forward():
                with torch.autocast(torch.device(device).type, torch.bfloat16, autocast):
                    return model(x).sum()

            forward()
            return held_after(forward)

    assert held(device) < held("cpu") + 64 * 64 * 2  # less than one weight's cast


@pytest.mark.usefixtures("by_default")
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate"])
def test_a_padded_input_is_held_as_codes(mode):
    layer = tightfit.emulate(nn.Conv2d(8, 8, 2, padding="same", padding_mode=mode), "bf8")
    x = batch(8, 8, 32, 32)
    assert tightfit.verify(layer, lambda: layer(x).square().sum())
    assert held_after(lambda: layer(x).sum()) < 0.6 * x.nbytes


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("write", ["in place", "data", "earlier alias", "between forwards"])
def test_layers_share_no_codes_of_a_tensor_that_changed(write):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            alias = x.data if write == "earlier alias" else None
            y = self.first(x)
            if write != "between forwards":
                (x if write == "in place" else x.data if alias is None else alias).mul_(2)
            return y + self.second(x)

    def gradients(model):
        x = torch.arange(32.0).view(4, 8)
        y = model(x)
        x.data.add_(8)
        return [weight.grad for weight in finish(y + model(x), model)[1].parameters()]

    model = tightfit.emulate(Pair(), "hfp8")
    with savings_off():
        expected = gradients(copy.deepcopy(model))
    assert all(map(torch.equal, gradients(model), expected))


@pytest.mark.simulated
def test_resnet_in_bf8_takes_no_more_memory_than_on_the_cpu(device):
    def peak(device):
        model, forward = resnet20(device, rows=32)
        tightfit.emulate(model, "bf8")
        return peak_of(forward)

    assert peak(device) < 1.02 * peak("cpu")


@pytest.mark.usefixtures("by_default")
def test_the_twin_stays_plain_on_the_devices_thread():
    model, x = tightfit.emulate(Attention(), "fp8"), batch(4, 8, 64)
    assert tightfit.verify(model, lambda: torchs_checkpoint(model, x).sum())


class NotingTF32(TorchDispatchMode):
    """Notes whether each product would have run in TF32."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("convolution", "convolution_backward", "mm", "addmm"):
            switch = KERNEL_SWITCHES["cuda conv" if "conv" in name else "cuda matmul"]
            self.seen.add((name, switch.get() == "tf32"))
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tf32_everywhere():
    torch.set_float32_matmul_precision("high")
    yield lambda: torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(
    ("recipe", "fits"),
    [("nvfp4", False), ("int8", False), ("fp8", True), ("e5m12", False), ("mxfp8", True)],
)
@pytest.mark.parametrize("run", [nn.Module.__call__, tightfit.checkpoint])
def test_tf32_is_off_where_it_would_round_again(recipe, fits, run, tf32_everywhere):
    model = tightfit.emulate(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 6)), recipe)
    with NotingTF32() as mode:
        run(model, batch(2, 4, 8)).sum().backward()
    assert mode.seen == {(n, fits) for n in ("convolution", "convolution_backward", "mm", "addmm")}
    assert tf32_everywhere()


@pytest.mark.usefixtures("by_default")
def test_a_replay_has_tf32_back_between_emulated_layers(tf32_everywhere, reentrant):
    model, seen = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)), Log()
    model[1].register_forward_hook(lambda *_: seen.append(tf32_everywhere()))
    tightfit.emulate(model, "nvfp4")
    tightfit.checkpoint(model, batch(4, 16), use_reentrant=reentrant).sum().backward()
    assert seen == [True, True]


@pytest.mark.usefixtures("by_default", "no_collector")
def test_tf32_is_back_after_a_backward_that_fails(tf32_everywhere):
    layer = tightfit.emulate(nn.Linear(8, 8), "nvfp4")
    y = layer(batch())
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    F.relu(batch()).sum().backward()  # autograd's thread lets go of the failed backward
    assert tf32_everywhere()


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("optimizer", [tightfit.SGD, tightfit.AdamW])
def test_the_optimisers_train(optimizer):
    layer, x = tightfit.emulate(nn.Linear(32, 1), "bf8"), torch.randn(64, 32)
    optimizer, losses = optimizer(layer.parameters(), lr=0.02, state_format="e5m6_g32"), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(step_of(lambda: F.mse_loss(layer(x), x[:, :1]))())
        optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
