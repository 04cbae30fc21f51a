"""Checksums of a tensor's bits, cheap enough to take of everything that a forward saves."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import torch
from numba import types
from torch import Tensor

from tightfit.formats.launch import as_function, compile_loop, launch
from tightfit.formats.layout import flat, is_dense
from tightfit.formats.reference import HASH_MULTIPLIERS
from tightfit.formats.scalars import add_atomically, u32
from tightfit.memory.views import is_plain
from tightfit.torch_private import no_dispatch_modes

WHOLE_UP_TO = 1 << 16  # bytes; a sampled fingerprint reads a larger tensor only in part
_LINE = 64  # bytes
_SAMPLED_LINES = 31
_SAMPLED_ELEMENTS = 256

# On an accelerator it stays a tensor, so that the forward never waits for the device.
Fingerprint = int | Tensor | None


def fingerprint(tensor: Tensor, whole: bool) -> Fingerprint:
    """Equal for tensors with the same layout and bits. None if the bits are out of reach."""
    if not is_plain(tensor):
        return None
    if tensor.is_cpu and is_dense(tensor):
        return _cpu_checksum(tensor.data_ptr(), tensor.nbytes, whole)
    with no_dispatch_modes():
        part = tensor.detach()
        if not whole and tensor.nbytes > WHOLE_UP_TO:
            part = part.as_strided(*_sample(part.shape, part.stride()))
        part = part if is_dense(part) else part.contiguous()
        if part.is_cpu:
            return _cpu_checksum(part.data_ptr(), part.nbytes, whole=True)
        return device_checksum(part)


def differing(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> list[int]:
    """The positions at which fingerprints differ. Waits once for an accelerator."""
    if all(type(value) is int for value in first) and first == second:
        return []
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
def _sample(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The shape and strides of an evenly thinned view."""
    steps, sizes = [1] * len(shape), list(shape)
    while math.prod(sizes) > _SAMPLED_ELEMENTS:
        longest = sizes.index(max(sizes))
        steps[longest] = steps[longest] * 2 + 1
        sizes[longest] = -(-shape[longest] // steps[longest])
    return sizes, [stride * step for stride, step in zip(strides, steps, strict=True)]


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


def _cpu_checksum(address: int, size: int, whole: bool) -> int:
    result = ctypes.c_uint32()
    loop, call = _checksum_loop()
    if size <= WHOLE_UP_TO:
        call(address, address, ctypes.addressof(result), 0, 0, size)
    elif whole:
        launch(loop, address, address, ctypes.addressof(result), 0, size)
    else:
        # An odd spacing does not fall in step with rows whose length is a power of two.
        spacing = size // _LINE // _SAMPLED_LINES | 1
        call(address, address, ctypes.addressof(result), spacing, 0, size)
    return result.value


_PLACE, _MIXER = map(u32, HASH_MULTIPLIERS[:2])


@numba.njit(inline="always")
def _mixed(value: Any, place: int) -> Any:
    bits = u32(u32(value + u32(u32(place) * _PLACE)) * _MIXER)
    return u32(u32(bits ^ (bits >> u32(15))) * _MIXER)


@functools.cache
def _checksum_loop() -> tuple[int, Callable[..., None]]:
    def checksum_loop(
        words: Any, bytes_: Any, result: Any, spacing: int, start: int, stop: int
    ) -> None:
        total = u32(0)
        if spacing:
            for line in range(0, stop // _LINE, spacing):
                for index in range(line * (_LINE // 4), (line + 1) * (_LINE // 4)):
                    total = u32(total + _mixed(words[index], index))
        else:
            for index in range(start // 4, stop // 4):
                total = u32(total + _mixed(words[index], index))
            for index in range(max(start, stop // 4 * 4), stop):
                total = u32(total + _mixed(bytes_[index], index))
        add_atomically(result, total)

    loop = compile_loop(checksum_loop, "", types.uint32, types.uint8, types.uint32)
    return loop, as_function(loop)
