"""The lab's command on the simulated device, which `device=auto` picks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from run_files import assert_same_run, rows_of, snapshot_of, summary_of
from simulated_device.build import needs_a_compiler

ROOT = Path(__file__).parents[3]
GPT = (
    "model=gpt model.depth=3 model.width=32 model.heads=2 model.dropout=0.2 precision=bf8 "
    "data=text data.path=text.txt data.context=16 train.batch_size=8 train.max_steps=4"
)
INTERRUPTING = f"""
import runpy, signal
from tightfit.lab.train.trainer import Trainer
step = Trainer.update
Trainer.update = lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments)
runpy.run_path({str(ROOT / "train.py")!r}, run_name="__main__")
"""
pytestmark = [needs_a_compiler, pytest.mark.slow]


def simulated(folder, arguments, script=ROOT / "train.py"):
    command = [sys.executable, ROOT / "tests" / "simulated_device", script, *arguments.split()]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert "parameters on sim" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


def losses_of(folder):
    return [row["train/loss"] for row in rows_of(folder)]


def test_the_title_command_has_the_cpus_losses_and_no_higher_peak(tmp_path):
    title = "ckpt=sequential precision=bf8 train.max_steps=2 wandb.mode=disabled"
    simulated(tmp_path, f"-m device=auto,cpu {title} hydra.sweep.dir=sweep")
    on_device, on_cpu = tmp_path / "sweep/0", tmp_path / "sweep/1"
    assert losses_of(on_device) == losses_of(on_cpu)
    peaks = [summary_of(run)["memory/step_peak_bytes"] for run in (on_device, on_cpu)]
    # The CPU's peak includes its convolutions' scratch, which depends on the machine.
    assert 0.5 * peaks[1] < peaks[0] < 1.15 * peaks[1]


def test_each_saving_is_bit_equal_to_none_and_a_run_resumes(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 30)
    (tmp_path / "interrupting.py").write_text(INTERRUPTING)
    common, savings = f"{GPT} deterministic=true wandb.mode=disabled", "none,offload,binomial,auto"
    simulated(tmp_path, f"-m ckpt={savings} {common} hydra.sweep.dir=sweep")
    runs = [tmp_path / "sweep" / str(number) for number in range(4)]
    assert [losses_of(run) for run in runs] == [losses_of(runs[0])] * 4
    assert len(set(losses_of(runs[0]))) == 4

    simulated(tmp_path, f"ckpt=offload {common} hydra.run.dir=stopped", "interrupting.py")
    assert "sim:0" in snapshot_of(tmp_path / "stopped")["ranks"][0]["random"]
    assert summary_of(tmp_path / "stopped")["snapshot_step"] == 1
    simulated(tmp_path, "resume=stopped")
    assert_same_run(tmp_path / "stopped", runs[1])
