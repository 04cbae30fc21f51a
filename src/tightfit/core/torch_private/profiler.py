"""The profiler's raw events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tightfit.core.torch_private.binding import bind

_C: Any = torch._C
profiler_is_running: Callable[[], bool] = bind("_C._autograd._profiler_enabled")


def mark(name: str) -> None:
    """Writes an empty range into the trace. `record_function` takes 20 times as long."""
    with _C._profiler._RecordFunctionFast(name):
        pass


class Allocation(NamedTuple):
    time: int
    device: torch.device
    address: int
    size: int  # negative when a block is freed


class Range(NamedTuple):
    time: int
    name: str


def profiler_events(trace: torch.profiler.profile) -> Iterator[Allocation | Range]:
    """The raw events of a finished trace, in no order. Only these show kernels' scratch memory.

    Most are torch's operators, which are left out.
    """
    profiler: Any = trace.profiler
    allocation = _C._profiler._EventType.Allocation
    pending = list(profiler.kineto_results.experimental_event_tree())
    while pending:
        node = pending.pop()
        if node.tag == allocation:
            block = node.extra_fields
            yield Allocation(node.start_time_ns, block.device, block.ptr, block.alloc_size)
            continue
        pending += node.children
        if not (name := node.name).startswith("aten::"):
            yield Range(node.start_time_ns, name)
