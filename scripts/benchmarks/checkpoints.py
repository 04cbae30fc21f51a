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
        torchs = partial(work.step, partial(work.checkpointed, torch.utils.checkpoint.checkpoint))
        comparison = Comparison(work, pairs, baseline=torchs)
        for check in ("all", "sample"):
            options = tightfit.CheckpointOptions(check=check)
            context = partial(work.checkpointed, tightfit.checkpoint, checkpoint_options=options)
            ours, label = partial(work.step, context), f"{name}, check={check!r}"
            gradients = comparison.agreement(ours).text
            print(f"  {label:36}{comparison.cost(ours)}  gradients: {gradients}", flush=True)
