"""How this process was started: alone, or as one of torchrun's."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    processes: int
    local_rank: int


def find_launch() -> Launch | None:
    """This process's place in its job, if torchrun or a launcher like it has started it."""
    try:
        rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return Launch(rank, processes, int(os.environ.get("LOCAL_RANK", 0)))
    except (KeyError, ValueError):
        return None


@contextmanager
def as_a_rank() -> Iterator[None]:
    """Wraps all the jobs of a process, which torchrun may have started."""
    if find_launch() is not None:
        signal.signal(signal.SIGTERM, _stop)
    yield
    dist = sys.modules.get("torch.distributed")
    # Not after an error, when it might hang.
    if dist is not None and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def _stop(number: int, _: object) -> None:
    """Torchrun ends the other ranks when one fails. An exception lets them record that first."""
    if sys.exception() is None:  # otherwise this rank is on its way out already
        sys.exit(128 + number)
