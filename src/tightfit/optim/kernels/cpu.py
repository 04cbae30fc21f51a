"""The fused update in Numba. It gives the bits of `reference.py`.

A group of elements is unpacked, advanced, rounded and packed in registers, by the instructions that
`lane_update.py` writes. Unlike the other back ends, this one also takes scales, posits and short
tables.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from tightfit.formats.format import ScaledFormat
from tightfit.formats.kernels.cpu import lane_formats
from tightfit.formats.kernels.cpu.compiler import compiled
from tightfit.formats.kernels.cpu.lanes import register_code, run_code
from tightfit.formats.kernels.cpu.launch import THREADED_FROM, call_loop, compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import address_of, pointer_to, stack_buffer
from tightfit.formats.names import cached_by_name, parse_format
from tightfit.optim.kernels.lane_states import ALL, NOTES_BYTES, PAIRED_BITS, code_of_zero
from tightfit.optim.kernels.lane_update import LONGEST_GROUP, GroupUpdate, Pass, size_of
from tightfit.optim.kernels.variant import Coefficients, Variant

_READ_ONLY = 2  # the first arrays: the weights and the gradient

Column = int | np.ndarray  # a number for each weight, or one for them all


def can_round(name: str) -> bool:
    format = parse_format(name)
    if not isinstance(format, ScaledFormat):
        return lane_formats.is_supported(format)
    has_own_way = format.scale is not None or format.rows > 1
    fits_a_group = LONGEST_GROUP % (format.block or 1) == 0
    return fits_a_group and not has_own_way and lane_formats.is_supported(format.element)


def can_store(name: str) -> bool:
    bits = parse_format(name).element.bits
    return can_round(name) and (bits >= 8 or bits == PAIRED_BITS)


@cached_by_name
def needs_whole_groups(name: str) -> bool:
    """Whether a state's length must be a multiple of `LONGEST_GROUP`.

    A short group is filled up with zeros, which a table may lack.
    """
    return code_of_zero(parse_format(name).element) is None


class Zeros:
    """Scratch for a kernel: a number of zero bytes for each weight."""

    def __init__(self, sizes: np.ndarray):
        self._sizes, self._starts = sizes, sizes.cumsum() - sizes
        self.bytes = np.zeros(self._starts[-1] + sizes[-1], np.uint8)
        self.addresses = self._starts + self.bytes.ctypes.data

    @classmethod
    def for_notes(cls, weights: int) -> Zeros:
        return cls(np.full(weights, NOTES_BYTES))

    def of_weight(self, number: int) -> np.ndarray:
        return self.bytes[self._starts[number] :][: self._sizes[number]]


class Kernel:
    """Variants with their coefficients, for any number of weights.

    Each weight goes through them all while it is in the cache. So those before the last, which are
    surveys, must take the first of its addresses.
    """

    def __init__(
        self, variants: Sequence[Variant], coefficients: Coefficients, *dtypes: torch.dtype
    ):
        """The dtypes are those of the weights, the gradient and the target."""
        self._loops: list[int] = []
        for variant in variants:
            self._group, loops = _loops_of(variant, *dtypes)
            self._loops += loops
        self._numbers = array.array("d" if dtypes[0] is torch.float64 else "f", coefficients)

    def run(self, counts: np.ndarray, addresses: Sequence[Column], seeds: Sequence[Column]) -> None:
        """The addresses are of the weights, the gradient, the target and the states' tensors."""
        group, largest = self._group, max(counts.tolist())
        if group.scaled is not None:
            notes = Zeros.for_notes(len(counts))
            addresses = [*addresses, notes.addresses]
        if group.carried is not group.target:  # the weights take turns with it
            carried = torch.empty(largest, dtype=torch.float32, device="cpu")
            addresses = [*addresses, carried.data_ptr()]
        table = np.empty((len(counts), len(addresses) + len(seeds)), np.int64)
        for number, column in enumerate([*addresses, *seeds]):
            table[:, number] = column
        if np.count_nonzero(table[:, : len(addresses)]) < len(counts) * len(addresses):
            raise RuntimeError("a tensor has no memory behind it; its storage may have been freed")

        numbers, to_seeds = self._numbers.buffer_info()[0], len(addresses) * table.itemsize
        if largest < THREADED_FROM:
            _run_each(np.array(self._loops, np.int64), table, numbers, to_seeds, counts)
            return
        for number, count in enumerate(counts.tolist()):
            row = table[number].ctypes.data
            for loop in self._loops:
                launch(loop, row, numbers, row + to_seeds, count, count)


