"""Tells which of a CPU's threads take denormal numbers for zero.

`torch.set_flush_denormal` reaches only the thread that calls it, and those that it starts later. If
torch's threads differ in this, an element's bits depend on which thread gets it. A kernel then
gives other results on parts of a tensor than on the whole.
"""

from __future__ import annotations

import functools
import struct
import threading

import numpy as np
import torch

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes

GRAIN = 1 << 15  # torch gives no thread less than this of an elementwise operator
(_DENORMAL,) = struct.unpack("d", struct.pack("q", 1))  # a literal could be flushed as it is parsed

THREADS_DIFFER = (
    "torch.set_flush_denormal has reached only some of torch's threads, so logits in tiles and "
    "updates in pieces would have other bits. Call it as the script starts."
)

keeps_denormals = functools.partial(bool, _DENORMAL)
"""Whether this thread does."""


class _OfThisThread(threading.local):
    """Each of Python's threads has its own pool of torch's."""

    def __init__(self) -> None:
        self.try_threads = functools.cache(_try_threads)


def threads_agree_on_denormals() -> bool:
    return _of_this_thread.try_threads(torch.get_num_threads(), keeps_denormals())


def parts_keep_the_bits(device: torch.device) -> bool:
    return device.type != "cpu" or threads_agree_on_denormals()


def _try_threads(threads: int, this_one_keeps: bool) -> bool:
    bits = np.ones(threads * GRAIN, np.int32)  # numpy's memory, since a budget counts torch's
    with no_function_modes(), no_dispatch_modes():
        torch.from_numpy(bits).view(torch.float32).mul_(2)
    return bool((bits.astype(bool) == this_one_keeps).all())


_of_this_thread = _OfThisThread()
