"""`deterministic=true`, and the runs that were stored before that key."""

import os
import sys

import pytest
import torch
from configs import composed
from run_files import snapshot_of, summary_of

from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.runs.determinism import deterministic_algorithms
from tightfit.lab.runs.jobs import run_job
from tightfit.lab.train.trainer import Trainer

WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
PUTTING = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes, where):
        super().__init__(28 * 28, classes)
        self.where = where

    def forward(self, images):
        put = lambda x: x.clone().put_(torch.tensor([0]), torch.ones(1))
        logits = super().forward(images.flatten(1))
        if self.where == "backward" and logits.requires_grad:
            logits.register_hook(put)
        return put(logits) if self.where == "forward" else logits
"""


def settings_now():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.benchmark,
        os.environ.get(WORKSPACE),
    )


@pytest.fixture(autouse=True)
def _before_cuda_starts(monkeypatch):
    say_once.cache_clear()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv(WORKSPACE, "")  # so that whatever a test leaves is undone
    monkeypatch.delenv(WORKSPACE)


@pytest.fixture
def job(tmp_path, few_images):
    def run(overrides="", folder="run", edit=lambda config: config):
        quick = "model=convnet device=cpu wandb.mode=disabled train.max_steps=2 train.batch_size=8"
        config, origin = composed(quick, overrides)
        (path := tmp_path / folder).mkdir(exist_ok=True)
        run_job(edit(config), path, origin, in_sweep=True)
        return path

    return run


def test_the_settings_hold_for_one_job(job, monkeypatch):
    seen, step = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *args: seen.append(settings_now()) or step(*args))
    job("deterministic=true ckpt=block precision=bf8", "first")
    job("", "second")
    assert seen == [(True, False, ":4096:8")] * 2 + [(False, True, None)] * 2


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_operator_with_no_deterministic_kernel_is_named(job, tmp_path, monkeypatch, where):
    (tmp_path / "putting.py").write_text(PUTTING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "putting", raising=False)
    with pytest.raises(UsageError, match=r"^deterministic=true, .* kernel for put_; change"):
        job(f"model=custom model._target_=putting.Net +model.where={where} deterministic=true")
    assert "kernel for put_;" in summary_of(tmp_path / "run")["error"]
    assert settings_now() == (False, True, None)


def test_the_users_own_workspace_stays(monkeypatch):
    monkeypatch.setenv(WORKSPACE, ":16:8")
    with deterministic_algorithms():
        assert os.environ[WORKSPACE] == ":16:8"
    assert os.environ[WORKSPACE] == ":16:8"


def test_the_workspace_does_not_change_once_cuda_has_started(monkeypatch, capsys):
    with deterministic_algorithms():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert os.environ.pop(WORKSPACE) == ":4096:8"
    assert not capsys.readouterr().err

    with deterministic_algorithms():
        assert WORKSPACE not in os.environ
    assert f"export {WORKSPACE}=:4096:8" in capsys.readouterr().err


def test_a_sweeps_job_from_before_the_key_goes_on_and_is_then_done(job, monkeypatch, capsys):
    def without_the_key(config):
        return {key: value for key, value in config.items() if key != "deterministic"}

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job("train.snapshot_every=1", edit=without_the_key)
    folder = job()
    assert summary_of(folder)["status"] == "finished"
    assert snapshot_of(folder)["step"] == 2
    assert "after step 1" in capsys.readouterr().out
    job()
    assert "nothing to do" in capsys.readouterr().out
