"""Two real processes under torchrun, on 127.0.0.1. Starting is slow, so jobs share a start."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bits import assert_same_bits
from run_files import assert_same_run, files_of, rows_of, summary_of, weights_of
from wandb_log import wandb_records

ROOT = Path(__file__).parents[3]
TINY = "model.depth=2 model.width=16 model.heads=2 data.context=8 train.batch_size=8 device=cpu"
GPT = f"model=gpt {TINY} train.max_steps=5 optim.lr=0.01 optim.clip=0.1"
REV_GPT = f"model=rev_gpt {TINY} train.max_steps=2 model.dropout=0.1 parallel=ddp"
AS_ONE_PROCESS = {
    "ddp": "parallel=ddp train.accumulate=3",
    "fsdp": "parallel=fsdp ckpt=block",
    "1f1b": "parallel=stages train.accumulate=2 parallel.chunks=2",
    "gpipe": "parallel=stages parallel.schedule=gpipe ckpt=selective",
}
MASKED = f"{GPT} +callbacks.mask._target_=masking.Prompts"
WEIGHTED = f"{MASKED} loss=custom loss._target_=masking.weighted"
MASKING = """
import torch

def weighted():
    return torch.nn.CrossEntropyLoss(torch.arange(28.0) ** 2)

class Prompts:
    def before_step(self, step):
        inputs, targets = step.batch
        step.batch = inputs, targets.masked_fill((inputs[:, :1] % 2 == 0) | (inputs > 15), -100)
"""
EXACT = ["sequential", "auto", "reversible"]
OVERFLOW = f"{GPT} train.max_steps=3 precision=bf8"
ROUNDED = "precision.master_weights=false precision.update=stochastic"
DROPPING = f"{GPT} model.dropout=0.2 precision=fp8 precision.history=8 precision.loss_scale=4"
# Its activations outweigh its weights, and the ranks get batches of 4 and 3.
DEEP = f"{GPT} model.depth=4 model.dropout=0.2 data.context=64 train.batch_size=7 parallel=fsdp"
RESUMED = {
    "fit": f"{DEEP} ckpt=fit ckpt.budget=50%",
    "ddp": f"{DROPPING} parallel=ddp {ROUNDED} ckpt=auto ckpt.lossy=int4 ckpt.budget=90%",
    "fsdp": f"{DROPPING} parallel=fsdp",
    "stages": f"{DROPPING} parallel=stages parallel.chunks=2",
}
JOBS = {
    **{f"{kind}-{name}": job for name, job in RESUMED.items() for kind in ("whole", "stopped")},
    **{name: f"{GPT} {overrides}" for name, overrides in AS_ONE_PROCESS.items()},
    **{f"masked-{name}": f"{MASKED} {AS_ONE_PROCESS[name]}" for name in ("ddp", "1f1b")},
    **{f"weighted-{x}": f"{WEIGHTED} {AS_ONE_PROCESS[x]}" for x in ("ddp", "fsdp", "1f1b")},
    "uneven": f"{GPT} parallel=ddp train.batch_size=5",
    **{
        f"{ckpt}-{precision}": f"{REV_GPT} ckpt={ckpt} precision={precision}"
        for ckpt in ("none", *EXACT)
        for precision in ("fp32", "bf8")
    },
    "overflow-ddp": f"{OVERFLOW} parallel=ddp {ROUNDED}",
    "overflow-fsdp": f"{OVERFLOW} parallel=fsdp",
    "overflow-stages": f"{OVERFLOW} parallel=stages parallel.chunks=2",
    "without-fit": DEEP,
    "too-small": f"{DEEP} ckpt=fit ckpt.budget=1KiB",
    "refused": f"{GPT} parallel=fsdp precision.state_format=bf16",
}
pytestmark = pytest.mark.slow


def torchrun(*arguments, cwd):
    launcher = "-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"  # any free port
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, *launcher.split(), *meeting.split(), *map(str, arguments)],
        cwd=cwd, env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    ) as job:  # fmt: skip
        try:
            output, errors = job.communicate(timeout=300)
        finally:
            job.terminate()  # which torchrun passes on to its ranks; a kill would leave them
    return job.returncode, output, errors


def write_text(folder):
    (path := folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    return f"data.path={path}"


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """The folder in which all JOBS have run, once for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "jobs.json").exists():
            (folder / "masking.py").write_text(MASKING)
            common = [write_text(folder), "wandb.mode=disabled"]
            listed = {name: [*overrides.split(), *common] for name, overrides in JOBS.items()}
            (folder / "jobs.json").write_text(json.dumps(listed))
            code, _, errors = torchrun(
                Path(__file__).with_name("ranks_script.py"), folder, cwd=folder
            )
            assert code == 0, errors
    return folder


def figures_of(folder):
    rows = rows_of(folder)
    return [
        value for row in rows for key, value in row.items() if key.startswith(("train/", "val/"))
    ]


def notes_of(jobs, name, key):
    return [json.loads((jobs / f"rank{rank}.json").read_text())[name][key] for rank in (0, 1)]


