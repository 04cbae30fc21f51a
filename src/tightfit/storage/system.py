"""How much more memory the system will give this process. It reads Linux's /proc and cgroups."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

UNLIMITED = 1 << 62
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_M_MMAP_THRESHOLD, _LEAST_MAPPED_BLOCK = -3, 1 << 16


class Size(NamedTuple):
    """The three measures of a process that can be limited, in bytes."""

    virtual: int
    resident: int  # not of files, whose pages the system can take back
    data: int


def is_readable() -> bool:
    return (_PROC / "self/statm").exists()


def process_size() -> Size:
    descriptor = os.open("/proc/self/statm", os.O_RDONLY)  # a Path takes ten times as long
    try:
        virtual, resident, shared, _, _, data, _ = map(int, os.read(descriptor, 200).split())
    finally:
        os.close(descriptor)
    return Size(*(pages * mmap.PAGESIZE for pages in (virtual, resident - shared, data)))


def largest_size() -> Size:
    """The size that the process can reach, by its own limits and by what is free now."""
    limits = (_PROC / "self/limits").read_text()
    return Size(
        virtual=_field(limits, "Max address space"),
        resident=process_size().resident + free_bytes(),
        data=_field(limits, "Max data size"),
    )


def free_bytes() -> int:
    """What the machine has available, or if that is less, what the process's cgroups have left."""
    if not is_readable():
        return UNLIMITED
    available = 1024 * _field((_PROC / "meminfo").read_text(), "MemAvailable:")
    return min([available, *_free_in_cgroups()])


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else UNLIMITED


def _free_in_cgroups() -> Iterator[int]:
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, limit_file, used = _CGROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file = _CGROUPS / "memory", "memory.limit_in_bytes"
            used = "total_rss", "total_shmem"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            # A container sees only some of these folders, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                limit = int((root / folder / limit_file).read_text())
                lines = (root / folder / "memory.stat").read_text().splitlines()
                counts = dict(line.split() for line in lines)
                yield limit - sum(int(counts.get(key, 0)) for key in used)


@functools.cache
def stop_keeping_freed_blocks() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which can double the process. That is faster."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BLOCK)


def return_freed_blocks() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class HeapGrowth:
    """Has glibc return freed blocks, once the process has grown by more than its tensors have."""

    def __init__(self) -> None:
        self._overhead: int | None = None  # the process's bytes that are no tensor's, as last read
        self._grown, self._can_read = 0, is_readable()

    def skip(self) -> None:
        """What happens until the next `check` is not this run's doing."""
        self._overhead = None

    def check(self, tensors: int, most: int) -> None:
        if not self._can_read:
            return
        overhead = process_size().resident - tensors
        if self._overhead is not None:
            self._grown += overhead - self._overhead
        self._overhead = overhead
        if self._grown > most:
            return_freed_blocks()
            self._overhead, self._grown = None, 0
