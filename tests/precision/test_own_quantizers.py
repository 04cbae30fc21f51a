"""Formats with a backward or a state of their own, in a model."""

import copy
import io
import math

import own_examples  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import two_ranks
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit import BackwardProducts, Quantizer, Recipe


class Doubling(torch.autograd.Function):
    """Rounds nothing, and shows in the gradient how often its backward ran."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Tracking(nn.Module):
    """Its step follows the tensors that it has seen, so one call too many changes the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.size.lerp_(x.detach().abs().mean(), 0.5)
            self.calls += 1
        step = self.size / (8 + self.calls)
        return x + ((x / step).round() * step - x).detach()


tightfit.register_format("doubling", function=Doubling)
tightfit.register_format("tracking", module=Tracking)


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.detach(), x.detach())


class Sum(nn.Module):
    def forward(self, x):
        return x + x.sin()


@pytest.mark.parametrize(
    ("make", "options", "factor"),
    [
        (lambda: nn.Linear(8, 8), {"products_only": True}, 2),
        (lambda: nn.Linear(8, 8), {"products_only": True, "backward": BackwardProducts()}, 2),
        (lambda: nn.Linear(8, 8), {}, 4),  # the input and the output
        (lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), {}, 4),
        (lambda: nn.LayerNorm(8), {}, 4),
        (Attention, {"attention": True}, 4),  # the query and the attention's weights
        (Sum, {"residuals": True}, 2),
    ],
)
def test_a_functions_backward_runs_at_each_point_of_the_forward(make, options, factor):
    layer, x, incoming = make(), torch.randn(2, 4, 8, requires_grad=True), torch.randn(2, 4, 8)
    (plain,) = torch.autograd.grad(layer(x), x, incoming)
    tightfit.emulate(layer, Recipe(activations=Quantizer("doubling"), **options))
    torch.testing.assert_close(torch.autograd.grad(layer(x), x, incoming)[0], factor * plain)


def stack(depth=2):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(depth)])


def quantizers_of(model):
    return [name for name, part in model.named_modules() if "tightfit_quantizers." in name]


def test_each_tensor_has_an_instance_that_is_the_models_until_undo():
    model = stack()
    plain = list(model.state_dict())
    tightfit.emulate(model, "lsq", {"last": None})
    assert quantizers_of(model) == [f"0.0.tightfit_quantizers.lsq_{x}" for x in ("input", "weight")]
    model(torch.randn(4, 64)).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())

    before = list(model.parameters())
    tightfit.emulate(model, "lsq", {"last": None})
    assert [*map(id, model.parameters())] == [*map(id, before)]
    assert list(tightfit.undo(model).state_dict()) == plain


def test_a_copy_and_a_pickle_have_instances_of_their_own():
    model, x, file = tightfit.emulate(stack(), "tracking"), torch.randn(4, 64), io.BytesIO()
    model(x)
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits([twin(x) for twin in twins], [model(x)] * 2)


def planned(model, x):
    plan = tightfit.plan(lambda: model(x).square().mean(), "min")

    def forward(x):
        with plan:
            return model(x)

    return forward


