"""Builds `optim=`: the optimiser and its learning rate at each step."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from tightfit.formats.format import check_choice
from tightfit.lab.settings import OptimizerSettings, blaming

_WARM_UP = 0.25  # of a cycle

# The share of the highest rate, by the share of the run that is done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_cycle": lambda done: min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)),
    "step": lambda done: 1 if done < 0.5 else 0.1 if done < 0.75 else 0.01,
    "constant": lambda _: 1,
}


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    with blaming("optim"):
        check_choice("optimiser", settings.name, ("sgd", "adamw"))
        check_choice("schedule", settings.schedule, _SCHEDULES)
    weights, decay = model.parameters(), settings.weight_decay
    if settings.name == "sgd":
        return torch.optim.SGD(weights, settings.lr, settings.momentum, weight_decay=decay)
    return torch.optim.AdamW(weights, settings.lr, (settings.momentum, 0.999), weight_decay=decay)


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For a step counted from 1. Taken at the step's middle, so that none has a rate of zero."""
    return settings.lr * _SCHEDULES[settings.schedule]((step - 0.5) / steps)
