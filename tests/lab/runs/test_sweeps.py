"""Sweeps through the real command line: failures, second launches, and Hydra's launchers."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from forked import command
from run_files import assert_same_run, files_of, rows_of, summary_of

from tightfit.lab.report import cli as report_cli
from tightfit.lab.report.reporting import Report
from tightfit.lab.runs.sweep import JobFailed, contain_failure

ROOT = Path(__file__).parents[3]
SWEEP = (
    "-m model=custom model._target_=fragile.Net data=text data.path=text.txt data.context=8 "
    "train.batch_size=8 train.max_steps=4 wandb.mode=disabled hydra.sweep.dir=sweep"
)
FRAGILE = """
from pathlib import Path
import torch
from torch import nn

torch.rand(3)  # which only the first job of a process draws

class Net(nn.Sequential):
    def __init__(self, vocabulary, name="", fails="never"):
        super().__init__(nn.Embedding(vocabulary, 8), nn.Dropout(), nn.Linear(8, vocabulary))
        with Path("built").open("a") as log:
            log.write(name)
        self.fails = fails if Path("broken").exists() and name == "b" else "never"
        self.register_buffer("start", self[2].weight.detach().clone())
        if self.fails == "at_once":
            raise MemoryError("no room")
        if self.fails == "by_ctrl_c":
            raise KeyboardInterrupt

    def forward(self, tokens):
        if self.fails == "later" and not torch.equal(self[2].weight, self.start):
            raise ArithmeticError("no room")
        return super().forward(tokens)
