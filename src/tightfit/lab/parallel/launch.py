"""What a process that torchrun has started does before and after its jobs."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist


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


def _stop(number: int, _: object) -> None:
    """Torchrun ends the other ranks when one fails. The run folder should say so first."""
    if sys.exception() is None:  # otherwise this rank is on its way out already
        sys.exit(128 + number)


@contextmanager
def as_a_rank() -> Iterator[None]:
    if find_launch() is None:
        yield
        return
    signal.signal(signal.SIGTERM, _stop)
    yield
    if dist.is_available() and dist.is_initialized():  # not after an error, when it might wait
        dist.destroy_process_group()
