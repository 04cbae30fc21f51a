"""A small tensor's maxima, scales, rounding and packing, in one call of compiled code.

For a few thousand elements, each call from Python takes longer than its loop. So a *program* lists
the addresses of the loops and their arguments, and the work between them stays on the stack.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch

from tightfit.formats.format import POWER_RULES, ScaledFormat
from tightfit.formats.kernels.constants import (
    E4M3_LARGEST,
    E4M3_SMALLEST,
    LEAST_TENSOR_SCALE,
    power_rule,
)
from tightfit.formats.kernels.cpu import backend, block_loops
from tightfit.formats.kernels.cpu.compiler import compiled
from tightfit.formats.kernels.cpu.launch import call_loop
from tightfit.formats.kernels.cpu.scalars import address_of, bits_of, pointer_to, stack_buffer
from tightfit.formats.layout import Blocks
from tightfit.formats.names import parse_format

MOST_ELEMENTS, MOST_BLOCKS = 2**14, 2000  # what the buffers on the stack hold

_POWER, _ABSMAX, _TWO_LEVEL = range(3)
_PROGRAM = np.dtype(
    [
        *((name, np.int64) for name in ("elements", "blocks", "scales", "rule")),
        *((name, np.int64) for name in ("element_loop", "element_table", "bit_loop")),
        *((name, np.int64) for name in ("scaling_loop", "maxima_loop", "across_loop")),
        *((name, np.int64) for name in ("power_loop", "e4m3_table", "to_e4m3", "from_e4m3")),
        *((name, np.int64, 3) for name in ("layout", "across", "power_rule")),
        *((name, np.float32) for name in ("per_block", "per_tensor")),
    ]
)


def program_for(
    format: ScaledFormat,
    dtype: torch.dtype,
    count: int,
    layouts: tuple[Blocks, Blocks | None],
    element_loop: tuple[int, int],
    bit_loop: int,
) -> np.ndarray:
    """`element_loop`, with its table, rounds or decodes. Any `bit_loop` packs or unpacks."""
    (blocks, across), real = layouts, torch.float32
    program = np.zeros(1, _PROGRAM)
    program["elements"], program["layout"] = count, blocks
    program["blocks"] = program["scales"] = blocks.count(count)
    program["element_loop"], program["element_table"] = element_loop
    program["bit_loop"] = bit_loop
    program["scaling_loop"] = block_loops.scaling_loop(real, backend.regular_size(blocks))
    program["maxima_loop"] = block_loops.maxima_loop(dtype, backend.regular_size(blocks))
    if across is not None:
        program["across"], program["scales"] = across, across.count(blocks.count(count))
        program["across_loop"] = block_loops.maxima_loop(real, backend.regular_size(across))
    largest = format.element.full_scale or 1
    program["per_block"], program["per_tensor"] = 1 / largest, 1 / (largest * E4M3_LARGEST)
    if format.rule in POWER_RULES:
        program["rule"], program["power_rule"] = _POWER, power_rule(format, real)
        program["power_loop"] = block_loops.power_scales_loop(real)
    elif format.rule == "absmax":
        program["rule"] = _ABSMAX
    else:
        e4m3 = parse_format("e4m3").element
        program["rule"] = _TWO_LEVEL
        program["to_e4m3"], program["e4m3_table"] = backend.rounding_loop_and_table(
            real, torch.uint8, e4m3, "nearest", "saturate", None
        )
        program["from_e4m3"] = backend.decoding_loop_and_table(torch.uint8, real, e4m3, False)[0]
    return program


@numba.njit(inline="always")
def _program_at(address: int) -> Any:
    return numba.carray(_pointer_to_program(address), 1)[0]


@numba.extending.intrinsic
def _pointer_to_program(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.from_dtype(_PROGRAM))(address), generate


@numba.njit(inline="always")
def _fill(words: Any, first: int, three: Any) -> int:
    """Writes a loop's arguments, and returns their address."""
    for index in range(3):
        words[first + index] = three[index]
    return address_of(words)  # type: ignore[no-any-return]


