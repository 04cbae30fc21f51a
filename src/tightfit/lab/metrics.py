"""The names of a run's metrics, and the one that `train.metric` makes its goal."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tightfit.core.names import suggestion
from tightfit.lab.errors import UsageError

VALIDATION_LOSS = "val/loss"
GRADIENT_NORM = "train/gradient_norm"
THROUGHPUTS = SAMPLE_RATE, TOKEN_RATE = "time/samples_per_second", "time/tokens_per_second"
WHAT_IS_ROUNDED = "rounded"  # in a summary, what the run's precision rounds
_KEYS = (
    *("step", "steps", "epoch", "status", "error", "sample", "parameters", "snapshot_step"),
    *("format_version", WHAT_IS_ROUNDED, "time/step_seconds", "time/data_seconds"),
    *("train/loss", "train/lr", "train/loss_scale", "train/skipped_updates"),
    *(VALIDATION_LOSS, "val/accuracy", "val/perplexity", "val/cross_entropy"),
    *(GRADIENT_NORM, *THROUGHPUTS),
)


def is_the_labs(name: str) -> bool:
    return name in _KEYS or name.startswith(("best/", "diagnostics/", "memory/"))


def check_is_the_labs(goal: str) -> None:
    if not is_the_labs(goal):
        raise UsageError(f"train.metric: there is no metric {goal!r}{suggestion(goal, _KEYS)}")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


class Goal(NamedTuple):
    key: str
    maximize: bool

    @classmethod
    def of(cls, key: str, maximize: bool | None = None) -> Goal:
        return cls(key, "accuracy" in key if maximize is None else maximize)

    def prefers(self, value: float, other: float | None) -> bool:
        is_better = other is None or (value > other if self.maximize else value < other)
        return math.isfinite(value) and is_better

    def value_in(self, summary: Mapping[str, Any]) -> float:
        """A run that diverged gets the worst value, so that a search moves away from it."""
        value: Any = math.nan if summary["status"] == "diverged" else summary.get(self.key)
        if not is_number(value):
            known = [key for key, each in summary.items() if is_number(each)]
            raise UsageError(
                f"train.metric: this run has no metric {self.key!r}{suggestion(self.key, known)}"
            )
        if math.isfinite(value):
            return float(value)
        return -math.inf if self.maximize else math.inf
