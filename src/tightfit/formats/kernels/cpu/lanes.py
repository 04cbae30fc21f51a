"""A group of numbers as one LLVM vector, for a Numba kernel that works a group at a time.

Numba vectorises only long loops. Work that needs a block's maximum would take several of them, with
each result stored between. LLVM splits a vector into whatever registers the CPU has.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
BYTE, SHORT, INT = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def converts_halves() -> bool:
    """Whether Numba's target has instructions for float16. LLVM would call a library otherwise."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")


class Lanes:
    """Each operation writes its instruction. An operand is `Lanes`, an LLVM scalar or a number."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.Value):
        self.builder, self.vector = builder, vector

    @classmethod
    def of(cls, builder: ir.IRBuilder, element: ir.Type, numbers: Iterable[float]) -> Lanes:
        constants = [element(each) for each in numbers]
        return cls(builder, ir.VectorType(element, len(constants))(constants))

    def __len__(self) -> int:
        return int(self.vector.type.count)

    def like(self, operand: Any) -> Lanes:
        """The operand, with this type and length."""
        if isinstance(operand, Lanes):
            return operand
        if not isinstance(operand, ir.Value):
            return Lanes.of(self.builder, self.vector.type.element, [operand] * len(self))
        first = self.builder.insert_element(self.vector.type(None), operand, INT(0))
        return Lanes(self.builder, first).picked([0] * len(self))

    @property
    def _is_float(self) -> bool:
        return not isinstance(self.vector.type.element, ir.IntType)

    def _binary(self, instruction: str, other: Any) -> Lanes:
        write = getattr(self.builder, instruction)
        return Lanes(self.builder, write(self.vector, self.like(other).vector))

    def __add__(self, other: object) -> Lanes:
        return self._binary("fadd" if self._is_float else "add", other)

    def __sub__(self, other: object) -> Lanes:
        return self._binary("fsub" if self._is_float else "sub", other)

    def __mul__(self, other: object) -> Lanes:
        return self._binary("fmul" if self._is_float else "mul", other)

    def __truediv__(self, other: object) -> Lanes:
        return self._binary("fdiv", other)

    def __rshift__(self, places: object) -> Lanes:
        return self._binary("lshr", places)

    def signed_shift_right(self, places: object) -> Lanes:
        return self._binary("ashr", places)

    def __lshift__(self, places: object) -> Lanes:
        return self._binary("shl", places)

    def __and__(self, other: object) -> Lanes:
        return self._binary("and_", other)

    def __or__(self, other: object) -> Lanes:
        return self._binary("or_", other)

    def __xor__(self, other: object) -> Lanes:
        return self._binary("xor", other)

    def _compared(self, relation: str, other: Any) -> Lanes:
        """False for a NaN. Integers have signs."""
        compare = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return Lanes(self.builder, compare(relation, self.vector, self.like(other).vector))

    def __gt__(self, other: object) -> Lanes:
        return self._compared(">", other)

    def __ge__(self, other: object) -> Lanes:
        return self._compared(">=", other)

    def __lt__(self, other: object) -> Lanes:
        return self._compared("<", other)

    def equals(self, other: object) -> Lanes:
        return self._compared("==", other)

    def is_nan(self) -> Lanes:
        return Lanes(self.builder, self.builder.fcmp_unordered("uno", self.vector, self.vector))

    def replaced(self, where: Lanes, by: Any) -> Lanes:
        chosen = self.builder.select(where.vector, self.like(by).vector, self.vector)
        return Lanes(self.builder, chosen)

    def at_least(self, bound: Any) -> Lanes:
        """A NaN stays."""
        return self.replaced(self < bound, bound)

    def at_most(self, bound: Any) -> Lanes:
        """A NaN stays."""
        return self.replaced(self > bound, bound)

    def maximum(self, other: Lanes) -> Lanes:
        """Of floats. A NaN in either wins."""
        return other.replaced((self > other) | self.is_nan(), self)

    def _intrinsic(self, name: str, result: ir.Type, *others: Lanes) -> ir.Value:
        vectors = [each.vector for each in (self, *others)]
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(result, [each.type for each in vectors]),
            f"llvm.{name}.v{len(self)}{self.vector.type.element.intrinsic_name}",
        )
        return self.builder.call(function, vectors)

    def apply(self, name: str, *others: Lanes) -> Lanes:
        """One of LLVM's functions of floats, such as "sqrt"."""
        return Lanes(self.builder, self._intrinsic(name, self.vector.type, *others))

    def cast(self, instruction: str, element: ir.Type) -> Lanes:
        write = getattr(self.builder, instruction)
        return Lanes(self.builder, write(self.vector, ir.VectorType(element, len(self))))

    def bits(self) -> Lanes:
        return self.cast("bitcast", INT)

    def as_floats(self) -> Lanes:
        """The floats that have these bits."""
        return self.cast("bitcast", FLOAT)

    def picked(self, places: Iterable[int]) -> Lanes:
        mask = Lanes.of(self.builder, INT, places).vector
        return Lanes(self.builder, self.builder.shuffle_vector(self.vector, self.vector, mask))

    def spread_to(self, length: int) -> Lanes:
        """Repeats each lane, so that a block's scale reaches all of its elements."""
        return self.picked(lane * len(self) // length for lane in range(length))

    def as_mask(self) -> Lanes:
        """Of flags: a byte for each eight, with the first in its lowest bit."""
        return Lanes(
            self.builder, self.builder.bitcast(self.vector, ir.VectorType(BYTE, len(self) // 8))
        )

    def paired(self) -> Lanes:
        """Of 4-bit integers: a byte for each two, with the first in its low half."""
        twos = self.cast("trunc", BYTE)._read_as(SHORT)
        return (twos | (twos >> 4)).cast("trunc", BYTE)

    def unpaired(self) -> Lanes:
        """Undoes `paired`."""
        twos = self.cast("zext", SHORT)
        return ((twos | (twos << 4)) & 0x0F0F)._read_as(BYTE).cast("zext", INT)

    def _read_as(self, element: ir.IntType) -> Lanes:
        """The same bytes, as wider or narrower integers."""
        count = len(self) * self.vector.type.element.width // element.width
        return Lanes(self.builder, self.builder.bitcast(self.vector, ir.VectorType(element, count)))

    def first(self) -> ir.Value:
        return self.builder.extract_element(self.vector, INT(0))

    def block_maxima(self, size: int) -> Lanes:
        """The largest of each `size` neighbouring integers. `size` is a power of two.

        All blocks are folded in half at once, so that they share the registers as they shrink.
        """
        maxima = self
        while size > 1:
            size //= 2
            firsts = [lane for lane in range(len(maxima)) if not lane & size]
            maxima = maxima.picked(firsts).at_least(maxima.picked(lane + size for lane in firsts))
        return maxima


class LanesInMemory(NamedTuple):
    builder: ir.IRBuilder
    address: ir.Value
    element: ir.Type
    length: int

    def _pointer(self) -> ir.Value:
        vector = ir.VectorType(self.element, self.length)
        return self.builder.inttoptr(self.address, vector.as_pointer())

    def load(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self._pointer(), align=1))

    def store(self, lanes: Lanes) -> None:
        self.builder.store(lanes.vector, self._pointer(), align=1)

    def share(self, lane: Lanes) -> None:
        """Stores one number that all threads agree on. Storing it again would make them wait."""
        is_same = self.load().equals(lane).first()
        with self.builder.if_then(self.builder.not_(is_same), likely=False):
            self.store(lane)

    def raise_to(self, value: ir.Value) -> None:
        """For one integer that all threads share."""
        builder = self.builder
        pointer = builder.inttoptr(self.address, INT.as_pointer())
        current = builder.load_atomic(pointer, "monotonic", align=4)
        with builder.if_then(builder.icmp_signed(">", value, current), likely=False):
            builder.atomic_rmw("max", pointer, value, "monotonic")


_Writer = Callable[[ir.IRBuilder, Sequence[ir.Value]], None]
_writers: dict[str, _Writer] = {}


def register_code(write: _Writer, variant: object) -> str:
    """A key for `run_code`. `variant` is all that decides which instructions are written.

    Numba's cache tells loops apart by their closures, so a loop holds the key and not the function.
    """
    key = hashlib.sha256(repr(variant).encode()).hexdigest()[:16]
    _writers[key] = write
    return key


@intrinsic(prefer_literal=True)
def run_code(_: Any, key: Any, arguments: Any) -> Any:
    """Within a Numba loop, stands for the registered instructions. `arguments` is a tuple."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _writers[key.literal_value](builder, cgutils.unpack_tuple(builder, values[1]))

    return types.void(key, arguments), generate