@numba.njit
def _run_elements(
    address: int, source: int, target: int, stored: int, overall: int, seed: int
) -> None:
    """The element loop, under the scales that are `stored`, as `scales.scale_values` has them."""
    p, words = _program_at(address), stack_buffer(np.int64)
    scales, for_each_row = stack_buffer(np.float32), stack_buffer(np.float32)
    if p.rule == _TWO_LEVEL:
        call_loop(p.from_e4m3, (stored, address_of(scales), p.e4m3_table, 0), 0, p.scales)
    for index in range(p.scales):
        if p.rule == _POWER:
            scales[index] = block_loops.power_of_two(pointer_to(stored, np.uint8)[index])
        elif p.rule == _ABSMAX:
            scales[index] = pointer_to(stored, np.float32)[index]
        else:
            scales[index] *= pointer_to(overall, np.float32)[0]
    if p.across_loop:
        _fill(words, 3, p.across)
        block_loops.spread(for_each_row, scales, words, 0, p.blocks)
        scales = for_each_row
    words[0], words[1], words[2] = p.element_loop, p.element_table, address_of(scales)
    call_loop(p.scaling_loop, (source, target, _fill(words, 3, p.layout), seed), 0, p.elements)


@compiled
def round_elements(
    address: int, source: int, target: int, stored: int, overall: int, seed: int
) -> bool:
    """Chooses scales as `scales.choose_scales` does, and writes them unless `stored` is 0.

    If an element is not finite, it writes nothing and returns False.
    """
    p, words = _program_at(address), stack_buffer(np.int64)
    maxima, spare = stack_buffer(np.float32), stack_buffer(np.float32)
    if not stored:
        stored = address_of(stack_buffer(np.float32))
        overall = stored + 4 * MOST_BLOCKS
    arguments = source, address_of(maxima), _fill(words, 0, p.layout), 0
    call_loop(p.maxima_loop, arguments, 0, p.elements)
    largest = np.float32(0)
    for index in range(p.blocks):
        if bits_of(maxima[index]) < 0:
            return False
        largest = max(largest, maxima[index])
    if p.across_loop:
        arguments = address_of(maxima), address_of(spare), _fill(words, 0, p.across), 0
        call_loop(p.across_loop, arguments, 0, p.blocks)
        maxima, spare = spare, maxima

    if p.rule == _POWER:
        words[0] = stored
        arguments = address_of(maxima), address_of(spare), _fill(words, 1, p.power_rule), 0
        call_loop(p.power_loop, arguments, 0, p.scales)
    elif p.rule == _ABSMAX:
        for index in range(p.scales):
            scale = max(maxima[index] * p.per_block, np.float32(2.0**-149))
            pointer_to(stored, np.float32)[index] = scale
    else:
        scale = max(largest * p.per_tensor, np.float32(LEAST_TENSOR_SCALE))
        pointer_to(overall, np.float32)[0] = scale
        for index in range(p.scales):
            spare[index] = max(maxima[index] * p.per_block / scale, np.float32(E4M3_SMALLEST))
        call_loop(p.to_e4m3, (address_of(spare), stored, p.e4m3_table, 0), 0, p.scales)

    rounded = address_of(stack_buffer(np.int64)) if p.bit_loop else target
    _run_elements(address, source, rounded, stored, overall, seed)
    if p.bit_loop:
        call_loop(p.bit_loop, (rounded, target, 0, 0), 0, p.elements)
    return True


@compiled
def decode_elements(address: int, codes: int, target: int, stored: int, overall: int) -> None:
    p = _program_at(address)
    if p.bit_loop:
        unpacked = address_of(stack_buffer(np.int64))
        call_loop(p.bit_loop, (codes, unpacked, 0, 0), 0, p.elements)
        codes = unpacked
    _run_elements(address, codes, target, stored, overall, 0)