"""


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 9)
    (tmp_path / "fragile.py").write_text(FRAGILE)

    def launch(overrides):
        (tmp_path / "built").write_text("")
        done = command(SWEEP, overrides, cwd=tmp_path)
        done.built = (tmp_path / "built").read_text()
        return done

    return launch


def statuses(tmp_path):
    folders = sorted(path.parent for path in tmp_path.glob("sweep/*/summary.json"))
    return {folder.name: summary_of(folder)["status"] for folder in folders}


@pytest.mark.slow
@pytest.mark.parametrize("fails", ["at_once", "later"])
def test_only_the_job_that_failed_runs_again(sweep, tmp_path, fails):
    (tmp_path / "broken").touch()
    overrides = f"+model.name=a,b,c +model.fails={fails} train.snapshot_every=1"
    first, folder = sweep(overrides), tmp_path / "sweep"
    assert (first.returncode, first.built) == (1, "abc")
    assert statuses(tmp_path) == {"0": "finished", "1": "failed", "2": "finished"}
    assert "no room" in summary_of(folder / "1")["error"]
    assert "job 1 failed: " in first.stderr
    assert "hydra.sweep.dir=sweep" in first.stderr

    (tmp_path / "broken").unlink()
    others = files_of(folder / "0") | files_of(folder / "2")
    second = sweep(overrides)
    assert (second.returncode, second.built) == (0, "b")
    assert re.findall("resumed.*", second.stdout) == ["resumed after step 1"] * (fails == "later")
    assert all(
        path.read_bytes() == old for path, old in others.items() if ".hydra" not in str(path)
    )
    assert_same_run(folder / "1", folder / "0")


@pytest.mark.slow
def test_a_report_says_how_many_jobs_have_not_begun(sweep, tmp_path, monkeypatch):
    def table():
        monkeypatch.setattr(sys, "argv", ["tightfit-report", str(tmp_path)])
        monkeypatch.setattr(Report, "draw", lambda _: None)
        report_cli.main()
        return (tmp_path / "report" / "table.md").read_text()

    (tmp_path / "broken").touch()
    overrides = "+model.name=a,b,c +model.fails=by_ctrl_c wandb.tags=[first,'a*']"
    assert sweep(overrides).built == "ab"
    assert sweep(f"{overrides} train.no_such_key=1,2").returncode == 1
    assert f"The sweep in {tmp_path / 'sweep'} has not begun 2 of its 3 jobs" in table()
    (tmp_path / "broken").unlink()
    assert sweep(overrides.replace("a,b,c", "c,b,a") + " train.log_every=2").built == "cb"
    assert "not begun" not in table()


def test_a_failure_is_reported_at_once_and_frees_its_memory(capsys, no_collector):
    held = []

    def job():
        held.append(weakref.ref(tensor := torch.zeros(1000)))
        try:
            raise KeyError(tensor)
        except KeyError as error:
            cycle = [error]  # noqa: F841
            raise RuntimeError("out of memory") from error

    with pytest.raises(JobFailed) as caught:
        contain_failure(job, 7, Path("sweep"), verbose=False)
    assert not gc.isenabled()
    assert held[0]() is None
    assert caught.value.__context__ is None
    assert capsys.readouterr().err.endswith("job 7 failed: RuntimeError: out of memory\n")


@pytest.mark.slow
def test_diverging_is_a_result_and_no_job_depends_on_those_before(sweep, tmp_path):
    first = sweep("+model.name=a optim.lr=0.1,1e30,0.1")
    assert (first.returncode, first.built) == (0, "aaa")
    assert statuses(tmp_path) == {"0": "finished", "1": "diverged", "2": "finished"}
    assert_same_run(tmp_path / "sweep" / "2", tmp_path / "sweep" / "0")
    again = sweep("+model.name=a optim.lr=0.1,1e30,0.1 wandb.project=other train.log_every=2")
    assert (again.returncode, again.built) == (0, "")


@pytest.mark.slow
def test_a_later_launch_never_displaces_a_result(sweep, tmp_path):
    sweep("seed=0")
    (snapshot := tmp_path / "sweep" / "0" / "snapshot.pt").unlink()
    assert "did you mean offline" in sweep("wandb.mode=ofline").stderr
    assert "another config" in sweep("seed=1 hydra.sweep.subdir=0").stderr
    assert statuses(tmp_path) == {"0": "finished"}
    assert sweep("+model.fails=null").returncode == 0  # which is not the model's default
    assert len(statuses(tmp_path)) == 2
    assert not snapshot.exists()


def test_a_power_cut_makes_no_finished_job_train_again(sweep, tmp_path):
    sweep("seed=0,1")
    folders = tmp_path / "sweep" / "0", tmp_path / "sweep" / "1"
    rows = list(map(rows_of, folders))
    (folders[0] / "summary.json").write_text("")
    for name in "origin.json", "config.yaml":
        (folders[1] / name).write_text("")
    again = sweep("seed=1,0")
    assert again.returncode == 0, again.stderr
    assert statuses(tmp_path) == {"0": "finished", "1": "finished"}
    assert list(map(rows_of, folders)) == rows  # their times too
    assert "seed: 1" in (folders[1] / "config.yaml").read_text()


@pytest.mark.slow
def test_a_sweep_with_more_values_runs_only_the_new_jobs(sweep, tmp_path):
    assert sweep("seed=0,1 +model.name=a,b").built == "abab"
    assert sweep("seed=0,1 +model.name=c,a,b").built == "cc"
    assert sweep("seed=0,1 +model.name=b,c,a").built == ""
    assert len(statuses(tmp_path)) == 6
    assert not list(tmp_path.rglob("earlier-*"))
    for config in tmp_path.glob("sweep/*/config.yaml"):
        assert config.read_text() == (config.parent / ".hydra" / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.nam=a,b", "did you mean name"),
        ("model._targt_=a", "did you mean _target_"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest(sweep, override, message):
    done = sweep(override)
    assert (done.returncode, done.built) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_sweep_is_not_resumed_as_a_run(sweep, tmp_path):
    sweep("seed=0")
    assert "run its command again" in command("resume=sweep", cwd=tmp_path).stderr
    elsewhere = command("resume=sweep/0 hydra.run.dir=other", cwd=tmp_path)
    assert "in its own folder" in elsewhere.stderr


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
@pytest.mark.slow
def test_launchers_run_and_skip_jobs_as_the_plain_sweep_does(sweep, tmp_path, launcher):
    assert sweep("+model.name=a +model.fails=later").built == "a"
    (tmp_path / "broken").touch()
    (tmp_path / "built").write_text("")
    overrides = f"{SWEEP} +model.name=b,a,c +model.fails=later hydra/launcher={launcher}"
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", *overrides.split()], cwd=tmp_path, timeout=300,
        env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 1
    assert "error: job 0 failed: ArithmeticError: no room" in done.stderr
    assert sorted((tmp_path / "built").read_text()) == ["b", "c"]
    assert list(statuses(tmp_path).values()) == ["finished", "failed", "finished"]
    plain, launched = (rows_of(tmp_path / "sweep" / job) for job in "02")
    assert [row["train/loss"] for row in launched] == [row["train/loss"] for row in plain]
    origin = json.loads((tmp_path / "sweep" / "2" / "origin.json").read_text())
    assert origin["choices"]["model"] == "custom"


def jobs_in(folder):
    origins = sorted(folder.glob("sweep/*/origin.json"))
    return [json.loads(origin.read_text())["job"] for origin in origins]


def test_a_key_of_one_option_neither_fails_the_others_nor_repeats_them(sweep, tmp_path):
    done = sweep("optim=sgd,adamw optim.beta2=0.8,0.9")
    assert done.returncode == 0, done.stderr
    assert jobs_in(tmp_path) == [
        "0: optim=sgd",
        "1: optim=adamw optim.beta2=0.8",
        "2: optim=adamw optim.beta2=0.9",
    ]


def test_a_key_with_one_value_goes_to_the_option_that_has_it(sweep, tmp_path):
    assert sweep("optim=sgd,adamw optim.beta2=0.8").returncode == 0
    assert jobs_in(tmp_path) == ["0: optim=sgd", "1: optim=adamw"]
    assert "beta2: 0.8" in (tmp_path / "sweep" / "1" / "config.yaml").read_text()


def test_a_job_that_rounds_nothing_runs_once_for_every_rounding(sweep, tmp_path):
    done = sweep("precision.format=null,e5m2 precision.rounding=up,down precision.diagnostics=true")
    assert done.returncode == 0, done.stderr
    assert jobs_in(tmp_path) == [
        "0: precision.format=null",
        "1: precision.format=e5m2 precision.rounding=up",
        "2: precision.format=e5m2 precision.rounding=down",
    ]


def test_a_job_that_names_no_format_runs_once_for_every_added_format(sweep, tmp_path):
    done = sweep("precision.format=null,own +precision.formats.own=[-1,0,1],[-1,1]")
    assert done.returncode == 0, done.stderr
    assert jobs_in(tmp_path) == [
        "0: precision.format=null",
        "1: precision.format=own precision.formats.own=[-1,0,1]",
        "2: precision.format=own precision.formats.own=[-1,1]",
    ]


def test_an_added_key_goes_to_the_option_with_a_target(sweep, tmp_path):
    done = sweep("optim=sgd,custom optim._target_=torch.optim.RMSprop +optim.alpha=0.8,0.9")
    assert done.returncode == 0, done.stderr
    assert jobs_in(tmp_path) == [
        "0: optim=sgd",
        "1: optim=custom optim.alpha=0.8",
        "2: optim=custom optim.alpha=0.9",
    ]


def test_a_key_that_no_job_can_use_is_refused(sweep):
    done = sweep("ckpt=none,block ckpt.budget=30%,50%")
    assert (done.returncode, done.built) == (1, "")
    assert "ckpt.budget needs ckpt=auto or ckpt=fit" in done.stderr
