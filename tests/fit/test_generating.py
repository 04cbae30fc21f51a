"""Generating is spared the search for logits. What follows it is tiled and judged as ever."""

import pytest
import torch
import torch.nn.functional as F
from bits import assert_same_bits
from fits import Network, Run, entropy

import tightfit

WORDS = 4096


class WithAFunctionalHead(Network):
    def forward(self, tokens, labels=None):
        logits = F.linear(self.blocks(self.embedding(tokens)), self.embedding.weight)
        return logits if labels is None else {"loss": entropy(logits, labels)}


class WithRolledLogits(Network):
    def forward(self, tokens, labels=None):
        logits = super().forward(tokens).roll(1, -1)
        return logits if labels is None else {"loss": entropy(logits, labels)}


def after_generating(budget, kind=Network):
    run = Run(build=lambda: kind(classes=WORDS, depth=2))
    fit = budget and tightfit.fit(run.model, budget)
    run.iteration(length=8)
    run.model.eval()
    with torch.no_grad():
        for _ in range(3):
            run.model(torch.zeros(2, 1, dtype=torch.long))
    return run, fit


@pytest.mark.parametrize("kind", [Network, WithAFunctionalHead])
def test_the_loss_of_a_large_batch_that_follows_is_tiled(kind):
    losses, peaks = [], []
    for budget in None, "32MiB":
        run, _ = after_generating(budget, kind)
        tokens = torch.randint(WORDS, (16, 64))

        def score(run=run, tokens=tokens):
            losses.append(run.model(tokens, labels=tokens)["loss"])

        with torch.no_grad():
            peaks.append(tightfit.measure(score).peak_bytes)
    assert_same_bits(*losses)
    assert peaks[1] < 0.75 * peaks[0]


def test_logits_that_leave_their_tiles_are_tiled_again_by_the_loss():
    run, _ = after_generating("40MiB", WithRolledLogits)
    tokens = torch.randint(WORDS, (16, 64))
    with torch.no_grad():
        peak = tightfit.measure(lambda: run.model(tokens, labels=tokens)).peak_bytes
    assert peak < 2.5 * tokens.numel() * WORDS * 4


def test_one_that_cannot_fit_is_refused_at_once_and_names_its_module():
    run, _ = after_generating("8MiB")
    with torch.no_grad(), pytest.raises(tightfit.BudgetError, match="in the forward of Network"):
        run.model(torch.randint(WORDS, (16, 64)))
    run.iteration(length=8)


@pytest.mark.parametrize("has_generated", [False, True])
def test_a_refused_batch_can_be_tried_again_in_parts(has_generated):
    run, _ = after_generating("8MiB")
    if not has_generated:
        run.iteration(length=8)
    tokens = torch.randint(WORDS, (16, 64))
    with torch.no_grad():
        with pytest.raises(tightfit.BudgetError) as refusal:
            run.model(tokens)
        assert all(run.model(part).isfinite().all() for part in tokens.split(1))
    assert refusal.value.minimum > 16 * 2**20


def test_its_peak_is_reported():
    run, fit = after_generating("1GiB")
    before = fit.total_bytes
    with torch.no_grad():
        logits = run.model(torch.randint(WORDS, (16, 64)))
    assert before < logits.nbytes < fit.total_bytes


def test_training_goes_on_within_the_budget():
    (plain, _), (run, fit) = after_generating(None), after_generating("16MiB")
    assert run.total() <= fit.budget_bytes < plain.total()
    assert_same_bits(run.model.state_dict(), plain.model.state_dict())
