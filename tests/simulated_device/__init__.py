"""A simulated accelerator named "sim", on which the tests of device code run without a GPU.

Like a GPU, it has its own allocator, random generator, streams, pinned memory and autograd thread.
It has a capacity, past which it runs out of memory. It counts launches, host waits, and streams
that race or stall. It shows nothing of time, and its kernels are the CPU's.

`install` makes it the process's one accelerator, for good. To run a script on it:

    python tests/simulated_device train.py ckpt=sequential precision=bf8
"""

import contextlib
import ctypes
import functools
import gc
import sys
import types
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from simulated_device import build, kernels

_COUNTERS = ("launches", "races", "stalls", "pinned_bytes", "pinned_allocations")
_LIVE, _PEAK, _CAPACITY, _HIGHEST = range(len(_COUNTERS), len(_COUNTERS) + 4)
_USUAL_CAPACITY = 2**34
_listeners = [None]  # the innermost `counting` hears of waits
_readings = Counter()


@functools.cache
def install():
    library = ctypes.PyDLL(str(build.library_path()))
    library.sim_counter.restype = ctypes.c_int64
    library.sim_set_counter.argtypes = ctypes.c_int, ctypes.c_int64
    read, write = library.sim_counter, library.sim_set_counter
    write(_CAPACITY, _USUAL_CAPACITY)

    def statistics(_=None):
        _readings["so far"] += 1
        counts = {"current": read(_LIVE), "peak": read(_PEAK)}
        return {"allocated_bytes": {"all": counts}}

    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda _: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        memory_allocated=lambda _=None: read(_LIVE),
        memory_reserved=lambda _=None: read(_LIVE),
        max_memory_allocated=lambda _=None: read(_PEAK),
        reset_peak_memory_stats=lambda _=None: write(_PEAK, read(_LIVE)),
        memory_stats_as_nested_dict=statistics,
        mem_get_info=lambda _=None: (read(_CAPACITY) - read(_LIVE), read(_CAPACITY)),
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
    )
    torch._register_device_module("sim", module)
    generator = torch.Generator("sim")
    vars(module).update(
        default_generators=(generator,),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *_: generator.get_state(),
        set_rng_state=lambda state, *_: generator.set_state(state),
    )
    kernels.register(count_launch=library.sim_launch)
    return library


@contextlib.contextmanager
def watching(capacity=None):
    """Yields what holds the `peak` afterwards. Both are in bytes above those that are live now."""
    library, use = install(), types.SimpleNamespace(peak=0)
    gc.collect()
    before = library.sim_counter(_LIVE)
    library.sim_set_counter(_HIGHEST, before)
    library.sim_set_counter(_CAPACITY, before + capacity if capacity else _USUAL_CAPACITY)
    try:
        yield use
    finally:
        library.sim_set_counter(_CAPACITY, _USUAL_CAPACITY)
        use.peak = library.sim_counter(_HIGHEST) - before


@dataclass
class Counts:
    launches: int = 0
    """One for each operator, and for each of tightfit's kernels, as Triton's would take."""
    races: int = 0
    """Uses of memory by two streams, of which one writes and neither waits for the other."""
    stalls: int = 0
    """Waits of the default stream for a copy, with no launch of its own to overlap with that."""
    pinned_bytes: int = 0
    pinned_allocations: int = 0
    readings: int = 0
    """Of the allocator's statistics, each of which builds a large table on CUDA."""
    waits: Counter = field(default_factory=Counter)
    """Waits of the host for the device, by the line of Python that waited."""


@contextlib.contextmanager
def counting(are_races_expected=False):
    """Yields counts, which are filled in at the end. Expected races are then forgotten."""
    library, counts = install(), Counts()
    gc.collect()  # or an earlier test's pinned memory might be freed within
    before = [library.sim_counter(number) for number in range(len(_COUNTERS))]

    earlier_readings = _readings["so far"]

    @ctypes.CFUNCTYPE(None)
    def on_wait():
        frame = sys._getframe().f_back
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "C++"
        counts.waits[line] += 1

    _listeners.append(on_wait)
    library.sim_on_wait(on_wait)
    try:
        yield counts
    finally:
        _listeners.pop()
        library.sim_on_wait(_listeners[-1])
        for number, name in enumerate(_COUNTERS):
            setattr(counts, name, library.sim_counter(number) - before[number])
        counts.readings = _readings["so far"] - earlier_readings
        if are_races_expected:
            library.sim_forget_races(counts.races)
