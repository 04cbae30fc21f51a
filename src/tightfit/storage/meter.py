"""Measures a step's peak memory from the allocator's own events."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from tightfit.core.devices import accelerator_in_use, accelerator_type
from tightfit.core.module_calls import listen
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.profiler import (
    Allocation,
    Range,
    mark,
    profiler_events,
    profiler_is_running,
)
from tightfit.storage.traced_timeline import MemoryBlock, Trace, TracedTimeline, blocks_of

OUTSIDE = "(backward, and outside modules)"
_MARK = "tightfit.module:"
_TABLE_ROWS = 20


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


@dataclass(frozen=True)
class Measurement:
    """What `measure` found. Printing it gives the largest rows of `by_module` as a table.

    Attributes:
        peak_bytes: The most that torch held on `device`, above what it held before the step.
        device: The device that was measured.
        by_module: The bytes held at the peak, by the innermost module that allocated them. The
            largest come first.

    Example:
        >>> import torch, tightfit
        >>> print(tightfit.measure(lambda: torch.empty(256, 1024)))
        step peak 1.0 MiB on cpu...
    """

    peak_bytes: int
    device: torch.device
    by_module: dict[str, int]

    def __str__(self) -> str:
        rows = list(self.by_module.items())
        if rest := rows[_TABLE_ROWS:]:
            rows[_TABLE_ROWS:] = [(f"({len(rest)} more)", sum(size for _, size in rest))]
        width = max((len(name) for name, _ in rows), default=0)
        lines = [f"step peak {format_bytes(self.peak_bytes)} on {self.device}"]
        for name, size in rows:
            lines.append(
                f"  {name:{width}}  {format_bytes(size):>10}  {size / self.peak_bytes:6.1%}"
            )
        return "\n".join(lines)


def measure(step: Callable[[], object], device: torch.device | str | None = None) -> Measurement:
    """Runs `step` once, and finds the most bytes that torch held above what it held before.

    Kernels' scratch memory counts. So do gradients that `step` allocates: to leave them out, run
    it once before. Memory from NumPy and other Python threads is not seen.

    Args:
        step: A function of no arguments, such as one that runs a forward and a backward.
        device: The default is the accelerator that the step used most, or else the CPU.

    Example:
        >>> import torch, tightfit
        >>> tightfit.measure(lambda: torch.empty(1024, dtype=torch.float32)).peak_bytes
        4096
    """
    if not callable(step):
        raise TypeError(f"measure takes a function that runs one step, not {type(step).__name__}")
    with _ModuleMarks():
        return measurement_of(traced(step), device)


def measurement_of(trace: Trace, device: torch.device | str | None) -> Measurement:
    wanted = None if device is None else torch.device(device)
    found = [
        _peak(trace, blocks, used)
        for used, blocks in blocks_of(trace).items()
        if wanted is None or (used.type == wanted.type and wanted.index in (None, used.index))
    ]
    nothing = Measurement(0, wanted or torch.device("cpu"), {})
    return max(found, key=lambda m: (m.device.type != "cpu", m.peak_bytes), default=nothing)


def _peak(trace: Trace, blocks: list[MemoryBlock], device: torch.device) -> Measurement:
    timeline = TracedTimeline()
    timeline.read(trace, blocks)
    peak_event = timeline.peak_event(timeline.now)
    held = {block.made: block.size for block in timeline.blocks_at(peak_event)}
    by_module, module = Counter[str](), OUTSIDE
    for number, event in enumerate(trace[: peak_event + 1]):
        if number in held:
            by_module[module] += held[number]
        elif isinstance(event, Range) and event.name.startswith(_MARK):
            module = event.name.removeprefix(_MARK)
    return Measurement(timeline.peak, device, dict(by_module.most_common()))


@functools.cache
def _silence_the_profilers_advice() -> None:
    """Torch 2.11 warns about schedules, once, even a profiler that has none."""
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")


def traced(step: Callable[[], object]) -> Trace:
    """Runs `step`, and returns its allocations and its `record_function` ranges, in order."""
    if profiler_is_running():
        raise RuntimeError(
            "cannot measure or plan within another measure, or within torch's profiler"
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops
    _silence_the_profilers_advice()
    if accelerator_in_use() is not None:
        _check_that_it_sees(str(accelerator_type()))
    return _events_of(step)


@functools.cache
def _check_that_it_sees(device: str) -> None:
    events = _events_of(lambda: torch.empty(1, device=device))
    if not any(isinstance(event, Allocation) and event.device.type == device for event in events):
        raise RuntimeError(
            f"torch's profiler sees no allocation on {device}, so tightfit cannot measure or plan "
            "there. Use torch's own allocator, and not one such as backend:cudaMallocAsync"
        )


def _events_of(step: Callable[[], object]) -> Trace:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:  # noqa: SIM117
        # The profiler drops a device's allocations and frees that lie outside any range.
        with record_function("tightfit.step"):
            step()
    return sorted(profiler_events(trace), key=operator.attrgetter("time"))


def name_modules(module: nn.Module, names: dict[nn.Module, str], caller: str | None) -> None:
    """Adds a module that has no name yet to `names`, by its class, and its parts by their paths.

    One with no weights, as each layer may make for itself, goes under the module that calls it.
    """
    if module in names:
        return
    root = type(module).__name__
    if caller is not None and next(module.parameters(), None) is None:
        name = f"{caller}.{root}"
    else:
        taken = set(names.values())
        name = next(n for i in range(len(taken) + 1) if (n := f"{root}{i or ''}") not in taken)
    for path, part in module.named_modules(prefix=name):
        names.setdefault(part, path)


class _ModuleMarks(Restoring):
    """Writes the name of the running module into the trace whenever it changes."""

    def start(self) -> None:
        self._names: dict[nn.Module, str] = {}
        self._running = [OUTSIDE]
        listen(self, until=self)

    def enter_module(self, module: nn.Module) -> None:
        name_modules(module, self._names, self._running[-1] if self._running[1:] else None)
        self._running.append(self._names[module])
        mark(_MARK + self._running[-1])

    def leave_module(self, module: nn.Module) -> None:
        if len(self._running) > 1:  # or else it started before the measurement did
            self._running.pop()
            mark(_MARK + self._running[-1])
