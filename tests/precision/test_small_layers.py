"""A small layer runs as one autograd Function, and must give the bits of the general way."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from bits import assert_same_bits
from torch import nn
from torch.overrides import TorchFunctionMode

import tightfit
from tightfit.precision import layer_calls
from tightfit.precision.small import layers as small_layers


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 64), nn.Linear(32, 64, bias=False)
        self.scale, self.down = nn.Parameter(torch.randn(64)), nn.Linear(64, 32)

    def forward(self, x):
        hidden = self.scale * (self.gate(x).tanh_() * self.up(x))
        return self.down(hidden).transpose(0, 1)  # so that a gradient is not contiguous


def two_steps(recipe, tokens, is_second_order):
    torch.manual_seed(0)
    model = tightfit.emulate(Block(), recipe)
    x = torch.randn(2, tokens, 32, requires_grad=True)
    leaves = [x, *model.parameters()]
    for _ in range(2):
        output = model(x)
        loss = (output * torch.randn(output.shape)).square().mean()
        if is_second_order:
            gradients = torch.autograd.grad(loss, leaves, create_graph=True)
            loss = loss + sum(gradient.square().sum() for gradient in gradients)
        loss.backward()
    return output, [leaf.grad for leaf in leaves], torch.get_rng_state()


@pytest.mark.parametrize("recipe", ["bf8", "bf8_stochastic", "fp8", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("is_second_order", [False, True])
def test_it_gives_the_bits_of_the_general_way(recipe, tokens, is_second_order):
    with mock.patch.object(layer_calls, "run_rounded", side_effect=AssertionError("not small")):
        small = two_steps(recipe, tokens, is_second_order)
    with mock.patch.object(layer_calls, "plain_forms", return_value=None):
        assert_same_bits(small, two_steps(recipe, tokens, is_second_order))


def test_a_users_hooks_see_only_the_codes_and_the_weight():
    layer, seen = tightfit.emulate(nn.Linear(8, 4), "bf8"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x) or x, lambda x: x):
        layer(torch.randn(5, 8, requires_grad=True))
    assert [(x.dtype, x.numel()) for x in seen] == [(torch.float32, 32), (torch.uint8, 40)]


def test_a_users_mode_may_replace_the_function_and_its_derivative():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is nn.functional.linear else result

    layer, x = tightfit.emulate(nn.Linear(2, 8, bias=False), "bf8"), torch.ones(16, 2)
    with Doubling():
        output = layer(x)
    output.sum().backward()
    assert (layer.weight.grad == 32).all()


@pytest.mark.parametrize("recipe", ["bf8", "mxfp8"])
def test_a_weight_that_has_shrunk_since_the_forward_is_an_error(recipe):
    layer = tightfit.emulate(nn.Linear(32, 32), recipe)
    output = layer(torch.randn(4, 32, requires_grad=True))
    layer.weight.data = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="shapes"):
        output.backward(torch.ones(4, 32))


class Tiny(nn.Module):
    """All gradients are contiguous, so each layer runs as a tiny one in both directions."""

    def __init__(self, has_bias):
        super().__init__()
        self.first, self.second = nn.Linear(8, 24, has_bias), nn.Linear(24, 8, has_bias)
        self.scale = nn.Parameter(torch.randn(24))

    def forward(self, x):
        return self.second(self.scale * self.first(x).tanh())


def tiny_step(recipe, shape=(2, 5, 8), dtype=torch.float32, has_bias=True, call=nn.Module.__call__):
    generator = torch.Generator().manual_seed(0)
    model = tightfit.emulate(nn.Sequential(Tiny(has_bias), Tiny(has_bias)).to(dtype), recipe)
    x = torch.empty(shape, dtype=dtype, requires_grad=True)
    leaves = [x, *model.parameters()]
    for leaf in leaves:
        leaf.data.normal_(generator=generator)
    output = model[1](call(model[0], x))
    output.backward(torch.randn(shape, dtype=dtype, generator=generator))
    return output, [leaf.grad for leaf in leaves]


def general_step(*args, **kwargs):
    with mock.patch.object(layer_calls, "plain_forms", return_value=None):
        return tiny_step(*args, **kwargs)


@pytest.mark.parametrize("recipe", ["bf8", "e4m3"])
@pytest.mark.parametrize("shape", [(3, 8), (2, 20, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_tiny_layer_gives_the_bits_of_the_general_way(recipe, shape, dtype, has_bias):
    with mock.patch.object(small_layers, "_factors", side_effect=AssertionError("not tiny")):
        tiny = tiny_step(recipe, shape, dtype, has_bias)
    assert_same_bits(tiny, general_step(recipe, shape, dtype, has_bias))


def test_a_hook_may_run_another_tiny_layer_or_give_back_another_layout():
    other = tightfit.emulate(nn.Linear(8, 24), "bf8")

    def unpack(saved):
        with torch.enable_grad():
            other(torch.randn(2, 5, 8, requires_grad=True))
        return torch.stack([saved, saved], -1)[..., 0] if saved.dtype is torch.uint8 else saved

    def with_hooks(module, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
            return module(x)

    assert_same_bits(tiny_step("bf8", call=with_hooks), general_step("bf8"))


def test_threads_do_not_write_over_each_others_scratch():
    shapes = [(rows, 8) for rows in (40, 50, 40, 60)] * 5
    expected = [general_step("bf8", shape) for shape in shapes]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(partial(tiny_step, "bf8"), shapes)), expected)


def test_a_tiny_weight_whose_memory_was_freed_is_an_error():
    layer = tightfit.emulate(nn.Linear(8, 8), "bf8")
    output = layer(torch.randn(4, 8, requires_grad=True))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        output.backward(torch.ones(4, 8))
