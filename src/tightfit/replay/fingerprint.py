"""Checksums of a tensor's bits, cheap enough to take of everything that a forward saves."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.core.views import PLAIN_TYPES, parts_of
from tightfit.formats.kernels.cpu.compiler import compiled
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import (
    add_atomically,
    bit_xor,
    pointer_to,
    shift_right_unsigned,
    u32,
    wrapping_product,
    wrapping_sum,
)
from tightfit.formats.kernels.reference import HASH_MULTIPLIERS
from tightfit.formats.layout import fills_its_span
from tightfit.replay import device_checksums
from tightfit.replay.readings import read

WHOLE_UP_TO = 1 << 16  # bytes; a sampled fingerprint reads a larger tensor only in part
_CPU = torch.device("cpu")
_LINE = 64  # bytes
_SAMPLED_LINES = 31
_THREADED_ABOVE = 1 << 19  # bytes; a launch takes as long as one thread needs for so many
NEAR_ZERO = 1 << 40
"""Added to a CPU's sampled fingerprint if all that it has read is below 2^-14 in magnitude."""
# The bits of that magnitude in a word's upper half. In any other dtype only zeros count.
_NEAR_ZERO_BELOW = {torch.float32: 0x3880_0000, torch.bfloat16: 0x3880_0000, torch.half: 0x400_0000}

# On an accelerator it is a vector of int64 there, so that the host need not wait for it.
Fingerprint = int | Tensor | None


@dataclass(frozen=True, slots=True)
class Form:
    """A tensor's shape, dtype and device, with what follows from them and from its strides.

    Once a kernel has emptied the caches, each question to a tensor is slow. So a tensor is asked
    for its form once, and the rest is worked out once for each form.
    """

    shape: torch.Size | None
    dtype: torch.dtype
    device: torch.device
    is_cpu: bool = field(compare=False)
    nbytes: int = field(compare=False)
    # These take a fingerprint at an address, if the tensor's memory can be read in place.
    sample_at: Callable[[int], int] | None = field(default=None, compare=False)
    whole_at: Callable[[int], int] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape or ())} on {self.device}"

    def fingerprint(self, tensor: Tensor, whole: bool) -> Fingerprint:
        checksum = self.whole_at if whole else self.sample_at
        if checksum is None:
            return _fingerprint_of_parts(tensor, whole)
        return checksum(address) if (address := tensor.data_ptr()) or not self.nbytes else None


def form_of(tensor: Tensor) -> Form:
    if type(tensor) in PLAIN_TYPES:
        try:
            tensor.data_ptr()
            device = _CPU if tensor.is_cpu else tensor.device  # a new object is slow to look up
            return _strided_form(tensor.shape, tensor.stride(), tensor.dtype, device)
        except RuntimeError:  # sparse, nested, or a wrapper with no memory
            pass
    shape = None if tensor.is_nested else tensor.shape
    size = sum(part.nbytes for part in parts_of(tensor)[:1])
    return Form(shape, tensor.dtype, tensor.device, tensor.is_cpu, size)