@pytest.mark.parametrize(
    "saving",
    [
        lambda model, _: tightfit.checkpoint_modules(model, nn.Sequential),
        lambda model, _: lambda x: tightfit.checkpoint(model, x, use_reentrant=True),
        pytest.param(planned, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("weights", ["lsq", "quest"])
def test_a_recomputation_does_not_advance_the_state(saving, weights):
    tracking, x = Quantizer("tracking"), torch.randn(256, 64, requires_grad=True)
    recipe = Recipe(weights=Quantizer(weights), activations=tracking, activation_gradients=tracking)

    def train(saving):
        model = tightfit.emulate(stack(4), recipe)
        forward = saving(model, x)
        for _ in range(2):
            forward(x).square().mean().backward()
        calls = [part.calls for part in model.modules() if isinstance(part, Tracking)]
        return [model.state_dict(), [weight.grad for weight in model.parameters()], calls]

    assert_same_bits(train(saving), train(lambda model, _: model))


@pytest.mark.parametrize("function", [Doubling.apply, torch.round])
def test_a_functions_first_call_may_come_within_a_checkpoint(function):
    name, x = f"first_{function.__name__}", torch.randn(4, 64)
    tightfit.register_format(name, function=lambda x: function(8 * x + torch.rand_like(x)) / 8)
    model = tightfit.emulate(stack(), name)

    def gradients(loss_of):
        torch.manual_seed(0)
        return torch.autograd.grad(loss_of(x).sum(), [*model.parameters()])

    assert_same_bits(gradients(lambda x: tightfit.checkpoint(model, x)), gradients(model))


class Unusual(nn.Module):
    """Its head is defined first, and its recurrent layer has two weights."""

    def __init__(self):
        super().__init__()
        self.head, self.cell, self.never = nn.Linear(8, 2), nn.GRUCell(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.cell(x, x))


def test_an_example_finds_just_the_tensors_that_are_rounded():
    model, x = Unusual(), torch.randn(4, 8)
    tightfit.emulate(model, "lsq", {"last": None}, example=lambda: model(x))
    names = [f"{weight}_{x}" for weight in ("weight_hh", "weight_ih") for x in ("input", "weight")]
    assert sorted(quantizers_of(model)) == [f"cell.tightfit_quantizers.lsq_{x}" for x in names]
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.cell.parameters())


def test_without_one_a_tensor_that_was_not_foreseen_is_an_error():
    with pytest.raises(ValueError, match=r"no 'lsq' for the weight_ih input of cell.*example="):
        tightfit.emulate(Unusual(), "lsq")(torch.randn(4, 8))


def test_torchs_own_layers_need_no_example():
    def model():
        return nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16))

    tokens, own = torch.randint(9, (3, 4)), Quantizer("lsq")
    for recipe in (Recipe.named("lsq"), Recipe(weights=own, activations=own)):
        foreseen, found = tightfit.emulate(model(), recipe), model()
        tightfit.emulate(found, recipe, example=lambda found=found: found(tokens))
        assert sorted(quantizers_of(foreseen)) == sorted(quantizers_of(found))


def test_results_that_have_values_are_saved_as_their_codes():
    tightfit.register_format("signs_module", values=[-1, 1], module=nn.Tanh)
    tightfit.register_format("signs_function", values=[-1, 1], function=torch.sign)
    x, model = torch.randn(1024, 64), nn.Sequential(*[nn.Linear(64, 64) for _ in range(16)])
    assert_same_bits(
        tightfit.emulate(model[0], Recipe(activations=Quantizer("signs_module")))(x).abs(),
        torch.ones_like(x),
    )
    tightfit.undo(model)
    tightfit.emulate(model, Recipe(activations=Quantizer("signs_function")))
    assert tightfit.measure(lambda: model(x).sum().backward()).peak_bytes < 8 * x.nbytes


@pytest.mark.parametrize("name", ["lsq", "quest", "fours"])
def test_diagnostics_change_nothing_and_leave_blank_what_they_cannot_know(name):
    model, x = tightfit.emulate(stack(1), name), torch.randn(16, 64)
    twin = copy.deepcopy(model)
    with tightfit.diagnose(model) as found:
        assert_same_bits(model(x), twin(x))
    row = found.rows[0]
    assert (row.point, row.format) == ("input", name)
    assert 0.05 < row.error < 0.3
    assert math.isnan(row.overflow) == (name != "fours")
    assert "nan" not in str(found)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tightfit.quantize(torch.ones(2), "lsq"), "only emulate can"),
        (lambda: tightfit.SGD(stack().parameters(), weight_format="lsq"), "only emulate can"),
        (lambda: Recipe(activations=Quantizer("lsq"), attention=True), "belong to no layer"),
        (
            lambda: tightfit.emulate(stack(), Recipe(activation_gradients=Quantizer("lsq"))),
            "no gradient reaches the rounding of the input gradient of 0.0",
        ),
    ],
)
def test_a_module_is_refused_where_it_cannot_work(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def replicas_agree(_):
    model = tightfit.emulate(stack(), "lsq")
    wrapped, optimizer = (
        nn.parallel.DistributedDataParallel(model),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    states = [None, None]
    torch.distributed.all_gather_object(states, model.state_dict())
    assert_same_bits(*states)
    assert states[0]["0.0.tightfit_quantizers.lsq_input.learned"] != 0


@pytest.mark.slow
@two_ranks.needs_linux
def test_ddp_trains_the_parameters_alike_on_every_rank(tmp_path):
    two_ranks.assert_passes(__file__, tmp_path)


if __name__ == "__main__":
    two_ranks.start(replicas_agree)
