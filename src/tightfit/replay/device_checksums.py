"""Checksums of tensors on an accelerator, in few launches and with almost no scratch memory.

Each tensor gives one row of words: all its words if it is small, and otherwise an even sample of
them, or their sums by column. The rows are views wherever they can be, so three launches turn any
number of tensors into one number each.

Those sums need only torch's own operators, but changes cancel in them more easily than in a hash.
So on CUDA, if Triton can run, its kernel reads each whole tensor in their place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.versions import Versioned
from tightfit.core.views import byte_range, bytes_of, parts_of
from tightfit.formats.format import INTEGERS
from tightfit.formats.kernels.fallback import is_out_of_memory
from tightfit.formats.layout import flat, is_dense

_ROW = 256  # words
ROW_BYTES = 4 * _ROW
# Primes, so that moved elements change column. Two changes that cancel in one table's sums, as
# two flipped signs do, seldom share a column in the other. That costs a launch, so only a
# `thorough` checksum has both.
_COLUMNS = 61, 59
_STORAGE_COLUMNS = 31  # so that their sums fit in the 512 bytes that any allocation takes


class DeviceChecksums:
    """Holds tensors by key so that `take` can read them all at once."""

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._held: dict[int, tuple[Versioned, torch.Stream]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, key: int, tensor: Tensor) -> None:
        with no_dispatch_modes():
            stream = torch.accelerator.current_stream(tensor.device)
            self._held[key] = Versioned(tensor.detach()), stream

    def intact(self) -> list[int]:
        """The keys of the tensors that have not been changed in place, or freed as FSDP does."""
        return [
            key
            for key, (held, _) in self._held.items()
            if not held.has_changed() and parts_of(held.tensor)[0].untyped_storage().nbytes()
        ]

    def take(self, keys: Sequence[int], whole: Container[int]) -> list[tuple[list[int], Tensor]]:
        """For each device, some of `keys` and their checksums. Those in `whole` cover every bit."""
        by_device: dict[torch.device, list[int]] = {}
        for key in keys:
            by_device.setdefault(self._held[key][0].tensor.device, []).append(key)
        taken = []
        for its_keys in by_device.values():
            tensors = []
            for key in its_keys:
                held, stream = self._held[key]
                tensor = parts_of(held.tensor)[0]
                tensors.append((tensor, key in whole))
                take_over_from(stream, tensor)
            taken.append((its_keys, checksums(tensors, self._thorough)))
        return taken


def take_over_from(stream: torch.Stream, tensor: Tensor) -> None:
    """Lets the current stream read a tensor that is in use on `stream`."""
    if (current := torch.accelerator.current_stream(stream.device)) != stream:
        current.wait_stream(stream)
        with no_function_modes(), no_dispatch_modes():
            tensor.record_stream(current)


def checksums(tensors: Sequence[tuple[Tensor, bool]], thorough: bool) -> Tensor:
    """One int64 for each plain tensor of one device, given with whether to read all of it."""
    device = tensors[0][0].device
    stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
    with no_function_modes(), no_dispatch_modes():
        weights, zeros = _constants(device, stream)
        pieces: list[Tensor] = []
        add_checksum, for_the_kernel = _triton_kernel(device), {}
        for slot, (tensor, whole) in enumerate(tensors):
            row = []
            if tensor.numel():
                words = _words(tensor if is_dense(tensor) else _condensed(tensor, whole))
                if add_checksum and whole and words.numel() > _ROW:
                    for_the_kernel[slot] = words
                else:
                    row = _row(words, whole, _COLUMNS[: 1 + thorough])
            pieces += row
            if missing := _ROW - sum(piece.numel() for piece in row):
                pieces.append(zeros[:missing])
        # The products are 64 bits wide, so that changes to the words' top bits do not cancel.
        totals = (torch.cat(pieces).view(-1, _ROW) * weights).sum(1)
        if add_checksum:
            for slot, words in for_the_kernel.items():
                add_checksum(words, totals, slot)
        return totals


def checksum_of_storage(storage: torch.UntypedStorage) -> Tensor:
    """Of all its words, for a caller that cannot hold the tensor."""
    with no_function_modes(), no_dispatch_modes():
        if add_checksum := _triton_kernel(storage.device):
            total = torch.zeros(1, dtype=torch.int64, device=storage.device)
            add_checksum(bytes_of(storage).view(INTEGERS[math.gcd(storage.nbytes(), 4)]), total, 0)
            return total
        words = bytes_of(storage).view(INTEGERS[math.gcd(storage.nbytes(), 8)])
        width = _STORAGE_COLUMNS
        rows = max(len(words) // width, 1)
        # The rows overlap by as many words as would be left over.
        return words.as_strided((rows, len(words) - (rows - 1) * width), (width, 1)).sum(0)


@functools.cache
def _triton_kernel(device: torch.device) -> Callable[[Tensor, Tensor, int], None] | None:
    """Decided once, since a forward and its replay must take the same kind."""
    if device.type != "cuda":
        return None
    try:
        from tightfit.replay.checksum_kernel import add_checksum

        total = torch.zeros(1, dtype=torch.int64, device=device)
        add_checksum(total.int(), total, 0)
    except Exception as error:  # a broken Triton raises all kinds, already as it is imported
        if is_out_of_memory(error):
            raise
        return None
    return add_checksum


@functools.lru_cache(maxsize=64)
def _constants(device: torch.device, _: torch.Stream | None) -> tuple[Tensor, Tensor]:
    """Made for each stream, so that none reads them before they are written."""
    weights = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=_ROW) | 1)
    zeros = torch.zeros(_ROW, dtype=torch.int32, device=device)
    return weights.to(device, non_blocking=True), zeros


def _odd_at_most(number: int) -> int:
    return number if number % 2 else number - 1


def _odd_at_least(number: int) -> int:
    return number if number % 2 else number + 1


def _row(words: Tensor, whole: bool, widths: Sequence[int]) -> list[Tensor]:
    if not whole or words.numel() <= _ROW:
        pieces = [_thinned(words, _ROW)]
    else:
        # With an even number of rows, flipping every sign would leave the sums as they were.
        sizes = [_odd_at_most(words.numel() // width) * width for width in widths]
        tables = [words[:size].view(-1, n) for size, n in zip(sizes, widths, strict=True)]
        rest = words[max(sizes) :]
        pieces = [*(table.sum(0, dtype=words.dtype) for table in tables), rest]
    return pieces if words.dtype is torch.int32 else [piece.int() for piece in pieces]


def _words(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as 32-bit integers, or as narrower ones if it does not divide."""
    if tensor.itemsize == 4:
        return flat(tensor.view(torch.int32))
    divides = tensor.nbytes % 4 == 0 and tensor.storage_offset() * tensor.itemsize % 4 == 0
    return flat(tensor.detach()).view(torch.int32 if divides else INTEGERS[tensor.itemsize])


