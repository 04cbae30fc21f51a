"""The Numba loops for fields narrower than a byte: packed codes and one-bit masks."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tightfit.formats.kernels.cpu.launch import compile_loop
from tightfit.formats.kernels.cpu.scalars import POINTEES, load


@functools.cache
def packing_loop(width: int) -> int:
    def pack_loop(source: Any, target: Any, _: Any, __: int, start: int, stop: int) -> None:
        def pack_group(group: int, count: int) -> None:
            word = np.int64(0)
            for place in range(count):
                word |= np.int64(source[group * 8 + place]) << (place * width)
            for byte in range(width):
                target[group * width + byte] = word >> (byte * 8)

        if width == 4:  # pairs of codes vectorise as bytes, which is faster than words
            for byte in range(start // 2, stop // 8 * 4):
                target[byte] = np.uint8(source[2 * byte] | np.uint8(source[2 * byte + 1] << 4))
        else:
            for group in range(start // 8, stop // 8):
                pack_group(group, 8)
        if start < stop and stop % 8:
            pack_group(stop // 8, stop % 8)

    return compile_loop(pack_loop, width, types.uint8, types.uint8, types.uint8)


@functools.cache
def unpacking_loop(width: int) -> int:
    def unpack_loop(source: Any, target: Any, _: Any, __: int, start: int, stop: int) -> None:
        def unpack_group(group: int, count: int) -> None:
            word = np.int64(0)
            for byte in range(width):
                word |= np.int64(source[group * width + byte]) << (byte * 8)
            for place in range(count):
                target[group * 8 + place] = word >> (place * width) & ((1 << width) - 1)

        for group in range(start // 8, stop // 8):
            unpack_group(group, 8)
        if start < stop and stop % 8:
            unpack_group(stop // 8, stop % 8)

    return compile_loop(unpack_loop, width, types.uint8, types.uint8, types.uint8)


@functools.cache
def mask_making_loop(dtype: torch.dtype, marks: str) -> int:
    positive, nan = marks == "positive", marks == "nan"

    def mask_loop(source: Any, target: Any, _: Any, __: int, start: int, stop: int) -> None:
        def mark_group(group: int, count: int) -> None:
            byte = 0
            for place in range(count):
                value = load(source, group * 8 + place)
                unmarked = value <= 0 if positive else value == value if nan else np.isfinite(value)
                byte |= 0 if unmarked else 1 << place
            target[group] = byte

        for group in range(start // 8, stop // 8):
            mark_group(group, 8)
        if start < stop and stop % 8:
            mark_group(stop // 8, stop % 8)

    return compile_loop(mask_loop, (dtype, marks), POINTEES[dtype], types.uint8, types.uint8)


@intrinsic
def _mask_sixteen(
    _: Any, source: Any, source_group: Any, target: Any, mask: Any, group: Any
) -> Any:
    """Masks sixteen elements with one vector select. A loop over bits is a third as fast."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, source_group, target, mask, group = values
        vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), 16)

        def at(pointer: Any, kind: Any, group: Any = group) -> Any:
            return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [group])

        bits = builder.load(at(mask, ir.IntType(16)), align=1)
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), 16))
        loaded = builder.load(at(source, vector, source_group), align=1)
        kept = builder.select(chosen, loaded, vector(None))
        builder.store(kept, at(target, vector), align=1)

    return types.void(source, types.int64, target, mask, types.int64), generate


@functools.cache
def masking_loop(dtype: torch.dtype) -> int:
    """With a `step` of 0, the source's first sixteen elements are repeated."""

    def select_loop(source: Any, target: Any, mask: Any, step: int, start: int, stop: int) -> None:
        for group in range(start // 16, stop // 16):
            _mask_sixteen(source, group * step, target, mask, group)
        for index in range(max(start, stop // 16 * 16), stop):
            target[index] = source[index * step] if mask[index // 8] & (1 << index % 8) else 0

    return compile_loop(select_loop, dtype, POINTEES[dtype], POINTEES[dtype], types.uint8)
