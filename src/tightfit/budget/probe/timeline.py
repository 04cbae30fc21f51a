"""A step's memory over time, leaving out what the probe itself allocates.

The probe writes numbered *marks* into the profiler's trace. They cut the step into stretches, each
of which belongs either to the step or to the probe ("own").
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tightfit.core.torch_private.profiler import Range, mark
from tightfit.storage.meter import MemoryBlock, Trace, blocks_of, bytes_over_time

_MARK = "tightfit.mark"
_NODE = "autograd::engine::evaluate_function: "
_COLLECTIVES = "c10d::", "_c10d_functional"


class Marks:
    def __init__(self) -> None:
        self.is_own = [False]  # for each stretch; mark 0 is the start of the trace
        self.is_closed = False
        """The user may keep a part of the graph, whose later marks would land in another trace."""

    @property
    def latest(self) -> int:
        return len(self.is_own) - 1

    def add(self, is_own: bool = False) -> int:
        if not self.is_closed:
            mark(_MARK)
            self.is_own.append(is_own)
        return self.latest

    @contextmanager
    def own(self) -> Iterator[int]:
        """What is allocated within is no part of the step."""
        was_own = self.is_own[-1]
        try:
            yield self.add(is_own=True)
        finally:
            self.add(was_own)


class BackwardNode(NamedTuple):
    event: int  # at which it starts
    name: str


class Timeline:
    """The step's bytes on one device. Arrays have an entry for each stretch."""

    def __init__(self, trace: Trace, marks: Marks, device: torch.device):
        ranges = [(at, event.name) for at, event in enumerate(trace) if isinstance(event, Range)]
        self.starts = [0, *(at for at, name in ranges if name == _MARK)]  # numbers of events
        if len(self.starts) != len(marks.is_own):
            raise RuntimeError("the step runs in threads that torch's profiler cannot follow")
        self._nodes = [
            BackwardNode(at, name.removeprefix(_NODE))
            for at, name in ranges
            if name.startswith(_NODE)
        ]
        self.communicates = any(name.startswith(_COLLECTIVES) for _, name in ranges)

        self._blocks: list[MemoryBlock] = []
        own_blocks: list[MemoryBlock] = []
        for block in blocks_of(trace).get(device, []):
            is_own = marks.is_own[self.mark_at(block.made)]
            (own_blocks if is_own else self._blocks).append(block)
        self._bytes = bytes_over_time(self._blocks, trace)
        self.at_start = self._bytes[self.starts]
        self.highest = np.maximum.reduceat(self._bytes, self.starts)
        own_bytes = bytes_over_time(own_blocks, trace)
        # How far the probe's own allocations rose.
        self.own_rise = np.maximum.reduceat(own_bytes, self.starts) - own_bytes[self.starts]

    def mark_at(self, event: int) -> int:
        return bisect.bisect_right(self.starts, event) - 1

    def peak_after(self, mark: int) -> int:
        """The event at which the stretch that starts with this mark is highest."""
        start = self.starts[mark]
        return start + int((self._bytes[start:] == self.highest[mark]).argmax())

    def blocks_at(self, event: int) -> list[MemoryBlock]:
        return [block for block in self._blocks if block.made <= event < block.freed]

    def node_at(self, event: int) -> BackwardNode | None:
        """The node that started last."""
        count = bisect.bisect_right(self._nodes, event, key=lambda node: node.event)
        return self._nodes[count - 1] if count else None
