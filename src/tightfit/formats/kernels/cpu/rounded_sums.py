"""A matrix product whose every addition is rounded, with its running totals in registers."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from tightfit.formats.format import Element
from tightfit.formats.kernels.cpu import lane_formats
from tightfit.formats.kernels.cpu.lanes import (
    FLOAT,
    INT,
    Lanes,
    LanesInMemory,
    register_code,
    run_code,
)
from tightfit.formats.kernels.cpu.launch import compile_loop, launch

_WIDTH = 64  # columns at a time: enough independent sums to hide each one's latency
_FLOAT_BYTES = 4


class _Sizes(NamedTuple):
    """The kernel's arguments, as numbers or as LLVM's values."""

    rows_address: Any
    panels_address: Any
    out_address: Any
    rows: Any
    panels: Any
    chunks: Any
    chunk: Any
    at_once: Any
    outputs: Any
    row_stride: Any  # of an output's index, on which its noise depends
    column_stride: Any


_ROWS = _Sizes._fields.index("rows")


def is_supported(format: Element, overflow: str) -> bool:
    is_ieee = overflow == "nonfinite" and format.infinity_code is not None
    return lane_formats.is_supported(format) and (overflow == "saturate" or is_ieee)


def product(
    left: Tensor,
    right: Tensor,
    how: tuple[Element, str, str],
    seeds: Tensor | None,
    at_once: int,
) -> Tensor:
    """Of float32 tensors of (chunks, chunk, size), with the bits of `precision/accumulation.py`.

    `how` is the format, rounding and overflow rule. The `seeds` are in the order of the roundings
    there, which adds up `at_once` chunks side by side.
    """
    chunks, chunk, _ = left.shape
    strides = right.size(2), 1
    is_transposed = left.size(2) > right.size(2)  # the longer side fills the lanes
    if is_transposed:
        left, right, strides = right, left, strides[::-1]
    rows, columns = left.flatten(0, 1).T.contiguous(), right.size(2)
    padded = right if columns % _WIDTH == 0 else F.pad(right, (0, -columns % _WIDTH))
    panels = padded.reshape(chunks * chunk, -1, _WIDTH).transpose(0, 1).contiguous()
    out = left.new_empty(len(rows), len(panels) * _WIDTH)
    sizes = _Sizes(
        rows_address=rows.data_ptr(),
        panels_address=panels.data_ptr(),
        out_address=out.data_ptr(),
        rows=len(rows),
        panels=len(panels),
        chunks=chunks,
        chunk=chunk,
        at_once=at_once,
        outputs=len(rows) * columns,
        row_stride=strides[0],
        column_stride=strides[1],
    )
    words, work = array.array("q", sizes), chunks * chunk * _WIDTH
    pointers = words.buffer_info()[0], out.data_ptr(), 0 if seeds is None else seeds.data_ptr()
    launch(_product_loop(*how), *pointers, work, work * len(rows) * len(panels))
    return (out[:, :columns].T if is_transposed else out[:, :columns]).contiguous()


@functools.cache
def _product_loop(format: Element, rounding: str, overflow: str) -> int:
    how = format, rounding, overflow
    key = register_code(functools.partial(_write_one_group, how), ("sums", how))

    def product_loop(sizes: Any, _: Any, seeds: Any, work: int, start: int, stop: int) -> None:
        """A group of outputs counts as `work` elements. A thread takes those that it starts."""
        for group in range(-(-start // work), -(-stop // work)):
            panel, row = divmod(group, sizes[_ROWS])
            run_code(key, (sizes, seeds, row, panel))

    return compile_loop(product_loop, key, types.int64, types.float32, types.int64)


def _write_one_group(
    how: tuple[Element, str, str], builder: ir.IRBuilder, arguments: Sequence[ir.Value]
) -> None:
    """Writes the instructions for one row's outputs in one panel of columns."""
    words, seeds, row, panel = arguments
    number, (add, mul) = row.type, (builder.add, builder.mul)
    s = _Sizes(*(builder.load(builder.gep(words, [INT(n)])) for n in range(len(_Sizes._fields))))
    terms, is_stochastic = mul(s.chunks, s.chunk), how[1] == "stochastic"

    def floats(address: ir.Value, place: ir.Value, length: int) -> LanesInMemory:
        address = add(address, mul(place, number(length * _FLOAT_BYTES)))
        return LanesInMemory(builder, address, FLOAT, length)

    def narrow(value: ir.Value) -> ir.Value:
        return builder.trunc(value, INT)

    def accumulate(total: ir.Value, term: Lanes, indices: Lanes, seed_place: ir.Value) -> None:
        seed = builder.load(builder.gep(seeds, [seed_place])) if is_stochastic else number(0)
        exact = Lanes(builder, builder.load(total)) + term
        noise = lane_formats.random_bits(indices, seed)
        builder.store(lane_formats.rounded(exact, *how, noise).vector, total)

    columns = Lanes.of(builder, INT, range(_WIDTH)) + narrow(mul(panel, number(_WIDTH)))
    indices = columns * narrow(s.column_stride) + narrow(mul(row, s.row_stride))
    zeros = Lanes.of(builder, FLOAT, [0.0] * _WIDTH).vector
    total, partial = (cgutils.alloca_once(builder, zeros.type) for _ in range(2))
    builder.store(zeros, total)
    with cgutils.for_range(builder, s.chunks) as chunk:
        batch, in_batch = builder.udiv(chunk.index, s.at_once), builder.urem(chunk.index, s.at_once)
        first_seed = mul(batch, add(s.chunk, s.at_once))
        partial_indices = indices + narrow(mul(in_batch, s.outputs))
        builder.store(zeros, partial)
        with cgutils.for_range(builder, s.chunk) as in_chunk:
            term = add(mul(chunk.index, s.chunk), in_chunk.index)
            left = floats(s.rows_address, add(mul(row, terms), term), 1).load().spread_to(_WIDTH)
            right = floats(s.panels_address, add(mul(panel, terms), term), _WIDTH).load()
            accumulate(partial, left * right, partial_indices, add(first_seed, in_chunk.index))
        seed_place = add(add(first_seed, s.chunk), in_batch)
        accumulate(total, Lanes(builder, builder.load(partial)), indices, seed_place)
    out = floats(s.out_address, add(mul(row, s.panels), panel), _WIDTH)
    out.store(Lanes(builder, builder.load(total)))
