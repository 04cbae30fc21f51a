"""The lab's savings on ResNet-56 at batch 128, beside plain fp32."""

import copy
import math

import torch

import tightfit
from tightfit.lab.comparison import Comparison
from tightfit.lab.models.resnet import ResNet
from tightfit.lab.workload import Workload, with_random_labels
from tightfit.recompute.blocks import ModelBlocks


def run(device: torch.device, pairs: int) -> None:
    plain = ResNet((1, 28, 28), classes=10, depth=56).to(device)
    images = torch.randn(128, 1, 28, 28).to(device)

    def workload(sequential: bool, bf8: bool) -> Workload:
        model = copy.deepcopy(plain)
        if bf8:
            tightfit.emulate(model, "bf8")
        if sequential:
            blocks = ModelBlocks(model, lambda: model(images[:8]))
            lengths = blocks.balanced_lengths(math.ceil(math.sqrt(len(blocks))))
            blocks.checkpoint_segments(lengths, tightfit.CheckpointOptions())
        return with_random_labels(model, images, classes=10)

    comparison = Comparison(workload(sequential=False, bf8=False), pairs)
    peak = comparison.baseline_peak
    print(f"\nresnet56 at batch 128, beside plain fp32 (step peak {peak / 2**20:.0f} MiB)")
    for name in ("ckpt=sequential", "precision=bf8", "ckpt=sequential precision=bf8"):
        saving = workload(sequential="sequential" in name, bf8="bf8" in name)
        print(f"  {name:36}{comparison.cost(saving.step)}", flush=True)
