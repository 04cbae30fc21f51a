"""The fused update in Numba. It gives the bits of `reference.py`.

A group of elements is unpacked, advanced, rounded and packed in registers, so memory is passed
over once. Unlike the other back ends, this one also takes scales, posits and short tables.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from tightfit.formats.format import HALF_FORMATS, ScaledFormat
from tightfit.formats.kernels.cpu import lane_formats
from tightfit.formats.kernels.cpu.lanes import (
    DOUBLE,
    FLOAT,
    INT,
    Lanes,
    LanesInMemory,
    register_code,
    run_code,
)
from tightfit.formats.kernels.cpu.launch import compile_loop, launch
from tightfit.formats.kernels.cpu.scalars import address_of, pointer_to, stack_buffer
from tightfit.formats.names import parse_format
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.lane_states import (
    ALL,
    PAIRED_BITS,
    CodedState,
    FloatState,
    Noise,
    coded_state,
    state_for,
)
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec, Coefficients, Variant

LONGEST_GROUP = 256  # elements; a group holds whole blocks
_READ_ONLY = 2  # the first arrays: the weights and the gradient


def can_round(name: str) -> bool:
    format = parse_format(name)
    if not isinstance(format, ScaledFormat):
        return lane_formats.is_supported(format)
    has_own_way = format.scale is not None or format.rule == "two_level" or format.rows > 1
    fits_a_group = LONGEST_GROUP % (format.block or 1) == 0
    return fits_a_group and not has_own_way and lane_formats.is_supported(format.element)


def can_store(name: str) -> bool:
    format = parse_format(name)
    bits, has_mask = format.element.bits, format.element.nan_code is None
    if not can_round(name) or not (bits >= 8 or bits == PAIRED_BITS):
        return False
    has_tensor_scale = isinstance(format, ScaledFormat) and format.block is None
    return not (has_tensor_scale and (has_mask or bits < 8))


def needs_whole_groups(name: str) -> bool:
    """Whether a state's length must be a multiple of `LONGEST_GROUP`.

    A short group is filled up with zero bytes. In a table those are no zeros, and what the kernel
    makes of them would show in a mask, or in the spare half of a byte.
    """
    element = parse_format(name).element
    return element.nan_code is None or element.bits < 8


class Kernel:
    """One variant with its coefficients, for any number of weights."""

    def __init__(self, variant: Variant, coefficients: Coefficients, *dtypes: torch.dtype):
        """The dtypes are those of the weights, the gradient and the target."""
        self._loop = _update_loop(variant, *dtypes)
        self._numbers = array.array("d", coefficients)

    def run(self, addresses: list[int], seeds: Sequence[int], count: int) -> None:
        """The addresses are of the weights, the gradient, the target and the states' tensors."""
        if not all(addresses):
            raise RuntimeError("a tensor has no memory behind it; its storage may have been freed")
        words = array.array("q", [*addresses, *seeds])
        first = words.buffer_info()[0]
        first_seed = first + words.itemsize * len(addresses)
        launch(self._loop, first, self._numbers.buffer_info()[0], first_seed, count, count)


def update(
    variant: Variant,
    coefficients: Coefficients,
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    states: Sequence[Sequence[Tensor]],
    seeds: Sequence[int],
) -> None:
    kernel = Kernel(variant, coefficients, weights.dtype, gradient.dtype, target.dtype)
    tensors = [weights, gradient, target, *(tensor for state in states for tensor in state)]
    kernel.run([tensor.data_ptr() for tensor in tensors], seeds, weights.numel())


