"""The CUDA kernels, in Triton. They follow `element_loops.py`, and give the bits of the reference.

Each function launches one kernel, as its last action, so `fallback.py` can repeat one that failed.
The tests run them in Triton's interpreter and compile them for sm_90. They have not run on a GPU.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tightfit.formats.format import Element, Format, ScaledFormat
from tightfit.formats.kernels.constants import power_rule, table_of
from tightfit.formats.kernels.fallback import NotLaunchedError, is_out_of_memory
from tightfit.formats.kernels.reference import on_device
from tightfit.formats.kernels.table_index import index_of
from tightfit.formats.kernels.triton.bits import mask_kernel, pack_kernel, unpack_kernel
from tightfit.formats.kernels.triton.rounding import decode_kernel, round_kernel
from tightfit.formats.kernels.triton.scales import maxima_kernel, power_scales_kernel, powers_kernel
from tightfit.formats.kernels.triton.tables import lookup_kernel, search_kernel
from tightfit.formats.layout import Blocks, Scaling, flat, working_dtype
from tightfit.formats.tables import Table, decoding_row, search_rows

_TILE = 1024  # the elements that one program takes at a time
_WIDE_FROM = 2**31 - 2**20  # elements; the margin is for the indices past the end of the last tile


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    device = arguments[0].device
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            # Fusing a product into a sum would round once where the other back ends round twice.
            kernel[(programs,)](*arguments, enable_fp_fusion=False, **constants)
    except Exception as error:
        # A profiler's exit hook is all that can raise after the kernel has been queued.
        exit_hook = triton.knobs.runtime.launch_exit_hook
        if is_out_of_memory(error) or getattr(exit_hook, "calls", exit_hook):
            raise
        raise NotLaunchedError(f"{type(error).__name__}: {error}") from error


def _launch_tiles(kernel: Any, count: int, *arguments: Any, **constants: Any) -> None:
    programs = -(-count // _TILE)
    launch(kernel, programs, *arguments, count, TILE=_TILE, INDEX=index_type(count), **constants)


def index_type(count: int) -> Any:
    """A GPU has no 64-bit integer unit, so wide indices take several times as long."""
    return tl.int32 if count < _WIDE_FROM else tl.int64


def seed_halves(seed: int) -> list[int]:
    return [(half + 2**31) % 2**32 - 2**31 for half in (seed, seed >> 32)]  # always int32


def _arithmetic(dtype: torch.dtype) -> dict[str, Any]:
    real, integer = (tl.float64, tl.int64) if dtype == torch.float64 else (tl.float32, tl.int32)
    return {"REAL": real, "INTEGER": integer}


def memory_of(x: Tensor) -> Tensor:
    """bfloat16 travels as integers, since the interpreter's casts to it are wrong."""
    return flat(x).view(torch.int16) if x.dtype == torch.bfloat16 else flat(x)


def words_of(format: Format, overflow: str, dtype: torch.dtype) -> np.ndarray:
    """Each entry of `table_of` as two words: the bits of a float32, and a whole number."""
    entries = np.array(table_of(format, overflow, dtype), dtype=np.float64)
    wholes = np.where(abs(entries) < 2**32, entries, 0).astype(np.int64).astype(np.int32)
    return np.stack([entries.astype(np.float32).view(np.int32), wholes], axis=1)


def _starts(*how: Any) -> np.ndarray:
    return index_of(*how).starts.view(np.int16)


def _launch_elements(
    kernel: Any,
    out: Tensor,
    source: Tensor,
    table: Tensor,
    scaling: Scaling | None,
    *more: Any,
    **constants: Any,
) -> None:
    dtype = source.dtype if source.is_floating_point() else out.dtype
    # Arguments that a case does not read are the same for every tensor, so that it compiles once.
    scales, length, inner, size = None, 0, 0, 0
    if scaling is None:
        case = "none"
    elif scaling.scales.numel() == 1:
        case, scales = "whole", scaling.scales
    elif scaling.blocks.are_regular:
        case, scales, size = "regular", scaling.scales, scaling.blocks.size
    else:
        case, (scales, (length, inner, size)) = "any", scaling
    arguments = memory_of(out), memory_of(source), table, scales, length, inner, *more
    constants |= {"BLOCKS": case, "SIZE": size, "LARGEST": torch.finfo(dtype).max}
    _launch_tiles(kernel, out.numel(), *arguments, **constants, **_arithmetic(dtype))


