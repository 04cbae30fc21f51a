"""A refusal and a printed plan name what sets the least budget. Each case has one known cause."""

import re

import logits
import pytest
import torch
from plans import step_of
from torch import nn

import tightfit
from tightfit.storage.meter import format_bytes


def refusal_of(forward, **options):
    step_of(forward)()
    with pytest.raises(tightfit.BudgetError) as caught:
        tightfit.plan(forward, "1KB", **options)
    return str(caught.value)


def layers(count, width=16):
    return [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)]


def test_one_wide_layer():
    wide = nn.Sequential(nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16))
    model, x = nn.Sequential(*layers(2), wide, *layers(2)), torch.randn(512, 16)
    message = refusal_of(lambda: model(x).sum())
    assert "The floor is set by TanhBackward0 in Sequential.2.1." in message
    assert "2.0 MiB for the output of aten::tanh in Sequential.2.1" in message
    assert message.endswith("try a smaller batch, with gradient accumulation.")

    plan = tightfit.plan(lambda: model(x).sum(), "100%")
    floor = message[message.index("The floor") :]
    for same in (plan, tightfit.Plan.from_state_dict(plan.state_dict())):
        assert " ".join(str(same).split()).endswith(floor)


def test_a_temporary_of_the_forward():
    class Distances(nn.Module):
        def forward(self, x):
            return x * (x.detach() @ x.detach().T).max()

    model, x = nn.Sequential(*layers(2), Distances(), *layers(2)), torch.randn(1024, 16)
    message = refusal_of(lambda: model(x).sum())
    assert re.search(r"The floor is set by aten::m\w+ in Sequential.2\.", message)
    assert "holds 4.0 MiB for the output of aten::mm in Sequential.2" in message


def test_a_large_weights_gradient():
    model, x = nn.Sequential(nn.Embedding(50_000, 16), *layers(2)), torch.randint(9, (64,))
    message = refusal_of(lambda: model(x).sum())
    size = format_bytes(model[0].weight.nbytes)
    assert f"{size} for a weight's gradient from EmbeddingBackward0 in Sequential.0" in message
    assert "try freezing" in message


def test_logits():
    model, (tokens, labels) = logits.Model(), logits.new_batch()
    message = refusal_of(lambda: logits.entropy(model(tokens), labels))
    assert f"holds {format_bytes(logits.COPY)} for logits from aten::mm in Model.head" in message
    assert "try reorder=True" in message
    assert "reorder" not in refusal_of(lambda: logits.entropy(model(tokens), labels), reorder=True)


def test_an_operator_that_cannot_run_again():
    class Scattered(nn.Module):
        def forward(self, x):
            return x.index_add(0, torch.arange(len(x)), x).sin()

    model, x = nn.Sequential(*layers(1), *[Scattered() for _ in range(24)]), torch.randn(512, 16)
    message = refusal_of(lambda: model(x).sum())
    assert "for outputs of aten::index_add that a plan cannot recompute" in message
    assert "try tightfit.checkpoint" in message


def test_lossy_storage_is_suggested_only_to_an_exact_plan():
    model, x = nn.Sequential(*[nn.Linear(16, 16) for _ in range(80)]), torch.randn(2048, 16)
    exact, lossy = (tightfit.plan(lambda: model(x).sum(), "min", each) for each in (None, "int8"))
    assert 'lossy="int8"' in str(exact)
    assert lossy.peak_bytes < exact.peak_bytes
    assert "lossy=" not in str(lossy)
