"""Keeps what a forward records from setting off Python's full garbage collections.

Those records live until the backward, which is long enough to reach the oldest generation. Each
object that does brings the next full collection closer, though it has been freed by then, and one
such collection takes a third of a second in a process that has imported a trainer.

So a forward collects only young objects. But a model may leave cycles that hold tensors, so that is
done only after a forward in which the older collections have run, and have found no garbage.
"""

from __future__ import annotations

import gc
import weakref

from tightfit.core.restoring import Restoring

_POSTPONED = 1009  # young collections before an older one; a number that no user would set
_FORWARDS_BETWEEN_LOOKS = 32
_forwards_left: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # by owner


def postpone_older_collections(owner: object, until: Restoring) -> None:
    """For one of the owner's forwards."""
    if not _forwards_left.get(owner):
        until.defer(_look_for_garbage, owner, gc.get_stats()[1])
        return
    _forwards_left[owner] -= 1
    collect_what_is_overdue()  # which is quick, since the last step's records have been freed
    _postpone(until)


class still_postponing(Restoring):
    """For a backward, whose first collection would otherwise be the one that is overdue."""

    def start(self) -> None:
        if _is_overdue():
            _postpone(until=self)


def _postpone(until: Restoring) -> None:
    young, middle, _ = gc.get_threshold()
    if middle < _POSTPONED:  # or another thread has done it, and will undo it
        until.defer(_resume, middle)
        gc.set_threshold(young, _POSTPONED)


def _look_for_garbage(owner: object, before: dict[str, int]) -> None:
    now = gc.get_stats()[1]
    if now["collections"] > before["collections"] and now["collected"] == before["collected"]:
        _forwards_left[owner] = _FORWARDS_BETWEEN_LOOKS


def _resume(middle: int) -> None:
    young, present, _ = gc.get_threshold()
    if present == _POSTPONED:
        gc.set_threshold(young, middle)


def _is_overdue() -> bool:
    young, middle, _ = gc.get_threshold()
    is_automatic = bool(young) and gc.isenabled()
    return is_automatic and gc.get_count()[1] > (0 if middle == _POSTPONED else middle)


def collect_what_is_overdue() -> bool:
    """Returns whether there was any garbage."""
    return _is_overdue() and gc.collect(1) > 0
