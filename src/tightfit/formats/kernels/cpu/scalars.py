"""Scalar operations for the Numba loops: reading and writing floats, and their bits."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from tightfit.formats.kernels.reference import HASH_MULTIPLIERS, RANDOM_BITS

# Numba has no 16-bit floats, so each travels as an integer type of its own.
POINTEES = {
    torch.float16: types.int16,
    torch.bfloat16: types.uint16,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}

# Numba widens integers to 64 bits unless each result is cast back, which halves the vector width.
u32 = np.uint32
_HALF_REBIAS = (127 - 15) << 23


def arithmetic_of(dtype: torch.dtype) -> tuple[Any, Any, int, int]:
    """The float and integer types to compute in, the float's mantissa bits, its exponent mask."""
    if dtype == torch.float64:
        return np.float64, np.int64, 52, 0x7FF << 52
    return np.float32, np.int32, 23, 0xFF << 23


def _bitcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.bitcast(values[0], context.get_value_type(signature.return_type))


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return {32: types.int32, 64: types.int64}[value.bitwidth](value), _bitcast


@intrinsic
def float_of(_: Any, bits: Any) -> Any:
    return {32: types.float32, 64: types.float64}[bits.bitwidth](bits), _bitcast


def _in_own_width(instruction: str) -> Any:
    """An operator on integers of the first one's type. Numba's take 64 bits, even with a cast."""

    @intrinsic
    def operator(_: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values)

        return first(first, first), generate

    return operator


shift_left, shift_right, shift_right_unsigned = map(_in_own_width, ("shl", "ashr", "lshr"))
bit_and, bit_or, bit_xor = map(_in_own_width, ("and_", "or_", "xor"))
wrapping_sum, wrapping_product = map(_in_own_width, ("add", "mul"))


@intrinsic
def choose(_: Any, condition: Any, first: Any, second: Any) -> Any:
    """`first if condition else second`. A branch between two loads would vectorise as a gather."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*values)

    return first(types.boolean, first, first), generate


@intrinsic
def pointer_to(_: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(address, kind), generate


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], context.get_value_type(types.int64))

    return types.int64(pointer), generate


@intrinsic
def stack_buffer(_: Any, kind: Any) -> Any:
    """Room for 2,048 elements, until the calling function returns."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(kind.dtype), size=2048)

    return types.CPointer(kind.dtype)(kind), generate


@intrinsic(prefer_literal=True)
def copy_vector(_: Any, target: Any, to: Any, source: Any, at: Any, count: Any) -> Any:
    """Copies `count` elements, which must be a constant, with one load and one store."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_value_type(source.dtype), count.literal_value)
        copied = builder.load(vector_at(builder, values[2], values[3], vector), align=1)
        builder.store(copied, vector_at(builder, values[0], values[1], vector), align=1)

    return types.void(target, types.int64, source, types.int64, count), generate


@intrinsic
def mask_of_64(_: Any, flags: Any, at: Any) -> Any:
    """A bit for each of 64 bytes, set if it is not zero. The first is the lowest."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        loaded = builder.load(vector_at(builder, values[0], values[1], vector), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", loaded, vector(None)), ir.IntType(64))

    return types.int64(flags, types.int64), generate


def vector_at(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


@intrinsic
def add_atomically(_: Any, pointer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.atomic_rmw("add", *values, "monotonic")

    return types.void(pointer, pointer.dtype), generate


def load(pointer: Any, index: Any) -> Any:
    """An element as float32, or as float64 if it is one. Only compiled code can call this."""


def store(pointer: Any, index: Any, value: Any) -> None:
    """Writes a value, rounded to the nearest of its type. Only compiled code can call this."""


@overload(load)
def _load(pointer: Any, index: Any) -> Any:
    def half(pointer: Any, index: Any) -> Any:
        unsigned = u32(pointer[index] & 0x7FFF)
        value = float_of(u32(u32(unsigned << 13) + _HALF_REBIAS))
        value = np.float32(np.int32(unsigned)) * np.float32(2.0**-24) if unsigned < 0x400 else value
        value = float_of(u32(u32(unsigned << 13) | 0x7F800000)) if unsigned >= 0x7C00 else value
        return -value if pointer[index] < 0 else value

    def brain(pointer: Any, index: Any) -> Any:
        return float_of(u32(u32(pointer[index]) << 16))

    def native(pointer: Any, index: Any) -> Any:
        return pointer[index]

    return {types.int16: half, types.uint16: brain}.get(pointer.dtype, native)


@overload(store)
def _store(pointer: Any, index: Any, value: Any) -> Any:
    def half(pointer: Any, index: Any, value: Any) -> None:
        magnitude = abs(value)
        bits = u32(bits_of(magnitude) - _HALF_REBIAS)
        code = u32(u32(bits + 0xFFF + (bits >> 13 & 1)) >> 13)
        subnormal = u32(np.int32(np.rint(magnitude * np.float32(2.0**24))))
        code = subnormal if magnitude < np.float32(2.0**-14) else code
        code = u32(0x7C00) if magnitude > np.float32(65504) else code
        code = u32(0x7E00) if value != value else code
        pointer[index] = code | (u32(bits_of(value)) >> 16 & 0x8000)

    def brain(pointer: Any, index: Any, value: Any) -> None:
        bits = u32(bits_of(value))
        pointer[index] = u32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    def native(pointer: Any, index: Any, value: Any) -> None:
        pointer[index] = value

    return {types.int16: half, types.uint16: brain}.get(pointer.dtype, native)


@intrinsic
def _hashed(_: Any, seed: Any, index: Any) -> Any:
    """Written in LLVM's own terms, or the products would take 64-bit lanes, which AVX2 lacks."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (seed, index), word = values, context.get_value_type(types.int32)
        first, second, third = map(word, HASH_MULTIPLIERS)
        halves = seed, builder.lshr(seed, seed.type(32))
        low, high = (builder.trunc(half, word) for half in halves)

        def folded(bits: Any, places: int) -> Any:
            return builder.xor(bits, builder.lshr(bits, word(places)))

        bits = builder.add(builder.mul(builder.trunc(index, word), first), low)
        bits = builder.xor(builder.mul(folded(bits, 16), second), high)
        bits = builder.mul(folded(bits, 15), third)
        return builder.lshr(folded(bits, 16), word(32 - RANDOM_BITS))

    return types.int32(types.int64, types.int64), generate


@numba.njit(inline="always")
def uniform(seed: int, index: int) -> Any:
    """As `reference.uniform`, for one index."""
    return np.float32(_hashed(seed, index)) * np.float32(2.0**-RANDOM_BITS)
