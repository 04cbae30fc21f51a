"""A lookup's gradient is added to its tied head's by rows, with the plain step's bits."""

import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit

WORDS, WIDTH = 4096, 32
TABLE = 4 * WORDS * WIDTH  # bytes


class Tied(nn.Module):
    def __init__(self, head=F.linear, lookups=1, **options):
        super().__init__()
        self.table, self.mix = nn.Embedding(WORDS, WIDTH, **options), nn.Linear(WIDTH, WIDTH)
        self.head, self.lookups = head, lookups

    def forward(self, tokens):
        x = 0
        for shift in range(self.lookups):
            x = self.mix(x + self.table(tokens + shift)).tanh()
        return self.head(x, self.table.weight).float().square().mean()


def tokens():
    return torch.randint(5, (2, 4)) * 100  # with repeats


def run(step, budget, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model, seen = Tied(**options).to(dtype), []
    fit = budget and tightfit.fit(model, budget)
    for number in range(3):
        seen.append(step(model))
        seen.append(
            [
                w.grad.stride()
                for w in model.parameters()
                if w.grad is not None and not w.grad.is_sparse
            ]
        )
        seen.append([w.grad if w.grad is None else w.grad.clone() for w in model.parameters()])
        assert {type(w.grad) for w in model.parameters()} <= {torch.Tensor, type(None)}
        if number == 0:  # the last step accumulates
            model.zero_grad()
    return seen, fit


def usual(model):
    model(tokens()).backward()


def two_calls(model):
    (model(tokens()) + model(tokens())).backward()


def a_penalty_before_the_call(model):
    (model.table.weight.sin().sum() + model(tokens())).backward()


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens().int())
    loss.backward()


def twice_backward(model):
    loss = model(tokens())
    loss.backward(retain_graph=True)
    loss.backward()


def returned_gradients(model):
    (gradient,) = torch.autograd.grad(model(tokens()), model.table.weight)
    assert type(gradient) is torch.Tensor
    return gradient


def gradients_returned_within_a_backward(model):
    loss, other, seen = model(tokens()), model(tokens()), []
    loss.register_hook(lambda _: seen.extend(torch.autograd.grad(other, model.table.weight)))
    loss.backward()
    assert type(seen[0]) is torch.Tensor
    return seen


def a_gradient_penalty(model):
    (gradient,) = torch.autograd.grad(model(tokens()), model.table.weight, create_graph=True)
    gradient.square().sum().backward()


def a_hook_on_the_weight(model):
    seen = []
    with model.table.weight.register_hook(seen.append):
        usual(model)
    assert type(seen[0]) is torch.Tensor
    return seen


def hooks_on_the_lookups_node(model):
    seen = []

    def look(gradients, *_):
        seen.append(torch.ones(gradients[0].shape) + gradients[0] + 1)

    def hook_the_node(module, args):
        args[0].grad_fn.next_functions[0][0].register_prehook(look)
        args[0].grad_fn.next_functions[0][0].register_hook(look)

    with model.mix.register_forward_pre_hook(hook_the_node):
        usual(model)
    assert len(seen) == 2
    return seen


def hooks_that_keep_a_lookups_gradient_before_the_heads_comes(model):
    kept = []
    for keep in (lambda gradient: gradient, torch.detach):
        early = model.table.weight.sin().sum()

        def hook_the_node(module, args, output, keep=keep):
            output.grad_fn.register_hook(lambda gradients, _: kept.append(keep(gradients[0])))

        model.head = lambda x, _: x
        with model.table.register_forward_hook(hook_the_node):
            (early + model(tokens())).backward()
    return [gradient.clone() for gradient in kept]


def a_sparse_lookup_beside_a_transposed_head(model):
    early = F.embedding(tokens(), model.table.weight, sparse=True).sin().sum()
    model.head = lambda x, weight: torch.einsum("btd,vd->btv", x, weight)
    (early + model(tokens())).backward()


def a_hook_that_keeps_the_heads_gradient(model):
    seen = []

    def head(x, weight):
        (alias := weight.clone()).register_hook(seen.append)
        return F.linear(x, alias)

    model.head = head
    usual(model)
    return seen


