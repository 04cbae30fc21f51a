"""scripts/check_gpu.py, as far as it goes without a card."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tightfit.lab.comparison import Comparison

SCRIPTS = Path(__file__).parents[1] / "scripts"
TROUBLED_PARTS = """
import os, signal, time

def describe(device, journal):
    raise OSError("no driver")

def fail(device, journal):
    with journal.case("first case"):
        raise ValueError("bad kernel")
    journal.row({"Case": "after the error"})

def crash(device, journal):
    journal.row({"Case": "before the crash"})
    with journal.case("second case"):
        os.kill(os.getpid(), signal.SIGKILL)

def hang(device, journal):
    journal.row({"Case": "before the wait"})
    with journal.case("third case"):
        time.sleep(600)

def work(device, journal):
    journal.row({"Case": "the last"})
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def run_without_the_lab(tmp_path, *arguments):
    for name in ("hydra", "omegaconf", "wandb"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    command = [sys.executable, SCRIPTS / "check_gpu.py", "--out", "report.md", "--patience", "10"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_all_of_it_runs_on_a_cpu_without_hydra(tmp_path):
    done = run_without_the_lab(tmp_path, "--device", "cpu")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert done.returncode == 0, report
    passed = "checkpoints, plans, fit, trainer, paging, reversible, emulate, formats"
    assert f"Skipped: tests. Passed: {passed}." in report
    assert re.search(r"^\d+ skipped\.$", report, re.MULTILINE)
    assert report.startswith("# tightfit on the CPU")
    assert torch.__version__ in report
    exact = ["torch's checkpoint", "tightfit's checkpoint", "the same, offload", "plan", "rev"]
    for step in exact:
        assert re.search(rf"\| {step}.* ms, .* KiB \| n/a \| bit-equal \|", report), step
    for row in ("| emulate bf8 |", "| emulate fp8 |", "| unpack nvfp4 |"):
        assert row in report


def test_without_a_card_it_says_so(tmp_path):
    done = run_without_the_lab(tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*no CUDA card.* --device cpu\.\n", done.stderr)
    assert not (tmp_path / "report.md").exists()


def test_the_limits_add_up_to_under_ten_minutes(script):
    parts = script("gpu_check.parts")
    assert sum(part.seconds + 2 for part in (parts.CARD, *parts.PARTS.values())) < 10 * 60


def test_a_part_that_fails_crashes_or_hangs_does_not_stop_the_rest(script, tmp_path, monkeypatch):
    (tmp_path / "troubled.py").write_text(TROUBLED_PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check_gpu, out = script("check_gpu"), tmp_path / "report.md"
    monkeypatch.setattr(check_gpu, "CARD", check_gpu.Part("card", "troubled:describe", 60))
    limits = {"fail": 60, "crash": 60, "hang": 3, "work": 60}
    parts = [check_gpu.Part(name, f"troubled:{name}", limit) for name, limit in limits.items()]

    assert not check_gpu.check(parts, "cpu", out)
    start, failed, crashed, hung, worked = out.read_text(encoding="utf-8").split("\n## ")
    assert "OSError: no driver" in start
    assert "Failed: fail. Crashed: crash. Timed out: hang. Passed: work." in start
    assert re.search(r"after the error.*first case.*ValueError: bad kernel", failed, re.DOTALL)
    assert re.search(r"before the crash.*signal 9 .*in second case", crashed, re.DOTALL)
    assert re.search(r"before the wait.*limit of 3 s.*in third case", hung, re.DOTALL)
    assert "| the last |" in worked


@pytest.mark.parametrize(
    ("device", "noise", "error", "holds"),
    [
        ("cpu", 0, 1e-6, False),
        ("cuda", 0, 1e-6, True),
        ("cuda", 1e-4, 2e-4, True),
        ("cuda", 1e-4, 1e-2, False),
        ("cuda", 1e-4, torch.nan, False),
    ],
)
def test_the_kernels_own_noise_is_not_a_savings_error(device, noise, error, holds):
    plain = iter([1, 1 + noise, 1 - noise])
    work = SimpleNamespace(
        device=torch.device(device),
        step=lambda: next(plain),
        gradients=lambda step: torch.full((3,), float(step())),
    )
    assert Comparison(work, pairs=1).agreement(lambda: 1 + error).holds == holds
