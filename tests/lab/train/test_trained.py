"""Evaluating a run, starting from it, loading it in Python, and searching."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from bits import assert_same_bits
from forked import command
from run_files import files_of, rows_of, snapshot_of, summary_of, weights_of

from tightfit.lab import load_model
from tightfit.lab.errors import UsageError
from tightfit.lab.train.evaluator import Evaluator

pytestmark = pytest.mark.usefixtures("write_module")
GPT = (
    "model=gpt model.depth=1 model.width=32 model.heads=2 model.dropout=0.2 data=text "
    "data.path=text.txt data.context=8 train.batch_size=8"
)


@pytest.mark.parametrize(
    "precision", ["fp32", "fp8 precision.history=4", "bf8 precision.rounding=stochastic"]
)
def test_an_evaluation_gives_the_runs_own_loss_and_leaves_it_alone(start, precision):
    run = start(f"{GPT} precision={precision}")
    before, loss = files_of(run), summary_of(run)["val/loss"]
    assert summary_of(start("evaluate=run", "same"))["val/loss"] == loss
    narrow = summary_of(start("evaluate=run precision=mxfp4", "narrow"))["val/loss"]
    assert narrow != loss
    assert narrow == pytest.approx(loss, rel=0.1)
    assert files_of(run) == before


def test_an_evaluation_diagnoses_the_very_pass_that_it_scored(start, monkeypatch):
    start(f"{GPT} precision=bf8 precision.rounding=stochastic train.max_steps=1")
    scores, validate = [], Evaluator.validate

    def noting(evaluator):
        scores.append(validate(evaluator))
        return scores[-1]

    monkeypatch.setattr(Evaluator, "validate", noting)
    start("evaluate=run precision.diagnostics=true", "diagnosed")
    scored, diagnosed = scores
    assert diagnosed == scored


def test_a_key_that_only_training_reads_is_refused(start):
    start(GPT)
    for key in "optim.lr=0.5", "train.accumulate=2", "train.validate_every=2", "+callbacks.a.b=1":
        with pytest.raises(UsageError, match=f"no use for {key.lstrip('+')}"):
            start(f"evaluate=run {key}", "other")


def test_an_evaluation_says_if_it_scores_only_a_share_of_other_data(start, capsys):
    start(GPT)
    start("evaluate=run", "same")
    assert "data.holdout" not in capsys.readouterr().out
    Path("other.txt").write_text("the lazy fox. " * 30)
    start("evaluate=run data.path=other.txt", "other")
    assert "only data.holdout=0.1 of this data is scored" in capsys.readouterr().out


@pytest.mark.slow
def test_an_evaluation_in_a_config_file_has_that_files_settings(start, tmp_path):
    start(GPT)
    narrow = start("evaluate=run precision=mxfp4 train.batch_size=2", "narrow")
    Path("base.yaml").write_text("defaults: [config, {override /precision: mxfp4}, _self_]")
    Path("mine.yaml").write_text("defaults: [base, _self_]\nevaluate: run\ntrain: {batch_size: 2}")
    done = command("--config-dir . --config-name mine hydra.run.dir=filed", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert summary_of(tmp_path / "filed")["val/loss"] == summary_of(narrow)["val/loss"]


def test_a_new_run_starts_from_the_weights(start):
    run = start(GPT)
    later = start("init=run optim.lr=1e-30 train.max_steps=2", "later")
    assert_same_bits(weights_of(later), weights_of(run))
    assert summary_of(later)["steps"] == 2
    with pytest.raises(UsageError, match="weight"):
        start(f"init=run {GPT} model.width=16", "narrower")


def test_the_best_weights_are_those_of_the_best_validation(start):
    run = start(f"{GPT} train.validate_every=1 optim.lr=0.3 optim.schedule=constant")
    loss, step = min((row["val/loss"], row["step"]) for row in rows_of(run))
    assert (summary_of(run)["best/val/loss"], summary_of(run)["best/step"]) == (loss, step)
    assert summary_of(start("evaluate=run/best.pt", "best"))["val/loss"] == loss


def test_a_loaded_model_scores_what_the_run_did(start):
    run = start(f"{GPT} data.holdout=0.0222")  # 9 characters, which make one sequence
    model, characters = load_model(run), snapshot_of(run)["labels"]
    tokens = torch.tensor([characters.index(x) for x in Path("text.txt").read_text()[-9:]])
    loss = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
    assert loss.item() == pytest.approx(summary_of(run)["val/loss"], rel=1e-5)


def test_a_run_of_the_first_release_is_evaluated(start, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "run_version_1", tmp_path / "run")
    shutil.copy(old / "text.txt", tmp_path)
    assert math.isfinite(summary_of(start("evaluate=run", "midway"))["val/loss"])
    start("resume=run")
    assert summary_of(start("evaluate=run", "ended"))["val/loss"] == summary_of(old)["val/loss"]


@pytest.mark.slow
def test_a_search_finds_the_job_with_the_lowest_loss(tmp_path):
    search = (
        "-m hydra/sweeper=optuna hydra.sweeper.n_trials=4 hydra.sweep.dir=search precision=custom "
        "precision.mantissa_bits=range(1,7) optim.lr=tag(log,interval(0.001,0.1))"
    )
    done = command(search, GPT, "train.max_steps=3 wandb.mode=disabled", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    losses = [summary_of(tmp_path / "search" / str(job))["val/loss"] for job in range(4)]
    found = yaml.safe_load((tmp_path / "search" / "optimization_results.yaml").read_text())
    assert found["best_value"] == min(losses) < max(losses)
