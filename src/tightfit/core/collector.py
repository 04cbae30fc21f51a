"""Keeps what a forward records from setting off Python's full garbage collections.

Those records live until the backward, which is long enough to reach the oldest generation. Each
object that does brings the next full collection closer, though it has been freed by then, and one
such collection takes a third of a second in a process that has imported a trainer.
"""

from __future__ import annotations

import gc

from tightfit.core.restoring import Restoring

_POSTPONED = 1009  # young collections before an older one; a number that no user would set


def postpone_older_collections(until: Restoring) -> None:
    """Young objects are still collected. Older ones are as the next forward starts, if that is due.

    The last step's records have been freed by then, so that collection is quick.
    """
    young, middle, _ = gc.get_threshold()
    if middle >= _POSTPONED:  # another thread's forward has done it, and will undo it
        return
    if young and gc.isenabled() and gc.get_count()[1] > middle:
        gc.collect(1)
    until.defer(_resume, middle)
    gc.set_threshold(young, _POSTPONED)


def _resume(middle: int) -> None:
    young, present, _ = gc.get_threshold()
    if present == _POSTPONED:
        gc.set_threshold(young, middle)


def collect_what_is_postponed() -> bool:
    """For when memory is short. Returns whether there was any garbage."""
    is_postponed = gc.get_threshold()[1] == _POSTPONED and gc.isenabled()
    return is_postponed and gc.get_count()[1] > 0 and gc.collect(1) > 0
