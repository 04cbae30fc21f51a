"""Language models with real vocabularies: plans beside torch's checkpoint and its fused loss."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.plans import PlanTable
from benchmarks.workloads import each_workload, llama, tied_gpt2


def run(device: torch.device, pairs: int) -> None:
    for name, work in each_workload(device, (llama, tied_gpt2)):
        each, every_block = PlanTable(work, pairs), partial(work.checkpointed, checkpoint)
        print(f"\nplans for {name}, beside the plain step (peak {each.plain_peak / 2**20:.0f} MiB)")
        each.plan("plan, 35%", "35%")
        each.plan("plan, least budget", "min")
        each.plan("plan, 20%, reordered", "20%", reorder=True)
        each.plan("plan, least budget, reordered", "min", reorder=True)
        peak = each.row("torch, every block", "torch", partial(work.step, every_block))
        each.plan("  plan, at that peak", peak)
        if not hasattr(F, "linear_cross_entropy"):
            print(f"  torch {torch.__version__} has no linear_cross_entropy")
            continue
        fused = dataclasses.replace(work, loss=work.fused_loss)
        each.row("linear_cross_entropy", "torch", fused.step)
        each.row("linear_cross_entropy, every block", "torch", partial(fused.step, every_block))
