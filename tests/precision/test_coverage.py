"""What `emulate` rounds is what the user asked for, and what it cannot round is refused."""

import contextlib
import copy
import dataclasses
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from bits import same_bits
from oracle import rounded
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from twin import batch, mlp

import tightfit
from tightfit.wrapping import wrapper_of

pytestmark = pytest.mark.filterwarnings("error:emulate")


class OwnFunction(torch.autograd.Function):
    @staticmethod
    def forward(_, x, weight):
        return x.mm(weight.t())


class Multiplying(nn.Linear):
    def __init__(self, product):
        super().__init__(8, 8, bias=False)
        self.product = product

    def forward(self, x):
        return self.product(x, self.weight)


@torch.library.custom_op("tightfit_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


def traced(x, weight):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.CompilationUnit("def f(x, w):\n    return x @ w\n").f(x, weight)


REFUSED = {
    "custom function": (OwnFunction.apply, "custom autograd Function"),
    "operator": (project, "multiplies by its weight in project"),
    "unknown product": (
        lambda x, w: torch.conv_tbc(x[None], w[None], torch.zeros(8)),
        "multiplies by its weight in conv_tbc",
    ),
    "script": (traced, "ran no product that emulate knows"),
    "numpy": (
        lambda x, w: torch.from_numpy(x.detach().numpy() @ w.detach().numpy()),
        "ran no product that emulate knows",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_product_that_cannot_be_rounded_is_refused_unless_it_is_left_out(name, frozen):
    product, cause = REFUSED[name]
    model = nn.Sequential(nn.Identity(), Multiplying(product)).requires_grad_(not frozen)
    x = batch()
    plain = model(x)
    with pytest.raises(ValueError, match=rf"1 \(Multiplying\): .*{cause}.*overrides={{'1': None}}"):
        tightfit.emulate(model, "bf8")(x)
    assert same_bits(tightfit.emulate(model, "bf8", {"1": None})(x), plain)


def test_a_weight_that_only_a_script_reads_is_found_in_the_graph():
    model = nn.Sequential(nn.Linear(8, 8), Calls(lambda x: traced(x, model[1].weight)))
    model[1].weight, model.unused = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))
    with pytest.raises(ValueError, match=r"1 \(Calls\): .*cannot see into"):
        tightfit.emulate(model, "fp8")(batch())
    tightfit.emulate(model, "fp8", {"1": None})(batch() @ model.unused)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(_, x, weight):
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())


@pytest.mark.parametrize("product", [traced, InNumpy.apply, REFUSED["numpy"][0]])
def test_a_frozen_weight_in_a_kernel_of_the_users_own_is_found(product):
    model = nn.Sequential(nn.Linear(8, 8), Calls(lambda x: product(x, model[1].weight)))
    model[1].weight, model.unused = (nn.Parameter(torch.randn(8, 8), False) for _ in range(2))
    with pytest.raises(ValueError, match=r"1 \(Calls\): .*cannot see into"):
        tightfit.emulate(model, "fp8")(batch())
    tightfit.emulate(model, "fp8", {"1": None})(batch())


def test_an_operand_that_cannot_be_rounded_is_named_even_within_an_operator():
    layer = tightfit.emulate(Multiplying(lambda x, w: x @ w), "bf8")
    with pytest.raises(ValueError, match=r"emulated Multiplying .*complex64.*overrides="):
        layer(torch.ones(2, 8, dtype=torch.complex64))


def test_a_model_that_was_pickled_before_all_weights_were_rounded_goes_on_as_it_began():
    model, x = nn.Sequential(nn.RMSNorm(8), nn.GRU(8, 8)), batch()
    plain = model(x)[0]
    assert not same_bits(pickle.loads(pickle.dumps(tightfit.emulate(model, "bf8")))(x)[0], plain)
    for module in model.modules():
        del wrapper_of(module, "emulate").rounds_every_weight
    with pytest.warns(match=r"1 \(GRU\)"):
        assert same_bits(pickle.loads(pickle.dumps(model))(x)[0], plain)


def test_a_parent_that_multiplies_by_its_childs_weight_is_seen():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 8)

        def forward(self, ids):
            return torch.einsum("bi,vi->bv", self.table(ids), self.table.weight)

    model = tightfit.emulate(Tied(), "hfp8")
    with tightfit.diagnose(model) as found:
        model(torch.arange(3))
    assert [row[:2] for row in found.rows] == [("table", "input"), ("table", "weight")]


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("home", [nn.utils, nn.utils.parametrizations], ids=["hook", "module"])
@pytest.mark.parametrize("name", ["spectral_norm", "weight_norm"])
def test_a_normalised_weight_is_rounded_once_it_is_made(home, name):
    layer, x = getattr(home, name)(nn.Linear(8, 8, bias=False)).eval(), batch()
    layer(x)
    expected = rounded(rounded(x, "bf8") @ rounded(layer.weight, "bf8").T, "bf8")
    assert same_bits(tightfit.emulate(nn.Sequential(layer), "bf8")(x), expected)


