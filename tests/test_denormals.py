"""`torch.set_flush_denormal` reaches one thread only, and a loop may call it at any time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit

WORDS, WIDTH = 4096, 32


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()  # starts the second, which would inherit the setting
    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot flush denormals")
    yield
    torch.set_num_threads(threads)


@contextmanager
def flushing():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.table(tokens).tanh()), tokens.roll(1))


def test_tiles_and_rows_leave_each_element_to_the_plain_runs_thread():
    def gradients(budget):
        torch.manual_seed(0)
        model = LanguageModel()
        fit = budget and tightfit.fit(model, budget)
        for _ in range(2):
            (model(torch.randint(WORDS, (64,))) * 1e-33).backward()
        return model.table.weight.grad, fit

    with flushing():
        (expected, _), (actual, fit) = gradients(None), gradients("min")
    assert_same_bits(actual, expected)
    assert fit.total_bytes <= fit.budget_bytes


def test_a_refusal_names_it_though_another_threads_pool_agrees():
    def step():
        model = LanguageModel()
        tightfit.fit(model, "70%")
        model(torch.randint(WORDS, (256,))).backward()

    with flushing():
        with ThreadPoolExecutor() as pool:  # its own threads start with the setting
            pool.submit(step).result()
        with pytest.raises(tightfit.BudgetError, match="set_flush_denormal"):
            step()


def test_a_plans_refusal_names_the_setting():
    model, tokens = LanguageModel(), torch.randint(WORDS, (256,))
    model(tokens)  # torch's threads start without it
    with flushing(), pytest.raises(tightfit.BudgetError, match="set_flush_denormal"):
        tightfit.plan(lambda: model(tokens), "1%")


def test_flushing_from_the_backward_on_is_refused_with_logits_in_tiles():
    model = LanguageModel()
    tightfit.fit(model, "min")
    loss = model(torch.randint(WORDS, (64,)))
    with flushing(), pytest.raises(RuntimeError, match="set_flush_denormal"):
        loss.backward()


def test_an_update_is_not_cut_where_threads_would_flush_other_elements():
    def weight(budget):
        torch.manual_seed(0)
        model = nn.Linear(1024, 1024)
        optimizer = torch.optim.Adam(model.parameters())
        if budget:
            tightfit.fit(model, budget)
        for _ in range(2):
            (model(torch.randn(4, 1024)).square().sum() * 1e-19).backward()
            optimizer.step()
        return optimizer.state[model.weight]["exp_avg_sq"]

    with flushing():
        expected, actual = weight(None), weight("min")
    assert 0 < expected.count_nonzero() < expected.numel()
    assert_same_bits(actual, expected)


class Shrinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return x + (x * 1e-40).sin() * self.scale


@pytest.mark.parametrize("technique", ["checkpoint", "plan", "fit"])
def test_a_recomputation_flushes_as_its_forward_did(technique):
    def gradients(technique):
        torch.manual_seed(0)
        model, x = nn.Sequential(*[Shrinking() for _ in range(8)]), torch.randn(256, 64)
        context = nullcontext()
        if technique == "checkpoint":
            tightfit.checkpoint_modules(model, Shrinking)
        elif technique == "plan":
            context = tightfit.plan(lambda: model(x).sum(), "min")
        elif technique == "fit":
            tightfit.fit(model, "min")
        with flushing(), context:
            loss = model(x).sum()
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_same_bits(gradients(technique), gradients(None))
