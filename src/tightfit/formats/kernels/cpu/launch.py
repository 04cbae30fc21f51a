"""Runs Numba loops on as many threads as torch uses.

Every loop is a C function `(source, target, extra, number, start, stop)` over raw addresses. So
one threaded driver serves them all, and each loop compiles in a fraction of a second, once per
machine. Raw addresses also avoid `Tensor.numpy()`, which makes a storage unresizable for good.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tightfit.formats.kernels.cpu.compiler import compiled

THREADED_FROM = 1 << 15  # elements; below this, waking a thread costs more than it saves
_ALIGNMENT = 64  # threads start at multiples of this, so no two write to one byte or cache line

_loops: list[Any] = []  # keeps the machine code alive
_launching = threading.RLock()  # reentrant, so a thread that an interrupt left holding it goes on


def compile_loop(loop: Callable[..., None], variant: object, *pointees: Any) -> int:
    """The address of `loop`, compiled for pointers to the three given Numba types."""
    # Numba names its symbols by function, so variants cached by two processes could clash.
    loop.__qualname__ = "".join(c if c.isalnum() else "_" for c in f"{loop.__name__}{variant}")
    signature = types.void(*map(types.CPointer, pointees), types.int64, types.int64, types.int64)
    _loops.append(compiled(loop, signature))
    return int(_loops[-1].address)


@intrinsic
def call_loop(_: Any, loop: Any, arguments: Any, start: Any, stop: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, integer = ir.IntType(8).as_pointer(), ir.IntType(64)
        loop_type = ir.FunctionType(ir.VoidType(), [address] * 3 + [integer] * 3)
        *pointers, number = (builder.extract_value(values[1], index) for index in range(4))
        pointers = [builder.inttoptr(pointer, address) for pointer in pointers]
        function = builder.inttoptr(values[0], loop_type.as_pointer())
        builder.call(function, [*pointers, number, *values[2:]])

    return types.void(
        types.int64, types.UniTuple(types.int64, 4), types.int64, types.int64
    ), generate


def _serial(loop: int, source: int, target: int, extra: int, number: int, count: int) -> None:
    call_loop(loop, (source, target, extra, number), 0, count)


def _threaded(
    loop: int, source: int, target: int, extra: int, number: int, count: int, threads: int
) -> None:
    share = -(-count // (threads * _ALIGNMENT)) * _ALIGNMENT
    for thread in numba.prange(threads):
        start = min(thread * share, count)
        call_loop(loop, (source, target, extra, number), start, min(start + share, count))


_run_serial = compiled(_serial)
_run_threaded = compiled(_threaded, parallel=True)


class _Pool(threading.local):
    size = 0  # Numba keeps its thread count per calling thread


_pool = _Pool()


def launch(loop: int, source: int, target: int, extra: int, number: int, count: int) -> None:
    """Runs a compiled loop over the elements 0 to `count`."""
    if count and not (source and target):
        raise RuntimeError("a tensor has no memory behind it; its storage may have been freed")
    threads = 1 if count < THREADED_FROM else torch.get_num_threads()
    # Numba's fallback pool aborts the process when two threads use it at once.
    if threads == 1 or not _launching.acquire(blocking=False):
        _run_serial(loop, source, target, extra, number, count)
        return
    try:
        if _pool.size != threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            # On Linux both share one OpenMP runtime, whose thread count Numba resets as it starts.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            _pool.size = threads
        _run_threaded(loop, source, target, extra, number, count, threads)
    finally:
        _launching.release()
