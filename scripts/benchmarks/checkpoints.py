"""Checkpointing every block: tightfit's, with its checks on, beside torch's."""

from functools import partial

import torch
import torch.utils.checkpoint

import tightfit
from benchmarks.workloads import each_workload
from tightfit.lab.comparison import Comparison


def run(device: torch.device, pairs: int) -> None:
    print("\nevery block checkpointed, beside torch.utils.checkpoint")
    for name, work in each_workload(device):
        torchs, ours = (
            partial(work.step, partial(work.checkpointed, checkpoint))
            for checkpoint in (torch.utils.checkpoint.checkpoint, tightfit.checkpoint)
        )
        comparison = Comparison(work, pairs, baseline=torchs)
        gradients = comparison.agreement(ours).text
        print(f"  {name:36}{comparison.cost(ours)}  gradients: {gradients}", flush=True)
