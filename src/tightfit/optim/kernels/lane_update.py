"""Writes the instructions that update one group of elements.

An update is one pass over memory, unless the weights' format has a scale for the whole tensor. That
scale needs the maximum of all the new weights, and the scale of what is owed needs theirs in turn:

| Pass | Does | Carries to the next |
|---|---|---|
| "advance" | Advances the moments, and finds the new weights' maximum | The unrounded weights |
| "round" | Rounds the weights, and finds the maximum of what that drops | What it dropped |
| "owe" | Stores that, in Kahan's update | |

Kahan's update carries the change in place of the unrounded weights, since their sum loses bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from llvmlite import ir

from tightfit.formats.format import HALF_FORMATS, ScaledFormat
from tightfit.formats.kernels.cpu.lanes import DOUBLE, FLOAT, INT, Lanes, LanesInMemory
from tightfit.formats.names import parse_format
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.lane_states import (
    ALL,
    Array,
    BlockScaledState,
    CodedState,
    FloatState,
    Noise,
    TensorScaledState,
    coded_state,
    rounding_to,
    state_for,
)
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec, Coefficients, Variant

Pass = Literal["advance", "round", "owe"]
LONGEST_GROUP = 256  # elements; a group holds whole blocks


def size_of(element: ir.Type) -> int:
    return {FLOAT: 4, DOUBLE: 8}.get(element) or int(element.width) // 8


class GroupUpdate:
    """The dtypes are those of the weights, the gradient and the target."""

    def __init__(self, variant: Variant, *dtypes: torch.dtype):
        self.variant, self.real = variant, DOUBLE if dtypes[0] is torch.float64 else FLOAT
        self.weights, self.gradient, self.target = map(self._floats_of, dtypes)
        self.moments = [state_for(c, self.real, n > 0) for n, c in enumerate(variant.moments)]
        self.owed = None if variant.owed is None else coded_state(variant.owed)
        self.roundings = [rounding_to(codec) for codec in variant.roundings]
        self.states = [self.weights, self.gradient, self.target, *self.moments]
        if self.owed is not None:
            self.states.append(self.owed)
        self.states += self.roundings

        self.passes: list[Pass] = ["advance"]
        self.carried = self.target
        self.scaled = next((r for r in self.roundings if isinstance(r, TensorScaledState)), None)
        if self.scaled is not None:
            self.passes += ["round"] if self.owed is None else ["round", "owe"]
            if self.owed is not None or dtypes[2] is not torch.float32:
                self.carried = FloatState()
                self.states.append(self.carried)

        self.arrays = [each for state in self.states for each in state.arrays]
        names = [codec.format for codec in (*variant.moments, *variant.roundings)]
        self.formats = [parse_format(name) for name in names if name not in (None, EIGHT_BIT)]

    def length_in(self, pass_: Pass) -> int:
        """Of a group. Long ones hide the wait for their scales, but stream many arrays poorly."""
        if pass_ != "advance":
            return LONGEST_GROUP
        blocks = [format.block or 1 for format in self.formats if isinstance(format, ScaledFormat)]
        shortest = eight_bit.BLOCK
        if isinstance(self.owed, BlockScaledState):  # its scales wait for those of the weights
            shortest *= 2
        return max([shortest, *blocks])

    def arrays_in(self, pass_: Pass) -> list[Array]:
        """`arrays`, where one whose elements this pass leaves alone counts as shared by `ALL`."""
        used: Sequence[FloatState | None] = self.states
        if pass_ == "round":
            used = self.weights, self.carried, self.target
        elif pass_ == "owe":
            used = self.carried, self.owed
        return [
            array if state in used else array._replace(shared_by=ALL)
            for state in self.states
            for array in state.arrays
        ]

    def _floats_of(self, dtype: torch.dtype) -> FloatState:
        return state_for(Codec(HALF_FORMATS.get(dtype), overflow="nonfinite"), self.real)

    def generate(self, pass_: Pass, builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
        """`first` is the index of the group's first element, which is at `place` in the arrays."""
        addresses, numbers, seeds, place, first = arguments
        length = self.length_in(pass_)

        def entries(pointer: ir.Value, count: int) -> list[ir.Value]:
            return [builder.load(builder.gep(pointer, [INT(index)])) for index in range(count)]

        self._bind(builder, entries(addresses, len(self.arrays)), place, length)
        indices = Lanes.of(builder, INT, range(length)) + builder.trunc(first, INT)
        seeded = [*self.moments, *self.roundings]
        self.noises = dict.fromkeys(self.states, Noise(indices, first.type(0)))
        for state, seed in zip(seeded, entries(seeds, len(seeded)), strict=True):
            self.noises[state] = Noise(indices, seed)

        if pass_ == "advance":
            self._advance(Coefficients(*entries(numbers, len(Coefficients._fields))))
        elif pass_ == "round":
            self._round_carried()
        else:
            assert self.owed is not None
            self._write(self.owed, self.carried.read())

    def _bind(
        self, builder: ir.IRBuilder, addresses: list[ir.Value], place: ir.Value, length: int
    ) -> None:
        """Points each state at the group that starts at element `place` of its arrays."""
        for state in self.states:
            memory = []
            for element, shared_by, *_ in state.arrays:
                address, lanes = addresses.pop(0), 1
                if shared_by != ALL:
                    entries = builder.udiv(place, place.type(shared_by))
                    offset = builder.mul(entries, place.type(size_of(element)))
                    address, lanes = builder.add(address, offset), length // shared_by
                memory.append(LanesInMemory(builder, address, element, lanes))
            state.at(memory)

    def _write(self, state: FloatState, values: Lanes) -> None:
        state.take(values)
        state.write(self.noises[state])

    def _advance(self, coefficients: Coefficients) -> None:
        output = self.variant.output
        for moment in self.moments:
            if isinstance(moment, TensorScaledState):
                moment.reads_the_copy = output != "nothing"
        values = self.weights.read()
        change, moments = self._change(values, self.gradient.read(), coefficients)
        if output == "nothing":
            for moment, new in zip(self.moments, moments, strict=True):
                moment.survey(new)
            return
        if self.owed is not None:
            change += self.owed.read()
        if output == "change":
            self._write(self.target, change)
        elif self.scaled is not None:
            self._write(self.carried, values + change if self.owed is None else change)
            self.scaled.raise_maximum(values + change)
        else:
            new = self._round_and_store(values + change)
            if self.owed is not None:
                self._write(self.owed, change - (new - values))
        for moment in self.moments:
            moment.write(self.noises[moment])

    def _change(self, values: Lanes, slope: Lanes, c: Coefficients) -> tuple[Lanes, list[Lanes]]:
        """And the new values of the moments, which have taken them."""
        rule, moments, taken = self.variant.rule, self.moments, []

        def advanced(number: int, new: Lanes) -> Lanes:
            moments[number].take(new)
            taken.append(new)
            return new

        if rule in ("sgd", "nesterov"):
            slope = slope * c.sign + values * c.decay
        mean = advanced(0, moments[0].read(c.keep) + slope * c.take) if moments else slope
        if rule == "nesterov":
            return (mean * c.keep + slope) * c.rate, taken
        if len(moments) < 2:
            return mean * c.rate, taken
        square = advanced(1, moments[1].read(c.keep_square) + slope * c.take_square * slope)
        if len(moments) > 2:
            square = advanced(2, moments[2].read().maximum(square))
        size = square.apply("sqrt") * c.root_correction + c.eps
        return mean / size * c.rate + values * c.decay, taken

    def _round_carried(self) -> None:
        if self.owed is None:
            self._round_and_store(self.carried.read())
            return
        values, change = self.weights.read(), self.carried.read()
        dropped = change - (self._round_and_store(values + change) - values)
        self._write(self.carried, dropped)
        self.owed.survey(dropped)

    def _round_and_store(self, new: Lanes) -> Lanes:
        for rounding in self.roundings:
            new = rounding.round(new, self.noises[rounding])
        target, last = self.target, self.roundings[-1].codec.format if self.roundings else None
        if isinstance(target, CodedState) and target.codec.format == last:
            target.store(new)  # it has just been rounded to its dtype
        else:
            self._write(target, new)
        return new
