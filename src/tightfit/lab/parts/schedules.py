"""The learning rate at each step: by `optim.schedule`, or by the user's own `schedule=`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tightfit.lab.allowed import Allowed
from tightfit.lab.errors import UsageError
from tightfit.lab.schema import Choice
from tightfit.lab.targets import WithTarget, building, makes_its_part, offering, parameters_of

# What torch's and transformers' schedulers call the length of the run.
_NAMES_OF_STEPS = ("steps", "total_steps", "T_max", "num_training_steps")


def _rates_of(optimizer: Optimizer) -> list[float | None]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if rate is None else float(rate) for rate in rates]


class Rates:
    """Leaves the rates to the optimiser."""

    own: object = None  # the user's object, whose state a snapshot holds

    def __init__(self, optimizer: Optimizer):
        self._optimizer = optimizer

    def before_step(self, step: int) -> None:
        """Sets the rates of the step that comes next, which counts from 1."""

    def current(self) -> float:
        """The rate that is logged: that of the first group of weights."""
        rate = _rates_of(self._optimizer)[0]
        return math.nan if rate is None else rate

    @contextmanager
    def watching(self, setter: str, allowed: Allowed) -> Iterator[None]:
        """Wraps the user's code, and refuses a rate that it sets to no effect."""
        yield

    def after_step(self) -> None:
        pass

    def after_validation(self, metrics: Mapping[str, Any]) -> None:
        pass


class RatesByFunction(Rates):
    """Groups of weights that began with other rates than `highest` keep their proportions."""

    def __init__(self, optimizer: Optimizer, highest: float, rate_at: Callable[[int], float]):
        super().__init__(optimizer)
        self._rate_at = rate_at
        self._scheduled = math.nan
        self._factors = [group.get("lr", highest) / highest for group in optimizer.param_groups]

    def before_step(self, step: int) -> None:
        self._scheduled = self._rate_at(step)
        for group, factor in zip(self._optimizer.param_groups, self._factors, strict=True):
            group["lr"] = self._scheduled * factor

    def current(self) -> float:
        """The schedule's own, unless a callback has set another."""
        rate = super().current()
        return self._scheduled if rate == self._scheduled * self._factors[0] else rate

    @contextmanager
    def watching(self, setter: str, allowed: Allowed) -> Iterator[None]:
        before = _rates_of(self._optimizer)
        yield
        if _rates_of(self._optimizer) != before:
            allowed.raise_if(
                f"{setter} sets a learning rate that the schedule overwrites; set it in a "
                "callback's before_update, or use optim.schedule=constant",
                unless="overwritten_rate",
            )


class RatesByScheduler(Rates):
    def __init__(self, optimizer: Optimizer, scheduler: Any, metric: str):
        super().__init__(optimizer)
        self.own = self._scheduler = scheduler
        self._metric = metric

    def after_step(self) -> None:
        if not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()

    def after_validation(self, metrics: Mapping[str, Any]) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(metrics[self._metric])


class ScheduleSettings(Choice):
    def build(self, optimizer: Optimizer, highest: float, steps: int) -> Rates:
        raise NotImplementedError


@dataclass(kw_only=True)
class CustomSchedule(WithTarget, ScheduleSettings):
    names = ("custom",)

    def build(self, optimizer: Optimizer, highest: float, steps: int) -> Rates:
        offers = {"optimizer": optimizer, **dict.fromkeys(_NAMES_OF_STEPS, steps)}
        make = offering(self.target("schedule"), offers)
        with building("schedule"):
            own = make() if makes_its_part(make) or "optimizer" in make.keywords else make
        if callable(getattr(own, "step", None)):
            seeks_highest = getattr(own, "mode", None) == "max"
            return RatesByScheduler(optimizer, own, "val/accuracy" if seeks_highest else "val/loss")
        if not (callable(own) and parameters_of(own)):
            raise UsageError(
                "schedule: its _target_ must make a scheduler, or be a function of the step"
            )

        def rate_at(step: int) -> float:
            with building("schedule"):
                if not 0 <= (share := float(own(step))) < math.inf:
                    raise ValueError(f"it gives {share} at step {step}, not a share of optim.lr")
            return highest * share

        rates = RatesByFunction(optimizer, highest, rate_at)
        rates.own = own
        return rates
