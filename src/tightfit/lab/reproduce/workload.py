"""One of the lab's models on random images, as a config's overrides describe it."""

from __future__ import annotations

import torch
from hydra.utils import instantiate

import tightfit
from tightfit.lab.ckpt.auto import Auto
from tightfit.lab.ckpt.strategy import Target
from tightfit.lab.config import composed, read_settings
from tightfit.lab.reproduce.workspace import Workspace
from tightfit.lab.workload import Workload, with_random_labels

CIFAR = 3, 32, 32
MIB = 2**20


def workload_of(
    workspace: Workspace,
    overrides: str,
    batch_size: int,
    shape: tuple[int, ...] = CIFAR,
    classes: int = 10,
) -> Workload:
    """`ckpt=auto` stands for the least budget."""
    config, _ = composed(overrides.split())
    settings, device = read_settings(config), workspace.device
    model = instantiate(settings.model, input_shape=shape, classes=classes)
    images = torch.randn(batch_size, *shape, device=device)
    work = with_random_labels(model, images, classes)
    settings.ckpt.apply(Target(model, lambda: model(images[:2]), device, workspace.folder))
    if isinstance(settings.ckpt, Auto):
        plan = tightfit.plan(work.loss, "min")
        work.context = lambda: plan
    return work