@pytest.mark.parametrize("name", [*AS_ONE_PROCESS, "uneven"])
def test_ranks_train_as_one_process_does(jobs, run, tmp_path, name):
    size = 5 if name == "uneven" else 8
    alone, rows = run(*GPT.split(), f"train.batch_size={size}", write_text(tmp_path))
    assert len(rows) == 5
    assert figures_of(jobs / name) == pytest.approx(figures_of(alone), abs=1e-5, rel=1e-6)
    torch.testing.assert_close(weights_of(jobs / name), weights_of(alone), rtol=0, atol=1e-4)

    summary, whole = summary_of(jobs / name), summary_of(alone)
    assert summary["parameters"] == whole["parameters"]
    peaks = [summary[f"memory/rank_{rank}/step_peak_bytes"] for rank in (0, 1)]
    assert 0 < min(peaks) <= max(peaks) == summary["memory/step_peak_bytes"]
    for key in "memory/weight_bytes", "memory/optimizer_bytes":
        assert (summary[key] < 0.6 * whole[key]) == (name in ("fsdp", "1f1b", "gpipe"))


@pytest.mark.parametrize(
    "name", ["masked-ddp", "masked-1f1b", "weighted-ddp", "weighted-fsdp", "weighted-1f1b"]
)
def test_ranks_weight_their_parts_by_the_targets_that_count(
    jobs, run, write_module, tmp_path, name
):
    write_module("masking", MASKING)
    alone, _ = run(*(MASKED if "masked" in name else WEIGHTED).split(), write_text(tmp_path))
    assert figures_of(jobs / name) == pytest.approx(figures_of(alone), abs=1e-5, rel=1e-6)


def test_ranks_get_their_own_samples_and_random_numbers(jobs):
    assert notes_of(jobs, "uneven", "samples") == [3, 2]
    assert len(set(notes_of(jobs, "uneven", "draw"))) == 2


@pytest.mark.parametrize("precision", ["fp32", "bf8"])
@pytest.mark.parametrize("ckpt", EXACT)
def test_checkpoints_are_exact_under_ddp(jobs, ckpt, precision):
    saving, plain = jobs / f"{ckpt}-{precision}", jobs / f"none-{precision}"
    assert figures_of(saving) == figures_of(plain)
    assert_same_bits(weights_of(saving), weights_of(plain))
    key = "memory/step_peak_bytes"
    assert summary_of(saving)[key] < summary_of(plain)[key]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "stages"])
def test_ranks_skip_an_overflowed_step_together(jobs, parallel):
    assert notes_of(jobs, f"overflow-{parallel}", "moved") == [[True, False, True]] * 2
    assert notes_of(jobs, f"overflow-{parallel}", "scale") == [2048] * 2


def test_replicas_round_their_weights_alike(jobs):
    assert len(set(notes_of(jobs, "overflow-ddp", "checksum"))) == 1


@pytest.mark.parametrize("parallel", RESUMED)
def test_ranks_stop_together_and_resume_bit_for_bit(jobs, parallel):
    assert notes_of(jobs, f"stopped-{parallel}", "stopped_after") == [2, 2]
    measured = "time/", "memory/"  # gloo's threads free memory when they get to it
    assert_same_run(jobs / f"stopped-{parallel}", jobs / f"whole-{parallel}", measured)


@pytest.mark.parametrize("name", ["whole-fit", "stopped-fit"])
def test_fit_under_fsdp_gives_the_plain_runs_bits_in_less_memory(jobs, name):
    fitted, plain = jobs / name, jobs / "without-fit"
    assert figures_of(fitted) == figures_of(plain)
    assert_same_bits(weights_of(fitted), weights_of(plain))
    summary, without = summary_of(fitted), summary_of(plain)
    assert summary["memory/total_bytes"] <= summary["memory/total_budget_bytes"]
    assert summary["memory/optimizer_bytes"] == without["memory/optimizer_bytes"]
    for rank in 0, 1:  # the profiler measures these, and not `fit`
        key = f"memory/rank_{rank}/step_peak_bytes"
        assert summary[key] < 0.55 * without[key]


def test_a_budget_that_fsdp_cannot_keep_ends_every_rank(jobs):
    first, second = notes_of(jobs, "too-small", "error")
    assert first == second
    assert first.startswith("ckpt.budget: on rank")


def test_fsdp_refuses_a_packed_optimiser(jobs):
    assert all("cannot round or pack" in error for error in notes_of(jobs, "refused", "error"))
    assert not files_of(jobs / "refused")


FRAGILE = """
import os
from torch import nn

class Net(nn.Embedding):
    def __init__(self, vocabulary, fails):
        super().__init__(vocabulary, vocabulary)
        self.fails, self.start = fails and os.environ["RANK"] == "1", self.weight.sum().item()

    def forward(self, tokens):
        if self.fails and self.weight.sum().item() != self.start:
            raise ArithmeticError("after the first update")
        return super().forward(tokens)
"""


def test_ranks_share_a_folder_and_a_wandb_run_and_end_when_one_fails(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    sweep = "-m model=custom model._target_=fragile.Net +model.fails=false,true,false parallel=ddp"
    data = "data=text data.context=8 train.batch_size=8 train.max_steps=3 device=cpu"
    code, output, errors = torchrun(
        ROOT / "train.py", *sweep.split(), *data.split(), write_text(tmp_path), cwd=tmp_path
    )
    assert code != 0
    assert "error on rank 1: ArithmeticError: after the first update" in errors
    assert output.count("parallel: 2 replicas") == 2

    (folder,) = tmp_path.glob("outputs/*/*")
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["0", "1", "jobs.json", "multirun.yaml"]
    assert [summary_of(folder / job)["status"] for job in "01"] == ["finished", "failed"]
    (log,) = folder.glob("0/wandb/offline-run-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(log)) == 3
