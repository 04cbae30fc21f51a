"""Roundings whose every choice is made once for a format and a layout, and then reused.

`Rounder` and the operators handle any tensor, at some 10 µs of Python for each kernel. A model
rounds the same few layouts in every step. For a plain tensor on a CPU, a prepared rounding takes
one allocation and one call, with the same bits. Callers switch function modes off, and rule out
the compiler.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import is_bare_cpu_tensor
from tightfit.formats import operators
from tightfit.formats.format import POWER_RULES, AnyFormat, ComputedFormat, ScaledFormat
from tightfit.formats.kernels.cpu import backend, bit_loops, small_tensors
from tightfit.formats.kernels.cpu.launch import launch
from tightfit.formats.kernels.cpu.sequences import Launch
from tightfit.formats.layout import Blocks, fills_its_span

_Strides = tuple[int, ...]


class PreparedRounding:
    """For a format with no scale. Each loop is compiled when it is first needed."""

    has_scales = False

    def __init__(
        self, format: AnyFormat, rounding: str, overflow: str, dtype: torch.dtype, count: int
    ):
        self._element, self._how = format.element, (rounding, overflow)
        self._dtype, self._count = dtype, count
        self._loops: dict[torch.dtype | None, tuple[int, int]] = {}
        self.blocks: Sequence[int] = ()  # as `Packed` has them
        element = format.element
        has_each_code = element.nan_code is not None and element.bits >= 8
        self.can_pack = has_each_code and (overflow != "infinity" or bool(element.infinity_code))
        self.code_dtype = element.code_dtype
        self._parts = [(count, element.code_dtype)]  # the length and dtype of each packed tensor

    def _loop_for(self, out_dtype: torch.dtype | None) -> tuple[int, int]:
        how = self._element, *self._how, None
        self._loops[out_dtype] = backend.rounding_loop_and_table(self._dtype, out_dtype, *how)
        return self._loops[out_dtype]

    def values(self, x: Tensor, seed: int, in_place: bool) -> Tensor | None:
        """Returns None, and changes nothing, if the general kernels are needed."""
        out, out_dtype = (x, None) if in_place else (torch.empty_like(x), self._dtype)
        loop, table = self._loops.get(out_dtype) or self._loop_for(out_dtype)
        launch(loop, x.data_ptr(), out.data_ptr(), table, seed, self._count)
        return out

    def packed(self, x: Tensor, seed: int) -> tuple[Tensor, ...] | None:
        """The tensors of a `Packed`, or None."""
        dtype = self._element.code_dtype
        codes = x.new_empty(self._count, dtype=dtype)
        loop, table = self._loops.get(dtype) or self._loop_for(dtype)
        launch(loop, x.data_ptr(), codes.data_ptr(), table, seed, self._count)
        return (codes,)

    def can_unpack(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != len(self._parts) or not operators.runs_on_numba(tensors[0]):
            return False
        for tensor, (length, dtype) in zip(tensors, self._parts, strict=False):
            if not (is_bare_cpu_tensor(tensor) and tensor.is_contiguous()):
                return False
            if tensor.numel() != length or tensor.dtype is not dtype:
                return False
        return True

    @functools.cached_property
    def _decoding(self) -> tuple[int, int]:
        element = self._element
        return backend.decoding_loop_and_table(element.code_dtype, self._dtype, element, False)

    def unpack(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        loop, table = self._decoding
        launch(loop, tensors[0].data_ptr(), out.data_ptr(), table, 0, self._count)

    # For a `LoopSequence`, unless it `has_scales`. These take addresses.

    def rounding(self, source: int, target: int) -> Launch:
        loop = self._loop_for(None if source == target else self._dtype)
        return Launch(*loop, source, target, self._count)

    def encoding(self, source: int, target: int) -> Launch:
        return Launch(*self._loop_for(self._element.code_dtype), source, target, self._count)

    def decoding(self, source: int, target: int) -> Launch:
        return Launch(*self._decoding, source, target, self._count)


class _WithScales(PreparedRounding):
    """For a small tensor, whose elements must be finite."""

    has_scales = True

    def __init__(
        self,
        format: ScaledFormat,
        rounding: str,
        dtype: torch.dtype,
        count: int,
        layouts: tuple[Blocks, Blocks | None],
    ):
        super().__init__(format, rounding, "saturate", dtype, count)
        self._format, self._layouts, self.can_pack = format, layouts, True
        self._programs: list[np.ndarray] = []  # keeps their addresses valid
        (blocks, across), bits = layouts, format.element.bits
        self.blocks = blocks if across is None else (*blocks, *across)
        if bits < 8:
            self._parts = [(-(-count // 8) * bits, torch.uint8)]
        scales = blocks.count(count) if across is None else across.count(blocks.count(count))
        is_one_byte = format.rule in (*POWER_RULES, "two_level")
        self._parts.append((scales, torch.uint8 if is_one_byte else torch.float32))
        if format.rule == "two_level":
            self._parts.append((1, torch.float32))

    def _program(self, element_loop: tuple[int, int], bit_loop: int) -> int:
        what = self._format, self._dtype, self._count, self._layouts
        self._programs.append(program := small_tensors.program_for(*what, element_loop, bit_loop))
        return int(program.ctypes.data)

    def _rounding_to(self, out_dtype: torch.dtype | None, bit_loop: int = 0) -> int:
        how = self._element, *self._how, torch.float32
        return self._program(
            backend.rounding_loop_and_table(self._dtype, out_dtype, *how), bit_loop
        )

    @functools.cached_property
    def _copying(self) -> int:
        return self._rounding_to(self._dtype)

    @functools.cached_property
    def _overwriting(self) -> int:
        return self._rounding_to(None)

    @functools.cached_property
    def _packing(self) -> int:
        bits = self._element.bits
        bit_loop = bit_loops.packing_loop(bits) if bits < 8 else 0
        return self._rounding_to(self._element.code_dtype, bit_loop)

    @functools.cached_property
    def _unpacking(self) -> int:
        element = self._element
        loop = backend.decoding_loop_and_table(element.code_dtype, self._dtype, element, True)
        return self._program(
            loop, bit_loops.unpacking_loop(element.bits) if element.bits < 8 else 0
        )

    def values(self, x: Tensor, seed: int, in_place: bool) -> Tensor | None:
        out = x if in_place else torch.empty_like(x)
        program, source = self._overwriting if in_place else self._copying, x.data_ptr()
        if source and small_tensors.round_elements(program, source, out.data_ptr(), 0, 0, seed):
            return out
        return None

    def packed(self, x: Tensor, seed: int) -> tuple[Tensor, ...] | None:
        tensors = tuple([x.new_empty(length, dtype=dtype) for length, dtype in self._parts])
        source, targets = x.data_ptr(), _addresses(tensors)
        if source and small_tensors.round_elements(self._packing, source, *targets, seed):
            return tensors
        return None

    def unpack(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        codes, scales, overall = _addresses(tensors)
        if not (codes and scales and overall):
            raise RuntimeError("a tensor has no memory behind it; its storage may have been freed")
        small_tensors.decode_elements(self._unpacking, codes, out.data_ptr(), scales, overall)


def _addresses(packed: Sequence[Tensor]) -> tuple[int, int, int]:
    """The last is read only if the format has a scale for the whole tensor too."""
    return packed[0].data_ptr(), packed[1].data_ptr(), packed[-1].data_ptr()


def _with_scales(
    format: ScaledFormat,
    rounding: str,
    dtype: torch.dtype,
    count: int,
    layouts: tuple[Blocks, Blocks | None],
) -> PreparedRounding | None:
    if not 0 < count <= small_tensors.MOST_ELEMENTS or dtype is torch.float64:
        return None
    if layouts[0].count(count) > small_tensors.MOST_BLOCKS:
        return None
    return _WithScales(format, rounding, dtype, count, layouts)


def prepared_for(
    x: Tensor, format: AnyFormat, rounding: str, overflow: str, axis: int
) -> PreparedRounding | None:
    if not (is_bare_cpu_tensor(x) and operators.runs_on_numba(x)):
        return None
    return prepared_rounding(format, rounding, overflow, axis, x.dtype, x.shape, x.stride())


@functools.lru_cache(maxsize=4096)
def prepared_rounding(
    format: AnyFormat,
    rounding: str,
    overflow: str,
    axis: int,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: _Strides,
) -> PreparedRounding | None:
    count = math.prod(shape)
    if isinstance(format, ComputedFormat) or not (count and fills_its_span(shape, strides)):
        return None
    if not isinstance(format, ScaledFormat):
        return PreparedRounding(format, rounding, overflow, dtype, count)
    if format.scale is not None or (format.block is None and overflow != "saturate"):
        return None
    blocks = Blocks.of(shape, strides, axis, format.block)
    layouts = blocks, blocks.across(shape, strides, axis, format.rows)
    return _with_scales(format, rounding, dtype, count, layouts)


@functools.lru_cache(maxsize=4096)
def prepared_unpacking(
    format: AnyFormat, dtype: torch.dtype, count: int, blocks: tuple[int, ...]
) -> PreparedRounding | None:
    if isinstance(format, ScaledFormat):
        layouts = Blocks(*blocks[:3]), Blocks(*blocks[3:]) if blocks[3:] else None
        return _with_scales(format, "nearest", dtype, count, layouts)
    if not count or format.element.bits < 8:
        return None
    return PreparedRounding(format, "nearest", "saturate", dtype, count)