@lru_cache(maxsize=1024)
def _strided_form(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Form:
    size, is_cpu = shape.numel() * dtype.itemsize, device.type == "cpu"
    sample_at = whole_at = None
    if is_cpu and not str(dtype).startswith("torch.q"):  # quantized elements may share a byte
        if not size or fills_its_span(shape, strides):
            sample_at = partial(_sampled_checksum(), size, _NEAR_ZERO_BELOW.get(dtype, 1))
            whole = _whole_checksum if size > _THREADED_ABOVE else _serial_checksum()
            whole_at = partial(whole, size)
        else:
            sample_at = whole_at = partial(
                _checksum_of_runs, *_runs(shape, strides, dtype.itemsize)
            )
            if size > WHOLE_UP_TO:
                sample_at = partial(_gathered_checksum, _offsets(shape, strides, dtype.itemsize))
    return Form(shape, dtype, device, is_cpu, size, sample_at, whole_at)


def fingerprint(tensor: Tensor, whole: bool) -> Fingerprint:
    """Equal for tensors with the same layout and bits. None if the bits are out of reach."""
    return form_of(tensor).fingerprint(tensor, whole)


def _fingerprint_of_parts(tensor: Tensor, whole: bool) -> Fingerprint:
    """Of its main part alone: a sparse tensor's values, or the largest tensor within a wrapper."""
    if not (parts := parts_of(tensor)):
        return None
    if not parts[0].is_cpu:
        return device_checksums.checksums([(parts[0], whole)], thorough=True)
    return None if parts[0] is tensor else fingerprint(parts[0], whole)


def sample_of_storage(storage: torch.UntypedStorage) -> int:
    """A sampled fingerprint of a storage on the CPU."""
    return _sampled_checksum()(storage.nbytes(), 0, storage.data_ptr())


def checksum_of_storage(
    storage: torch.UntypedStorage, may_use_threads: bool = True
) -> int | Tensor:
    """On a CPU, this is the whole fingerprint of any tensor that fills the storage."""
    if storage.device.type != "cpu":
        return device_checksums.checksum_of_storage(storage)
    size, address = storage.nbytes(), storage.data_ptr()
    if may_use_threads and size > _THREADED_ABOVE:
        return _whole_checksum(size, address)
    return _serial_checksum()(size, address)


def checksum_of_memory(tensor: Tensor) -> int | Tensor:
    """Of its whole storage, of which it may be only a part."""
    return checksum_of_storage(tensor.untyped_storage())


def differing(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> list[int]:
    """The positions at which fingerprints differ. Waits once for an accelerator."""
    if Tensor not in set(map(type, first)) and first == second:
        return []
    values = _on_host([*first, *second])
    pairs = zip(values[: len(first)], values[len(first) :], strict=True)
    return [at for at, (a, b) in enumerate(pairs) if a != b and a is not None and b is not None]


def _on_host(fingerprints: Sequence[Fingerprint]) -> list[int | list[int] | None]:
    values = iter(read([value for value in fingerprints if isinstance(value, Tensor)]))
    return [next(values) if isinstance(value, Tensor) else value for value in fingerprints]


_PLACE, _MIXER = map(u32, HASH_MULTIPLIERS[:2])


@numba.njit(inline="always")
def mixed(word: Any, index: int) -> Any:
    """A whole fingerprint is the sum of these over a tensor's 32-bit words.

    A product carries a change only upwards. Without the first shift, a flipped sign would always
    add one of two amounts, and every other pair of those would cancel.
    """
    bits = wrapping_sum(u32(word), wrapping_product(u32(index), _PLACE))
    bits = wrapping_product(bit_xor(bits, shift_right_unsigned(bits, u32(16))), _MIXER)
    return bit_xor(bits, shift_right_unsigned(bits, u32(15)))


@numba.njit(inline="always")
def _sum_of_mixed(values: Any, start: int, stop: int) -> Any:
    total = u32(0)
    for index in range(start, stop):
        total = wrapping_sum(total, mixed(values[index], index))
    return total


@numba.njit(inline="always")
def _checksum(words: Any, bytes_: Any, start: int, stop: int) -> Any:
    tail = _sum_of_mixed(bytes_, max(start, stop // 4 * 4), stop)
    return u32(_sum_of_mixed(words, start // 4, stop // 4) + tail)


@numba.njit(inline="always")
def _are_below(limit: int, words: Any, start: int, stop: int) -> bool:
    while start < stop and words[start] & 0x7FFF_FFFF < limit:
        start += 1
    return start == stop


def _sample_bytes(size: int, limit: int, address: int) -> int:
    """A `limit` of 0 leaves out the test for `NEAR_ZERO`."""
    words = pointer_to(address, u32)
    if size <= WHOLE_UP_TO:
        total = int(_checksum(words, pointer_to(address, np.uint8), 0, size))
        return total + NEAR_ZERO * (limit > 0 and _are_below(limit, words, 0, size // 4))
    total, is_near_zero = 0, True
    # An odd spacing does not fall in step with rows whose length is a power of two.
    for line in range(0, size // _LINE, size // _LINE // _SAMPLED_LINES | 1):
        start, stop = line * (_LINE // 4), (line + 1) * (_LINE // 4)
        total += int(_sum_of_mixed(words, start, stop))
        is_near_zero = is_near_zero and _are_below(limit, words, start, stop)
    return total + NEAR_ZERO * is_near_zero


_sampler = compiled(_sample_bytes, nogil=False)


@cache
def _sampled_checksum() -> Callable[[int, int, int], int]:
    """The machine code itself, since Numba would look at the arguments' types in every call."""
    return _sampler.compile((types.int64,) * 3)  # type: ignore[no-any-return]


def _all_bytes(size: int, address: int) -> int:
    return int(_checksum(pointer_to(address, u32), pointer_to(address, np.uint8), 0, size))


_reader_of_all = compiled(_all_bytes, nogil=False)


@cache
def _serial_checksum() -> Callable[[int, int], int]:
    return _reader_of_all.compile((types.int64,) * 2)  # type: ignore[no-any-return]


def _offsets(shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> Any:
    """Where the bytes of evenly spaced elements lie, in a tensor with gaps or overlaps."""
    offsets = np.arange(itemsize)
    for size, stride in zip(*device_checksums.thinned_layout(shape, strides), strict=True):
        offsets = np.add.outer(np.arange(size) * stride * itemsize, offsets).ravel()
    return offsets


@partial(compiled, nogil=False)
def _gathered_checksum(offsets: Any, address: int) -> Any:
    bytes_, total = pointer_to(address, np.uint8), u32(0)
    for index, offset in enumerate(offsets):
        total = u32(total + mixed(bytes_[offset], index))
    return total


def _runs(shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> tuple[int, Any]:
    """The bytes in each unbroken run of elements, and the size and step of each further dimension.

    An expanded dimension only repeats them, and is left out.
    """
    length, dimensions = itemsize, []
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride * itemsize == length:
            length *= size
        elif stride and size > 1:
            dimensions.append((size, stride * itemsize))
    return length, np.array(dimensions, dtype=np.int64).reshape(-1, 2)


@partial(compiled, nogil=False)
def _checksum_of_runs(length: int, dimensions: Any, address: int) -> Any:
    places, total, start = np.zeros(len(dimensions), np.int64), u32(0), 0
    for _ in range(dimensions[:, 0].prod()):
        words, bytes_ = pointer_to(address - start, u32), pointer_to(address - start, np.uint8)
        total = u32(total + _checksum(words, bytes_, start, start + length))
        start += (length + 3) // 4 * 4
        for at in range(len(dimensions)):
            size, step = dimensions[at, 0], dimensions[at, 1]
            places[at] += 1
            address += step
            if places[at] < size:
                break
            places[at], address = 0, address - size * step
    return total


def _whole_checksum(size: int, address: int) -> int:
    result = ctypes.c_uint32()
    launch(_checksum_loop(), address, address, ctypes.addressof(result), 0, size)
    return result.value


@cache
def _checksum_loop() -> int:
    def checksum_loop(words: Any, bytes_: Any, result: Any, _: int, start: int, stop: int) -> None:
        add_atomically(result, _checksum(words, bytes_, start, stop))

    return compile_loop(checksum_loop, "", types.uint32, types.uint8, types.uint32)
