"""The published recipes, against an oracle in plain torch and gfloat."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from bits import same_bits
from layer_cases import LAYERS
from oracle import rounded
from torch import nn
from twin import assert_exact, batch, checkpointer, held_after, mlp

import tightfit
from tightfit.precision.hadamard import hadamard_transform
from tightfit.precision.recipe import first_release_recipe

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def in_blocks(round_block, length, rows=1):
    """Rounds a matrix in blocks that run along its last axis."""

    def round_matrix(x):
        result = torch.empty_like(x)
        height = rows if rows > 1 else len(x)
        for row, column in itertools.product(
            range(0, len(x), height), range(0, x.shape[1], length)
        ):
            place = slice(row, row + height), slice(column, column + length)
            most = x[place].abs().amax((0, 1) if rows > 1 else 1, keepdim=True)
            result[place] = round_block(x[place], most.clamp(min=1e-30), x.abs().max())
        return result

    return round_matrix


def scaled(element, scale_of):
    def round_block(block, most, overall):
        scale = scale_of(most, overall)
        return rounded(block / scale, element) * scale

    return round_block


def nvfp4_scale(most, overall):
    outer = overall / (6 * 448)
    return rounded((most / 6 / outer).clamp(min=2**-9), "e4m3") * outer


MXFP8 = in_blocks(scaled("e4m3", lambda most, _: 2 ** (most.log2().floor() - 8)), 32)
MXFP4 = in_blocks(scaled("e2m1", lambda most, _: 2 ** (most.log2().floor() - 2)), 32)
MXFP4_FIT = in_blocks(scaled("e2m1", lambda most, _: 2 ** (most / 6).log2().ceil()), 32)
NVFP4, FP8 = scaled("e2m1", nvfp4_scale), scaled("e4m3", lambda most, _: most / 448)


def as_a_whole(element, largest):
    def round_tensor(x):
        scale = 2 ** (x.abs().max() / largest).log2().ceil()
        return rounded(x / scale, element) * scale

    return round_tensor


# How each rounds activations, weights and gradients.
ORACLES = {
    "mxfp8": (MXFP8, MXFP8, MXFP8),
    "mxfp4": (MXFP4, MXFP4, MXFP4_FIT),
    "nvfp4": (in_blocks(NVFP4, 16), in_blocks(NVFP4, 16, 16), in_blocks(NVFP4, 16)),
    "fp8_blocks": (in_blocks(FP8, 128), in_blocks(FP8, 128, 128), in_blocks(FP8, 128)),
    "fp8": (*[as_a_whole("e4m3", 448)] * 2, as_a_whole("e5m2", 57344)),
    "hfp8": (*[lambda x: rounded(x, "e4m3b11fnuz")] * 2, lambda x: rounded(x, "e5m2")),
}


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("tokens", [(4, 40), (35,)])
def test_a_linear_computes_the_recipes_three_products(name, tokens):
    layer, x = nn.Linear(150, 136), (torch.randn(*tokens, 150) * 20).requires_grad_()
    y = tightfit.emulate(layer, f"{name}_nearest")(x)
    y.backward(incoming := torch.randn(y.shape))

    activations, weights, gradients = ORACLES[name]
    rows, weight, gradient = (
        x.detach().flatten(0, -2),
        layer.weight.detach(),
        incoming.flatten(0, -2),
    )
    assert_close(y.flatten(0, -2), activations(rows) @ weights(weight).T + layer.bias)
    assert_close(x.grad.flatten(0, -2), gradients(gradient) @ weights(weight.T).T)
    if name == "nvfp4":
        mix = hadamard_transform(torch.eye(16), 16)
        groups = (F.pad(t, (0, 0, 0, -len(t) % 16)).split(16) for t in (rows, gradient))
        rows, gradient = (torch.cat([mix @ group for group in each]) for each in groups)
    assert_close(layer.weight.grad, gradients(gradient.T) @ activations(rows.T).T)


@pytest.mark.slow
def test_mxfp8_matches_torchaos_emulated_linear():
    from torchao.prototype.moe_training.mxfp8_linear import _to_mxfp8_then_scaled_mm
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.quantization.quantize_.common import KernelPreference

    layer, x = nn.Linear(96, 64, bias=False), (torch.randn(128, 96) * 20).requires_grad_()
    incoming = torch.randn(128, 64)
    theirs = _to_mxfp8_then_scaled_mm(
        x, layer.weight, KernelPreference.EMULATED, ScaleCalculationMode.FLOOR
    )
    ours = tightfit.emulate(layer, "mxfp8")(x)
    results = ([y, *torch.autograd.grad(y, (x, layer.weight), incoming)] for y in (ours, theirs))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def test_the_transform_is_a_hadamard_matrix_with_random_signs():
    matrix = hadamard_transform(torch.eye(16), 16)
    assert matrix.abs().eq(0.25).all()
    assert torch.equal(matrix @ matrix.T, torch.eye(16))
    assert len(matrix[0].unique()) == 2


def test_a_small_batch_of_images_is_not_padded_for_the_transform():
    def held(name):
        layer, x = tightfit.emulate(nn.Conv2d(8, 1, 3), name), torch.randn(2, 8, 32, 32)
        return held_after(lambda: layer(x))

    assert held("nvfp4") < 1.5 * held("nvfp4_g16")


def test_hfp8_reaches_30():
    layer = tightfit.emulate(nn.Linear(1, 1, bias=False), "hfp8")
    nn.init.ones_(layer.weight)
    assert layer(torch.tensor([100.0])).item() == 30


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "hfp8", "int8_truncate"])
def test_the_first_releases_recipes_reuse_the_forwards_codes(name):
    recipe, format = first_release_recipe(name), name.partition("_")[0]
    assert recipe.backward is None
    assert recipe.weights.format == recipe.activations.format == format.replace("hfp8", "e4m3")
    assert first_release_recipe(f"{name}_v1") == recipe
    with pytest.raises(ValueError, match="unknown format or recipe"):
        tightfit.Recipe.named(f"{name}_v1")


PRODUCTS = [name for name in LAYERS if "norm" not in name]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("hadamard", [None, 4])
def test_with_no_rounding_the_three_products_are_torchs_derivatives(name, hadamard):
    def derivatives(layer):
        y = layer(x)
        first = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return y, first, torch.autograd.grad(penalty, [x, *layer.parameters()])

    build, shape = LAYERS[name]
    layer, x = build().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    recipe = tightfit.Recipe(backward=tightfit.BackwardProducts(hadamard=hadamard))
    expected = derivatives(layer)
    torch.testing.assert_close(derivatives(tightfit.emulate(layer, recipe)), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolution_rounds_along_channels_and_along_the_batch(transposed):
    def q(tensor, axis):
        return tightfit.quantize(tensor.detach(), "int4_g4", axis=axis).requires_grad_()

    layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(6, 10, 3, bias=False)
    convolve, weight = F.conv_transpose2d if transposed else F.conv2d, layer.weight
    x = torch.randn(9, 6, 5, 5, requires_grad=True)
    y = tightfit.emulate(layer, "int4_g4")(x)
    y.backward(gradient := torch.randn(y.shape))
    assert_close(y, convolve(q(x, 1), q(weight, 1 - transposed)))
    expected = torch.autograd.grad(convolve(x, q(weight, int(transposed))), x, q(gradient, 1))
    assert_close(x.grad, expected[0])
    assert_close(
        weight.grad, torch.autograd.grad(convolve(q(x, 0), weight), weight, q(gradient, 0))[0]
    )


def test_each_operand_may_have_its_own_format():
    formats = ["e5m1", "e5m2", "e5m3", "e5m4"]
    operands = ["gradient_for_input", "weight", "gradient_for_weight", "input"]
    backward = dict(zip(operands, map(tightfit.Quantizer, formats), strict=True))
    recipe = tightfit.Recipe(backward=tightfit.BackwardProducts(**backward))
    layer, x, gradient = tightfit.emulate(nn.Linear(8, 5), recipe), batch(7, 8), torch.randn(7, 5)
    layer(x).backward(gradient)
    assert_close(x.grad, rounded(gradient, "e5m1") @ rounded(layer.weight, "e5m2"))
    assert_close(layer.weight.grad, rounded(gradient, "e5m3").T @ rounded(x, "e5m4"))
    assert_close(layer.bias.grad, gradient.sum(0))


@pytest.mark.parametrize(("name", "bits"), [("mxfp8", 8.25), ("nvfp4", 4.5), ("fp8_blocks", 8.25)])
@pytest.mark.parametrize("autocast", [False, True])
def test_layers_that_read_one_tensor_save_its_codes_once(name, bits, autocast):
    layers, x = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)), batch(2, 512, 64)
    tightfit.emulate(layers, name)

    def forward():
        with torch.autocast("cpu", enabled=autocast):
            doubled = x * 2
            return sum(layer(doubled).sum() for layer in layers)

    scales = x.numel() * (bits % 1) / 8
    assert held_after(forward) <= x.numel() * bits / 8 + scales + 1100
    forward().backward()
    assert layers[0].weight.grad.dtype is torch.float32


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8_stochastic"])
def test_savings_are_exact_under_the_recipes(name, reentrant):
    def step(run):
        recipe = dataclasses.replace(tightfit.Recipe.named(name), attention=True, residuals=True)
        model = tightfit.emulate(nn.TransformerEncoderLayer(8, 2, 16), recipe)
        run(model, x := batch(5, 4, 8)).square().sum().backward()
        assert tightfit.verify(model, lambda: model(x).square().sum())
        return model, x

    assert_exact(step, checkpointer(reentrant))
    if reentrant:
        assert_exact(step, lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=True))


def test_frozen_weights_and_inputs_without_gradients():
    model, x = tightfit.emulate(mlp(), "nvfp4_nearest"), batch()
    twin = copy.deepcopy(model).requires_grad_(False)
    model(x.detach()).sum().backward()
    twin(x).sum().backward()
    expected = torch.autograd.grad(model(x).sum(), [x, model[0].weight])
    assert all(map(same_bits, (x.grad, model[0].weight.grad), expected))


def test_bad_settings_are_explained():
    with pytest.raises(ValueError, match="power of two from 2 to 256"):
        tightfit.BackwardProducts(hadamard=12)
    delayed = tightfit.Quantizer("e4m3_scaled", history=4)
    with pytest.raises(ValueError, match="history cannot be used"):
        tightfit.Recipe(weights=delayed, backward=tightfit.BackwardProducts())


@pytest.mark.parametrize("name", ["bf8", "e4m3", "e2m1_stochastic", "mxfp4"])
def test_products_only_rounds_a_weights_gradient_only_if_that_role_was_chosen(name):
    def points(**changes):
        recipe = dataclasses.replace(tightfit.Recipe.named(name), products_only=True, **changes)
        layer = tightfit.emulate(nn.Linear(8, 8), recipe)
        with tightfit.diagnose(layer) as found:
            layer(torch.randn(4, 8)).sum().backward()
        return {row.point for row in found.rows}

    assert "weight gradient" not in points()
    assert points(weight_gradients=tightfit.Quantizer("bf8")) == points() | {"weight gradient"}
