"""Results from before and after a change to the data or to the user's code are never mixed."""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch
from configs import composed
from run_files import assert_same_run, files_of, summary_of

from tightfit.lab.errors import UsageError
from tightfit.lab.report import cli as report
from tightfit.lab.report import reporting
from tightfit.lab.runs.jobs import run_job

OWN = (
    "model=custom model._target_=study.Net data=custom data._target_=study.points data.workers=0 "
    "train.batch_size=8"
)
TEXT = "model=gpt model.depth=1 model.width=8 model.heads=2 data.path=text.txt data.context=8 "
TEXT += "train.batch_size=8"
STUDY = """
from pathlib import Path
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset
import helpers
from helpers import SCALE as FACTOR

class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)

def points(count=40, streams=False):
    inputs = torch.randn(count + 16, 4)
    targets = inputs[:, :3].argmax(1)
    if Path("relabelled").exists():
        changed = slice(*map(int, Path("relabelled").read_text().split()))
        targets[changed] = (targets[changed] + 1) % 3
    train, held = map(TensorDataset, inputs.split(count), targets.split(count))
    return Stream(train) if streams else train, held

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):  # a comment
        return super().forward(helpers.squash(x)) * FACTOR

def unused():
    return 1

CALLS = []

def spoils_the_process(step):
    CALLS.append(step.number)
    torch.set_default_dtype(torch.float64)
    return {"calls": len(CALLS)}
"""
HELPERS = "SCALE = 2\n\ndef squash(x):\n    return x.tanh()\n"


@pytest.fixture(autouse=True)
def _own_files(write_module):
    write_module("study", STUDY)
    write_module("helpers", HELPERS)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    for module in ("study", "helpers"):
        sys.modules.pop(module, None)


def relabel(samples="39 40"):
    Path("relabelled").write_text(samples)


def change_the_text():
    edit("text.txt", "lazy", "zaly")


def job(number, overrides):
    """Runs a job of the sweep in the folder `sweep`."""
    length = "" if "evaluate=" in overrides else "train.max_steps=2"
    config, origin = composed("wandb.mode=disabled", length, overrides)
    (folder := Path("sweep", str(number))).mkdir(parents=True, exist_ok=True)
    run_job(config, folder, dataclasses.replace(origin, sweep="sweep"), in_sweep=True)
    return folder


@pytest.mark.parametrize(
    ("overrides", "samples"),
    [
        ("", "39 40"),
        ("", "54 55"),  # in the validation set
        ("+data.streams=true data.epoch_size=40", "39 40"),
        ("+data.count=20000", "8 20000"),  # of which the run reads 64
    ],
)
def test_a_resume_notices_a_changed_label(start, overrides, samples):
    before = files_of(folder := start(f"{OWN} {overrides}", stop_in=3))
    relabel(samples)
    with pytest.raises(UsageError, match=r"the data has changed.*allow=changed_data"):
        start("resume=run")
    assert files_of(folder) == before
    assert summary_of(start("resume=run allow=changed_data"))["status"] == "finished"


def test_the_user_may_have_less_data_checked(start):
    start(f"{OWN} data.checked_samples=16", stop_in=3)
    relabel("15 16")
    with pytest.raises(UsageError, match="the data has changed"):
        start("resume=run")
    relabel("16 17")
    start("resume=run")


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("study.py", "* FACTOR", "/ FACTOR", "study.Net"),
        ("helpers.py", "tanh", "relu", "helpers.squash"),
        ("helpers.py", "2", "3", "helpers.SCALE"),
    ],
)
def test_a_resume_and_an_evaluation_notice_changed_code(start, file, old, new, named):
    start(OWN, stop_in=3)
    edit(file, old, new)
    for command in ("evaluate=run", "resume=run"):
        with pytest.raises(UsageError, match=f"^{named} has changed.*allow=changed_code"):
            start(command, "other")
        start(f"{command} allow=changed_code", "other")


def test_comments_and_code_that_the_run_does_not_use_may_change(start):
    unbroken, folder = start(OWN, "unbroken"), start(OWN, stop_in=3)
    edit("study.py", "# a comment", "\n        # another")
    edit("study.py", "return 1", "return 2")
    start("resume=run")
    assert_same_run(folder, unbroken)


def test_an_evaluation_notices_changed_data(start):
    start(OWN)
    relabel("54 55")
    with pytest.raises(UsageError, match="the data has changed since the run"):
        start("evaluate=run", "scored")


@pytest.mark.parametrize(
    ("first", "change", "later"),
    [
        (TEXT, change_the_text, "ckpt=block"),
        (TEXT, change_the_text, "data.context=4"),
        (OWN, relabel, "optim.lr=0.5"),
        (OWN, relabel, "seed=1"),
        (OWN, lambda: edit("helpers.py", "tanh", "relu"), "seed=1"),
    ],
    ids=["ckpt", "context", "rate", "seed", "code"],
)
def test_a_sweep_neither_keeps_nor_adds_a_job_after_a_change(first, change, later):
    before = files_of(finished := job(0, first))
    job(1, f"{first} {later}")
    job(0, first)
    change()
    for number, overrides in (0, first), (2, f"{first} {later} optim.momentum=0.5"):
        with pytest.raises(UsageError, match=r"has changed since the job in sweep/\d ran"):
            job(number, overrides)
        job(number, f"{overrides} allow=[changed_data,changed_code]")
    assert files_of(finished) == before


def test_a_new_seed_is_checked_by_reading_an_earlier_jobs_data_again():
    job(0, OWN)
    relabel()
    with pytest.raises(UsageError, match="the data has changed"):
        job(1, f"{OWN} seed=1")


def test_a_sweep_notices_that_the_run_that_it_starts_from_has_gone_on(start):
    start(OWN, stop_in=3)
    job(0, "init=run")
    start("resume=run")
    with pytest.raises(UsageError, match="run has changed since the job"):
        job(1, "init=run seed=1")


def test_an_evaluation_is_run_again_for_other_weights_of_the_same_step(start):
    for scale in ("3", "4"):
        edit("helpers.py", "SCALE = ", f"SCALE = {scale} + ")
        loss = summary_of(start(OWN))["val/loss"]
        assert summary_of(job(0, "evaluate=run"))["val/loss"] == loss


def test_a_job_finds_the_process_as_the_first_one_did():
    overrides = f"{OWN} +callbacks.mine._target_=study.spoils_the_process"
    assert_same_run(job(0, overrides), job(1, overrides))
    assert torch.get_default_dtype() == torch.float32


def test_the_report_does_not_compare_runs_on_changed_data(start, monkeypatch, capsys):
    def show(*options):
        monkeypatch.setattr(sys, "argv", ["report", ".", *options])
        monkeypatch.setattr(reporting, "save_plots", lambda *_: [])
        report.main()
        return Path("report/table.md").read_text()

    start(f"{TEXT} train.max_steps=1", "first")
    start(f"{TEXT} train.max_steps=1 seed=1", "second")
    assert "2 finished" in show()
    change_the_text()
    start(f"{TEXT} train.max_steps=1 seed=2", "third")
    with pytest.raises(SystemExit, match="the data changed between second and third"):
        show()
    assert "1 finished" in show("--where", "data_version=2")
    assert "3 finished" in show("--over", "data_version")
