"""The timeline of one step, whose bytes are read from the profiler's trace once it has ended.

Only a trace shows each block of the allocator, and so tells the step's memory from tightfit's own.
Each stretch begins with a *mark* in the trace, and belongs to one of the two.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tightfit.core.torch_private.profiler import Allocation, Range, mark
from tightfit.storage.timeline import Timeline

Trace = list[Allocation | Range]
"""Events in the order of time."""

_MARK = "tightfit.mark"
_NODE = "autograd::engine::evaluate_function: "
_COLLECTIVES = "c10d::", "_c10d_functional"


@dataclass(slots=True)
class MemoryBlock:
    """One allocation, which is held from the event `made` until the event `freed`."""

    size: int
    made: int
    freed: int


def blocks_of(trace: Trace) -> dict[torch.device, list[MemoryBlock]]:
    """Matches each free to its allocation. Freeing a block older than the trace does not count."""
    blocks: dict[torch.device, list[MemoryBlock]] = defaultdict(list)
    by_address: dict[tuple[torch.device, int], MemoryBlock] = {}
    for number, event in enumerate(trace):
        if isinstance(event, Range):
            continue
        if event.size > 0:
            block = MemoryBlock(size=event.size, made=number, freed=len(trace))
            by_address[event.device, event.address] = block
            blocks[event.device].append(block)
        elif (event.device, event.address) in by_address:
            by_address.pop((event.device, event.address)).freed = number
    return blocks


def _bytes_after_each_event(blocks: Sequence[MemoryBlock], trace: Trace) -> NDArray[np.int64]:
    changes = [0] * (len(trace) + 1)
    for block in blocks:
        changes[block.made] += block.size
        changes[block.freed] -= block.size
    return np.cumsum(changes[:-1], dtype=np.int64)


class BackwardNode(NamedTuple):
    event: int  # at which it starts
    name: str


class TracedTimeline(Timeline):
    """After `read`, the arrays have the step's bytes on one device, with an entry for each stretch.

    Attributes:
        starts: The event at which it begins.
        at_start: The bytes then.
        highest: The most bytes within it.
        own_rise: How far tightfit's own allocations rose.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_own = [False]  # for each stretch; the first begins with the trace
        self.is_closed = False
        """The user may keep a part of the graph, whose later marks would land in another trace."""

    def mark(self, is_own: bool = False) -> int:
        if not self.is_closed:
            mark(_MARK)
            self._is_own.append(is_own)
            self.now += 1
        return self.now

    @contextmanager
    def own(self) -> Iterator[int]:
        """What is allocated within is no part of the step."""
        was_own = self._is_own[-1]
        try:
            yield self.mark(is_own=True)
        finally:
            self.mark(was_own)

    def read(self, trace: Trace, blocks: Sequence[MemoryBlock]) -> None:
        """Takes the trace's blocks on one device."""
        ranges = [(at, event.name) for at, event in enumerate(trace) if isinstance(event, Range)]
        self.starts = [0, *(at for at, name in ranges if name == _MARK)]
        if len(self.starts) != len(self._is_own):
            raise RuntimeError("the step runs in threads that torch's profiler cannot follow")
        self._nodes = [
            BackwardNode(at, name.removeprefix(_NODE))
            for at, name in ranges
            if name.startswith(_NODE)
        ]
        self.communicates = any(name.startswith(_COLLECTIVES) for _, name in ranges)

        self._blocks: list[MemoryBlock] = []
        own_blocks: list[MemoryBlock] = []
        for block in blocks:
            is_own = self._is_own[self.moment_of(block.made)]
            (own_blocks if is_own else self._blocks).append(block)
        self._bytes = _bytes_after_each_event(self._blocks, trace)
        self.at_start = self._bytes[self.starts]
        self.highest = np.maximum.reduceat(self._bytes, self.starts)
        own_bytes = _bytes_after_each_event(own_blocks, trace)
        self.own_rise = np.maximum.reduceat(own_bytes, self.starts) - own_bytes[self.starts]

    @property
    def peak(self) -> int:
        return int(self.highest.max())

    def moment_of(self, event: int) -> int:
        return bisect.bisect_right(self.starts, event) - 1

    def peak_event(self, moment: int) -> int:
        """The event at which that stretch is highest."""
        start = self.starts[moment]
        return start + int((self._bytes[start:] == self.highest[moment]).argmax())

    def blocks_at(self, event: int) -> list[MemoryBlock]:
        return [block for block in self._blocks if block.made <= event < block.freed]

    def node_at(self, event: int) -> BackwardNode | None:
        """The node that started last."""
        count = bisect.bisect_right(self._nodes, event, key=lambda node: node.event)
        return self._nodes[count - 1] if count else None
