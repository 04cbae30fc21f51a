"""What the second release stored still opens, and goes on as it did."""

import copy
import warnings

import pytest
import torch
from bits import assert_same_bits
from release import commands, programs, second_programs, stored
from run_files import rows_of, summary_of

import tightfit


@pytest.mark.parametrize("name", second_programs.MODELS)
def test_a_pickled_model(name):
    model = stored.load(f"second/models/{name}.pt")
    expected = stored.load(f"second/models/{name}.next_step.pt")
    for each in (copy.deepcopy(model), model):
        torch.testing.assert_close(second_programs.step(each).float(), expected)
    assert not torch.allclose(second_programs.step(tightfit.undo(model)).float(), expected, 1e-2)


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize("name", second_programs.OPTIMIZERS)
def test_8_bit_state_goes_on(name, form):
    optimizer = stored.load_optimizer("second/optimizers", name, form, second_programs)
    expected = stored.load(f"second/optimizers/{name}.next_steps.pt")
    # The update is computed in float32.
    torch.testing.assert_close(programs.update(optimizer, [3, 4]), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("form", ["json", "pt"])
@pytest.mark.parametrize(("kind", "share"), [("exact", 0.6), ("reordered", 0.3)])
def test_a_plan_keeps_its_logits_in_tiles(kind, share, form):
    plan = stored.load(f"second/plans/{kind}.{form}")
    plan = tightfit.Plan.from_state_dict(plan) if form == "json" else plan
    model, forward = second_programs.language_model_step()
    plain, plain_forward = second_programs.language_model_step()

    def planned_step():
        with plan:
            loss = forward()
        loss.backward()

    def plain_step():
        plain_forward().backward()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This step")
        planned_step(), plain_step()  # the gradients are no part of a step peak
        peak, plain_peak = (tightfit.measure(x).peak_bytes for x in (planned_step, plain_step))
    assert peak <= 1.05 * plan.budget_bytes < share * plain_peak
    got, expected = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model, plain))
    (assert_same_bits if kind == "exact" else torch.testing.assert_close)(got, expected)
    assert kind in str(plan)


@pytest.mark.parametrize("is_fitted", [False, True], ids=["plain", "fitted"])
@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_state_that_was_saved_while_offloaded_goes_on(form, is_fitted, tmp_path):
    if form == "pickle":
        model, optimizer = stored.load("second/offloaded/objects.pt")
    else:
        model, optimizer = second_programs.wide_run()
    if is_fitted:
        tightfit.fit(model, "min", optimizer, offload=tmp_path)
    if form == "state_dict":
        weights, state = stored.load("second/offloaded/state_dicts.pt", weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    expected = stored.load("second/offloaded/next_losses.json")
    assert second_programs.train(model, optimizer, [3, 4, 5]) == pytest.approx(expected, rel=1e-9)


def train(folder, *words):
    commands.run_command(stored.ROOT, "tightfit-train", words, folder)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("own_parts", "doubtful") else pytest.mark.slow)
        for name in second_programs.RUNS
    ],
)
def test_a_stopped_run_ends_as_the_unbroken_one(tmp_path, name):
    commands.write_data(tmp_path)
    folder = stored.extract(f"second/runs/{name}", tmp_path)
    assert len(begun := rows_of(folder)) == second_programs.STOPPED_AFTER
    train(tmp_path, f"resume={folder}")

    assert summary_of(folder)["status"] == "finished"
    assert rows_of(folder)[: len(begun)] == begun
    # In few bits, another CPU's rounding may move a value to the next point of the grid.
    tolerance = 0.02 if name == "products_only" else 1e-4
    unbroken = rows_of(stored.extract(f"second/unbroken/{name}", tmp_path))
    for row, before in zip(rows_of(folder), unbroken, strict=True):
        for key in before:
            if key.startswith(("train/", "mine/", "val/loss")):
                assert row[key] == pytest.approx(before[key], rel=tolerance), key


def test_the_best_weights_of_a_run_with_own_parts_are_scored_as_they_were(tmp_path):
    folder = stored.extract("second/runs/own_parts", tmp_path)
    train(tmp_path, f"evaluate={folder / 'best.pt'}", "hydra.run.dir=scored")
    expected = summary_of(folder)["best/val/loss"]
    assert summary_of(tmp_path / "scored")["val/loss"] == pytest.approx(expected, rel=1e-5)
