"""Checksums of a tensor's bits, cheap enough to take of everything that a forward saves."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.formats.launch import compile_loop, launch
from tightfit.formats.layout import flat, is_dense
from tightfit.formats.reference import HASH_MULTIPLIERS
from tightfit.memory.views import is_plain
from tightfit.torch_private import no_dispatch_modes

WHOLE_UP_TO = 1 << 16  # bytes; a sampled fingerprint reads a larger tensor only in part
_LINE = 64  # bytes
_SAMPLED_LINES = 127
_SAMPLED_ELEMENTS = 1024

# On an accelerator it stays a tensor, so that the forward never waits for the device.
Fingerprint = int | Tensor | None


def fingerprint(tensor: Tensor, whole: bool) -> Fingerprint:
    """Equal for tensors with the same layout and bits. None if the bits are out of reach."""
    if not is_plain(tensor):
        return None
    whole = whole or tensor.nbytes <= WHOLE_UP_TO
    if tensor.is_cpu and is_dense(tensor):
        return _cpu_checksum(tensor, whole)
    with no_dispatch_modes():
        part = tensor.detach() if whole else tensor.detach()[_sample(tensor.shape)]
        part = part if is_dense(part) else part.contiguous()
        return _cpu_checksum(part, True) if part.is_cpu else device_checksum(part)


def differing(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> list[int]:
    """The positions at which fingerprints differ. Waits once for an accelerator."""
    return [
        position
        for position, (a, b) in enumerate(zip(_on_host(first), _on_host(second), strict=True))
        if a != b and a is not None and b is not None
    ]


def _on_host(fingerprints: Sequence[Fingerprint]) -> list[int | None]:
    tensors = [value for value in fingerprints if isinstance(value, Tensor)]
    with no_dispatch_modes():
        values = iter(
            torch.stack([t.to(tensors[0].device) for t in tensors]).tolist() if tensors else ()
        )
    return [next(values) if isinstance(value, Tensor) else value for value in fingerprints]


@functools.lru_cache(maxsize=256)
def _sample(shape: torch.Size) -> tuple[slice, ...]:
    steps, sizes = [1] * len(shape), list(shape)
    while math.prod(sizes) > _SAMPLED_ELEMENTS:
        longest = sizes.index(max(sizes))
        steps[longest] = steps[longest] * 2 + 1
        sizes[longest] = -(-shape[longest] // steps[longest])
    return tuple(slice(None, None, step) for step in steps)


def device_checksum(tensor: Tensor) -> Tensor:
    """Sums of rows of words, weighted by their place, in torch's operators alone."""
    data = flat(tensor).view(torch.uint8)
    if data.storage_offset() % 4 or len(data) % _LINE:
        data = torch.nn.functional.pad(data, (0, _LINE - len(data) % _LINE))
    words = data.view(torch.int32).view(-1, _LINE // 4)
    sums = torch.cat([words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)])
    # Flipping every sign would cancel in an integer sum, so the signs are counted too.
    signs = words.sign().sum(1, dtype=torch.int32)
    weights = torch.arange(1, 2 * (len(sums) + len(signs)), 2, device=tensor.device)
    return (torch.cat([sums, signs]) * weights).sum()


def _cpu_checksum(tensor: Tensor, whole: bool) -> int:
    size, result = tensor.nbytes, ctypes.c_uint64()
    address = tensor.data_ptr()
    # An odd spacing does not fall in step with rows whose length is a power of two.
    spacing = 1 if whole else size // _LINE // _SAMPLED_LINES | 1
    launch(_checksum_loop(), address, address, ctypes.addressof(result), spacing, size, serial=True)
    return result.value


@functools.cache
def _checksum_loop() -> int:
    u32, u64 = np.uint32, np.uint64
    place_multiplier, multiplier = HASH_MULTIPLIERS[:2]

    def checksum_loop(
        words: Any, bytes_: Any, result: Any, spacing: int, _: int, size: int
    ) -> None:
        total = u32(0)
        run = size // 4 if spacing == 1 else _LINE // 4
        for first in range(0, size // 4 - run + 1, max(run * spacing, 1)):
            for index in range(first, first + run):
                mixed = u32(
                    u32(words[index] + u32(u32(index) * u32(place_multiplier))) * u32(multiplier)
                )
                total = u32(total + u32(u32(mixed ^ (mixed >> u32(15))) * u32(multiplier)))
        tail = u64(0)
        for index in range(size // 4 * 4, size):
            tail = u64(tail << u64(8)) | u64(bytes_[index])
        result[0] = u64(tail << u64(32)) | u64(total)

    return compile_loop(checksum_loop, "", types.uint32, types.uint8, types.uint64)
