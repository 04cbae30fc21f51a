"""Validates a run as it goes, and keeps its best weights."""

from __future__ import annotations

from tightfit.core.names import suggestion
from tightfit.lab.errors import say_once
from tightfit.lab.metrics import VALIDATION_LOSS, Goal, is_the_labs
from tightfit.lab.parts.callbacks import Step
from tightfit.lab.runs.folder import Row
from tightfit.lab.runs.logbook import Logbook
from tightfit.lab.state.rank_state import RankState, capture_for_forward, restore_for_forward
from tightfit.lab.state.snapshot import take_weights
from tightfit.lab.train.trainer import Trainer


class Validator:
    def __init__(self, trainer: Trainer, book: Logbook, best: Row):
        self._trainer, self._book = trainer, book
        self.best = best
        """The best step so far and its metric, under their names in the summary."""
        self.began_with: RankState | None = None
        """The random state and the score of the latest validation, so `evaluate=` can repeat it."""
        goals = trainer.settings.train.goals
        self._goals = [goal._replace(key=goal.key.removeprefix("best/")) for goal in goals]

    def validate(self, step: Step, is_extra: bool) -> None:
        """Adds to `step.metrics`.

        A validation `is_extra` if only `train.validate_every` asks for it. It then puts back the
        random state, so that this key does not change what the run learns.
        """
        trainer = self._trainer
        is_first = self.began_with is None and not self.best
        self.began_with = {"step": step.number, **capture_for_forward(trainer)}
        step.metrics |= trainer.validate()
        self.began_with[VALIDATION_LOSS] = step.metrics[VALIDATION_LOSS]
        if is_extra:
            restore_for_forward(trainer, self.began_with)
        trainer.callbacks.call("after_validation", step)
        trainer.rates.after_validation(step.metrics)

        metrics = trainer.ranks.from_rank(0, step.metrics)  # a callback's may differ between ranks
        if is_first:
            _warn_of_absent(self._goals, metrics)
        goal = _goal_for_weights(self._goals[0], metrics)
        value, name = metrics.get(goal.key), f"best/{goal.key}"
        if value is not None and goal.prefers(value, self.best.get(name)):
            self.best = {"best/step": step.number, name: value}
            if trainer.settings.train.snapshot_best:
                self._book.add_best(step.number, take_weights(trainer, self.began_with))


def _goal_for_weights(goal: Goal, metrics: Row) -> Goal:
    """Memory, time and the like say nothing of the weights, so the loss stands in for those."""
    measures_weights = goal.key in metrics and not goal.key.startswith(("memory/", "time/"))
    if is_the_labs(goal.key) and not measures_weights:
        return Goal.of(VALIDATION_LOSS)
    return goal


def _warn_of_absent(goals: list[Goal], metrics: Row) -> None:
    """It is no error yet, because a callback may return its metric only now and then."""
    for key, _ in goals:
        if key not in metrics and (key.startswith("val/") or not is_the_labs(key)):
            say_once(
                f"warning: train.metric: the first validation has no {key!r}"
                f"{suggestion(key, metrics)}; the run will end with an error unless a step logs it"
            )
