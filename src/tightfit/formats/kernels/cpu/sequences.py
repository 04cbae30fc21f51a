"""Runs several short loops in one call. On a few hundred elements, calls cost more than loops."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tightfit.formats.kernels.cpu.compiler import compiled
from tightfit.formats.kernels.cpu.launch import call_loop
from tightfit.formats.kernels.cpu.scalars import pointer_to


class Argument(enum.IntEnum):
    """Stands for an address that is given only when the sequence runs."""

    FIRST = -1
    SECOND = -2
    THIRD = -3


class Launch(NamedTuple):
    """What `launch` takes, for a loop that needs no seed. An address may be an `Argument`."""

    loop: int
    table: int
    source: int
    target: int
    elements: int


_FIELDS = len(Launch._fields)


class LoopSequence:
    def __init__(self, launches: Iterable[Launch]):
        self._numbers = np.array([*(number for each in launches for number in each), 0], np.int64)
        self.address = int(self._numbers.ctypes.data)


@compiled
def run_sequence(address: int, first: int, second: int, third: int) -> None:
    """Runs the `LoopSequence` at `address` on this thread."""
    numbers, arguments, at = pointer_to(address, np.int64), (first, second, third), 0
    while numbers[at]:
        loop, table, source, target = numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3]
        source = arguments[-1 - source] if source < 0 else source
        target = arguments[-1 - target] if target < 0 else target
        if not (source and target):
            raise RuntimeError("a tensor has no memory behind it; its storage may have been freed")
        call_loop(loop, (source, target, table, 0), 0, numbers[at + 4])
        at += _FIELDS
