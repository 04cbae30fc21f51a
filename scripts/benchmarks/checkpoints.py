"""Checkpointing every block: tightfit's, with its checks on, beside torch's."""

from collections.abc import Callable
from functools import partial

import torch
import torch.utils.checkpoint

import tightfit
from benchmarks.workloads import Workload, each_workload
from tightfit.lab.timing import time_ratio


def checkpointed_step(work: Workload, checkpoint: Callable | None) -> None:
    for block in work.blocks if checkpoint else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    loss = work.loss()
    for block in work.blocks if checkpoint else ():
        del block.forward
    loss.backward()


def run(device: torch.device, pairs: int) -> None:
    print("\nevery block checkpointed, beside torch.utils.checkpoint")
    for name, work in each_workload(device):
        plain, torchs, ours = (
            partial(checkpointed_step, work, checkpoint)
            for checkpoint in (None, torch.utils.checkpoint.checkpoint, tightfit.checkpoint)
        )
        exact = torch.equal(work.gradients(ours), work.gradients(plain))
        peak = tightfit.measure(ours).peak_bytes / tightfit.measure(torchs).peak_bytes
        time = time_ratio(ours, torchs, pairs)
        gradients = "bit-equal to the plain step" if exact else "GRADIENTS DIFFER"
        print(f"  {name:36}peak {peak:6.1%}  time {time:.3f}x  {gradients}", flush=True)
