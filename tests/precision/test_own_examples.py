"""The three quantisers in examples/, each against its paper's formulas in plain torch."""

import copy
import dataclasses

import own_examples  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn
from torch.testing import assert_close

import tightfit
from tightfit import BackwardProducts, Quantizer, Recipe

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def one_layer(recipe, dtype=torch.float64):
    """The layer, and its input and incoming gradient. Some elements are large enough to clip."""
    torch.manual_seed(0)
    layer = nn.Linear(64, 32, bias=False, dtype=dtype)
    layer.weight.data = torch.randn_like(layer.weight) ** 3
    x, incoming = torch.randn(48, 64, dtype=dtype) ** 3, torch.randn(48, 32, dtype=dtype)
    return tightfit.emulate(layer, recipe), x.requires_grad_(), incoming


@pytest.mark.parametrize("backward", [None, BackwardProducts()])
def test_lsq(backward):
    layer, x, incoming = one_layer(dataclasses.replace(Recipe.named("lsq"), backward=backward))
    layer.double()
    (y := layer(x)).backward(incoming)

    def rounded(tensor):
        """Equations 1 to 3 of the paper: the value, and its derivatives by itself and its step."""
        step = 2 * tensor.detach().abs().mean() / 7**0.5
        steps = tensor.detach() / step
        codes, inside = steps.clamp(-8, 7).round(), (steps > -8) & (steps < 7)
        assert not inside.all()
        return codes * step, inside, (codes - steps * inside) / (7 * tensor.numel()) ** 0.5

    (x_value, *of_x), (weight_value, *of_weight) = rounded(x), rounded(layer.weight)
    assert_close(y, x_value @ weight_value.T, rtol=1e-5, atol=1e-5)
    quantizers = layer.tightfit_quantizers
    for tensor, quantizer, gradient, (inside, by_step) in [
        (x, quantizers.lsq_input, incoming @ weight_value, of_x),
        (layer.weight, quantizers.lsq_weight, incoming.T @ x_value, of_weight),
    ]:
        assert_close(tensor.grad, gradient * inside, rtol=1e-5, atol=1e-5)
        assert_close(quantizer.learned.grad[0], (gradient * by_step).sum(), rtol=1e-5, atol=1e-5)


def test_quest():
    own = Quantizer("quest")
    layer, x, incoming = one_layer(Recipe(weights=own, activations=own, products_only=True))
    (y := layer(x)).backward(incoming)

    signs = [[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    hadamard, levels = (
        torch.tensor(signs).double() / 8,
        0.3352 * (torch.arange(16.0) - 7.5).double(),
    )

    def rounded(tensor):
        mixed = tensor.detach() @ hadamard
        size = mixed.norm(dim=1, keepdim=True) / 8
        distance, place = ((mixed / size)[..., None] - levels).abs().min(-1)
        is_trusted = distance <= 0.3352 / 2
        assert not is_trusted.all()
        return levels[place] * size, is_trusted

    # The paper multiplies in the transformed basis, which is orthonormal.
    (x_value, x_trust), (weight_value, weight_trust) = rounded(x), rounded(layer.weight)
    expected = [
        x_value @ weight_value.T,
        (incoming @ weight_value * x_trust) @ hadamard,
        (incoming.T @ x_value * weight_trust) @ hadamard,
    ]
    assert_close([y, x.grad, layer.weight.grad], expected, rtol=1e-5, atol=1e-4)


def in_four_or_six(x, rows=1):
    """In blocks of `rows` by 16, with torch's own E4M3."""
    blocks = x.detach().unflatten(1, (-1, 16)).unflatten(0, (-1, rows))
    largest, unit = blocks.abs().amax((1, 3), keepdim=True), x.detach().abs().max() / (3 * 448)

    def scaled_to(top):
        scales = (largest / top / unit).to(torch.float8_e4m3fn).float() * unit
        nearest = E2M1[((blocks / scales).abs()[..., None] - E2M1).abs().argmin(-1)]
        rounded = nearest * blocks.sign() * scales
        return rounded, (rounded - blocks).square().sum((1, 3), keepdim=True)

    (four, error_of_four), (six, error_of_six) = scaled_to(4), scaled_to(6)
    return torch.where(error_of_four < error_of_six, four, six).reshape(x.shape)


def test_four_over_six_in_all_six_operands():
    recipe = Recipe.named("fours_nearest")
    recipe = dataclasses.replace(recipe, backward=BackwardProducts())  # with no Hadamard transform
    layer, x, incoming = one_layer(recipe, torch.float32)
    (y := layer(x)).backward(incoming)
    weight = in_four_or_six(layer.weight, rows=16)
    expected = [
        F.linear(in_four_or_six(x), weight),
        in_four_or_six(incoming) @ weight,
        in_four_or_six(incoming.T) @ in_four_or_six(x.T).T,
    ]
    assert_close([y, x.grad, layer.weight.grad], expected, rtol=1e-4, atol=1e-3)
    assert not torch.allclose(in_four_or_six(x), tightfit.quantize(x, "nvfp4"), atol=0.01)


@pytest.mark.slow
def test_four_over_six_has_the_recipe_the_bytes_and_the_step_peak_of_nvfp4():
    assert repr(Recipe.named("fours")) == repr(Recipe.named("nvfp4")).replace("nvfp4", "fours")
    x = torch.randn(1024, 128)
    assert tightfit.pack(x, "fours").nbytes == tightfit.pack(x, "nvfp4").nbytes
    assert_same_bits(tightfit.pack(x, "fours").unpack(), tightfit.quantize(x, "fours"))

    def step_peak(recipe):
        model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(32)])
        model = tightfit.emulate(model, recipe) if recipe else model
        model(x).sum().backward()
        return tightfit.measure(lambda: model(x).sum().backward()).peak_bytes

    with_one_copy = step_peak("nvfp4") + 1.5 * x.nbytes  # which the rule gets
    assert step_peak("fours") < with_one_copy < step_peak(None) / 3


@pytest.mark.parametrize("name", ["lsq", "quest", "fours"])
def test_training_goes_on_bit_for_bit_from_state_dicts(name):
    def begin():
        model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
        tightfit.emulate(model, name)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            optimizer.zero_grad()
            model(torch.randn(16, 32)).square().mean().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    unbroken, resumed = begin(), begin()
    for part, state in zip(resumed, copy.deepcopy(train(*unbroken, range(2))), strict=True):
        part.load_state_dict(state)
    assert_same_bits(train(*resumed, range(2, 4))[0], train(*unbroken, range(2, 4))[0])
