"""Timing as ratios, which hold on a machine whose speed drifts."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable

import torch


def keep_freed_memory() -> None:
    """As a GPU's allocator does. Page faults would else slow the hungriest variant most."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_ratio(run: Callable[[], object], baseline: Callable[[], object], pairs: int) -> float:
    """The median over alternating pairs, after one pair to warm up."""
    ratios = [seconds(run) / seconds(baseline) for _ in range(pairs + 1)]
    return statistics.median(ratios[1:])
