"""A run that is stopped and resumed is the unbroken run, or an error that changes nothing."""

import json
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
import torch
from bits import assert_same_bits
from forked import Command, command
from hydra.utils import instantiate
from run_files import assert_same_run, files_of, rows_of, snapshot_of, summary_of, weights_of
from wandb_log import wandb_records

from tightfit.lab.errors import UsageError
from tightfit.lab.files import sole_use_of
from tightfit.lab.runs.folder import RunFolder
from tightfit.lab.runs.origin import fingerprint_of
from tightfit.lab.train.signals import HeldSignals
from tightfit.lab.train.trainer import Trainer

VERSION_1 = Path(__file__).parents[1] / "run_version_1"
TEXT = "data=text data.path=text.txt data.context=8 train.batch_size=8"  # 5 steps to an epoch
GPT = f"model=gpt model.depth=1 model.width=16 model.heads=2 model.dropout=0.2 {TEXT}"
ROUNDED = "precision=bf8 precision.rounding=stochastic precision.master_weights=false"
OWN = f"model=custom model._target_=restless.Net {TEXT}"
RESTLESS = """
import random
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        self.activation, self.dropout = nn.Tanh(), nn.Dropout()
        self.heat, self.counts = 1.0, np.zeros(2, np.int16)
        self.calls, self.mean = 0, torch.zeros(8)
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.training:
            self.calls, self.mean = self.calls + 1, (self.mean + x.detach().mean((0, 1))) / 2
            x = x + torch.randn(8, generator=self.generator) * self.numpy.random() / self.calls
            self.heat, self.dropout.p = self.heat * np.exp(-0.1), self.dropout.p * 0.9
            self.counts += 1
            x = self.dropout(x) * self.heat + int(self.counts[0]) / 10
            x = x * (1 + random.random() + np.random.randn() / 10)
        return self.head(self.activation(x - self.mean))

class Noisy(nn.Linear):
    def __init__(self, seed):
        super().__init__(8, 8)
        self.generator, self.mean = torch.Generator().manual_seed(seed), torch.zeros(8)

    def forward(self, x):
        x = super().forward(x).tanh()
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
            x = x + torch.randn(8, generator=self.generator) / 10
        return x - self.mean

def noisy_layers(vocabulary):
    layers = map(Noisy, range(4))
    return nn.Sequential(nn.Embedding(vocabulary, 8), *layers, nn.Linear(8, vocabulary))
"""


@pytest.fixture(autouse=True)
def _own_files(write_module):
    write_module("restless", RESTLESS)


_STOPPED_RUNS = {}


@pytest.fixture
def stopped(start, tmp_path):
    """Gives a run that was stopped after step 3. Each config is trained once, and then copied."""

    def copy(overrides):
        folder = tmp_path / "run"
        if overrides not in _STOPPED_RUNS:
            _STOPPED_RUNS[overrides] = files_of(start(overrides, stop_in=3))
        folder.mkdir(exist_ok=True)
        for path, content in _STOPPED_RUNS[overrides].items():
            (folder / path.name).write_bytes(content)
        return folder

    return copy


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "overrides",
    [
        f"{GPT} {ROUNDED} ckpt=block train.accumulate=2",
        slow(f"{GPT} {ROUNDED} precision.state_format=e5m6_g32"),
        f"{GPT} precision=fp8 precision.history=8 train.log_every=2",
        slow(f"{GPT} precision=nvfp4 precision.master_weights=false"),
        slow(f"{GPT} precision=bf16 precision.master_weights=false precision.update=kahan"),
        slow(f"{GPT} model=rev_gpt ckpt=reversible precision=fp16 precision.loss_scale={2**23}"),
        slow(f"{GPT} model.width=64 ckpt=auto ckpt.lossy=int4 ckpt.budget=85%"),
        slow(f"{GPT} model.depth=2 parallel=pipeline"),
        slow("model=convnet data.shift=2 train.batch_size=100 precision=bf8"),
        OWN,
    ],
)
def test_a_resumed_run_is_the_unbroken_one(start, overrides):
    unbroken, folder = start(overrides, "unbroken"), start(overrides, stop_in=3)
    assert summary_of(folder)["status"] == "interrupted"
    assert summary_of(folder)["steps"] == snapshot_of(folder)["step"] == 3
    start("resume=run", stop_in=2)  # at the end of an epoch
    start("resume=run/snapshot.pt")
    assert summary_of(folder)["status"] == "finished"
    assert_same_run(folder, unbroken)