class _GroupUpdate:
    """Writes the instructions that update one group."""

    def __init__(self, variant: Variant, *dtypes: torch.dtype):
        self.variant, self.real = variant, DOUBLE if dtypes[0] is torch.float64 else FLOAT
        self.weights, self.gradient, self.target = map(self._floats_of, dtypes)
        self.moments = [state_for(c, self.real, n > 0) for n, c in enumerate(variant.moments)]
        self.owed = None if variant.owed is None else coded_state(variant.owed)
        self.states = [self.weights, self.gradient, self.target, *self.moments]
        if self.owed is not None:
            self.states.append(self.owed)
        self.arrays = [each for state in self.states for each in state.arrays]
        names = [codec.format for codec in (*variant.moments, *variant.roundings)]
        self.formats = [parse_format(name) for name in names if name not in (None, EIGHT_BIT)]
        blocks = [format.block or 1 for format in self.formats if isinstance(format, ScaledFormat)]
        self.length = max([eight_bit.BLOCK, *blocks])

    def _floats_of(self, dtype: torch.dtype) -> FloatState:
        return state_for(Codec(HALF_FORMATS.get(dtype), overflow="nonfinite"), self.real)

    def generate(self, builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
        """`first` is the index of the group's first element, which is at `place` in the arrays."""
        addresses, numbers, seeds, place, first = arguments

        def entry(pointer: ir.Value, index: int) -> ir.Value:
            return builder.load(builder.gep(pointer, [INT(index)]))

        self._bind(builder, [entry(addresses, n) for n in range(len(self.arrays))], place)
        doubles = (entry(numbers, n) for n in range(len(Coefficients._fields)))
        coefficients = Coefficients(*(builder.fptrunc(each, self.real) for each in doubles))
        indices = Lanes.of(builder, INT, range(self.length)) + builder.trunc(first, INT)
        seeded = len(self.moments) + len(self.variant.roundings)
        noises = [Noise(indices, entry(seeds, n)) for n in range(seeded)]

        values = self.weights.read()
        change = self._change(values, self.gradient.read(), coefficients)
        if self.variant.output == "nothing":
            for moment in self.moments:
                moment.survey()
            return
        no_noise = Noise(indices, first.type(0))
        if self.variant.output == "weights":
            self._apply(change, values, noises[len(self.moments) :], no_noise)
        else:
            self.target.take(change)
            self.target.write(no_noise)
        for moment, noise in zip(self.moments, noises, strict=False):
            moment.write(noise)

    def _bind(self, builder: ir.IRBuilder, addresses: list[ir.Value], place: ir.Value) -> None:
        """Points each state at the group that starts at element `place` of its arrays."""
        for state in self.states:
            memory = []
            for element, shared_by in state.arrays:
                address, length = addresses.pop(0), 1
                if shared_by != ALL:
                    entries = builder.udiv(place, place.type(shared_by))
                    offset = builder.mul(entries, place.type(_size_of(element)))
                    address, length = builder.add(address, offset), self.length // shared_by
                memory.append(LanesInMemory(builder, address, element, length))
            state.at(memory)

    def _change(self, values: Lanes, slope: Lanes, c: Coefficients) -> Lanes:
        rule, moments = self.variant.rule, self.moments
        if rule in ("sgd", "nesterov"):
            slope = slope * c.sign + values * c.decay
        mean = slope
        if moments:
            mean = moments[0].read(c.keep) + slope * c.take
            moments[0].take(mean)
        if rule == "nesterov":
            return (mean * c.keep + slope) * c.rate
        if len(moments) < 2:
            return mean * c.rate
        square = moments[1].read(c.keep_square) + slope * c.take_square * slope
        moments[1].take(square)
        if len(moments) > 2:
            square = moments[2].read().maximum(square)
            moments[2].take(square)
        size = square.apply("sqrt") * c.root_correction + c.eps
        return mean / size * c.rate + values * c.decay

    def _apply(self, change: Lanes, values: Lanes, noises: list[Noise], no_noise: Noise) -> None:
        if self.owed is not None:
            change += self.owed.read()
        new, roundings = values + change, self.variant.roundings
        for codec, noise in zip(roundings, noises, strict=True):
            new = coded_state(codec).round(new, noise)
        if self.owed is not None:
            self.owed.take(change - (new - values))
            self.owed.write(no_noise)
        target, last = self.target, roundings[-1].format if roundings else None
        if isinstance(target, CodedState) and target.codec.format == last:
            target.store(new)  # it has just been rounded to its dtype
        else:
            target.take(new)
            target.write(no_noise)


def _size_of(element: ir.Type) -> int:
    return {FLOAT: 4, DOUBLE: 8}.get(element) or int(element.width) // 8


@numba.njit(inline="always")
def _copy_bytes(target: int, source: int, count: int) -> None:
    for index in range(count):
        pointer_to(target, np.uint8)[index] = pointer_to(source, np.uint8)[index]


@functools.cache
def _update_loop(variant: Variant, *dtypes: torch.dtype) -> int:
    group = _GroupUpdate(variant, *dtypes)
    key = register_code(group.generate, (variant, dtypes, group.formats))
    length = group.length
    layouts = tuple((_size_of(element), shared_by) for element, shared_by in group.arrays)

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
                    size, shared_by = layouts[n]
                    padded[n] = addresses[n]
                    if shared_by != ALL:
                        real = addresses[n] + first // shared_by * size
                        for index in range(length * size):
                            pointer_to(free, np.uint8)[index] = 0
                        _copy_bytes(free, real, -((first - count) // shared_by) * size)
                        padded[n], free = free, free + length * size
            arrays = padded if is_short else addresses
            run_code(key, (arrays, numbers, seeds, 0 if is_short else first, first))
            if is_short:
                for n in range(_READ_ONLY, len(layouts)):
                    size, shared_by = layouts[n]
                    if shared_by != ALL:
                        real = addresses[n] + first // shared_by * size
                        _copy_bytes(real, padded[n], -((first - count) // shared_by) * size)

    return compile_loop(update_loop, key, types.int64, types.float64, types.int64)
