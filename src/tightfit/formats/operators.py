"""The kernels as torch operators, so that dispatch modes and `torch.compile` see them.

CPU tensors go to the Numba loops and all others to the reference. Codes, masks and the indices of
stochastic rounding follow memory order. No operator here has a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.formats import cpu, cpu_bits, reference
from tightfit.formats.format import parse_format
from tightfit.formats.layout import dense, flat, is_dense
from tightfit.torch_private import dispatcher_has_work, no_function_modes

_library = torch.library.Library("tightfit", "DEF")
_HOW = "str format, str rounding, str overflow, Tensor? seed"


def _operator(
    schema: str, allocate: Callable[..., Tensor | None]
) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Registers a function that fills `out`, its first argument, which `allocate` makes."""

    def register(fill: Callable[..., None]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Tensor | None:
            out = allocate(*arguments)
            fill(out, *arguments)
            return out

        name = _library.define(schema)
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tightfit::{name}", allocate, lib=_library)
        operator = getattr(torch.ops.tightfit, name).default

        def call(x: Tensor, *arguments: Any) -> Any:
            if dispatcher_has_work(x):
                return operator(x, *arguments)
            with no_function_modes():  # skipping the dispatcher halves the cost of a small call
                return run(x, *arguments)

        return call

    return register


def _like(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


def _for_codes(x: Tensor, format: str, *_: object) -> Tensor:
    return x.new_empty(x.numel(), dtype=parse_format(format).code_dtype)


def _for_bits(x: Tensor, width: int = 1) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8 * width, dtype=torch.uint8)


def _for_values(
    codes: Tensor, _: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return codes.new_empty_strided(shape, strides, dtype=dtype)


def _round_into(
    out: Tensor, x: Tensor, format: str, rounding: str, overflow: str, seed: Tensor | None
) -> None:
    how = parse_format(format), rounding, overflow, 0 if seed is None else int(seed)
    if x.is_cpu:
        cpu.round_values(x, out, *how)
    else:
        kernel = reference.round_values if out.is_floating_point() else reference.encode
        flat(out).copy_(kernel(flat(x), *how))


@_operator(f"round(Tensor x, {_HOW}) -> Tensor", _like)
def round_values(out: Tensor, x: Tensor, *how: Any) -> None:
    _round_into(out, x if is_dense(x) else out.copy_(x), *how)


@_operator(f"round_(Tensor(a!) x, {_HOW}) -> ()", lambda *_: None)
def round_in_place(_: None, x: Tensor, *how: Any) -> None:
    if is_dense(x):
        _round_into(x, x, *how)
    else:
        x.copy_(round_values(x, *how))


@_operator(f"encode(Tensor x, {_HOW}) -> Tensor", _for_codes)
def encode(out: Tensor, x: Tensor, *how: Any) -> None:
    _round_into(out, dense(x), *how)


@_operator(
    "decode(Tensor codes, str format, SymInt[] shape, SymInt[] stride, ScalarType dtype) -> Tensor",
    _for_values,
)
def decode(out: Tensor, codes: Tensor, format: str, *_: object) -> None:
    _check_size(codes, out.numel())
    if codes.is_cpu:
        cpu.decode(codes.contiguous(), out, parse_format(format))
    else:
        flat(out).copy_(reference.decode(codes, parse_format(format), out.dtype))


@_operator("pack_bits(Tensor codes, int width) -> Tensor", _for_bits)
def pack_bits(out: Tensor, codes: Tensor, width: int) -> None:
    if codes.is_cpu:
        cpu_bits.pack_bits(codes.contiguous(), out, width)
    else:
        out.copy_(reference.pack_bits(codes, width))


@_operator(
    "unpack_bits(Tensor packed, int width, SymInt count) -> Tensor",
    lambda packed, _, count: packed.new_empty(count),
)
def unpack_bits(out: Tensor, packed: Tensor, width: int, count: int) -> None:
    _check_size(packed, (count + 7) // 8 * width)
    if packed.is_cpu:
        cpu_bits.unpack_bits(packed.contiguous(), out, width)
    else:
        out.copy_(reference.unpack_bits(packed, width, count))


@_operator("positive_mask(Tensor x) -> Tensor", _for_bits)
def positive_mask(out: Tensor, x: Tensor) -> None:
    if x.is_cpu:
        cpu_bits.positive_mask(dense(x), out)
    else:
        out.copy_(reference.positive_mask(flat(dense(x))))


@_operator("apply_mask(Tensor x, Tensor mask) -> Tensor", _like)
def apply_mask(out: Tensor, x: Tensor, mask: Tensor) -> None:
    _check_size(mask, (x.numel() + 7) // 8)
    if x.is_cpu:
        cpu_bits.apply_mask(dense(x), mask.contiguous(), out)
    else:
        flat(out).copy_(reference.apply_mask(flat(dense(x)), mask))


def _check_size(stored: Tensor, expected: int) -> None:
    # The loops read through raw pointers, so a short tensor would not fail by itself.
    if stored.numel() != expected:
        raise ValueError(f"packed data has {stored.numel()} elements, but needs {expected}")
