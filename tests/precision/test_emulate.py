import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
import torchvision
from bits import same_bits
from hazards import HAZARDS
from oracle import assert_same_bits
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from twin import assert_exact, batch, checkpointer, held_after, mlp

import tightfit
from tightfit.precision.sites import recipe_of


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_as_torch(function, x):
    results = []
    for model in (Calls(function), tightfit.emulate(Calls(function), "bf8")):
        leaf = x.detach().requires_grad_()
        y = model(leaf.clone())
        torch.manual_seed(0)
        y.backward(torch.randn(y.shape, dtype=y.dtype))
        results.append((y.detach(), leaf.grad))
    for found, expected in zip(*results, strict=True):
        assert_same_bits(found, expected)


RELUS = {
    "module": nn.ReLU(),
    "module in place": nn.ReLU(inplace=True),
    "F.relu": F.relu,
    "F.relu in place": lambda x: F.relu(x, True),
    "F.relu_": F.relu_,
    "torch.relu": torch.relu,
    "method": lambda x: x.relu(),
    "method, result unused": lambda x: (x.relu_(), x)[1],
    "slice in place": lambda x: (x[:, :, ::2].relu_(), x)[1],
}


@pytest.mark.parametrize("name", RELUS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_relu_is_exact_and_saves_a_bit(name, memory_format):
    x = torch.randn(2, 4, 6, 5).to(memory_format=memory_format)
    x[0, 0, 0] = torch.tensor([0, -0.0, torch.nan, torch.inf, 1e-45])
    assert_as_torch(RELUS[name], x)
    model = tightfit.emulate(Calls(RELUS[name]), "bf8")
    assert held_after(lambda: model(x.requires_grad_() * 2).sum()) <= x.numel() / 8 + 12


POOLS = {
    "plain": (nn.MaxPool2d(2), (2, 3, 9, 8)),
    "overlapping": (nn.MaxPool2d(3, 2, 1), (2, 3, 9, 8)),
    "everything": (nn.MaxPool2d((3, 2), (1, 2), (1, 0), (2, 3), ceil_mode=True), (2, 3, 9, 8)),
    "wider than its input": (nn.MaxPool2d(5, 1, 2), (2, 3, 4, 2)),
    "unbatched, wide": (lambda x: F.max_pool2d(x, kernel_size=[3], stride=2), (3, 5, 400)),
    "with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], (2, 3, 9, 8)),
    "1d": (lambda x: torch.max_pool1d(x, 3, 2), (2, 3, 19)),
    "3d": (nn.MaxPool3d(2, 1, 1), (2, 3, 4, 5, 6)),
    "over 256 places": (nn.MaxPool2d(17, 1), (1, 2, 20, 20)),
}


@pytest.mark.parametrize("name", POOLS)
def test_max_pool_is_exact_and_saves_a_byte(name):
    pool, shape = POOLS[name]
    x = torch.randn(shape)
    assert_as_torch(pool, x)
    assert_as_torch(pool, x.round().movedim(1, -1).contiguous().movedim(-1, 1))  # with ties
    assert_as_torch(pool, torch.full(shape, -torch.inf))
    model, width = tightfit.emulate(Calls(pool), "bf8"), 4 if "256" in name else 1
    assert held_after(lambda: model(x.requires_grad_() * 2).sum()) <= width * pool(x).numel() + 12


def test_layers_that_read_one_tensor_share_its_codes():
    layers, x = nn.ModuleList(nn.Linear(64, 1) for _ in range(3)), batch(100, 64)
    tightfit.emulate(layers, "bf8")

    def forward():
        doubled = x * 2
        return sum(layer(doubled).sum() for layer in layers)

    assert held_after(forward) <= x.numel() + 12


def test_a_model_that_others_wrote_keeps_a_third_of_its_memory():
    model, x = torchvision.models.resnet18(num_classes=10), torch.randn(4, 3, 64, 64)
    plain, names = held_after(lambda: model(x).sum()), list(model.state_dict())
    tightfit.emulate(model, "bf8")
    assert held_after(lambda: model(x).sum()) < 0.3 * plain
    assert list(model.state_dict()) == names
    assert tightfit.verify(model, lambda: model(x).sum())


def test_copies_stay_emulated_and_undo_restores():
    model, x = mlp(), batch()
    plain = model(x)
    emulated = tightfit.emulate(model, "bf8")(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert not torch.equal(emulated, plain)
    assert same_bits(model.forward(x), emulated)
    assert same_bits(tightfit.undo(model)(x), plain)
    assert all(same_bits(each(x), emulated) for each in copies)


@pytest.mark.parametrize(
    "selector", ["last", "2", lambda module: getattr(module, "out_features", 0) == 3]
)
@pytest.mark.parametrize("other", [None, "e8m23"])
def test_a_part_may_have_another_recipe(selector, other):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), batch()
    tightfit.emulate(model, "bf8", {selector: other})
    assert same_bits(model[0](x), tightfit.quantize(model[0](x), "bf8"))
    assert same_bits(model(x), F.linear(model[:2](x), model[2].weight, model[2].bias))


def test_an_override_reaches_attentions_output_projection():
    layer, x = tightfit.emulate(nn.MultiheadAttention(8, 2), "bf8", {"out_proj": None}), batch()
    with tightfit.diagnose(layer) as found:
        layer(x, x, x)
    assert {row.layer for row in found.rows} == {"MultiheadAttention"}
    with pytest.raises(ValueError, match="did you mean out_proj"):
        tightfit.emulate(layer, "bf8", {"outproj": None})


@pytest.mark.slow
def test_resnet50_has_at_most_40_percent_of_its_step_peak():
    model, x = torchvision.models.resnet50(num_classes=10), torch.randn(16, 3, 96, 96)

    def peak():
        return tightfit.measure(lambda: model(x).sum().backward()).peak_bytes

    peak()
    plain = peak()
    tightfit.emulate(model, "bf8")
    assert peak() <= 0.4 * plain


@pytest.mark.filterwarnings("error:emulate")
@pytest.mark.parametrize("recipe", ["fp8", pytest.param("mxfp8", marks=pytest.mark.slow)])
def test_gpt2_trains(recipe):
    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=16, use_cache=False)
    model, tokens = (
        tightfit.emulate(GPT2LMHeadModel(config).train(), recipe),
        torch.arange(64).view(4, 16) % 16,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with tightfit.diagnose(model) as found:
        assert tightfit.verify(model, lambda: model(tokens, labels=tokens).loss)
    assert len({row.layer for row in found.rows if row.error > 0}) == 2 * 4 + 1
    for _ in range(30):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
    assert loss < 0.3
    assert model.lm_head.weight is model.transformer.wte.weight


def delayed(history):
    quantizer = tightfit.Quantizer("e4m3_scaled", history=history)
    return tightfit.Recipe(
        activations=quantizer, activation_gradients=quantizer, products_only=True
    )


def test_delayed_scaling_uses_the_maxima_of_earlier_steps():
    layer = tightfit.emulate(nn.Linear(1, 1, bias=False), delayed(2))
    nn.init.ones_(layer.weight)
    # 448 needs a scale of 1, under which 2^-11 vanishes; and 7 needs 1/64, which 448 overflows.
    inputs = [448, 2**-11, 2**-11, 2**-11, 7, 448, 448]
    found = [layer(torch.tensor([float(value)])).item() for value in inputs]
    assert found == [448, 0, 0, 2**-11, 448 * 2**-19, 7, 448]
    assert [layer.eval()(torch.ones(1) * 896).item() for _ in range(2)] == [448, 448]
    assert list(layer.state_dict()) == ["weight"]
    assert not list(tightfit.undo(layer).buffers())


def test_delayed_scaling_advances_once_under_a_checkpoint(reentrant):
    def step(run):
        model = tightfit.emulate(nn.TransformerEncoderLayer(8, 2, 16), delayed(3))
        for size in (1, 50, 0.1):
            (run(model, batch(5, 2, 8) * size).square().sum() * size).backward()
        return model

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.parametrize("history", [-1, 2**16 + 1, 99999999999, 1.5])
def test_a_history_has_a_limit(history):
    with pytest.raises(ValueError, match="from 0 to 65,536"):
        delayed(history)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("bf9", "did you mean bf8"),
        ("bf8_trunc", "did you mean bf8_truncate"),
        ("e9m2_up", "1 to 8 exponent bits"),
        ("out of range", "unknown format or recipe"),
    ],
)
def test_bad_recipes_are_explained(recipe, message):
    with pytest.raises(ValueError, match=message):
        tightfit.emulate(mlp(), recipe)