def test_diagnose_prints_what_was_not_rounded():
    layer = tightfit.emulate(nn.TransformerEncoderLayer(8, 2, 16), "mxfp8", {"linear2": None})
    with tightfit.diagnose(layer) as found:
        layer(batch(5, 2, 8)).sum().backward()
    assert found.unrounded == ["self_attn: attention's inner products", "linear2", "norm1", "norm2"]
    assert str(found).endswith("\n  ".join(["\nNot rounded:", *found.unrounded]))
    assert sum(row.layer == "linear1" for row in found.rows) == 6


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def with_options(name, **options):
    return dataclasses.replace(tightfit.Recipe.named(name), **options)


def test_attentions_products_round_along_the_axes_that_they_sum_over():
    def q(tensor, axis):
        return tightfit.quantize(tensor.detach(), "int4_g4", axis=axis)

    left, right, gradient = batch(2, 3, 6, 8), batch(2, 3, 8, 5), torch.randn(2, 3, 6, 5)
    y = tightfit.emulate(Calls(torch.matmul), with_options("int4_g4", attention=True))(left, right)
    y.backward(gradient)
    assert same_bits(y, q(left, -1) @ q(right, -2))
    assert same_bits(left.grad, q(gradient, -1) @ q(right, -1).mT)
    assert same_bits(right.grad, q(left, -2).mT @ q(gradient, -2))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(6, 6, dtype=torch.bool).tril(-1)},
        {"attn_mask": torch.arange(36.0).view(6, 6).sin()},
    ],
)
def test_fused_attention_is_taken_apart_faithfully(options):
    def step(module):
        y = module(*inputs, enable_gqa=True, **options)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    inputs = batch(2, 4, 6, 8), batch(2, 2, 6, 8), batch(2, 2, 6, 8)
    module = Calls(F.scaled_dot_product_attention)
    expected = step(module)
    found = step(tightfit.emulate(module, with_options("e8m23", attention=True)))
    torch.testing.assert_close(found, expected)
    found = step(tightfit.emulate(module, with_options("bf8", attention=True)))
    assert 0.01 < (found[0] - expected[0]).norm() / expected[0].norm() < 0.3


@pytest.mark.parametrize("add", [torch.add, lambda a, b: a + b, lambda a, b: (a * 1).add_(b)])
def test_a_residual_sum_is_rounded_on_request(add):
    a, b, gradient = batch(), batch(), batch()
    assert same_bits(tightfit.emulate(Calls(add), "bf8")(a, b), a + b)
    y = tightfit.emulate(Calls(add), with_options("bf8", residuals=True))(a, b)
    y.backward(gradient)
    assert same_bits(y, rounded(a + b, "bf8"))
    assert same_bits(b.grad, rounded(gradient, "bf8"))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_llama_has_only_what_the_recipe_leaves_out_unrounded(kernel):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, attn_implementation=kernel, **sizes)
    model, tokens = LlamaForCausalLM(config), torch.randint(64, (2, 16))
    with tightfit.diagnose(tightfit.emulate(model, with_options("bf8", attention=True))) as found:
        model(tokens)
    assert [name for name in found.unrounded if "rotary" not in name] == []
    tightfit.emulate(model, with_options("nvfp4", attention=True), {"last": None})
    with tightfit.diagnose(model) as found:
        model(tokens, labels=tokens).loss.backward()
    assert [name for name in found.unrounded if not re.search("norm|rotary", name)] == [
        "model.embed_tokens",
        "lm_head",
    ]


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("form", ["matmul", "baddbmm"])
def test_a_mask_is_no_residual_and_each_form_of_the_scores_is_rounded(attention, form):
    def attend(x, mask):
        zeros = torch.zeros(1)
        scores = x @ x.mT if form == "matmul" else zeros.baddbmm(batch1=x, batch2=x.mT, beta=0)
        return x + (scores / 8 + mask).softmax(-1) @ x

    def result(**options):
        return tightfit.emulate(Calls(attend), with_options("fp8", **options))(x, mask)

    x, mask = torch.randn(2, 8, 8), torch.full((2, 8, 8), -torch.inf).triu(1)
    without = result(attention=attention)
    expected = tightfit.quantize(without, "e4m3_scaled")
    assert same_bits(result(attention=attention, residuals=True), expected)


