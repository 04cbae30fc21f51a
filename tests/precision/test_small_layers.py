"""A small layer runs as one autograd Function, and must give the bits of the general way."""

from unittest import mock

import pytest
import torch
from bits import assert_same_bits
from torch import nn
from torch.overrides import TorchFunctionMode

import tightfit
from tightfit.precision import layer_calls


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