@compiled
def _run_each(loops: Any, table: Any, numbers: int, to_seeds: int, counts: Any) -> None:
    """As the loop that ends `Kernel.run`, on one thread and with no Python for each weight."""
    for number, count in enumerate(counts):
        row = np.int64(table[number].ctypes.data)
        for loop in loops:
            call_loop(loop, (row, numbers, row + to_seeds, count), 0, count)


def update(
    variant: Variant,
    coefficients: Coefficients,
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    states: Sequence[Sequence[Tensor]],
    seeds: Sequence[int],
) -> None:
    kernel = Kernel([variant], coefficients, weights.dtype, gradient.dtype, target.dtype)
    tensors = [weights, gradient, target, *(tensor for state in states for tensor in state)]
    kernel.run(np.array([weights.numel()]), [tensor.data_ptr() for tensor in tensors], seeds)


@numba.njit(inline="always")
def _copy_bits(target: int, source: int, count: int) -> None:
    """The lowest bits of a byte come first. The target keeps its others."""
    new, old, whole = pointer_to(source, np.uint8), pointer_to(target, np.uint8), count // 8
    for index in range(whole):
        old[index] = new[index]
    if count % 8:
        copied = (1 << count % 8) - 1
        old[whole] = new[whole] & copied | old[whole] & ~copied


@numba.njit(inline="always")
def _bits_of(count: int, size: int, shared_by: int, is_split: bool) -> int:
    """What `count` elements take of an array whose entries have `size` bytes."""
    return 8 * size * count // shared_by if is_split else 8 * size * -(-count // shared_by)


@functools.cache
def _loops_of(variant: Variant, *dtypes: torch.dtype) -> tuple[GroupUpdate, list[int]]:
    """With the address of a loop for each pass."""
    group = GroupUpdate(variant, *dtypes)
    return group, [_update_loop(group, pass_, dtypes) for pass_ in group.passes]


def _update_loop(group: GroupUpdate, pass_: Pass, dtypes: Sequence[torch.dtype]) -> int:
    generate = functools.partial(group.generate, pass_)
    key = register_code(generate, (group.variant, pass_, dtypes, group.formats))
    length = group.length_in(pass_)
    layouts = tuple((size_of(element), *rest) for element, *rest in group.arrays_in(pass_))

    def update_loop(
        addresses: Any, numbers: Any, seeds: Any, count: int, start: int, stop: int
    ) -> None:
        """Each thread takes the groups that start among its elements."""
        padded, spare = stack_buffer(np.int64), stack_buffer(np.int64)
        for first in range(start + -start % length, stop, length):
            is_short = count - first < length
            if is_short:  # it runs on copies, filled up with zeros, which change no maximum
                free = address_of(spare)
                for n in range(len(layouts)):
                    size, shared_by, is_split, blank = layouts[n]
                    padded[n] = addresses[n]
                    if shared_by != ALL:
                        real = addresses[n] + first // shared_by * size
                        for index in range(length * size // 2):
                            pointer_to(free, np.uint16)[index] = blank
                        _copy_bits(free, real, _bits_of(count - first, size, shared_by, is_split))
                        padded[n], free = free, free + length * size
            arrays = padded if is_short else addresses
            run_code(key, (arrays, numbers, seeds, 0 if is_short else first, first))
            if is_short:
                for n in range(_READ_ONLY, len(layouts)):
                    size, shared_by, is_split, _ = layouts[n]
                    if shared_by != ALL:
                        real = addresses[n] + first // shared_by * size
                        bits = _bits_of(count - first, size, shared_by, is_split)
                        _copy_bits(real, padded[n], bits)

    real_type = types.float64 if dtypes[0] is torch.float64 else types.float32
    return compile_loop(update_loop, key, types.int64, real_type, types.int64)
