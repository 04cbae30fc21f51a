"""Counts the bytes of torch's CPU allocator, and calls Python before they pass a limit.

Torch keeps no such count on a CPU. Its profiler sees allocations, but only one can run, and it
tells nothing until it has stopped. malloc's own count includes Python's objects and libraries.

So on first use, two virtual methods of the allocator are replaced, for the life of the process.
The new ones, in `cpu_allocator.ll`, still get their memory from torch's. They give each block a
serial number, and a *tally* adds up the blocks that were allocated after it was opened.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm
import torch

from tightfit.core.torch_private.compiler import left_uncompiled

# It gets the size that is wanted, and whether the system has refused that already. If it returns a
# message, the allocation raises a RuntimeError with that. It must raise nothing but Ctrl-C.
Listener = Callable[[int, bool], str | None]

NO_ALARM = 1 << 62
_MOST_TALLIES = 4096  # as in cpu_allocator.ll
# c10::Allocator's table of virtual methods, which starts with two words of type information.
_HEADER, _ALLOCATE, _IS_SIMPLE, _RAW_DELETER, _TABLE_LENGTH = 2, 4, 5, 6, 8
# In place of a thread's identity. A kernel's own threads cannot call a listener.
ANY_THREAD, KERNELS_THREADS = 0, 1
_WORD = ctypes.c_void_p
_ON_ALARM = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int32, _WORD)


class _Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("since", "live", "peak", "alarm", "thread")]


class Tally:
    """`counts.live` is the bytes allocated since it was made that are still in use.

    `counts.peak` is their highest sum, and may be reset. The `listener` is called before an
    allocation takes them past `counts.alarm`, and after one that the system has refused.
    """

    def __init__(self, thread: int = ANY_THREAD):
        self._allocator = _installed()
        self.listener: weakref.WeakMethod[Listener] | None = None
        self.counts = self._allocator.open(self, thread)

    def has_counted(self, storage: torch.UntypedStorage) -> bool:
        return bool(self._allocator.serial_of(storage.data_ptr()) >= self.counts.since)


class _Allocator:
    def __init__(self, torchs: ctypes.CDLL):
        self._engine = _compiled(torchs)
        self._counts = (_Counts * _MOST_TALLIES).from_address(self._address("tallies"))
        self._count = ctypes.c_int64.from_address(self._address("tally_count"))
        self._tallies: dict[int, weakref.ref[Tally]] = {}
        self._no_alarm = NO_ALARM  # a tally may outlive this module's globals
        self._lock = threading.RLock()
        self._message = ctypes.create_string_buffer(1024)
        self._open = ctypes.PYFUNCTYPE(None, _WORD, ctypes.c_int64, ctypes.c_int64)(
            self._address("open_tally")
        )
        self.serial_of = ctypes.PYFUNCTYPE(ctypes.c_int64, _WORD)(self._address("serial_of"))
        self._callback = _ON_ALARM(self._on_alarm)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # tensors outlive the interpreter
        self._replace_methods(torchs)
        atexit.register(self._set, "on_alarm", None)
        os.register_at_fork(after_in_child=self._after_fork)

    def _address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))

    def _set(self, name: str, address: int | None) -> None:
        _WORD.from_address(self._address(name)).value = address

    def _replace_methods(self, torchs: ctypes.CDLL) -> None:
        allocator = ctypes.CFUNCTYPE(_WORD)(("_ZN3c1015GetCPUAllocatorEv", torchs))()
        methods = _WORD.from_address(allocator)
        start = (methods.value or 0) - _HEADER * ctypes.sizeof(_WORD)
        self._table = table = (_WORD * _TABLE_LENGTH)(*(_WORD * _TABLE_LENGTH).from_address(start))
        is_simple = _symbol(torchs, "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE")
        if table[_IS_SIMPLE] != is_simple:
            raise _cannot_count("this process has a CPU allocator that tightfit does not know")
        self._set("torchs_allocate", table[_ALLOCATE])
        self._set(
            "torchs_free", ctypes.CFUNCTYPE(_WORD, _WORD)(table[_RAW_DELETER] or 0)(allocator)
        )
        self._set("torchs_fail", _symbol(torchs, "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"))
        self._set("on_alarm", ctypes.cast(self._callback, _WORD).value)
        table[_ALLOCATE] = self._address("allocate")
        table[_RAW_DELETER] = self._address("raw_deleter")
        methods.value = ctypes.addressof(table) + _HEADER * ctypes.sizeof(_WORD)

    def _after_fork(self) -> None:
        """A loader's worker has no budget, and must leave its parent's files alone."""
        self._set("on_alarm", None)
        ctypes.c_int32.from_address(self._address("locked")).value = 0
        self._set("pending", None)

    def open(self, tally: Tally, thread: int) -> _Counts:
        with self._lock:
            number = next((n for n in range(_MOST_TALLIES) if n not in self._tallies), None)
            if number is None:
                raise _cannot_count("thousands of budgets are in use at once")
            counts: _Counts = self._counts[number]
            self._tallies[number] = weakref.ref(tally, functools.partial(self._close, number))
            self._count.value = max(self._count.value, number + 1)
            self._open(ctypes.addressof(counts), NO_ALARM, thread)
        return counts

    def _close(self, number: int, _: object) -> None:
        with self._lock:
            self._counts[number].alarm = self._no_alarm
            del self._tallies[number]
            self._count.value = max(self._tallies, default=-1) + 1

    @left_uncompiled
    def _on_alarm(self, size: int, all_pending: int, has_failed: int, answer_slot: int) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # for which no answer is the sign
            message, address = self._ask_listeners(size, all_pending, has_failed), None
            if message is not None:
                self._message.value = message.encode()[: len(self._message) - 1]
                address = ctypes.addressof(self._message)
            _WORD.from_address(answer_slot).value = address

    def _ask_listeners(self, size: int, all_pending: int, has_failed: int) -> str | None:
        for reference in list(self._tallies.values()):
            tally = reference()
            if tally is None or tally.listener is None or (listener := tally.listener()) is None:
                continue
            counts = tally.counts
            wanted = all_pending if counts.thread == ANY_THREAD else size
            counts_it = counts.thread in (ANY_THREAD, threading.get_ident())
            is_concerned = has_failed or (counts_it and counts.live + wanted > counts.alarm)
            if is_concerned and (message := listener(wanted, bool(has_failed))) is not None:
                return message
        return None


def _symbol(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], _WORD).value


def _compiled(torchs: ctypes.CDLL) -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("__gxx_personality_v0", "__cxa_begin_catch", "__cxa_end_catch", "_Unwind_Resume"):
        llvm.add_symbol(name, _symbol(torchs, name))  # those of the C++ library that torch uses
    for name in ("PyGILState_GetThisThreadState", "PyErr_SetInterrupt"):
        llvm.add_symbol(name, _symbol(ctypes.pythonapi, name))
    source = Path(__file__).with_suffix(".ll").read_text()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source, llvm.create_context()), machine)
    engine.finalize_object()
    return engine


def _cannot_count(reason: str) -> RuntimeError:
    return RuntimeError(
        f"tightfit cannot count this CPU's memory, and so cannot keep a budget there: {reason}. "
        "tightfit.checkpoint_modules saves memory without one"
    )


@functools.cache
def _installed() -> _Allocator:
    if sys.platform == "win32":
        raise _cannot_count("that needs Linux or macOS")
    return _Allocator(ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*")))))
