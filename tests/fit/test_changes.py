"""A run whose models, optimisers or fits change as it goes."""

import contextlib
import gc
import weakref

import pytest
import torch
from bits import assert_same_bits
from fits import Network, inside
from torch import nn

import tightfit
from tightfit.storage.meter import format_bytes
from tightfit.storage.places import Folder


def layers(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def iteration(model, optimizer, rows=4):
    model(torch.ones(rows, model[0].in_features)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_another_models_state_is_no_part_of_the_total():
    model, other = layers(16), layers(256)
    optimizer, others = (torch.optim.AdamW(each.parameters()) for each in (model, other))
    fit = tightfit.fit(model, "400KiB")
    for _ in range(3):
        iteration(model, optimizer)
        iteration(other, others)
    assert fit.total_bytes <= 400 * 1024


@pytest.mark.parametrize("first_folder", [None, "same", "other"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_second_fit_that_fails_leaves_the_first(tmp_path, monkeypatch, first_folder, error):
    def free_bytes(_):
        raise error

    plain, model = layers(128), layers(128)
    plains, optimizer = (torch.optim.AdamW(each.parameters()) for each in (plain, model))
    for _ in range(2):
        iteration(plain, plains)
    fit = tightfit.fit(model, "1MiB", offload=first_folder and tmp_path / first_folder)
    iteration(model, optimizer)
    total = fit.total_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "free_bytes", free_bytes)
        with pytest.raises(error):
            tightfit.fit(model, "100KiB", offload=tmp_path / "same")
    assert fit.total_bytes == total
    iteration(model, optimizer)
    with pytest.raises(tightfit.BudgetError, match=r"a budget of 1\.0 MiB"):
        iteration(model, optimizer, rows=2048)
    assert_same_bits(tightfit.undo(model).state_dict(), plain.state_dict())


def test_undoing_one_model_leaves_a_shared_optimiser_in_pieces():
    model, other = layers(256), layers(8)
    optimizer = torch.optim.AdamW([*model.parameters(), *other.parameters()])
    for each in (other, model):
        tightfit.fit(each, "min", optimizer)
    iteration(model, optimizer)
    tightfit.undo(other)
    model(torch.ones(4, 256)).sum().backward()
    assert tightfit.measure(optimizer.step).peak_bytes < model[0].weight.nbytes


def test_an_optimiser_that_gains_the_models_weights_is_counted():
    model, optimizer = layers(128), torch.optim.AdamW([nn.Parameter(torch.ones(1))])
    tightfit.fit(model, 3 * sum(weight.nbytes for weight in model.parameters()))
    iteration(model, optimizer)
    optimizer.add_param_group({"params": model.parameters()})
    with pytest.raises(tightfit.BudgetError, match="optimiser state"):
        iteration(model, optimizer)


def test_the_report_counts_the_gradients_of_weights_that_are_unfrozen():
    model = layers(64)
    optimizer = torch.optim.SGD(model.parameters())
    fit = tightfit.fit(model, "1MiB")
    for is_trained in (False, True):
        model[0].requires_grad_(is_trained)
        iteration(model, optimizer)
    row = next(line for line in str(fit).splitlines() if "gradients" in line)
    assert format_bytes(sum(weight.nbytes for weight in model.parameters())) in row


def test_the_report_says_that_logits_were_too_few_for_tiles():
    model = Network(classes=2048, depth=1, width=16)
    fit = tightfit.fit(model, "1GiB", reorder=True)
    inside(model, torch.randint(10, (2, 8)), []).backward()
    assert "fewer than 32 rows" in str(fit)


def test_a_fit_keeps_no_weight_alive_after_a_forward_with_no_backward():
    model = layers(16)
    fit = tightfit.fit(model, "1MiB")
    model(torch.ones(4, 16))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    assert fit.total_bytes is None


@pytest.mark.parametrize("saving", ["fit", "lossy", "plan"])
def test_a_graph_that_is_dropped_frees_the_outputs_that_it_saved(saving):
    kinds = nn.Tanh, nn.ReLU, nn.Sigmoid, lambda: nn.Softmax(-1)
    model = nn.Sequential(*(part for kind in kinds * 2 for part in (nn.Linear(64, 64), kind())))
    x, context, outputs = torch.randn(256, 64), contextlib.nullcontext(), []
    if saving == "plan":
        context = tightfit.plan(lambda: model(x).sum(), "80%")
    else:
        tightfit.fit(model, "90%", lossy="int8" if saving == "lossy" else None)
    for part in model:
        part.register_forward_hook(
            lambda *call: outputs.append(weakref.ref(call[-1].untyped_storage()))
        )
    with context:
        model(x).sum()
    gc.collect()
    assert [output() for output in outputs] == [None] * 16
