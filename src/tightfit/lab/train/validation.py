"""Validates a run as it goes, and keeps its best weights."""

from __future__ import annotations

from typing import Any

from tightfit.core.names import suggestion
from tightfit.lab.errors import say_once
from tightfit.lab.metrics import VALIDATION_LOSS, Goal, is_the_labs
from tightfit.lab.runs.folder import Row
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.train.callbacks import Step
from tightfit.lab.train.rank_state import capture_for_validation, restore_for_validation
from tightfit.lab.train.snapshot import take_weights
from tightfit.lab.train.trainer import Trainer


class Validator:
    def __init__(self, trainer: Trainer, book: Logbook):
        self._trainer, self._book = trainer, book
        self.best: Row = {}  # the step and the metric, under their names in the summary
        self.began_with: dict[str, Any] | None = None
        """What the latest validation read and found, so that `evaluate=` can repeat it."""

    def validate(self, step: Step, is_extra: bool) -> None:
        """Adds to `step.metrics`. An extra validation leaves the run as it would be without it."""
        trainer, is_first = self._trainer, self.began_with is None and not self.best
        self.began_with = {"step": step.number, **capture_for_validation(trainer)}
        step.metrics |= trainer.validate()
        self.began_with["val/loss"] = step.metrics[VALIDATION_LOSS]
        if is_extra:
            restore_for_validation(trainer, self.began_with)
        trainer.callbacks.call("after_validation", step)
        trainer.rates.after_validation(step.metrics)

        metrics = trainer.ranks.from_rank(0, step.metrics)
        goals = [x._replace(key=x.key.removeprefix("best/")) for x in trainer.settings.train.goals]
        if is_first:
            _warn_of_absent(goals, metrics)
        goal = goals[0]
        # A goal such as memory or time is no measure of the weights.
        is_at_hand = goal.key in metrics and not goal.key.startswith(("memory/", "time/"))
        if is_the_labs(goal.key) and not is_at_hand:
            goal = Goal.of(VALIDATION_LOSS)
        value, name = metrics.get(goal.key), f"best/{goal.key}"
        if value is not None and goal.prefers(value, self.best.get(name)):
            self.best = {"best/step": step.number, name: value}
            if trainer.settings.train.snapshot_best:
                self._book.add_best(step.number, take_weights(trainer, self.began_with))


def _warn_of_absent(goals: list[Goal], metrics: Row) -> None:
    """It is no error yet, because a callback may return its metric only now and then."""
    for key, _ in goals:
        if key not in metrics and (key.startswith("val/") or not is_the_labs(key)):
            say_once(
                f"warning: train.metric: the first validation has no {key!r}"
                f"{suggestion(key, metrics)}; the run will end with an error unless a step logs it"
            )
