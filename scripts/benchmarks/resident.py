"""The resident memory of a whole process on a CPU, which is what runs out there.

Each figure is from a process of its own, with malloc's default settings.
"""

import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import tightfit
from benchmarks.workloads import Builder, llama, resnet50
from tightfit.lab.workload import Workload

_STEPS = 3
_CASES = [(resnet50, "50%", False), (llama, "20%", True)]


def _most_resident_mib() -> int:
    """Unlike `getrusage`, this does not start from the parent's figure."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def _built(build: Builder) -> Workload:
    work = build(torch.device("cpu"))
    for weight in work.model.parameters():
        weight.grad = torch.zeros_like(weight)
    return work


def _planning(build: Builder, budget: str, reorder: bool) -> tuple[int, dict[str, Any]]:
    plan = tightfit.plan(_built(build).loss, budget, reorder=reorder)
    return _most_resident_mib(), plan.state_dict()


def _training(build: Builder, state: dict[str, Any] | None) -> tuple[int, int]:
    """The figure before the first step, and after the last."""
    work, plan = _built(build), tightfit.Plan.from_state_dict(state) if state else nullcontext()
    before = _most_resident_mib()
    for _ in range(_STEPS):
        work.step(lambda: plan)
    return before, _most_resident_mib()


def _in_a_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run(device: torch.device, _pairs: int) -> None:
    if device.type != "cpu" or sys.platform != "linux":
        print("\nresident memory: measured only on a CPU, under Linux")
        return
    print(f"\nmost resident memory of the process, in MiB, over {_STEPS} steps")
    for build, budget, reorder in _CASES:
        before, plain = _in_a_new_process(_training, build, None)
        planning, state = _in_a_new_process(_planning, build, budget, reorder)
        planned = _in_a_new_process(_training, build, state)[1]
        print(
            f"  {build.__name__}, {budget}{', reordered' * reorder}: before any step {before}, "
            f"plain {plain}, under the plan {planned}, while planning {planning}",
            flush=True,
        )