def a_gradient_that_two_weights_share(model):
    other = torch.zeros(WORDS, WIDTH, requires_grad=True)
    copy = other * 1  # made first, so its gradient waits while the lookup's is added
    model.head = lambda x, weight: F.linear(x, weight + copy)
    usual(model)
    return other.grad


STEPS = [
    *(usual, two_calls, a_penalty_before_the_call, under_autocast, twice_backward),
    *(returned_gradients, a_gradient_penalty, a_hook_on_the_weight, hooks_on_the_lookups_node),
    gradients_returned_within_a_backward,
    hooks_that_keep_a_lookups_gradient_before_the_heads_comes,
    a_sparse_lookup_beside_a_transposed_head,
    *(a_hook_that_keeps_the_heads_gradient, a_gradient_that_two_weights_share),
]
MODELS = {
    "padding": {"padding_idx": 100},
    "frequencies": {"scale_grad_by_freq": True, "padding_idx": 0},
    "sparse": {"sparse": True},
    "two lookups": {"lookups": 2},
    "bfloat16": {"dtype": torch.bfloat16},
    "float64": {"dtype": torch.float64},
    "no head": {"head": lambda x, _: x},
    "a transposed head": {"head": lambda x, weight: weight @ x.flatten(0, 1).T.contiguous()},
    "a transposed gradient": {"head": lambda x, weight: torch.einsum("btd,vd->btv", x, weight)},
    "an expanded gradient": {"head": lambda x, weight: x + weight.sum()},
    "a part of a larger gradient": {"head": lambda x, w: F.linear(x, torch.cat([w, w.detach()]))},
}


@pytest.mark.parametrize("step", STEPS)
def test_any_step_keeps_its_bits(step):
    assert_same_bits(run(step, "min")[0], run(step, None)[0])


@pytest.mark.parametrize("name", MODELS)
def test_any_lookup_and_head_keep_their_bits(name):
    assert_same_bits(run(usual, "min", **MODELS[name])[0], run(usual, None, **MODELS[name])[0])


def test_a_sparse_lookup_after_the_head_of_a_table_that_is_stored_transposed():
    def head(x, weight):
        logits = x @ weight.t()
        return logits[..., :WIDTH] + F.embedding(many, weight, sparse=True).sin()

    many, gradients = torch.arange(32).view(2, 16) % 5, []
    for budget in (None, "min"):
        torch.manual_seed(0)
        model = Tied(head)
        model.table.weight = nn.Parameter(torch.randn(WIDTH, WORDS).t())
        if budget:
            tightfit.fit(model, budget)
        model(many).backward()
        gradients.append(model.table.weight.grad)
    assert_same_bits(*gradients)


def test_a_negative_zero_becomes_positive_as_in_the_plain_sum():
    class Head(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x.clone())
        backward = staticmethod(lambda ctx, x: (x, torch.full((WORDS, WIDTH), -0.0)))

    (_, _, (table, *_), *_), _ = run(usual, "min", head=Head.apply)
    assert not table[1].signbit().any()


@pytest.mark.parametrize("context", [nullcontext, lambda: torch.autocast("cpu", torch.float16)])
@pytest.mark.parametrize("lookups", [1, 2])
def test_the_backward_holds_one_table_and_knows_the_plain_peak(context, lookups):
    peaks = []
    for budget in (None, "min"):
        gc.collect()
        model = Tied(lookups=lookups)
        fit = budget and tightfit.fit(model, budget)

        def step(model=model):
            with context():
                loss = model(tokens()[:1, :2])
            loss.backward()
            model.zero_grad()

        step()
        peaks.append(tightfit.measure(step).peak_bytes)
    half_sized = 0 if context is nullcontext else TABLE // 2  # autocast's gradient
    assert peaks[0] > 2 * TABLE
    assert peaks[1] < 1.1 * TABLE + half_sized
    assert fit.plain_bytes == pytest.approx(peaks[0] + TABLE, rel=0.02)
