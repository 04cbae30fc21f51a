"""Writes the instructions that read and write one group of a state, in each kind of storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from tightfit.formats.format import POWER_RULES, ComputedFormat, Element, ScaledFormat
from tightfit.formats.kernels.cpu import lane_formats
from tightfit.formats.kernels.cpu.lanes import BYTE, FLOAT, INT, Lanes, LanesInMemory
from tightfit.formats.names import parse_format
from tightfit.formats.tables import Table
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec

ALL = 0  # as the number of elements that share an entry
PAIRED_BITS = 4  # two such codes share a byte


class Array(NamedTuple):
    """One of the tensors that a kernel is given."""

    element: ir.Type
    shared_by: int = 1  # elements
    is_split: bool = False  # each of them has its own bits of an entry
    blank: int = 0  # two bytes, which fill up a short group so that it reads as zeros


NOTES, NOTES_BYTES = Array(INT, ALL), 8  # see `TensorScaledState`


class Noise(NamedTuple):
    indices: Lanes  # of the group's elements
    seed: ir.Value


def code_of_zero(element: Element) -> int | None:
    if not isinstance(element, Table):
        return 0
    return element.values.index(0) if 0 in element.values else None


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

    def survey(self, values: Lanes) -> None:
        """In place of `take` and `write`, in a pass that only looks for maxima."""
        self.memory[0].store(values)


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

    If NaN has no code, a mask of the NaNs follows the scales. It is written and never read.
    """

    def __init__(self, codec: Codec, element: Element, scales: Sequence[Array] = ()):
        self.codec, self.element, self.is_paired = codec, element, element.bits == PAIRED_BITS
        zero, kind = code_of_zero(element) or 0, ir.IntType(8 * element.code_dtype.itemsize)
        if self.is_paired:
            codes = Array(BYTE, shared_by=2, is_split=True, blank=zero * 0x1111)
        else:
            codes = Array(kind, blank=zero * 0x0101 if kind == BYTE else zero)
        self.arrays, self.mask = [codes, *scales], 1 + len(scales)
        if element.nan_code is None:
            self.arrays.append(Array(BYTE, shared_by=8, is_split=True))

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
            self.memory[self.mask].store(rounded.is_nan().as_mask())

    def write(self, noise: Noise) -> None:
        self.store(self.round(self.values, noise))


class ScaledState(CodedState):
    """Its kinds differ in how they choose, store and load the scales."""

    def __init__(self, codec: Codec, format: ScaledFormat, scales: Sequence[Array]):
        super().__init__(codec, format.element, scales)
        self.format = format

    def _load_scales(self) -> Lanes:
        raise NotImplementedError

    def _choose_scales(self, maxima: Lanes) -> Lanes:
        raise NotImplementedError

    def _store_scales(self) -> None:
        raise NotImplementedError

    def _maxima(self, values: Lanes) -> Lanes:
        assert self.format.block is not None
        return lane_formats.finite_maxima(values, self.format.block)

    def read(self, times: object = 1) -> Lanes:
        elements = self._elements()
        scales = self._load_scales().spread_to(len(elements))
        return lane_formats.multiplied(elements, scales) * times

    def take(self, values: Lanes) -> None:
        maxima = self._maxima(values)
        if self.codec.floor:
            values = values.at_least((maxima.as_floats() * self.codec.floor).spread_to(len(values)))
        self.values, self.scales = values, self._choose_scales(maxima)

    def _rounded_elements(self, noise: Noise) -> Lanes:
        quotients = lane_formats.divided(self.values, self.scales, self.format, self.codec.rounding)
        return super().round(quotients, noise)

    def round(self, values: Lanes, noise: Noise) -> Lanes:
        self.take(values)
        return lane_formats.multiplied(
            self._rounded_elements(noise), self.scales.spread_to(len(values))
        )

    def write(self, noise: Noise) -> None:
        self.store(self._rounded_elements(noise))
        self._store_scales()


