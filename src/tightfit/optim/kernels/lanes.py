"""A block of numbers as one LLVM vector, for a Numba kernel that works a block at a time.

Numba vectorises only long loops. Work that needs a block's maximum would take several of them, with
each result stored between. LLVM splits a vector into whatever registers the CPU has.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tightfit.optim.kernels.reference import BLOCK

FLOAT, INT, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(8)


class Lanes:
    """Each operation writes its instruction. An operand is `Lanes`, an LLVM scalar or a number."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.Value):
        self.builder, self.vector = builder, vector

    @classmethod
    def of(cls, builder: ir.IRBuilder, element: ir.Type, numbers: Iterable[float]) -> Lanes:
        return cls(builder, ir.VectorType(element, BLOCK)([element(each) for each in numbers]))

    @classmethod
    def load(cls, builder: ir.IRBuilder, address: ir.Value, element: ir.Type) -> Lanes:
        pointer = builder.inttoptr(address, ir.VectorType(element, BLOCK).as_pointer())
        return cls(builder, builder.load(pointer, align=1))

    def store(self, address: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, self.vector.type.as_pointer())
        self.builder.store(self.vector, pointer, align=1)

    def _like(self, operand: Any) -> ir.Value:
        if isinstance(operand, Lanes):
            return operand.vector
        if not isinstance(operand, ir.Value):
            return Lanes.of(self.builder, self.vector.type.element, [operand] * BLOCK).vector
        first = self.builder.insert_element(self.vector.type(None), operand, INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(INT, BLOCK)(None))

    @property
    def _is_float(self) -> bool:
        return bool(self.vector.type.element == FLOAT)

    def _arithmetic(self, name: str, other: Any) -> Lanes:
        write = getattr(self.builder, f"f{name}" if self._is_float else name)
        return Lanes(self.builder, write(self.vector, self._like(other)))

    def __add__(self, other: Any) -> Lanes:
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Lanes:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Any) -> Lanes:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> Lanes:
        return self._arithmetic("div", other)

    def __rshift__(self, places: int) -> Lanes:
        return self._arithmetic("lshr", places)

    def _intrinsic(self, name: str, result: ir.Type, *others: Lanes) -> ir.Value:
        vectors = [each.vector for each in (self, *others)]
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(result, [each.type for each in vectors]),
            f"llvm.{name}.v{BLOCK}{self.vector.type.element.intrinsic_name}",
        )
        return self.builder.call(function, vectors)

    def apply(self, name: str, *others: Lanes) -> Lanes:
        """One of LLVM's functions of floats, such as "sqrt"."""
        return Lanes(self.builder, self._intrinsic(name, self.vector.type, *others))

    def cast(self, instruction: str, element: ir.Type) -> Lanes:
        write = getattr(self.builder, instruction)
        return Lanes(self.builder, write(self.vector, ir.VectorType(element, BLOCK)))

    def largest(self) -> ir.Value:
        """The largest of integers."""
        return self._intrinsic("vector.reduce.smax", INT)

    def maximum(self, other: Lanes) -> Lanes:
        """Of floats. A NaN in either wins."""
        builder, own = self.builder, self.vector
        is_nan = builder.fcmp_unordered("!=", own, own)
        wins = builder.or_(builder.fcmp_ordered(">", own, other.vector), is_nan)
        return Lanes(builder, builder.select(wins, own, other.vector))

    def _unless_past(self, relation: str, bound: Lanes | float) -> Lanes:
        compare = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        is_within = compare(relation, self.vector, limit := self._like(bound))
        return Lanes(self.builder, self.builder.select(is_within, self.vector, limit))

    def at_least(self, bound: Lanes | float) -> Lanes:
        """A NaN becomes the bound."""
        return self._unless_past(">", bound)

    def at_most(self, bound: Lanes | float) -> Lanes:
        return self._unless_past("<", bound)
