"""A step's memory over time, leaving out what the probe itself allocates.

The probe writes numbered *marks* into the profiler's trace. They cut the step into stretches, each
of which belongs either to the step or to the probe ("own").
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.profiler import record_function

from tightfit.core.torch_private.profiler import Allocation, Range

_MARK = "tightfit.mark"
_NODE = "autograd::engine::evaluate_function: "


@dataclass(slots=True)
class Block:
    """One allocation. `made` and `freed` are numbers of events in the trace."""

    size: int
    is_own: bool
    mark: int
    made: int
    freed: int = sys.maxsize


class BackwardNode(NamedTuple):
    event: int  # at which it starts
    name: str


class Timeline(NamedTuple):
    """The bytes that are allocated in each stretch, by the number of the mark that starts it."""

    at_start: NDArray[np.int64]
    highest: NDArray[np.int64]
    own_rise: NDArray[np.int64]  # in a stretch of our own: how far our allocations rose
    starts: list[int]  # the number of the event at which it starts
    peaks: list[int]  # and of the one at which it is highest
    blocks: list[Block]  # the step's
    nodes: list[BackwardNode]

    def node_at(self, event: int) -> BackwardNode | None:
        """The node that started last."""
        count = bisect.bisect_right(self.nodes, event, key=lambda node: node.event)
        return self.nodes[count - 1] if count else None


class Marks:
    def __init__(self) -> None:
        self._is_own = [False]  # mark 0 is the start of the trace
        self.is_closed = False
        """The user may keep a part of the graph, whose later marks would land in another trace."""

    @property
    def latest(self) -> int:
        return len(self._is_own) - 1

    def add(self, is_own: bool = False) -> int:
        if not self.is_closed:
            with record_function(_MARK):
                self._is_own.append(is_own)
        return self.latest

    @contextmanager
    def own(self) -> Iterator[int]:
        """What is allocated within is no part of the step."""
        was_own = self._is_own[-1]
        try:
            yield self.add(is_own=True)
        finally:
            self.add(was_own)

    def timeline(self, events: Iterable[Allocation | Range], device: torch.device) -> Timeline:
        at_start, highest, own_rise, starts, peaks = [0], [0], [0], [0], [0]
        blocks: list[Block] = []
        nodes: list[BackwardNode] = []
        by_address: dict[int, Block] = {}
        live = own = own_at_start = 0
        for number, event in enumerate(events):
            if isinstance(event, Range):
                if event.name == _MARK:
                    at_start.append(live)
                    highest.append(live)
                    own_rise.append(0)
                    starts.append(number)
                    peaks.append(number)
                    own_at_start = own
                elif event.name.startswith(_NODE):
                    nodes.append(BackwardNode(number, event.name.removeprefix(_NODE)))
                continue
            if event.device != device:
                continue
            if event.size > 0:
                mark = len(highest) - 1
                block = Block(size := event.size, self._is_own[mark], mark, number)
                blocks.append(block)
                by_address[event.address] = block
            elif event.address in by_address:
                block = by_address.pop(event.address)
                size, block.freed = -block.size, number
            else:  # freeing a block older than the step does not count
                continue
            own, live = (own + size, live) if block.is_own else (own, live + size)
            if live > highest[-1]:
                highest[-1], peaks[-1] = live, number
            own_rise[-1] = max(own_rise[-1], own - own_at_start)
        if len(highest) != len(self._is_own):
            raise RuntimeError("the step runs in threads that torch's profiler cannot follow")
        sizes = [np.array(each, dtype=np.int64) for each in (at_start, highest, own_rise)]
        of_the_step = [block for block in blocks if not block.is_own]
        return Timeline(sizes[0], sizes[1], sizes[2], starts, peaks, of_the_step, nodes)