def _thinned(words: Tensor, most: int) -> Tensor:
    # An odd spacing does not fall in step with rows whose length is a power of two.
    step = _odd_at_least(math.ceil(words.numel() / most))
    return words if step == 1 else words[::step]


def _condensed(tensor: Tensor, whole: bool) -> Tensor:
    """A dense tensor that stands for one with gaps or overlaps."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    if not whole:
        return tensor.as_strided(*thinned_layout(tensor.shape, tensor.stride())).contiguous()
    bits = tensor.view(INTEGERS[tensor.itemsize])
    for dimension, stride in enumerate(bits.stride()):
        if stride == 0:
            bits = bits.narrow(dimension, 0, 1)
    bits = bits.squeeze()
    if is_dense(bits):
        return bits
    if bits.dim() < 2 or len(byte_range(bits)) <= ROW_BYTES:
        return bits.contiguous()
    # Sums across the longest dimension and along it, so that each element's place counts.
    bits = bits.movedim(bits.shape.index(max(bits.shape)), 0)
    across = bits.sum(tuple(range(1, bits.dim())), dtype=bits.dtype)
    summed = _odd_at_most(len(bits))
    along = bits[:summed].sum(0, dtype=bits.dtype)
    return torch.cat([across, along.flatten(), bits[summed:].flatten()])


@functools.lru_cache(maxsize=256)
def thinned_layout(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The shape and strides of a view of evenly spaced elements, at most as many as a row has."""
    steps, sizes = [1] * len(shape), list(shape)
    while math.prod(sizes) > _ROW:
        longest = sizes.index(max(sizes))
        steps[longest] = steps[longest] * 2 + 1
        sizes[longest] = math.ceil(shape[longest] / steps[longest])
    return sizes, [stride * step for stride, step in zip(strides, steps, strict=True)]
