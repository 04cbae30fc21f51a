"""However a layer applies its weight, `emulate` rounds it as it would round a Linear."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from bits import assert_same_bits, same_bits
from oracle import rounded
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

import tightfit
from tightfit.core.nested import tensors_in

pytestmark = pytest.mark.filterwarnings("error:emulate")
PRODUCTS = dataclasses.replace(tightfit.Recipe.named("bf8"), products_only=True)


def q(tensor):
    return rounded(tensor, "bf8")


class Layer(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], gradient)]


def experts(x, w):
    return F.grouped_mm(x, w.mT, offs=torch.tensor([3, 3, 8], dtype=torch.int32))


# A function that is linear in both arguments, the input's shape, and the weight's.
FORMS = {
    "mm": (lambda x, w: torch.mm(x, mat2=w.t()), (4, 8), (5, 8)),
    "linalg": (lambda x, w: torch.linalg.matmul(x, w.mT), (2, 4, 8), (5, 8)),
    "weight first": (lambda x, w: w @ x, (2, 8, 4), (5, 8)),
    "vector": (lambda x, w: x @ w, (2, 4, 8), (8,)),
    "mv": (lambda x, w: w.mv(x), (8,), (5, 8)),
    "dot": (torch.dot, (8,), (8,)),
    "inner": (torch.inner, (4, 8), (2, 5, 8)),
    "vecdot": (torch.linalg.vecdot, (4, 3, 8), (3, 8)),
    "tensordot": (lambda x, w: torch.tensordot(x, w, ([2, 1], [0, 2])), (4, 3, 8), (8, 5, 3)),
    "multi_dot": (lambda x, w: torch.linalg.multi_dot([x, w]), (4, 8), (8, 5)),
    "operator": (torch.ops.aten.mm.default, (4, 8), (8, 5)),
    "einsum": (lambda x, w: torch.einsum("bi,oi->ob", x, w), (4, 8), (5, 8)),
    "implicit": (lambda x, w: torch.einsum("oi,...i", w, x), (2, 4, 8), (5, 8)),
    "heads": (lambda x, w: torch.einsum("bhd,hdk->bkh", [x, w]), (4, 3, 8), (3, 8, 5)),
    "two sums": (lambda x, w: torch.einsum("bhd,dhk->bk", x, w), (4, 3, 8), (8, 3, 5)),
    "sublists": (lambda x, w: torch.einsum(x, [0, 1], w, [2, 1]), (4, 8), (5, 8)),
    "bmm": (torch.bmm, (3, 4, 8), (3, 8, 5)),
    "broadcast": (torch.matmul, (2, 1, 4, 8), (3, 8, 5)),
    "expanded": (lambda x, w: x.bmm(w.expand(3, -1, -1)), (3, 4, 8), (8, 5)),
    "picked": (lambda x, w: x @ w[(x[:, 0, 0] > 0).long()], (3, 4, 8), (2, 8, 5)),
    "grouped": (experts, (8, 8), (3, 4, 8)),
    "addbmm": (lambda x, w: torch.addbmm(torch.zeros(1), x, w, alpha=2), (3, 4, 8), (3, 8, 5)),
    "in place": (lambda x, w: torch.zeros(4, 5).addmm_(x, w), (4, 8), (8, 5)),
    "scaled": (lambda x, w: x @ (w * 2).T, (4, 8), (5, 8)),
    "masked": (lambda x, w: x @ (w * torch.ones(5, 8).tril()).T, (4, 8), (5, 8)),
    "modulated": (lambda x, w: x @ (w * (x[:, :1] < 99)), (3, 4, 8), (8, 8)),
    "joined": (lambda x, w: x @ torch.cat([w, w]).double().type_as(x).T, (4, 8), (5, 8)),
    "summed": (lambda x, w: (x[:, None] * w).sum(-1), (4, 8), (5, 8)),
    "mean": (lambda x, w: (w * x).mean(dim=-1, keepdim=True), (4, 8), (8,)),
    "learned query": (lambda x, w: w @ x.mT, (3, 4, 8), (1, 2, 8)),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_product_rounds_its_operands_and_its_gradient(name):
    function, input_shape, shape = FORMS[name]
    layer, x = Layer(function, *shape), torch.randn(input_shape)
    operands = q(x).requires_grad_(), q(layer.weight).detach().requires_grad_()
    y = function(*operands)
    gradient = q(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))
    expected = [y, *torch.autograd.grad(y, operands, gradient)]
    torch.testing.assert_close(step(tightfit.emulate(layer, PRODUCTS), x), expected)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), y)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_torchs_own_when_it_is_left_out(name):
    function, input_shape, shape = FORMS[name]
    model, x = nn.Sequential(Layer(function, *shape)), torch.randn(input_shape)
    expected = step(model, x)
    assert_same_bits(step(tightfit.emulate(model, "bf8", {"0": None}), x), expected)


@pytest.mark.parametrize("recipe", ["bf8", "mxfp8", "fp8_blocks"])
def test_grouped_experts_equal_one_linear_for_each(recipe):
    def one_by_one(x, w):
        return torch.cat([F.linear(x[:3], w[0]), F.linear(x[3:], w[2])])

    layer, x = tightfit.emulate(Layer(experts, 3, 4, 8), recipe), torch.randn(8, 8)
    found, layer.function = step(layer, x), one_by_one
    torch.testing.assert_close(found, step(layer, x), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_within_the_forward_is_rounded():
    function, x = FORMS["einsum"][0], torch.randn(4, 8)
    layer = Layer(torch.compile(function, backend="eager"), 5, 8)
    layer(x)
    tightfit.emulate(layer, PRODUCTS)
    for _ in range(2):
        torch.testing.assert_close(layer(x), function(q(x), q(layer.weight)))


def test_experts_make_one_entry_in_a_delayed_scales_history():
    recipe = tightfit.Recipe(activations=tightfit.Quantizer("e4m3_scaled", history=2))
    layer = Layer(experts, 3, 4, 8)
    tightfit.emulate(layer, dataclasses.replace(recipe, products_only=True))
    x = torch.cat([torch.full((3, 8), 64.0), torch.ones(5, 8)])
    layer(x)
    layer(x)
    torch.testing.assert_close(layer(x), experts(x, layer.weight))  # nothing has saturated


def test_bilinear_rounds_the_outer_product_of_its_inputs():
    layer, a, b = nn.Bilinear(3, 4, 5), torch.randn(6, 3), torch.randn(6, 4)
    expected = q(a[:, :, None] * b[:, None]).flatten(1) @ q(layer.weight).flatten(1).T + layer.bias
    torch.testing.assert_close(tightfit.emulate(layer, PRODUCTS)(a, b), expected)


@pytest.mark.parametrize(
    "apply",
    [
        lambda x, make: (x, make(torch.ones(4)).view(8, 8)),
        lambda x, make: (x, make(torch.ones(8, 4))[:, :8]),
        lambda x, make: (x, make(x.mean((0, 1))[:4]).tanh().view(8, 8)),
        lambda x, make: (x, make(x[:, 0, :4]).view(3, 8, 8)),
    ],
    ids=["constant", "by rows", "from the input", "for each sample"],
)
def test_a_generated_weight_is_rounded(apply):
    class Hyper(nn.Module):
        def __init__(self):
            super().__init__()
            self.make = nn.Linear(4, 64)

        def forward(self, x):
            x, weight = apply(x, self.make)
            return x @ weight, weight

    x = torch.randn(3, 5, 8)
    y, weight = tightfit.emulate(Hyper(), PRODUCTS)(x)
    torch.testing.assert_close(y, q(x) @ q(weight))


@pytest.mark.parametrize("held", ["buffer", "attribute", "argument"])
def test_a_matrix_that_is_no_parameter_is_rounded(held):
    class Fixed(nn.Module):
        def forward(self, x, matrix=None):
            return x @ (self.matrix if matrix is None else matrix)

    layer, x, matrix = Fixed(), torch.randn(2, 4, 8), torch.randn(8, 5)
    if held == "buffer":
        layer.register_buffer("matrix", matrix)
    else:
        layer.matrix = matrix
    y = tightfit.emulate(layer, PRODUCTS)(x, matrix if held == "argument" else None)
    torch.testing.assert_close(y, q(x) @ q(matrix))


def test_a_sparse_adjacency_is_no_weight():
    adjacency, x = torch.rand(4, 4).tril().to_sparse(), torch.randn(4, 8)
    layer = tightfit.emulate(Layer(lambda x, w: adjacency @ (x @ w), 8, 5), PRODUCTS)
    torch.testing.assert_close(layer(x), adjacency @ (q(x) @ q(layer.weight)))


@pytest.mark.parametrize("shape", [(6, 8), (2, 6, 8), (2, 1, 8)], ids=str)
def test_attentions_keys_are_not_taken_for_a_generated_weight(shape):
    class Scores(nn.Linear):
        def forward(self, x):
            queries, keys = super().forward(x).chunk(2, -1)
            return (queries / 2) @ keys.mT, queries, keys

    scores, queries, keys = tightfit.emulate(Scores(8, 16), PRODUCTS)(torch.randn(shape))
    assert same_bits(scores, (queries / 2) @ keys.mT)


def test_a_learned_query_is_rounded_in_fused_attention_too():
    layer = Layer(lambda x, w: F.scaled_dot_product_attention(w, x, x), 2, 3, 8)
    x = torch.randn(2, 5, 8)
    expected = (q(layer.weight) @ q(x).mT * 8**-0.5).softmax(-1) @ x
    torch.testing.assert_close(tightfit.emulate(layer, PRODUCTS)(x), expected)


RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(4, 6, 2, proj_size=3),
    "projected, no bias": lambda: nn.LSTM(4, 6, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(4, 6, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(4, 6, bias=False),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu"),
}
CELLS = {name: getattr(nn, name) for name in ("LSTMCell", "GRUCell", "RNNCell")}


def results_of(layer, x):
    outputs = [each for each in tensors_in(layer(x)) if each.is_floating_point()]
    loss = sum((each * each.detach().cos()).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(loss, list(layer.parameters()))]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", [*RECURRENT, *CELLS])
@pytest.mark.parametrize("form", ["batch", "one", "packed"])
def test_a_recurrent_layer_is_taken_apart_faithfully_and_every_weight_is_rounded(name, form):
    layer, x = RECURRENT[name]() if name in RECURRENT else CELLS[name](4, 6), torch.randn(5, 3, 4)
    x = x[0] if name in CELLS else x
    if form == "packed" and name in RECURRENT:
        x = pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
    x = x[0] if form == "one" else x
    twin = copy.deepcopy(layer)
    for weight in twin.parameters():
        weight.detach().copy_(q(weight))
    tightfit.emulate(layer, tightfit.Recipe(weights=tightfit.Quantizer("bf8")))
    torch.testing.assert_close(results_of(layer, x), results_of(twin, x))


def test_a_recurrent_layer_rounds_its_hidden_state_where_a_product_reads_it():
    layer, x, hidden = nn.RNN(4, 6, bias=False), torch.randn(5, 3, 4), torch.zeros(3, 6)
    for token in x:
        hidden = (q(token) @ q(layer.weight_ih_l0).T + q(hidden) @ q(layer.weight_hh_l0).T).tanh()
    torch.testing.assert_close(tightfit.emulate(layer, PRODUCTS)(x)[1][0], hidden)


def test_dropout_acts_between_recurrent_layers_in_training_only():
    layer, x = tightfit.emulate(nn.GRU(4, 6, 2, dropout=0.5), "bf16"), torch.randn(5, 3, 4)
    (first, state), (second, other) = layer(x), layer(x)
    assert not same_bits(first, second)
    assert same_bits(state[0], other[0])
    assert same_bits(layer.eval()(x)[0], layer(x)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RMSNorm(8),
        lambda: nn.PReLU(4),
        lambda: nn.InstanceNorm1d(4, affine=True),
        lambda: Layer(lambda x, w: w * x, 8),
        lambda: Layer(lambda x, w: x.clone().mul_(w), 8),
    ],
)
def test_a_layer_without_a_product_rounds_every_point_or_none(make):
    layer, x = make(), torch.randn(2, 4, 8)
    nn.init.normal_(layer.weight)
    twin, plain = copy.deepcopy(layer), step(layer, x)
    for weight in twin.parameters():
        weight.detach().copy_(q(weight))
    given = q(x).requires_grad_()
    y = twin(given)
    gradient = q(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))
    expected = [y, *torch.autograd.grad(y, [given, *twin.parameters()], gradient)]
    assert_same_bits(step(tightfit.emulate(layer, "bf8"), x), [q(t).detach() for t in expected])
    assert_same_bits(step(tightfit.emulate(layer, PRODUCTS), x), plain)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x + w,
        lambda x, w: w.repeat(4, 1).add_(x),
        lambda x, w: torch.cat([w.expand(2, 8), x]),
        lambda x, w: (x + (w + torch.full((4, 8), -torch.inf).triu(1))).exp(),
    ],
    ids=["added", "added to", "joined", "masked"],
)
def test_any_other_weight_is_rounded_as_a_bias_is(function):
    layer, x = Layer(function, 8), torch.randn(4, 8)
    before = layer.weight.detach().clone()
    assert same_bits(tightfit.emulate(layer, "bf8")(x), function(x, q(before)))
    assert same_bits(layer.weight, before)


def test_a_forward_may_still_update_and_differentiate_its_weight():
    def adapting(x, w):
        (gradient,) = torch.autograd.grad((x @ w).sum(), w)
        w.data.add_(x.detach().T)
        return gradient

    layer, x = Layer(adapting, 8, 4), torch.randn(4, 8)
    before = layer.weight.detach().clone()
    assert same_bits(tightfit.emulate(layer, "bf8")(x), q(q(x).sum(0)[:, None].expand(8, 4)))
    assert same_bits(layer.weight, before + x.T)


@pytest.mark.parametrize(
    "checkpoint", [tightfit.checkpoint, lambda *a: torchs_checkpoint(*a, use_reentrant=False)]
)
def test_a_replay_rounds_a_weight_that_was_passed_in_as_the_first_forward_did(checkpoint):
    class Block(nn.Module):
        def forward(self, x, weights, bias):
            return (torch.bmm(x, weights) + bias).sin()

    def with_checkpoint(run):
        layer.function = lambda x, w: run(layer.block, x, w * 2, w[0, 0] / 3)
        return step(layer, x)

    layer, x = Layer(None, 3, 8, 8), torch.randn(3, 4, 8)
    layer.block = Block()
    tightfit.emulate(layer, "bf8")
    assert_same_bits(with_checkpoint(checkpoint), with_checkpoint(lambda f, *args: f(*args)))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf8", "mxfp8"])
def test_a_mixtures_grouped_experts_round_as_its_eager_ones(recipe):
    def logits(implementation):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(
            num_hidden_layers=1, experts_implementation=implementation, **sizes, **heads
        )
        torch.manual_seed(0)
        model = tightfit.emulate(transformers.MixtralForCausalLM(config), recipe)
        with tightfit.diagnose(model) as found:
            output = model(torch.arange(32).view(2, 16)).logits
        assert any(row.layer.endswith("experts") for row in found.rows)
        return output

    torch.testing.assert_close(logits("grouped_mm"), logits("eager"))