@pytest.mark.parametrize(
    "ckpts", ["sequential", slow("block binomial selective offload auto")], ids=["one", "others"]
)
def test_layers_with_their_own_generator_and_mean_train_alike_under_every_ckpt(start, ckpts):
    def layers_of(ckpt, stop_in=None):
        overrides = f"{OWN} model._target_=restless.noisy_layers train.max_steps=3 ckpt={ckpt}"
        return start(overrides, ckpt, stop_in)

    plain = layers_of("none")
    # Trials have left the generators alone: each has drawn for the three steps only.
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        torch.randn(8, generator=generator)
    states = snapshot_of(plain)["ranks"][0]["random"]
    assert_same_bits(states["model.1.generator"], generator.get_state())

    for ckpt in ckpts.split():
        folder = layers_of(ckpt, stop_in=1)
        start(f"resume={folder}")
        assert_same_run(folder, plain, but=("time/", "memory/"))


@pytest.mark.slow
def test_a_resumed_run_makes_no_new_choice_from_timings(start, monkeypatch):
    planned = start(f"{GPT} ckpt=auto ckpt.budget=90%", "planned", stop_in=2)
    staged = start(f"{GPT} parallel=pipeline parallel.balance=time", "staged", stop_in=2)
    monkeypatch.delattr("tightfit.plan")
    monkeypatch.delattr("tightfit.pipeline.module.find_balance")
    for folder in planned, staged:
        start(f"resume={folder}")
        assert summary_of(folder)["status"] == "finished"


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_as_the_unbroken_one(tmp_path):
    settings = f"{GPT} {ROUNDED} wandb.mode=disabled train.epochs=30 train.snapshot_every=2"
    unbroken = command(settings, "hydra.run.dir=unbroken", cwd=tmp_path)
    assert unbroken.returncode == 0, unbroken.stderr

    moments, folder, arguments = random.Random(0), tmp_path / "run", f"{settings} hydra.run.dir=run"
    metrics = folder / "metrics.jsonl"
    for step in [0, *sorted(moments.sample(range(1, 60), 5))]:
        job = Command(arguments, cwd=tmp_path)
        if step:
            job.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= step)  # noqa: B023
            time.sleep(moments.uniform(0, 0.03))
        else:  # while it is loading
            job.wait_until((folder / ".hydra" / "overrides.yaml").exists)
        job.process.kill()
        assert job.end().returncode == -signal.SIGKILL
        arguments = "resume=run"
    done = command(arguments, cwd=tmp_path)
    assert "resumed after step" in done.stdout, done.stderr
    assert [row["step"] for row in rows_of(folder)] == list(range(1, 151))
    assert_same_run(folder, tmp_path / "unbroken")
    assert not [*folder.glob(".*partial"), *tmp_path.glob("outputs")]


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGTERM])
def test_a_signal_ends_a_sweep_with_a_snapshot(tmp_path, number):
    sweep = "-m seed=0,1 wandb.mode=disabled train.epochs=9999 hydra.sweep.dir=sweep"
    job, folder = Command(sweep, GPT, cwd=tmp_path), tmp_path / "sweep" / "0"
    job.wait_until((folder / "metrics.jsonl").exists)
    os.kill(job.process.pid, number)
    assert job.end().returncode == 128 + number
    assert f"go on with: resume={folder}" in job.stdout
    assert "add hydra.sweep.dir=sweep" in job.stderr
    assert summary_of(folder)["status"] == "interrupted"
    assert snapshot_of(folder)["step"] == len(rows_of(folder))
    assert not (tmp_path / "sweep" / "1").exists()


def test_a_closed_pipe_costs_neither_the_snapshot_nor_the_interrupt(start):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):
        folder = start(GPT, stop_in=5)
    assert (summary_of(folder)["status"], snapshot_of(folder)["step"]) == ("interrupted", 5)


def test_a_terminal_that_hangs_up_gets_a_snapshot(tmp_path):
    terminal, inner_end = os.openpty()
    settings = "wandb.mode=disabled train.epochs=9999 hydra.run.dir=run"
    job = Command(settings, GPT, cwd=tmp_path, terminal=os.ttyname(inner_end))
    os.set_blocking(terminal, False)
    metrics = tmp_path / "run" / "metrics.jsonl"

    def has_taken(steps):
        with suppress(OSError):
            os.read(terminal, 2**16)  # or the job would block on its output
        return metrics.exists() and metrics.read_text().count("\n") >= steps

    job.wait_until(lambda: has_taken(1))
    os.close(inner_end)
    os.close(terminal)  # writing to it now fails, some time before a shell passes on the signal
    later = metrics.read_text().count("\n") + 7
    job.wait_until(lambda: metrics.read_text().count("\n") >= later)
    os.kill(job.process.pid, signal.SIGHUP)
    assert job.end().returncode == 128 + signal.SIGHUP
    assert summary_of(metrics.parent)["status"] == "interrupted"
    assert snapshot_of(metrics.parent)["step"] == len(rows_of(metrics.parent))


