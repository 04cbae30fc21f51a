"""A progress bar for planning. It appears only once planning has taken a while."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Self

from tqdm import tqdm

Advance = Callable[[float], None]  # takes the share of a stage that is done

_DELAY, _INTERVAL = 2.0, 0.2  # seconds until it is first drawn, and between drawings
_FORMAT = "planning [{bar:20}] {percentage:3.0f}% {elapsed}  {desc}"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread, since a trial treats generators differently beside one


_Bar.set_lock(threading.RLock())  # tqdm's own would settle the start method of multiprocessing


class Progress:
    """One line on stderr, which is erased on exit."""

    def __init__(self, is_wanted: bool | None):
        """By default it is wanted in a terminal or a notebook, and not in a log file."""
        if is_wanted is None:
            is_a_terminal = sys.stderr is not None and sys.stderr.isatty()
            is_wanted = is_a_terminal or "ipykernel" in sys.modules
        self._bar = _Bar(
            total=1,
            bar_format=_FORMAT,
            disable=not is_wanted,
            leave=False,
            delay=_DELAY,
            mininterval=_INTERVAL,
            miniters=0,
        )
        self._planned = 0.0  # the share of all the work that the stages so far stand for

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def stage(self, label: str, share_of_the_rest: float) -> Advance:
        """Starts the next stage. Nobody knows how many will follow, so each gets a share."""
        first, width = self._planned, (1 - self._planned) * share_of_the_rest
        self._planned += width

        def advance(done: float) -> None:
            self._bar.update(first + width * min(done, 1) - self._bar.n)

        self._bar.set_description_str(label, refresh=False)
        advance(0)
        return advance


def unseen(_: float) -> None:
    """An `Advance` for work that nobody watches."""
