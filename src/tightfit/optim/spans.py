"""Cuts a weight into pieces, so that an update's scratch is a few pieces and not a few weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import torch

from tightfit.core.denormals import GRAIN, threads_agree_on_denormals

# In elements. A CPU's piece stays in its cache. An accelerator's must be worth a launch.
CPU_PIECE, ACCELERATOR_PIECE = 1 << 18, 1 << 22
_VECTORS = 128  # a multiple of what torch's vector loops take at a time, on any CPU


def piece_size(device: torch.device) -> int:
    return CPU_PIECE if device.type == "cpu" else ACCELERATOR_PIECE


def equal_spans(count: int, size: int, alignment: int = _VECTORS) -> list[range]:
    """Spans of about `size` elements, which start at multiples of `alignment`."""
    size = max(size // alignment, 1) * alignment
    return [range(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def spans_with_torchs_tails(count: int, size: int) -> Iterator[range]:
    """Spans on which torch's elementwise CPU operators give the same bits as on all `count`.

    Each thread takes an equal share, and the end of a share that fills no vector goes through a
    scalar loop, which may round otherwise. So the spans leave just those elements to that loop.
    """
    threads = torch.get_num_threads()
    share = -(-count // min(threads, -(-count // GRAIN)))
    for start in range(0, count, share):
        stop = min(start + share, count)
        while start < stop:
            length = min(stop - start, max(size, threads * _VECTORS))
            if length >= threads * GRAIN:
                length -= length % (threads * _VECTORS)
            elif length > GRAIN:
                length -= length % GRAIN
            elif start + length < stop:
                length -= length % _VECTORS
            yield range(start, start + length)
            start += length


def cuts_keep_the_bits() -> bool:
    """Whether this torch cuts its CPU kernels as `spans_with_torchs_tails` assumes."""
    return _try_cuts(torch.get_num_threads()) and threads_agree_on_denormals()


@functools.cache
def _try_cuts(threads: int) -> bool:
    """In bfloat16, the scalar loop rounds a scaled sum otherwise for many of the elements."""
    count = threads * (2 * GRAIN + _VECTORS - 1)  # each thread's share has the longest tail
    one, generator = 0x3F80, np.random.default_rng(0)
    # numpy's memory, since a budget counts torch's.
    bits = generator.integers(one, one + 128, (4, count), dtype=np.int16)
    start, other, whole, pieces = torch.from_numpy(bits).view(torch.bfloat16)
    whole.copy_(start).add_(other, alpha=0.37)
    for size in (GRAIN // 3, 3 * GRAIN // 2, 2 * GRAIN):
        pieces.copy_(start)
        for span in spans_with_torchs_tails(count, size):
            pieces[span.start : span.stop].add_(other[span.start : span.stop], alpha=0.37)
        if not np.array_equal(bits[2], bits[3]):
            return False
    return True