def round_values(
    out: Tensor,
    x: Tensor,
    format: Element,
    rounding: str,
    overflow: str,
    seed: int,
    scaling: Scaling | None,
) -> None:
    more: list[Any] = seed_halves(seed)
    encodes = not out.is_floating_point()
    dtype = x.dtype if scaling is None else working_dtype(x.dtype)
    constants: dict[str, object]
    if isinstance(format, Table):
        how = format, rounding, overflow, dtype, encodes
        kernel, index = search_kernel, index_of(*how)
        table, starts = (on_device(x.device, part, *how) for part in (search_rows, _starts))
        more += [starts, *index.grid, table.shape[1]]
        constants = {"STOCHASTIC": rounding == "stochastic", "DEPTH": index.depth}
    else:
        kernel, constants = round_kernel, {"ROUNDING": rounding}
        table = on_device(x.device, words_of, format, overflow, dtype)
    _launch_elements(kernel, out, x, table, scaling, *more, ENCODES=encodes, **constants)


def decode(out: Tensor, codes: Tensor, format: Element, scaling: Scaling | None) -> None:
    if isinstance(format, Table):
        kernel, table = lookup_kernel, on_device(out.device, decoding_row, format, out.dtype)
    else:
        dtype = out.dtype if scaling is None else working_dtype(out.dtype)
        kernel, table = decode_kernel, on_device(out.device, words_of, format, "saturate", dtype)
    _launch_elements(kernel, out, codes, table, scaling)


def block_maxima(out: Tensor, x: Tensor, blocks: Blocks) -> None:
    # A program reads DEPTH elements of each of its blocks at a time. Neighbours in memory are in
    # one block if `inner` is 1, and otherwise in neighbouring blocks.
    if blocks.inner > 1:
        depth = 8
    elif blocks.size > 128 or out.numel() == 1:
        depth = _TILE
    else:
        depth = max(16, 1 << (blocks.size - 1).bit_length())
    group = _TILE // depth
    launch(
        maxima_kernel,
        -(-out.numel() // group),
        *(out, memory_of(x), *blocks, x.numel() // (blocks.length * blocks.inner)),
        DEPTH=depth,
        GROUP=group,
        INDEX=index_type(x.numel()),
        **_arithmetic(x.dtype),
    )


def power_scales(exponents: Tensor, scales: Tensor, maxima: Tensor, format: ScaledFormat) -> None:
    arguments = exponents, scales, maxima, *power_rule(format, maxima.dtype)
    _launch_tiles(power_scales_kernel, maxima.numel(), *arguments, **_arithmetic(maxima.dtype))


def powers_of_two(out: Tensor, exponents: Tensor) -> None:
    _launch_tiles(powers_kernel, out.numel(), out, exponents)


def pack_bits(out: Tensor, codes: Tensor, width: int) -> None:
    _launch_tiles(pack_kernel, codes.numel(), out, codes, WIDTH=width, FIELD="code")


def unpack_bits(out: Tensor, packed: Tensor, width: int) -> None:
    _launch_tiles(unpack_kernel, out.numel(), out, packed, WIDTH=width)


def make_mask(out: Tensor, x: Tensor, marks: str) -> None:
    _launch_tiles(pack_kernel, x.numel(), out, memory_of(x), WIDTH=1, FIELD=marks)


def apply_mask(out: Tensor, x: Tensor, mask: Tensor) -> None:
    _launch_tiles(mask_kernel, out.numel(), memory_of(out), memory_of(x), mask)
