"""Applies `callbacks`: the user's code that sees each step, and logs metrics of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.names import suggestion
from tightfit.lab.allowed import Allowed
from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError
from tightfit.lab.metrics import GRADIENT_NORM, THROUGHPUTS, is_the_labs
from tightfit.lab.parts.schedules import Rates
from tightfit.lab.targets import building, find_target, makes_its_part, offering

HOOKS = ("before_step", "before_update", "after_step", "after_validation")
_MAY_BE_REPLACED = (GRADIENT_NORM, *THROUGHPUTS)


@dataclass
class Step:
    """What a callback sees. docs/models.md describes it."""

    number: int
    steps: int
    epoch: int
    is_logged: bool
    model: nn.Module
    optimizer: Optimizer
    batch: Batch
    folder: Path
    loss: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


class Callbacks:
    def __init__(
        self, configs: Mapping[str, Any], offers: Mapping[str, Any], rates: Rates, allowed: Allowed
    ):
        self._watching_rates = functools.partial(rates.watching, allowed=allowed)
        if stray := [name for name, x in configs.items() if not isinstance(x, (dict, type(None)))]:
            raise UsageError(
                f"callbacks.{stray[0]}: each callback has a name and a target, as in "
                "+callbacks.mine._target_=my_module.Mine"
            )
        self.parts = {}
        for name, config in configs.items():
            if config is not None:
                with self._watching_rates(key := f"callbacks.{name}"):
                    self.parts[key] = _build(key, config, offers)
        self._hooks = {key: _hooks_of(key, part) for key, part in self.parts.items()}

    def have(self, hook: str) -> bool:
        return any(hook in hooks for hooks in self._hooks.values())

    def call(self, hook: str, step: Step) -> None:
        """Adds what the callbacks return to `step.metrics`."""
        for key, hooks in self._hooks.items():
            if hook not in hooks:
                continue
            sizes = _group_sizes(step.optimizer)
            sets_this_rate = hook == "before_update"
            with nullcontext() if sets_this_rate else self._watching_rates(f"{key}: {hook}"):
                if (found := hooks[hook](step)) is not None:
                    step.metrics |= _as_metrics(f"{key}: {hook}", found)
                if _group_sizes(step.optimizer) != sizes:  # no schedule or snapshot would know
                    raise UsageError(
                        f"{key}: {hook} changes which weights the optimiser has; give it all from "
                        "the start, and turn them on and off with requires_grad_"
                    )


def _group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _build(key: str, config: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    make = offering(find_target(key, config), offers)
    with building(key):
        return make() if makes_its_part(make) else make


def _hooks_of(key: str, part: Any) -> dict[str, Any]:
    """A misspelt hook would never be called, so it is refused."""
    for name, _ in inspect.getmembers(type(part), inspect.isfunction):
        if name.startswith(("on_", "before_", "after_")) and name not in HOOKS:
            raise UsageError(
                f"{key}: {name} is not a hook{suggestion(name, HOOKS)}; use {', '.join(HOOKS)}"
            )
    if hooks := {name: getattr(part, name) for name in HOOKS if hasattr(part, name)}:
        return hooks
    if callable(part):
        return {"after_step": part}
    raise UsageError(f"{key} must be a function, or have one of the methods {', '.join(HOOKS)}")


def _as_metrics(source: str, found: object) -> dict[str, float]:
    if not isinstance(found, Mapping):
        raise UsageError(
            f"{source} must return a dict of metrics or None, not a {type(found).__name__}"
        )
    metrics = {}
    for name, value in found.items():
        # A callback that logged one of these before the lab did keeps its name.
        if not isinstance(name, str) or (is_the_labs(name) and name not in _MAY_BE_REPLACED):
            raise UsageError(f"{source} returns {name!r}, which cannot be a metric of your own")
        try:
            metrics[name] = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"{source} returns {name!r}, which is not one number") from None
    return metrics
