"""Files that are mapped into memory: those that others have mapped, and our own."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAPS, _PAGEMAP = Path("/proc/self/maps"), Path("/proc/self/pagemap")
# Bits of an entry in pagemap.
_IS_PRESENT, _IS_SWAPPED, _IS_OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_SECONDS_BETWEEN_TRIMS = 0.02


class Mapping(NamedTuple):
    addresses: range
    position: int  # of its first byte, in the file
    inode: int
    path: str


def private_mappings() -> list[Mapping]:
    """Of files, which a write to the memory leaves as they are. Only Linux lists them."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
            if " rw-p " in line and len(fields := line.split(maxsplit=5)) == 6:
                addresses, _, position, _, inode, path = fields
                start, stop = (int(each, 16) for each in addresses.split("-"))
                found.append(Mapping(range(start, stop), int(position, 16), int(inode), path))
    return [mapping for mapping in found if mapping.inode]


def is_unwritten(addresses: range) -> bool:
    """Whether this part of a private mapping still holds what its file does."""
    first, last = addresses[0] // mmap.PAGESIZE, addresses[-1] // mmap.PAGESIZE
    count = last - first + 1
    try:
        with _PAGEMAP.open("rb", buffering=0) as file:
            entries = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
    except OSError:
        return False
    is_own_copy = entries & (_IS_PRESENT | _IS_OF_A_FILE) == _IS_PRESENT
    return len(entries) == count and not (is_own_copy.any() or (entries & _IS_SWAPPED).any())


class _Trimmer:
    """Takes the pages of shared mappings out of the process again, which loses no data.

    `torch.save` reads a whole model in one call. Its pages would count as the process's resident
    memory, by which schedulers such as Slurm end a job.
    """

    def __init__(self) -> None:
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._lock, self._is_running = threading.Lock(), False

    def add(self, mapping: mmap.mmap) -> None:
        with self._lock:
            self._mappings.add(mapping)
            if not self._is_running and hasattr(mmap, "MADV_DONTNEED"):
                self._is_running = True
                threading.Thread(target=self._run, name="tightfit.trim", daemon=True).start()

    def _run(self) -> None:
        while self._trim():
            time.sleep(_SECONDS_BETWEEN_TRIMS)

    def _trim(self) -> bool:
        with self._lock:
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
            self._is_running = bool(self._mappings)
            return self._is_running


_trimmer = _Trimmer()


def map_whole(descriptor: int) -> mmap.mmap:
    """Writes to it go to the file. It takes next to no resident memory."""
    mapping = mmap.mmap(descriptor, 0)
    _trimmer.add(mapping)
    return mapping
