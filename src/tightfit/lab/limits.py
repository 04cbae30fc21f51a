"""Refuses sizes that are absurd, before anything of that size is built."""

from __future__ import annotations

import os

from tightfit.storage.meter import format_bytes

LARGEST_IMAGE = 4096  # pixels a side
MOST_DEPTH = 10_000


def check_counts(most: int, **counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or not 1 <= count <= most:
            raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {count!r}")


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be true or false, not {flag!r}")


def check_memory(what: str, size: int) -> None:
    """Without this, the system might grant the memory and then kill the process that uses it."""
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if size > memory:
            has = f"this machine has {format_bytes(memory)}"
            raise ValueError(f"{what} would take {format_bytes(size)} of memory, and {has}")
