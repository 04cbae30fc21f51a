"""One pass on the CPU that rounds an update, adds it, checksums it and tests the sum's range."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import add_atomically, bits_of, pointer_to, u32
from tightfit.replay.fingerprint import Fingerprint, mixed

SPACING = 2.0**-14
_Results = ctypes.c_uint32 * 2


def exact_range(dtype: torch.dtype) -> float:
    """Below this magnitude, every point of the grid is a number of `dtype`."""
    return 2 * SPACING / torch.finfo(dtype).eps


class SumChecks(NamedTuple):
    update: Fingerprint  # of all its bits
    is_in_range: bool  # the sum


def loop_format(x: Tensor, update: Tensor) -> torch.memory_format | None:
    """The layout that torch would give their sum, or None if the loop cannot add the two."""
    for term in (x, update):
        if dispatcher_has_work(term) or not term.is_cpu or term.dtype is not torch.float32:
            return None
        if term.layout is not torch.strided or term.is_nested:
            return None
    if x.shape == update.shape:
        for format in (torch.contiguous_format, torch.channels_last):
            if all(term.is_contiguous(memory_format=format) for term in (x, update)):
                return format
    return None


def add_in_loop(
    x: Tensor, update: Tensor, sign: int, format: torch.memory_format
) -> tuple[Tensor, SumChecks]:
    total, results = torch.empty_like(x, memory_format=format), _Results()
    source, target, address = x.data_ptr(), total.data_ptr(), update.data_ptr()
    source = source if address else 0  # so that `launch` also refuses an update with no memory
    launch(_loop(sign), source, target, ctypes.addressof(results), address, total.numel())
    return total, SumChecks(results[0], not results[1])


@functools.cache
def _loop(sign: int) -> int:
    per_unit, spacing = np.float32(1 / SPACING), np.float32(sign * SPACING)
    limit = np.float32(exact_range(torch.float32))

    def grid_loop(x: Any, total: Any, results: Any, address: int, start: int, stop: int) -> None:
        update = pointer_to(address, np.float32)
        checksum = beyond = u32(0)
        for index in range(start, stop):
            term = update[index]
            value = x[index] + np.rint(term * per_unit) * spacing
            total[index] = value
            checksum = u32(checksum + mixed(u32(bits_of(term)), index))
            beyond = u32(beyond | u32(not abs(value) < limit))
        add_atomically(results, checksum)
        if beyond:
            results[1] = beyond

    variant = "_up" if sign > 0 else "_down"
    return compile_loop(grid_loop, variant, types.float32, types.float32, types.uint32)
