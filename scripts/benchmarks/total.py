"""Whole training iterations under `fit`."""

import functools
import gc
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from benchmarks.optimizers import MakeOptimizer
from benchmarks.workloads import llama
from tightfit.lab.timing import time_ratio
from tightfit.lab.workload import Workload
from tightfit.storage.live_timeline import watching

eight_bit_adamw = functools.partial(tightfit.AdamW, state_format="8bit")


class Training:
    def __init__(self, work: Workload, make_optimizer: MakeOptimizer = torch.optim.AdamW):
        self.work, self.optimizer = work, make_optimizer(work.model.parameters())

    def iteration(self) -> None:
        self.work.step()
        nn.utils.clip_grad_norm_(self.work.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def whole_run(start: Callable[[], Training], device: torch.device) -> tuple[Training, int]:
    """The training after three iterations, and their peak with the model."""
    gc.collect()
    timeline = watching(device)
    training = start()
    timeline.take_peaks()  # under `offload=`, the whole model has been there only until now
    for _ in range(3):
        training.iteration()
    return training, timeline.peak


def run(device: torch.device, pairs: int) -> None:
    def start(
        budget: int | str | None = None,
        make_optimizer: MakeOptimizer = torch.optim.AdamW,
        **options: Any,
    ) -> Training:
        training = Training(llama(device), make_optimizer)
        if budget is not None:
            tightfit.fit(training.work.model, budget, **options)
        return training

    def checkpointed() -> Training:
        training = start()
        training.work.context = functools.partial(training.work.checkpointed, checkpoint)
        return training

    plain, plain_peak = whole_run(start, device)
    print(f"\nthe peak of a whole run of llama, beside the plain {plain_peak / 2**20:.0f} MiB")
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "torch's checkpoint, every block": checkpointed,
            "fit, with room to spare": lambda: start("8GiB"),
            "fit, 860 MiB": lambda: start("860MiB"),
            "fit, 579 MiB, offload to a folder": lambda: start("579MiB", offload=folder),
            "fit, 519 MiB, reordered, 8-bit": lambda: start(
                "519MiB", eight_bit_adamw, reorder=True
            ),
            "fit, the least": lambda: start("min"),
            "fit, the least, all options": lambda: start("min", offload=folder, reorder=True),
        }
        for label, case in cases.items():
            training, peak = whole_run(case, device)
            ratio = time_ratio(training.iteration, plain.iteration, pairs, device)
            share = peak / plain_peak
            print(
                f"  {label:36}{peak / 2**20:5.0f} MiB {share:6.1%}  time {ratio:.2f}x", flush=True
            )
            tightfit.undo(training.work.model)
            del training