class BlockScaledState(ScaledState):
    def __init__(self, codec: Codec, format: ScaledFormat):
        assert format.block is not None
        self.has_exponents = format.rule in POWER_RULES
        super().__init__(
            codec, format, [Array(BYTE if self.has_exponents else FLOAT, format.block)]
        )

    def _load_scales(self) -> Lanes:
        stored = self.memory[1].load()
        stored = stored.cast("zext", INT) if self.has_exponents else stored
        return lane_formats.scale_values(stored, self.format)

    def _choose_scales(self, maxima: Lanes) -> Lanes:
        self.stored = lane_formats.stored_scales(maxima, self.format)
        return lane_formats.scale_values(self.stored, self.format)

    def _store_scales(self) -> None:
        self.memory[1].store(self.stored.cast("trunc", BYTE) if self.has_exponents else self.stored)


class TensorScaledState(ScaledState):
    """Has a scale for the whole tensor, so a pass must `survey` the values before one rounds them.

    The last array is the survey's *notes*, which start as zeros: the bits of the maximum, and a
    copy of the old scale. Groups that come later still need that, once one has stored the new one.
    """

    def __init__(self, codec: Codec, format: ScaledFormat, scales: Sequence[Array]):
        super().__init__(codec, format, scales)
        self.arrays.append(NOTES)
        self.reads_the_copy = False

    @property
    def _maximum(self) -> LanesInMemory:
        return self.memory[-1]

    @property
    def _scale(self) -> LanesInMemory:
        return self.memory[self.mask - 1]

    @property
    def _copy(self) -> LanesInMemory:
        builder, notes = self._maximum.builder, self._maximum.address
        return self._scale._replace(address=builder.add(notes, notes.type(NOTES_BYTES // 2)))

    def _old_scale(self) -> Lanes:
        return (self._copy if self.reads_the_copy else self._scale).load()

    def raise_maximum(self, values: Lanes) -> None:
        self._maximum.raise_to(lane_formats.finite_maxima(values, len(values)).first())

    def survey(self, values: Lanes) -> None:
        self.raise_maximum(values)
        self._copy.share(self._scale.load())


class OneScaleState(TensorScaledState):
    def __init__(self, codec: Codec, format: ScaledFormat):
        super().__init__(codec, format, [Array(BYTE, ALL)])

    def _maxima(self, values: Lanes) -> Lanes:
        return self._maximum.load()

    def _load_scales(self) -> Lanes:
        return lane_formats.scale_values(self._old_scale().cast("zext", INT), self.format)

    def _choose_scales(self, maxima: Lanes) -> Lanes:
        self.exponent = lane_formats.stored_scales(maxima, self.format)
        return lane_formats.scale_values(self.exponent, self.format)

    def _store_scales(self) -> None:
        self._scale.share(self.exponent.cast("trunc", BYTE))


class TwoLevelState(TensorScaledState):
    def __init__(self, codec: Codec, format: ScaledFormat):
        assert format.block is not None
        super().__init__(codec, format, [Array(BYTE, format.block), Array(FLOAT, ALL)])
        self.e4m3 = parse_format("e4m3").element

    def _load_scales(self) -> Lanes:
        relative = lane_formats.decoded(self.memory[1].load().cast("zext", INT), self.e4m3)
        return relative * self._old_scale().spread_to(len(relative))

    def _choose_scales(self, maxima: Lanes) -> Lanes:
        maximum = self._maximum.load()
        self.relative, self.overall = lane_formats.two_level_scales(maxima, maximum, self.format)
        return self.relative * self.overall.spread_to(len(maxima))

    def _store_scales(self) -> None:
        self.memory[1].store(lane_formats.encoded(self.relative, self.e4m3).cast("trunc", BYTE))
        self._scale.share(self.overall)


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
        if format.rule == "two_level":
            return TwoLevelState(codec, format)
        return (BlockScaledState if format.block else OneScaleState)(codec, format)
    assert not isinstance(format, ComputedFormat)
    return CodedState(codec, format)


def rounding_to(codec: Codec) -> CodedState:
    """A state that is never stored. Of its arrays it needs only the notes, if it has any."""
    state = coded_state(codec)
    state.arrays = [array for array in state.arrays if array is NOTES]
    return state
