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
        self.latest: RankState | None = None
        """What `evaluate=` needs to repeat the latest validation: its `step`; the state in which it
        found the generators (`random`) and the loss function (`loss`); and its score, `val/loss`.
        """
        goals = trainer.settings.train.goals
        self._goals = [goal._replace(key=goal.key.removeprefix("best/")) for goal in goals]

    def validate(self, step: Step, is_extra: bool) -> None:
        """Adds to `step.metrics`.

        A validation `is_extra` if only `train.validate_every` asks for it. The generators and
        the loss function are then put back, so it changes the run only through a callback or a
        scheduler that acts on its score.
        """
        trainer = self._trainer
        is_first = self.latest is None and not self.best
        state_before = capture_for_forward(trainer)
        step.metrics |= trainer.validate()
        score = step.metrics[VALIDATION_LOSS]
        self.latest = {"step": step.number, **state_before, VALIDATION_LOSS: score}
        if is_extra:
            restore_for_forward(trainer, state_before)
        trainer.callbacks.call("after_validation", step)

        metrics = trainer.ranks.from_rank(0, step.metrics)  # a callback's may differ between ranks
        trainer.rates.after_validation(metrics)
        if is_first:
            _warn_of_absent(self._goals, metrics)
        goal = _goal_for_weights(self._goals[0], metrics)
        value, name = metrics.get(goal.key), f"best/{goal.key}"
        if value is not None and goal.prefers(value, self.best.get(name)):
            self.best = {"best/step": step.number, name: value}
            if trainer.settings.train.snapshot_best:
                self._book.add_best(step.number, take_weights(trainer, self.latest))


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