def test_a_changed_weight_is_an_error_as_in_torch():
    model = tightfit.emulate(mlp(), "bf8")
    y = model(batch())
    nn.init.zeros_(model[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_torchs_own_checkpoint_works_within(reentrant):
    def step(run):
        block = nn.Sequential(mlp(), nn.ReLU())
        model, x = Calls(lambda x: run(block, x)), batch()
        model.block = block
        tightfit.emulate(model, "bf8")(x).sum().backward()
        return model, x

    assert_exact(
        step, lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=reentrant)
    )


def test_torchs_checkpoint_around_bare_functions_is_exact_or_refused(reentrant):
    torchs, weight = torch.utils.checkpoint.checkpoint, batch(8, 8)

    def step(run):
        layer, x = nn.Linear(8, 8), batch()
        model = Calls(lambda x: run(lambda x: F.relu(layer(x)), x))
        model.layer = layer
        tightfit.emulate(model, "bf8")(x).sum().backward()
        return model, x

    assert_exact(step, lambda f, x: torchs(f, x, use_reentrant=reentrant))
    model = Calls(lambda x: torchs(lambda x: F.linear(x, weight), x, use_reentrant=reentrant))
    with pytest.raises(RuntimeError, match=r"Use tightfit\.checkpoint"):
        tightfit.emulate(model, "bf8")(batch())


def test_torchs_stand_in_for_zeros_is_a_gradient_like_any_other():
    model, x = tightfit.emulate(nn.Sequential(mlp(), nn.ReLU()), "bf8"), batch()
    model(x).sgn().sum().backward()
    assert x.grad.eq(0).all()


def test_an_output_changed_through_data_is_rounded_again():
    first, second = tightfit.emulate(nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), "bf8")
    middle = first(batch())
    middle.data.mul_(1.1)
    assert same_bits(second(middle), second(middle.clone()))


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_does_not_lose_the_rounding():
    model, x = tightfit.emulate(mlp(), "bf8"), batch()
    assert same_bits(torch.compile(model, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    "name", [name for name, case in HAZARDS.items() if not case.reentrant_error]
)
def test_checkpoints_are_exact_within_an_emulated_model(name, reentrant):
    hazard = HAZARDS[name]
    if reentrant and hazard.up_to_order:
        pytest.skip("rounding magnifies the other order of sums")

    # Its product is in a custom Function, which only a recipe that rounds nothing accepts.
    recipe = tightfit.Recipe() if name.startswith("attributes_of_saved") else "bf8"

    def step(run):
        def emulated(function, /, *args, **kwargs):
            return tightfit.emulate(Calls(lambda _: run(function, *args, **kwargs)), recipe)(None)

        return hazard.step(emulated)

    assert_exact(step, checkpointer(reentrant))


def test_a_product_with_a_weight_rounds_as_linear_does():
    class Head(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    head, linear, x = Head(8, 5, bias=False), nn.Linear(8, 5, bias=False), torch.randn(2, 3, 8)
    linear.weight = head.weight
    assert same_bits(tightfit.emulate(head, "bf8")(x), tightfit.emulate(linear, "bf8")(x))


@pytest.mark.parametrize("replaces", [False, True])
def test_a_layer_keeps_its_recipe_when_a_library_takes_its_forward_away(replaces):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(4, 8)
    attributes = [set(vars(part)) for part in model]
    expected = tightfit.emulate(model, "e2m1", {"2": "bf16"})(x)
    del model[1].forward, model[2].forward  # as `kernels` does at each `eval`
    if replaces:
        model[2].forward = types.MethodType(nn.Linear.forward, model[2])
    assert torch.equal(model(x), expected)
    assert recipe_of(model[2]) == tightfit.Recipe.named("bf16")

    del model[2].forward
    tightfit.undo(model)
    assert [set(vars(part)) for part in model] == attributes


@pytest.mark.parametrize("recipe", ["bf8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("width", [32, 1024])
def test_batched_gradients_are_refused_by_name(recipe, width):
    x = torch.randn(width, width, requires_grad=True)
    y = tightfit.emulate(nn.Linear(width, width), recipe)(x)
    with pytest.raises(RuntimeError, match="is_grads_batched"):
        torch.autograd.grad(y, x, torch.ones(2, width, width), is_grads_batched=True)
