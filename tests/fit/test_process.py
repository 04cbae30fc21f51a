"""With no budget, `fit` keeps a process on a CPU within what the system gives it."""

import subprocess
import sys

import pytest
import torch

import tightfit
from tightfit.storage import gauge, system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
MIB = 2**20

# The plain run adds about 900 MiB, and gets 400. It prints its weights' hash and its growth.
_TRAIN = """
import hashlib, re, resource, sys, torch, tightfit
from torch import nn
from tightfit.storage import system
limit, is_fitted = sys.argv[1], sys.argv[2] == "fit"
def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(48)]
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(64, 16)).sum().backward()
optimizer.zero_grad()
room, before = 400 * 2**20, status("VmRSS")
if limit == "resident":  # as a cgroup's, which a test cannot set
    system.free_bytes = lambda: before + room - status("VmRSS")
elif limit != "none":
    most = status({"AS": "VmSize", "DATA": "VmData"}[limit]) + room
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
if is_fitted:
    tightfit.fit(model)
for rows in (20_000, 32_000, 27_000):
    model(torch.randn(rows, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
bits = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
print(hashlib.sha256(bits).hexdigest(), status("VmHWM") - before)
"""


def train(limit, how):
    command = [sys.executable, "-c", _TRAIN, limit, how]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def plain():
    weights, growth = train("none", "plain").stdout.split()
    assert int(growth) > 800 * MIB
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["AS", "DATA", "resident"])
def test_a_run_that_would_die_finishes_with_the_same_bits(plain, limit):
    if limit == "AS":
        assert "can't allocate memory" in train(limit, "plain").stderr
    done = train(limit, "fit")
    assert done.returncode == 0, done.stderr
    weights, growth = done.stdout.split()
    assert weights == plain
    assert limit != "resident" or int(growth) <= 400 * MIB


def test_the_heap_is_watched_however_soon_the_first_step_follows_fit(monkeypatch):
    monkeypatch.setattr(gauge, "_SECONDS_BETWEEN_READINGS", 1000)
    monkeypatch.setattr(system, "free_bytes", lambda: 200 * MIB)
    monkeypatch.setattr(system, "stop_keeping_freed_blocks", lambda: calls.append("stop"))
    calls, model = [], torch.nn.Linear(16, 4096)
    tightfit.fit(model)
    model(torch.zeros(4096, 16))  # 64 MiB
    assert calls == ["stop"]


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": "1000", "memory.stat": "anon 300\nfile 500"}),
        (
            "4:memory:/job/step",
            "memory/job",
            {"memory.limit_in_bytes": "1000", "memory.stat": "total_rss 300\ntotal_cache 500"},
        ),
    ],
)
def test_a_parent_cgroups_limit_counts_and_its_page_cache_does_not(
    tmp_path, monkeypatch, line, folder, files
):
    proc, group = tmp_path / "proc", tmp_path / "cgroup" / folder
    (proc / "self").mkdir(parents=True)
    (group / "step").mkdir(parents=True)
    texts = {"self/statm": "", "self/cgroup": f"1:cpu:/\n{line}\n", "meminfo": "MemAvailable: 8 kB"}
    for name, text in texts.items():
        (proc / name).write_text(text)
    monkeypatch.setattr(system, "_PROC", proc)
    monkeypatch.setattr(system, "_CGROUPS", tmp_path / "cgroup")
    (group / "step" / "memory.max").write_text("max\n")
    assert system.free_bytes() == 8192
    for name, text in files.items():
        (group / name).write_text(text)
    assert system.free_bytes() == 700