def test_an_einsum_of_two_activations_is_attentions():
    model, x = Calls(lambda x: torch.einsum("bid,bjd->bij", x, x)), torch.randn(2, 4, 4)
    with tightfit.diagnose(tightfit.emulate(model, "fp8")) as found:
        assert same_bits(model(x), x @ x.mT)
    assert found.unrounded == ["Calls: a product in einsum that reads no weight"]
    q = tightfit.quantize(x, "e4m3_scaled")
    assert same_bits(tightfit.emulate(model, with_options("fp8", attention=True))(x), q @ q.mT)


def test_positions_are_not_rounded_as_attention():
    model = tightfit.emulate(Calls(torch.matmul), with_options("mxfp4", attention=True))
    frequencies, positions = torch.rand(1, 8, 1), torch.arange(100.0).view(1, 1, -1)
    assert same_bits(model(frequencies, positions), frequencies @ positions)


@pytest.mark.parametrize("spared", ["last", "parts.0"])
def test_a_tied_head_has_the_recipe_of_its_weights_owner(spared):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8))

        def forward(self, tokens):
            return F.linear(self.parts(tokens), self.parts[0].weight)

    model, tokens = tightfit.emulate(Tied(), "mxfp4", {spared: None}), torch.arange(16)
    with tightfit.diagnose(model) as found:
        logits = model(tokens)
    assert {row.layer for row in found.rows} == {"parts.1"}
    assert same_bits(logits, F.linear(model.parts(tokens), model.parts[0].weight))


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem, self.middle = (nn.Linear(8, 8) for _ in range(3))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x, _=None):
        return self.head(F.dropout(self.norm(self.middle(self.stem(x)))))


@pytest.mark.parametrize("duplicate", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_first_and_last_go_by_the_order_of_running(duplicate):
    def steps(model):
        torch.manual_seed(1)
        return model(x), model(x), *model.buffers()

    model, x = Backwards(), batch()
    expected = steps(tightfit.emulate(copy.deepcopy(model), "bf8", {"stem": None, "head": "fp16"}))
    found = steps(duplicate(tightfit.emulate(model, "bf8", {"first": None, "last": "fp16"})))
    assert all(map(same_bits, found, expected))


@pytest.mark.parametrize(
    "run", [lambda model, x: model(x, contextlib.ExitStack()), tightfit.checkpoint]
)
def test_a_first_forward_that_cannot_be_repeated_is_an_error(run):
    model = tightfit.emulate(Backwards(), "bf8", {"last": None})
    with pytest.raises(RuntimeError, match=r"between head \(Linear\), middle"):
        run(model, batch())
    run(model, batch()).sum().backward()


def test_replacing_a_parts_own_recipe_gives_a_warning():
    model = tightfit.emulate(tightfit.emulate(mlp(), "bf8"), "fp16")
    tightfit.emulate(model[2], "e4m3")
    tightfit.emulate(copy.deepcopy(model), "bf8", {"2": "e4m3"})
    with pytest.warns(match="an earlier call gave to 2"):
        tightfit.emulate(model, "bf8")


@pytest.mark.parametrize("accumulator", [None, tightfit.Accumulator("e5m4", "stochastic")])
def test_evaluation_rounds_to_nearest_under_a_stochastic_recipe(accumulator):
    model, x = (
        tightfit.emulate(mlp(), with_options("bf8_stochastic", accumulator=accumulator)),
        batch(),
    )
    assert not same_bits(model(x), model(x))
    found, nearest = model.eval()(x), accumulator and tightfit.Accumulator("e5m4")
    assert same_bits(found, tightfit.emulate(model, with_options("bf8", accumulator=nearest))(x))


def test_one_element_written_through_data_is_rounded():
    first, second = tightfit.emulate(nn.ModuleList([nn.Linear(8, 512), nn.Linear(512, 8)]), "bf8")
    middle = first(batch(256, 8))
    middle.data[100, 77] = 1100
    assert same_bits(second(middle), second(middle.clone()))


@pytest.mark.parametrize("recipe", ["bf8", "mxfp8", "fp8"])
def test_a_large_weight_is_never_held_beside_its_gradient(recipe):
    model, x = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)), batch(4, 1024)

    def peak():
        model(x).sum().backward()
        return tightfit.measure(lambda: model(x).sum().backward()).peak_bytes

    plain = peak()
    tightfit.emulate(model, recipe)
    assert peak() < 1.1 * plain


@pytest.mark.slow
def test_the_last_layer_is_spared_with_its_adapters():
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["1"]), model)
    x = torch.randn(4, 8)
    expected = model[1](x)
    tightfit.emulate(model, "e2m1", {"last": None})
    model(x)
    assert torch.equal(model[1](x), expected)