POWER_CUTS = {
    "empty": lambda content: b"",
    "zeros": lambda content: bytes(len(content)),
    "cut short": lambda content: content[: len(content) // 2],
    "garbage": lambda content: random.Random(0).randbytes(2000),
}


@pytest.mark.parametrize("damage", POWER_CUTS)
def test_a_sound_snapshot_resumes_after_a_power_cut(start, stopped, damage):
    unbroken, folder = start(GPT, "unbroken"), stopped(GPT)
    config = (folder / "config.yaml").read_text()
    for name in "summary.json", "config.yaml", "origin.json":
        (folder / name).write_bytes(POWER_CUTS[damage]((folder / name).read_bytes()))
    rows = (folder / "metrics.jsonl").read_bytes()
    (folder / "metrics.jsonl").write_bytes(rows + POWER_CUTS[damage](rows) + b"\n7\n{}\n\0")
    assert_same_run(start("resume=run"), unbroken)
    assert (folder / "config.yaml").read_text() == config
    assert RunFolder(folder).read("origin.json")["fingerprint"] == fingerprint_of(
        snapshot_of(unbroken)["config"]
    )


def test_lost_metrics_are_a_warning(start, capsys):
    folder = start(GPT)
    loss = summary_of(folder)["val/loss"]
    for name in ("metrics.jsonl", "summary.json"):
        (folder / name).unlink()
    summary = summary_of(start("resume=run"))
    assert (summary["status"], summary["steps"], summary["val/loss"]) == ("finished", 8, loss)
    assert "lacks steps" in capsys.readouterr().err


def test_the_command_takes_keys_that_only_the_stored_config_has(start, tmp_path):
    folder = start(GPT, stop_in=3)
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    done = command(
        "resume=run data.path=moved.txt model.width=16 hydra.job.chdir=true", cwd=tmp_path
    )
    assert summary_of(folder)["status"] == "finished", done.stderr


def test_only_a_later_second_interrupt_does_not_wait(monkeypatch):
    def interrupt_at(*moments):
        with HeldSignals() as signals:
            for moment in moments:
                monkeypatch.setattr(time, "monotonic", lambda now=moment: now)
                signal.raise_signal(signal.SIGINT)
            assert signals.pending.pop() == signal.SIGINT

    interrupt_at(0, 0.1)
    with pytest.raises(KeyboardInterrupt):
        interrupt_at(0, 5)


def test_a_launchers_own_handler_runs_after_the_snapshot(start, tmp_path):
    seen = []
    earlier = signal.signal(signal.SIGINT, lambda *_: seen.append(snapshot_of(tmp_path / "run")))
    try:
        folder = start(GPT, stop_in=3)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert [snapshot["step"] for snapshot in seen] == [3]
    assert summary_of(folder)["status"] == "finished"


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("", [8]),
        ("train.snapshot_every=3", [3, 6, 8]),
        ("train.snapshot_minutes=1e-9", [1, 2, 3, 4, 5, 6, 7, 8]),
    ],
)
def test_snapshots_come_at_intervals(start, monkeypatch, overrides, steps):
    written = []
    monkeypatch.setattr(RunFolder, "write_snapshot", lambda _, state: written.append(state["step"]))
    start(f"{GPT} {overrides}")
    assert written == steps


def test_a_full_disk_leaves_the_previous_snapshot_whole(start):
    unbroken, folder = start(GPT, "unbroken"), start(GPT, stop_in=3)
    before, limits = (
        (folder / "snapshot.pt").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    for room in (len(before) // 2, len(before) - 2000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # the system refuses the rest
        try:
            with pytest.raises(OSError, match=r"File too large: .*snapshot\.pt"):
                start("resume=run")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (folder / "snapshot.pt").read_bytes() == before
        assert not list(folder.glob(".*partial"))
        assert "File too large" in summary_of(folder)["error"]
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "train/lo')
    assert_same_run(start("resume=run"), unbroken)


@pytest.mark.parametrize("overrides", [GPT, f"{GPT} optim.lr=1e30"], ids=["finished", "diverged"])
def test_a_run_that_has_ended_takes_no_more_steps(start, capsys, overrides):
    unbroken, folder = start(overrides, "unbroken"), start(overrides)
    before = files_of(folder)
    start("resume=run")
    assert files_of(folder) == before
    assert "nothing to do" in capsys.readouterr().out

    # As if it had been killed just after its last snapshot.
    (folder / "summary.json").write_text(json.dumps({"format_version": 1, "status": "running"}))
    assert_same_run(start("resume=run"), unbroken)


def test_the_final_weights_are_scored_again_if_their_row_is_lost(start):
    folder = start(GPT)
    *earlier, last = rows_of(folder)
    assert any("val/loss" in row for row in earlier)
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in earlier))
    (folder / "summary.json").write_text(json.dumps({"format_version": 1, "status": "running"}))
    assert summary_of(start("resume=run"))["val/loss"] == last["val/loss"]


