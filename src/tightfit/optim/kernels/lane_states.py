"""Writes the instructions that read and write one group of a state, in each kind of storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from tightfit.formats.format import POWER_RULES, ComputedFormat, Element, ScaledFormat
from tightfit.formats.kernels.cpu import lane_formats
from tightfit.formats.kernels.cpu.lanes import BYTE, FLOAT, INT, Lanes, LanesInMemory
from tightfit.formats.names import parse_format
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec

ALL = 0  # as the number of elements that share an entry
PAIRED_BITS = 4  # two such codes share a byte


class Array(NamedTuple):
    """One of the tensors that a kernel is given."""

    element: ir.Type
    shared_by: int = 1  # elements


class Noise(NamedTuple):
    indices: Lanes  # of the group's elements
    seed: ir.Value


class FloatState:
    """The others differ in their `arrays`, which a group is bound to by `at`."""

    def __init__(self, real: ir.Type = FLOAT):
        self.arrays = [Array(real)]

    def at(self, memory: Sequence[LanesInMemory]) -> None:
        self.memory = memory

    def read(self, times: object = 1) -> Lanes:
        return self.memory[0].load() * times

    def take(self, values: Lanes) -> None:
        """Takes the new values. `write` comes later, so that other work hides their scaling."""
        self.values = values

    def write(self, noise: Noise) -> None:
        self.memory[0].store(self.values)

    def survey(self) -> None:
        """In place of `write`, in the pass that only looks for maxima."""
        self.memory[0].store(self.values)


class EightBitState(FloatState):
    def __init__(self, levels: eight_bit.Levels):
        self.arrays, self.levels = [Array(BYTE), Array(FLOAT, eight_bit.BLOCK)], levels
        self.is_signed = levels is eight_bit.FIRST

    def read(self, times: object = 1) -> Lanes:
        shift, knee, top = self.levels
        codes = self.memory[0].load().cast("sitofp" if self.is_signed else "uitofp", FLOAT)
        bits = codes.apply("fabs").bits()
        levels = bits.at_least((bits - knee) * 2**shift + knee).as_floats()
        if self.is_signed:
            levels = levels.apply("copysign", codes)
        return levels * (self.memory[1].load() * (1 / top) * times).spread_to(len(codes))

    def take(self, values: Lanes) -> None:
        bits = values.apply("fabs").bits()  # so that a NaN is the largest
        maxima = bits.block_maxima(eight_bit.BLOCK).at_least(eight_bit.LEAST_MAXIMUM_BITS)
        self.memory[1].store(maxima.as_floats())
        self.values = values
        self.factors = maxima.as_floats().like(self.levels.top) / maxima.as_floats()

    def write(self, noise: Noise) -> None:
        shift, knee, _ = self.levels
        phases = noise.indices * eight_bit.STRIDE + self.values.builder.trunc(noise.seed, INT)
        fractions = (phases >> (32 - eight_bit.NOISE_BITS)).cast("sitofp", FLOAT)
        levels = self.values.apply("fabs") * self.factors.spread_to(len(self.values))
        least = 0 if self.is_signed else 1
        bits = levels.like(least).replaced(levels > least, levels).bits()  # a NaN becomes the least
        bits = bits.at_most((bits >> shift) + (knee - (knee >> shift)))
        codes = bits.as_floats() + fractions * 2.0**-eight_bit.NOISE_BITS
        if self.is_signed:
            codes = codes.apply("copysign", self.values)
        # These clamps change no code, but let x86 narrow to bytes in fewer instructions.
        lowest = -128 if self.is_signed else 0
        codes = codes.cast("fptosi", INT).at_least(lowest).at_most(lowest + 255)
        self.memory[0].store(codes.cast("trunc", BYTE))


class CodedState(FloatState):
    """The codes of a format with no scale. A 16-bit weight is read and written as one too.

    If NaN has no code, the last array is a mask of the NaNs, which is written and never read.
    """

    def __init__(self, codec: Codec, element: Element, scales: Sequence[Array] = ()):
        self.codec, self.element, self.is_paired = codec, element, element.bits == PAIRED_BITS
        codes = (
            Array(BYTE, 2) if self.is_paired else Array(ir.IntType(8 * element.code_dtype.itemsize))
        )
        self.arrays = [codes, *scales]
        if element.nan_code is None:
            self.arrays.append(Array(BYTE, shared_by=8))

    def _elements(self) -> Lanes:
        stored = self.memory[0].load()
        codes = stored.unpaired() if self.is_paired else stored.cast("zext", INT)
        return lane_formats.decoded(codes, self.element)

    def read(self, times: object = 1) -> Lanes:
        return self._elements() * times

    def round(self, values: Lanes, noise: Noise) -> Lanes:
        how = self.codec.rounding, self.codec.overflow, lane_formats.random_bits(*noise)
        return lane_formats.rounded(values, self.element, *how)

    def store(self, rounded: Lanes) -> None:
        codes = lane_formats.encoded(rounded, self.element)
        if self.is_paired:
            self.memory[0].store(codes.paired())
        else:
            self.memory[0].store(codes.cast("trunc", self.arrays[0].element))
        if self.element.nan_code is None:
            self.memory[-1].store(rounded.is_nan().as_mask())

    def write(self, noise: Noise) -> None:
        self.store(self.round(self.values, noise))


class BlockScaledState(CodedState):
    def __init__(self, codec: Codec, format: ScaledFormat):
        self.format, self.has_exponents = format, format.rule in POWER_RULES
        scales = Array(BYTE if self.has_exponents else FLOAT, format.block or ALL)
        super().__init__(codec, format.element, [scales])
        self.new_scales = 1  # their place among the arrays

    def read(self, times: object = 1) -> Lanes:
        elements, stored = self._elements(), self.memory[1].load()
        stored = stored.cast("zext", INT) if self.has_exponents else stored
        scales = lane_formats.scale_values(stored, self.format).spread_to(len(elements))
        return lane_formats.multiplied(elements, scales) * times

    def _maxima(self, values: Lanes) -> Lanes:
        assert self.format.block is not None
        return lane_formats.finite_magnitudes(values).block_maxima(self.format.block)

    def take(self, values: Lanes) -> None:
        maxima = self._maxima(values)
        if self.codec.floor:
            values = values.at_least((maxima.as_floats() * self.codec.floor).spread_to(len(values)))
        self.values, self.stored = values, lane_formats.stored_scales(maxima, self.format)
        self.scales = lane_formats.scale_values(self.stored, self.format).spread_to(len(values))

    def _rounded_elements(self, noise: Noise) -> Lanes:
        return super().round(lane_formats.divided(self.values, self.scales), noise)

    def round(self, values: Lanes, noise: Noise) -> Lanes:
        self.take(values)
        return lane_formats.multiplied(self._rounded_elements(noise), self.scales)

    def write(self, noise: Noise) -> None:
        self.store(self._rounded_elements(noise))
        stored = self.stored.cast("trunc", BYTE) if self.has_exponents else self.stored
        self.memory[self.new_scales].store(stored)


class TensorScaledState(BlockScaledState):
    """After the codes and the old scale come the maximum that a survey finds, and the new scale."""

    def __init__(self, codec: Codec, format: ScaledFormat):
        super().__init__(codec, format)
        self.arrays += [Array(INT, ALL), Array(BYTE, ALL)]
        self.new_scales = len(self.arrays) - 1

    def _maxima(self, values: Lanes) -> Lanes:
        self.unfloored = values
        return self.memory[2].load()

    def survey(self) -> None:
        self.memory[2].raise_to(lane_formats.finite_magnitudes(self.unfloored).largest())


def state_for(codec: Codec, real: ir.Type, is_square: bool = False) -> FloatState:
    if codec.format is None:
        return FloatState(real)
    if codec.format == EIGHT_BIT:
        return EightBitState(eight_bit.SECOND if is_square else eight_bit.FIRST)
    return coded_state(codec)


def coded_state(codec: Codec) -> CodedState:
    assert codec.format is not None
    format = parse_format(codec.format)
    if isinstance(format, ScaledFormat):
        return (BlockScaledState if format.block else TensorScaledState)(codec, format)
    assert not isinstance(format, ComputedFormat)
    return CodedState(codec, format)
