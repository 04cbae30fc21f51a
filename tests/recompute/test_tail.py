"""A saved output that the next region stores is not computed again."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from twin import Unseen, assert_exact, batch, checkpointer

import tightfit
from tightfit import CheckpointError

SHAPE = 8, 4, 32, 32  # larger than what a sample reads whole


class Residual(nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        self.body = nn.Sequential(*self.layers(), nn.ReLU(), *self.layers())
        self.shortcut = nn.Sequential(*self.layers()) if projects else nn.Identity()

    @staticmethod
    def layers():
        return nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


class CountingNorms(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.native_batch_norm.default
        return func(*args, **(kwargs or {}))


def through(run, blocks, x):
    for block in blocks:
        x = run(block, x)
    return x


@pytest.mark.parametrize(
    ("options", "norms"),
    [({}, 1 + 2 + 2), ({"early_stop": False}, 2 + 3 + 2), ({"reentrant": True}, 2 + 3 + 2)],
)
def test_replays_stop_before_the_last_norm_except_in_the_last_region(options, norms):
    blocks = [Residual(), Residual(projects=True), Residual()]
    loss = through(checkpointer(**options), blocks, batch(*SHAPE)).sum()
    with CountingNorms() as counted:
        loss.backward()
    assert counted.count == norms


@pytest.mark.parametrize("backward", ["once", "twice", "second order"])
def test_the_step_is_exact(backward):
    def step(run):
        blocks = nn.Sequential(Residual(), Residual(projects=True), nn.Tanh(), Residual())
        x = batch(*SHAPE)
        loss = through(run, blocks, x).square().mean()
        if backward == "twice":
            loss.backward(retain_graph=True)
        elif backward == "second order":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        return blocks, x

    assert_exact(step, checkpointer())


@pytest.mark.parametrize(
    "change",
    [lambda y: y.data.mul_(0.5), lambda y: y.detach().numpy().fill(0.5)],
    ids=["data", "numpy"],
)
def test_an_unchecked_write_between_the_regions_is_still_an_error(change):
    change(hidden := tightfit.checkpoint(Residual(), batch(*SHAPE)))
    with pytest.raises(CheckpointError, match=r"through \.data"):
        tightfit.checkpoint(Residual(), hidden).sum().backward()


def test_weights_may_be_stepped_as_their_gradients_arrive():
    @torch.no_grad()
    def descend(weight):
        weight -= 0.01 * weight.grad

    def step(run):
        layer = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
        for weight in layer.parameters():
            weight.register_post_accumulate_grad_hook(descend)
        x = torch.randn(32, 16, 64).transpose(0, 1)  # so that the bias is added by itself
        run(torch.sin, run(layer, x)).sum().backward()
        return layer

    assert_exact(step, checkpointer())


@pytest.mark.parametrize("has_relu", [False, True])
def test_running_statistics_may_be_large(has_relu):
    def step(run):
        layer = nn.Sequential(nn.BatchNorm1d(20_000), nn.ReLU() if has_relu else nn.Identity())
        run(torch.sin, run(layer, x := batch(4, 20_000))).sum().backward()
        return layer, x

    assert_exact(step, checkpointer())


@pytest.mark.parametrize("pruned", [3, 100, 201])
def test_a_scale_of_zero_does_not_hide_a_changed_weight(pruned):
    body = nn.Sequential(nn.Conv2d(256, 256, 1), nn.BatchNorm2d(256))
    nn.init.zeros_(body[1].weight)
    y = checkpointer(offload="host")(lambda x: (body(x) + x).relu(), torch.randn(2, 256, 8, 8))
    body[0].weight.data[pruned] = 0
    with pytest.raises(CheckpointError, match="other values"):
        y.square().sum().backward()


def _zero_layer():
    layer = nn.Linear(256, 256)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


SCALES = {
    "a scale of zero": lambda: nn.Parameter(torch.zeros(256)).mul,
    "a layer scale": lambda: nn.Parameter(torch.full((256,), 1e-6)).mul,
    "a layer of zeros": _zero_layer,
    "a gate": lambda: _zero_layer()(torch.ones(256)).mul,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.usefixtures("no_other_threads")
def test_nor_does_one_hide_a_single_element(scale):
    bumps, scaled = Unseen([0.0, 1e-3]), SCALES[scale]()

    def block(x):
        bump = torch.zeros(128, 256)
        bump[77, 201] = next(bumps)
        return (x + scaled(x + bump)).sin().sin()

    with pytest.raises(CheckpointError, match="other values"):
        tightfit.checkpoint(block, batch(128, 256) + 4).sum().backward()


def test_an_output_that_was_changed_in_place_is_computed_again():
    def step(run, scale):
        torch.manual_seed(0)
        x = batch(*SHAPE)
        run(torch.sin, scale(run(lambda x: x.cos().sigmoid(), x))).sum().backward()
        return x.grad

    expected = step(lambda function, x: function(x), lambda y: y * 2)
    assert torch.equal(step(tightfit.checkpoint, lambda y: y.mul_(2)), expected)


@pytest.mark.usefixtures("no_other_threads")
def test_one_element_that_differs_before_the_tail_is_still_an_error():
    bumps = Unseen([0.0, 1e-3])

    def block(x):
        y = x + torch.zeros(SHAPE).index_put_(
            tuple(torch.tensor([[5], [1], [7], [9]])), x.new_full((1,), next(bumps))
        )
        return y.sin().sigmoid()

    loss = through(tightfit.checkpoint, [block, torch.sin], batch(*SHAPE)).sum()
    with pytest.raises(CheckpointError, match="other values"):
        loss.backward()


@pytest.mark.parametrize("holder", ["offload", "an outer region", "a dropped region", "nothing"])
def test_a_tail_does_not_keep_its_result_in_memory(holder, tmp_path):
    memory = []

    def both(x, second):
        hidden = tightfit.checkpoint(first, x)
        memory.append(weakref.ref(hidden.untyped_storage()))
        return second(hidden)

    first, x = Residual(), batch(*SHAPE)
    if holder == "offload":
        y = both(x, lambda hidden: checkpointer(offload=tmp_path)(torch.sin, hidden))
    elif holder == "an outer region":
        y = tightfit.checkpoint(lambda x: both(x, lambda h: tightfit.checkpoint(torch.sin, h)), x)
    elif holder == "a dropped region":
        y = both(x, lambda h: tightfit.checkpoint(torch.sin, h).detach() + h)
    else:
        y = both(x, torch.sum)
    assert memory[0]() is None
    y.sum().backward()