@pytest.mark.parametrize(
    ("error", "shown"), [(KeyError("mine"), "Traceback"), (UsageError("mine"), "error: mine")]
)
def test_a_held_signal_does_not_hide_an_error(capsys, error, shown):
    def fail():
        with HeldSignals():
            signal.raise_signal(signal.SIGINT)
            raise error

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert capsys.readouterr().err.startswith(shown)


def edited(name, change):
    def edit(tmp_path):
        (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
        sys.modules.pop("restless", None)

    return edit


def replaced(name, old, new):
    return edited(name, lambda content: content.replace(old.encode(), new.encode()))


def with_a_flipped_weight(tmp_path):
    weight = weights_of(tmp_path / "run")["head.weight"].numpy().tobytes()
    flipped = bytes([weight[0] ^ 1]) + weight[1:]
    edited("run/snapshot.pt", lambda content: content.replace(weight, flipped))(tmp_path)


def saved(**changes):
    return lambda path: torch.save(snapshot_of(path / "run") | changes, path / "run/snapshot.pt")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (edited("run/snapshot.pt", lambda content: content[:-100]), "truncated or damaged"),
        (edited("run/snapshot.pt", lambda _: b""), "truncated or damaged"),
        (lambda path: (path / "run/snapshot.pt").unlink(), "of step 3, is missing"),
        (with_a_flipped_weight, "truncated or damaged"),
        (saved(format_version=3), "format version 3; upgrade"),
        (saved(labels=Path()), "weights_only"),
        (saved(ranks=[{}, {}]), "had 2 processes and now has 1"),
        (replaced("restless.py", "8", "9"), r"model has changed .* embedding.weight was .*8\)"),
        (replaced("restless.py", "Tanh", "ReLU"), "activation was Tanh, and is now ReLU"),
        (replaced("text.txt", "lazy", "zaly"), "the data has changed"),
        (replaced("run/config.yaml", "seed: 0", "seed: 1"), "with seed=0, not 1"),
        (replaced("run/summary.json", '"format_version": 2', '"format_version": 3'), "upgrade"),
        ("train.epochs=9", "with train.epochs=4, not 9"),
        ("+model.extra=null", r"model.extra=\(unset\), not None"),
        ("precision=bf8", "with precision=fp32, not bf8"),
        ("+train.epoch=9", "did you mean train.epochs"),
        ("resume=nowhere", "no such folder"),
        ("resume=.", "it has no config.yaml"),
    ],
)
def test_what_cannot_be_resumed_is_one_line_and_changes_nothing(
    start, stopped, tmp_path, harm, message
):
    folder = stopped(OWN)
    if callable(harm):
        harm(tmp_path)
    before = files_of(folder)
    with pytest.raises(UsageError, match=message) as caught:
        start(f"resume=run {'' if callable(harm) else harm}")
    assert "\n" not in str(caught.value)
    assert files_of(folder) == before


def test_two_processes_cannot_train_in_one_folder(start, stopped):
    with sole_use_of(stopped(GPT)), pytest.raises(UsageError, match="another process"):
        start("resume=run")


def test_a_run_resumes_from_elsewhere_and_with_its_first_command(start, tmp_path, monkeypatch):
    unbroken, folder = start(OWN, "unbroken"), start(OWN, stop_in=2)
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    start(f"{OWN} data.path=moved.txt train.snapshot_every=1 resume=run", stop_in=2)
    (tmp_path / "moved.txt").rename(tmp_path / "text.txt")

    monkeypatch.chdir(unbroken)
    sys.path.remove(str(tmp_path))
    del sys.modules["restless"]
    start("resume=../run")
    assert_same_run(folder, unbroken)


