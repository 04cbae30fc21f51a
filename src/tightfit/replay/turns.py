"""Makes replays in several threads take turns, since they rewind state that all threads share."""

import threading
from contextlib import suppress

from tightfit.core.restoring import Restoring


class _Turn(threading.local):
    _lock = threading.RLock()  # an attribute of the class, and so shared by all threads
    _is_mine = False

    def take(self, until_end_of: Restoring) -> bool:
        """Waits for the turn. Returns False if this thread already has it."""
        if self._is_mine:
            return False
        until_end_of.defer(self.give_up)
        self._is_mine = True
        return self._lock.acquire()

    def give_up(self) -> None:
        with suppress(RuntimeError):  # it was not held
            self._lock.release()
        self._is_mine = False


turn = _Turn()
