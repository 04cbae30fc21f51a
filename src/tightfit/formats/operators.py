"""The kernels as torch operators, so that dispatch modes and `torch.compile` see them.

CPU tensors go to Numba, CUDA tensors to Triton, and all others to the reference. Codes, masks and
the indices of stochastic rounding follow memory order. No operator here has a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats.kernels import reference
from tightfit.formats.kernels.cpu import backend
from tightfit.formats.kernels.fallback import TritonOrReference
from tightfit.formats.layout import Blocks, Scaling, dense, is_dense, working_dtype
from tightfit.formats.names import parse_format

_library = torch.library.Library("tightfit", "DEF")
_SCALING = "Tensor? scales, SymInt[] blocks"
_LAYOUT = "SymInt[] shape, SymInt[] strides, ScalarType dtype"
_HOW = f"str format, str rounding, str overflow, Tensor? seed, {_SCALING}"


_cuda_kernels = TritonOrReference()


def _kernels(x: Tensor) -> Any:
    if x.is_cpu:
        return backend
    return _cuda_kernels if x.is_cuda else reference


def runs_on_numba(x: Tensor) -> bool:
    return _kernels(x) is backend


def _operator(
    schema: str, allocate: Callable[..., Tensor | tuple[Tensor, ...] | None]
) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Registers a function that fills `out`, its first argument, which `allocate` makes."""

    def register(fill: Callable[..., None]) -> Callable[..., Any]:
        def run(x: Tensor, *arguments: Any) -> Tensor | tuple[Tensor, ...] | None:
            out = allocate(x, *arguments)
            if (out if isinstance(out, Tensor) else x).numel():
                fill(out, x, *arguments)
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
    return x.new_empty(x.numel(), dtype=parse_format(format).element.code_dtype)


def _for_bits(x: Tensor, width: int = 1) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8 * width, dtype=torch.uint8)


def _for_values(codes: Tensor, format: str, *layout_and_scaling: Any) -> Tensor:
    shape, strides, dtype, *_ = layout_and_scaling
    return codes.new_empty_strided(shape, strides, dtype=dtype)


def _for_maxima(x: Tensor, blocks: Sequence[int]) -> Tensor:
    return x.new_empty(Blocks(*blocks).count(x.numel()), dtype=working_dtype(x.dtype))


def _for_scales(maxima: Tensor, _: str) -> tuple[Tensor, Tensor]:
    return maxima.new_empty(maxima.shape, dtype=torch.uint8), maxima.new_empty(maxima.shape)


def _checked(stored: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    # The kernels read through raw pointers, so the wrong tensor would not fail by itself.
    if stored.numel() != count or stored.dtype != dtype:
        raise ValueError(f"expected {count} of {dtype}, but got {stored.numel()} of {stored.dtype}")
    return stored.contiguous()


def _scaling(values: Tensor, scales: Tensor | None, blocks: Sequence[int]) -> Scaling | None:
    if scales is None:
        return None
    blocks = Blocks(*blocks)
    count = blocks.count(values.numel())
    return Scaling(_checked(scales, count, working_dtype(values.dtype)), blocks)


def refuse_to_capture_a_seed() -> None:
    refuse_graph_capture(
        "Stochastic rounding",
        "its seed is drawn on the host, so every replay would repeat its noise",
    )


def _round_into(
    out: Tensor,
    x: Tensor,
    format: str,
    rounding: str,
    overflow: str,
    seed: Tensor | None,
    *scaling: Any,
) -> None:
    if seed is not None and not x.is_cpu:  # compiled code draws its seed without `draw_seed`
        refuse_to_capture_a_seed()
    how = parse_format(format).element, rounding, overflow, 0 if seed is None else int(seed)
    _kernels(x).round_values(out, x, *how, _scaling(x, *scaling))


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


@_operator(f"decode(Tensor codes, str format, {_LAYOUT}, {_SCALING}) -> Tensor", _for_values)
def decode(out: Tensor, codes: Tensor, format: str, *rest: Any) -> None:
    element = parse_format(format).element
    codes = _checked(codes, out.numel(), element.code_dtype)
    _kernels(codes).decode(out, codes, element, _scaling(out, *rest[3:]))


@_operator("block_maxima(Tensor x, SymInt[] blocks) -> Tensor", _for_maxima)
def block_maxima(out: Tensor, x: Tensor, blocks: Sequence[int]) -> None:
    _kernels(x).block_maxima(out, dense(x), Blocks(*blocks))


@_operator("power_scales(Tensor maxima, str format) -> (Tensor, Tensor)", _for_scales)
def power_scales(out: tuple[Tensor, Tensor], maxima: Tensor, format: str) -> None:
    maxima = _checked(maxima, maxima.numel(), working_dtype(maxima.dtype))
    _kernels(maxima).power_scales(*out, maxima, parse_format(format))


@_operator(
    "powers_of_two(Tensor exponents, ScalarType dtype) -> Tensor",
    lambda exponents, dtype: exponents.new_empty(exponents.shape, dtype=dtype),
)
def powers_of_two(out: Tensor, exponents: Tensor, _: torch.dtype) -> None:
    _kernels(exponents).powers_of_two(out, _checked(exponents, out.numel(), torch.uint8))


@_operator("pack_bits(Tensor codes, int width) -> Tensor", _for_bits)
def pack_bits(out: Tensor, codes: Tensor, width: int) -> None:
    _kernels(codes).pack_bits(out, codes.contiguous(), width)


@_operator(
    "unpack_bits(Tensor packed, int width, SymInt count) -> Tensor",
    lambda packed, _, count: packed.new_empty(count),
)
def unpack_bits(out: Tensor, packed: Tensor, width: int, count: int) -> None:
    packed = _checked(packed, (count + 7) // 8 * width, torch.uint8)
    _kernels(packed).unpack_bits(out, packed, width)


@_operator("positive_mask(Tensor x) -> Tensor", _for_bits)
def positive_mask(out: Tensor, x: Tensor) -> None:
    _kernels(x).make_mask(out, dense(x), "positive")


@_operator("nan_mask(Tensor x, bool with_infinities) -> Tensor", lambda x, _: _for_bits(x))
def nan_mask(out: Tensor, x: Tensor, with_infinities: bool) -> None:
    _kernels(x).make_mask(out, dense(x), "nonfinite" if with_infinities else "nan")


@_operator("apply_mask(Tensor x, Tensor mask) -> Tensor", _like)
def apply_mask(out: Tensor, x: Tensor, mask: Tensor) -> None:
    _kernels(x).apply_mask(out, dense(x), _checked(mask, (x.numel() + 7) // 8, torch.uint8))