def test_a_resumed_run_keeps_its_threads_or_warns(start, tmp_path, monkeypatch, capsys):
    conditions, asked = snapshot_of(start(GPT, stop_in=2))["conditions"], []
    saved(conditions=conditions | {"threads": 64})(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setattr("tightfit.lab.state.snapshot.usable_cores", lambda: 64)
    start("resume=run")
    assert asked == [64]
    assert "warning: the run had threads 64" in capsys.readouterr().out


def test_wandb_keeps_the_run_and_gets_each_step_once(start):
    folder = start(f"{GPT} wandb.mode=offline", stop_in=3)
    start("resume=run")
    logs = [list(wandb_records(log)) for log in folder.glob("wandb/offline-run-*/*.wandb")]
    ids = {record.run.run_id for log in logs for record in log if record.HasField("run")}
    assert ids == {json.loads((folder / "origin.json").read_text())["wandb_id"]}
    steps = [[r.history.step.num for r in log if r.HasField("history")] for log in logs]
    assert sorted(steps) == [[1, 2, 3], [1, 2, 3, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize("ckpt", [slow("sequential"), "reversible"])
def test_the_weights_load_into_the_plain_model(start, ckpt):
    overrides = f"model=rev_gpt model.depth=2 ckpt={ckpt} precision=fp8 precision.history=2"
    snapshot = snapshot_of(start(f"{GPT} {overrides} train.max_steps=1"))
    model = instantiate(snapshot["config"]["model"], vocabulary=len(snapshot["labels"]), context=8)
    model.load_state_dict(snapshot["model"], strict=True)
    torch.testing.assert_close(dict(model.state_dict()), snapshot["model"], rtol=0, atol=0)


@pytest.mark.parametrize(("saved_as", "encoding"), [("utf-16", "utf-8"), ("utf-16-le", "utf-16")])
def test_an_earlier_releases_run_on_utf_16_goes_on(
    start, tmp_path, monkeypatch, saved_as, encoding
):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    (folder / "text.txt").write_text((folder / "text.txt").read_text(), saved_as)
    snapshot = snapshot_of(folder)
    snapshot["config"]["data"]["encoding"] = encoding
    torch.save(snapshot, folder / "snapshot.pt")
    RunFolder(folder).write_config(snapshot["config"])
    monkeypatch.chdir(folder)

    start(f"resume={folder}", stop_in=1)  # so that today's code has written the next snapshot
    start(f"resume={folder}")
    unbroken = json.loads((VERSION_1 / "unbroken_losses.json").read_text())
    assert [row["train/loss"] for row in rows_of(folder)] == pytest.approx(unbroken, abs=0.01)
    assert summary_of(start(f"evaluate={folder}", "scored"))["status"] == "finished"


def test_a_new_run_keeps_to_the_encoding_that_it_names(start, tmp_path):
    (text := tmp_path / "text.txt").write_text(content := "the quick brown fox jumps. " * 40)
    folder = start(f"{GPT} data.path={text}", stop_in=2)
    text.write_text(content, "utf-16")
    with pytest.raises(UsageError, match=r"is not utf-8 .* set data\.encoding"):
        start(f"resume={folder}")
    start(f"resume={folder} data.encoding=utf-16")
    assert summary_of(folder)["status"] == "finished"


def test_a_run_folder_of_format_version_1_opens_whole(start, tmp_path, monkeypatch):
    """Never make this folder again: it stands for those that users have stored."""
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    stored, rows = snapshot_of(folder), rows_of(folder)
    assert stored["format_version"] == summary_of(folder)["format_version"] == 1
    assert RunFolder(folder).is_run_of(stored["config"])
    monkeypatch.chdir(folder)  # where its text is

    # What is loaded and stored again, with no step between, is what was stored.
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "backward", lambda *_: torch.zeros(()))
        patch.setattr(Trainer, "update", lambda _: None)
        again = snapshot_of(start(f"resume={shutil.copytree(folder, tmp_path / 'copy')}", "copy"))
    (rank,), (stored_rank,) = again["ranks"], stored["ranks"]
    for key in ("buffers", "loss_scale"):
        assert stored_rank[key]
        torch.testing.assert_close(rank[key], stored_rank[key], rtol=0, atol=0)
    states = (each["optimizer"]["state"] for each in (rank, stored_rank))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    torch.testing.assert_close(again["model"], stored["model"], rtol=0, atol=0)
    assert again["plan"]["operators"] == stored["plan"]["operators"] != []

    start(f"resume={folder}")
    assert rows_of(folder)[:3] == rows
    assert summary_of(folder)["status"] == "finished"
    # The unbroken run's, within what another CPU's rounding may do.
    unbroken = json.loads((VERSION_1 / "unbroken_losses.json").read_text())
    assert [row["train/loss"] for row in rows_of(folder)] == pytest.approx(unbroken, abs=0.01)
