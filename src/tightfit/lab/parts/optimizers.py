"""Applies `optim=`: the optimiser, and its learning rate at each step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import nn

import tightfit
from tightfit.lab.errors import UsageError, blaming
from tightfit.lab.parts.precision import Precision
from tightfit.lab.parts.schedules import Rates, RatesByFunction
from tightfit.lab.schema import Bounds, Choice, NotNegative, OneOf, Positive
from tightfit.lab.targets import WithTarget, building, offering, parameters_of

_CYCLE_WARM_UP, _COSINE_WARM_UP = 0.25, 0.05  # shares of the run
_COSINE_END = 0.1  # a share of the highest rate
_Beta = Annotated[float, Bounds(with_zero=True, below=1)]


def _cosine(done: float) -> float:
    if done < _COSINE_WARM_UP:
        return done / _COSINE_WARM_UP
    angle = math.pi * (done - _COSINE_WARM_UP) / (1 - _COSINE_WARM_UP)
    return _COSINE_END + (1 - _COSINE_END) * (1 + math.cos(angle)) / 2


def _one_cycle(done: float) -> float:
    rising, falling = done / _CYCLE_WARM_UP, (1 - done) / (1 - _CYCLE_WARM_UP)
    return min(rising, falling)


def _in_steps(done: float) -> float:
    """As in He et al. 2016."""
    if done < 0.5:
        return 1
    return 0.1 if done < 0.75 else 0.01


# Each maps the share of the run that is done to a share of the highest rate.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_cycle": _one_cycle,
    "step": _in_steps,
    "cosine": _cosine,
    "constant": lambda _: 1,
}


def _by_key(weights: list[Any], key_of: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    parts: dict[Any, list[Any]] = {}
    for weight in weights:
        parts.setdefault(key_of(weight), []).append(weight)
    return parts


@dataclass(kw_only=True)
class Optim(Choice):
    lr: Positive[float]
    weight_decay: NotNegative[float]
    schedule: Annotated[str, OneOf(_SCHEDULES)]
    decay_vectors: bool = True
    clip: Positive[float | None] = None

    @property
    def moments(self) -> int | None:
        """How many floats the plain optimiser holds for each weight, if that is known."""
        return None

    def build(
        self, weights: list[nn.Parameter], precision: Precision, model: nn.Module
    ) -> torch.optim.Optimizer:
        groups: list[Any] = weights
        formats, formats_of = precision.optimizer_formats, precision.weight_formats()
        if not self.decay_vectors:
            groups = [
                {"params": [weight for weight in weights if weight.dim() > 1]},
                {"params": [weight for weight in weights if weight.dim() < 2], "weight_decay": 0},
            ]
        if formats and {*map(formats_of, weights)} != {(formats["weight_format"],)}:
            # Each format that weights are held in needs a group of its own.
            unsplit = [{"params": weights}] if self.decay_vectors else groups
            groups = [
                group | {"params": own, **precision.group_options(held_in[precision.phase])}
                for group in unsplit
                for held_in, own in _by_key(group["params"], formats_of).items()
            ]
        with blaming("precision"):
            optimizer: torch.optim.Optimizer = self.make(groups, formats, model)
        return optimizer

    def make(self, groups: list[Any], formats: dict[str, Any], model: nn.Module) -> Any:
        raise NotImplementedError

    def rates(self, optimizer: torch.optim.Optimizer, steps: int) -> Rates:
        if self.schedule == "constant":  # which leaves an optimiser free to set its own rates
            return Rates(optimizer)
        return RatesByFunction(
            optimizer, self.lr, functools.partial(self.learning_rate, steps=steps)
        )

    def learning_rate(self, step: int, steps: int) -> float:
        """Steps count from 1. The rate is taken at a step's middle, so that it is never zero."""
        return self.lr * _SCHEDULES[self.schedule]((step - 0.5) / steps)


@dataclass(kw_only=True)
class SGDSettings(Optim):
    names = ("sgd",)
    momentum: _Beta

    @property
    def moments(self) -> int:
        return int(self.momentum > 0)

    def make(self, groups: list[Any], formats: dict[str, Any], model: nn.Module) -> Any:
        sgd = tightfit.SGD if formats else torch.optim.SGD
        return sgd(groups, self.lr, self.momentum, weight_decay=self.weight_decay, **formats)


@dataclass(kw_only=True)
class AdamWSettings(Optim):
    names = ("adamw",)
    momentum: _Beta
    beta2: _Beta = 0.999

    @property
    def moments(self) -> int:
        return 2

    def make(self, groups: list[Any], formats: dict[str, Any], model: nn.Module) -> Any:
        adamw = tightfit.AdamW if formats else torch.optim.AdamW
        betas = self.momentum, self.beta2
        return adamw(groups, self.lr, betas, weight_decay=self.weight_decay, **formats)


@dataclass(kw_only=True)
class CustomOptim(WithTarget, Optim):
    names = ("custom",)
    weight_decay: NotNegative[float | None] = None  # type: ignore[assignment]

    def make(self, groups: list[Any], formats: dict[str, Any], model: nn.Module) -> Any:
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        make = offering(self.target("optim", lr=self.lr, **decay), {"model": model, **formats})
        if not formats.keys() <= make.keywords.keys():
            raise UsageError(
                f"precision.master_weights and precision.state_format need an optimiser that "
                f"takes {', '.join(formats)}, as tightfit.AdamW does; {self._target_} does not"
            )
        takes_weights = next(iter(parameters_of(make.func)), None) != "model"
        if not takes_weights and any(isinstance(group, dict) for group in groups):
            key = "formats by layer" if self.decay_vectors else "optim.decay_vectors=false"
            raise UsageError(
                f"optim: {self._target_} makes its own groups from the model, so it cannot follow "
                f"{key}; let it take the weights as its first parameter"
            )
        with building("optim"):
            optimizer = make(groups) if takes_weights else make()
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError("optim: its _target_ must make a torch.optim.Optimizer")
        closure = parameters_of(optimizer.step).get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UsageError(f"optim: {self._target_} needs a closure, but a step runs only once")
        if not takes_weights:
            known = {*model.parameters(), *(x for g in optimizer.param_groups for x in g["params"])}
            if of_loss := [weight for weight in groups if weight not in known]:
                with building("optim"):
                    optimizer.add_param_group({"params": of_loss})
        return optimizer
