"""Holds back the signals that end a run until it has a snapshot."""

from __future__ import annotations

import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from tightfit.lab.errors import EXPECTED, one_line

# One Ctrl-C can arrive twice: from the terminal, and again from a launcher that passes it on.
_SAME_KEYSTROKE_SECONDS = 1


def _signals_that_stop_a_run() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32":
        numbers.append(signal.SIGHUP)  # an ssh connection has dropped
        # Submitit handles SIGUSR2, which says that a Slurm job is about to be queued again.
        if callable(signal.getsignal(signal.SIGUSR2)):
            numbers.append(signal.SIGUSR2)
    return numbers


def _show(error: Exception) -> None:
    if isinstance(error, EXPECTED):
        print(f"error: {one_line(error)}", file=sys.stderr)
    else:
        traceback.print_exception(error)


class HeldSignals:
    """Within it, a signal is only noted. `deliver` then does what the signal would have done."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._interrupted_at = 0.0

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():
            for number in _signals_that_stop_a_run():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if error is not None and not isinstance(error, Exception):  # it is exiting already
            return
        if error is not None and self.pending:  # the signal's exit will replace the error
            _show(error)
        while self.pending:
            self.deliver(self.pending[0])

    def _note(self, number: int, _: FrameType | None) -> None:
        if number not in self.pending:
            self.pending.append(number)
            self._interrupted_at = time.monotonic()
            return
        is_new_keystroke = time.monotonic() - self._interrupted_at > _SAME_KEYSTROKE_SECONDS
        if number == signal.SIGINT and is_new_keystroke:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt

    def deliver(self, number: int) -> None:
        """Calls the signal's earlier handler, or else exits. It may be another rank's signal."""
        if number in self.pending:
            self.pending.remove(number)
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        else:
            sys.exit(128 + number)  # as a shell reports a signal
