"""The fused update in Triton. It gives the bits of `reference.py`.

The tests run it in Triton's interpreter and compile it for sm_90. It has not run on a GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tightfit.formats.kernels.reference import on_device
from tightfit.formats.kernels.triton import backend
from tightfit.formats.kernels.triton.common import load_floats, store_floats
from tightfit.formats.kernels.triton.rounding import decoded, rounded_at
from tightfit.formats.names import parse_format
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec, Coefficients, Variant

_MOST_MOMENTS, _MOST_ROUNDINGS = 3, 2
_BLOCKS = 16  # for each program

# A kernel may read only globals that are marked as constants.
_BLOCK, _STRIDE = tl.constexpr(eight_bit.BLOCK), tl.constexpr(eight_bit.STRIDE)
_LEAST_BITS, _NOISE_BITS = map(tl.constexpr, (eight_bit.LEAST_MAXIMUM_BITS, eight_bit.NOISE_BITS))
_NOISE_UNIT = tl.constexpr(2.0**-eight_bit.NOISE_BITS)
_FIRST_SHIFT, _FIRST_KNEE, _FIRST_TOP = map(tl.constexpr, eight_bit.FIRST)
_SECOND_SHIFT, _SECOND_KNEE, _SECOND_TOP = map(tl.constexpr, eight_bit.SECOND)


def update(
    variant: Variant,
    coefficients: Coefficients,
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    states: Sequence[Sequence[Tensor]],
    seeds: Sequence[int],
) -> None:
    def table_of(codec: Codec) -> Tensor | None:
        if codec.format is None or codec.format == EIGHT_BIT:
            return None
        how = parse_format(codec.format), codec.overflow, torch.float32
        return on_device(weights.device, backend.words_of, *how)

    count, moments, roundings = len(weights), variant.moments, variant.roundings
    arguments: list[object] = []
    for codec, state, seed in zip(moments, states, seeds, strict=False):
        arguments += [state[0], state[1] if codec.format == EIGHT_BIT else table_of(codec), seed]
    arguments += [None, None, 0] * (_MOST_MOMENTS - len(moments))
    arguments += [None, None] if variant.owed is None else [states[-1][0], table_of(variant.owed)]
    for codec, seed in zip(roundings, seeds[len(moments) :], strict=True):
        arguments += [table_of(codec), seed]
    arguments += [None, 0] * (_MOST_ROUNDINGS - len(roundings))
    kinds = [_kind_of(codec) for codec in moments] + ["none"] * (_MOST_MOMENTS - len(moments))
    backend.launch(
        update_kernel,
        -(-count // (_BLOCKS * eight_bit.BLOCK)),
        *map(backend.memory_of, (target, weights, gradient)),
        *arguments,
        *map(float, coefficients),
        count,
        RULE=variant.rule,
        KIND1=kinds[0],
        KIND2=kinds[1],
        KIND3=kinds[2],
        ROUNDING=roundings[0].rounding if roundings else "nearest",
        OUTPUT=variant.output,
        BLOCKS=_BLOCKS,
        INDEX=backend.index_type(count),
    )


def _kind_of(codec: Codec) -> str:
    """How it is stored: as "floats" or "8bit", or else by the rounding of a format's codes."""
    if codec.format is None:
        return "floats"
    return EIGHT_BIT if codec.format == EIGHT_BIT else codec.rounding


@triton.jit
def _unpack(
    codes: tl.tensor,
    maxima: tl.tensor,
    times: tl.tensor,
    block: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    SIGNED: tl.constexpr = codes.dtype.element_ty == tl.int8
    SHIFT: tl.constexpr = _FIRST_SHIFT if SIGNED else _SECOND_SHIFT
    KNEE: tl.constexpr = _FIRST_KNEE if SIGNED else _SECOND_KNEE
    code = tl.load(codes + index, index < count, other=0).to(tl.float32)
    most = tl.load(maxima + block, block * _BLOCK < count, other=0)[:, None]
    bits = tl.abs(code).to(tl.int32, bitcast=True)
    levels = tl.where(bits > KNEE, ((bits - KNEE) << SHIFT) + KNEE, bits)
    levels = levels.to(tl.float32, bitcast=True)
    scale = most * (1 / (_FIRST_TOP if SIGNED else _SECOND_TOP)) * times
    return tl.where(code < 0, -levels, levels) * scale


@triton.jit
def _pack(
    values: tl.tensor,
    codes: tl.tensor,
    maxima: tl.tensor,
    noise: tl.tensor,
    block: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
) -> None:
    SIGNED: tl.constexpr = codes.dtype.element_ty == tl.int8
    SHIFT: tl.constexpr = _FIRST_SHIFT if SIGNED else _SECOND_SHIFT
    KNEE: tl.constexpr = _FIRST_KNEE if SIGNED else _SECOND_KNEE
    top = tl.full((), _FIRST_TOP if SIGNED else _SECOND_TOP, tl.float32)
    # As integers, so that a NaN is the largest.
    bits = tl.where(index < count, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
    most = tl.maximum(tl.max(bits, 1), _LEAST_BITS).to(tl.float32, bitcast=True)
    tl.store(maxima + block, most, block * _BLOCK < count)
    levels = tl.abs(values) * tl.div_rn(top, most)[:, None]
    least = 0.0 if SIGNED else 1.0
    bits = tl.where(levels > least, levels, least).to(tl.int32, bitcast=True)
    bits = tl.minimum(bits, ((bits - KNEE) >> SHIFT) + KNEE)
    code = (bits.to(tl.float32, bitcast=True) + noise).to(tl.int32)
    if SIGNED:
        code = tl.where(values < 0, -code, code)
    tl.store(codes + index, code.to(codes.dtype.element_ty), index < count)


@triton.jit
def _round(
    x: tl.tensor,
    table: tl.tensor,
    seed: tl.tensor,
    index: tl.tensor,
    ROUNDING: tl.constexpr,
    ENCODES: tl.constexpr,
) -> tl.tensor:
    negative, wide = x.to(tl.int32, bitcast=True) < 0, tl.full((), 0, tl.int64) + seed
    return rounded_at(
        tl.abs(x), negative, index, table, wide, wide >> 32, tl.float32, tl.int32, ROUNDING, ENCODES
    )


@triton.jit
def _read(
    stored: tl.tensor,
    beside: tl.tensor,
    times: tl.tensor,
    block: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """`beside` is the maxima of 8-bit state, or the table of a format."""
    if KIND == "8bit":
        values = _unpack(stored, beside, times, block, index, count)
    elif KIND == "floats":
        values = tl.load(stored + index, index < count, other=0) * times
    else:
        code = tl.load(stored + index, index < count, other=0).to(tl.int32)
        values = decoded(code, beside, tl.float32, tl.int32) * times
    return values


@triton.jit
def _write(
    values: tl.tensor,
    stored: tl.tensor,
    beside: tl.tensor,
    seed: tl.tensor,
    block: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    if KIND == "8bit":
        phase = index.to(tl.uint32) * _STRIDE + seed.to(tl.uint32)
        noise = (phase >> (32 - _NOISE_BITS)).to(tl.float32) * _NOISE_UNIT
        _pack(values, stored, beside, noise, block, index, count)
    elif KIND == "floats":
        tl.store(stored + index, values, index < count)
    else:
        code = _round(values, beside, seed, index, KIND, True)
        tl.store(stored + index, code.to(stored.dtype.element_ty), index < count)


@triton.jit(do_not_specialize=["seed1", "seed2", "seed3", "first_seed", "second_seed"])
def update_kernel(
    target: tl.tensor,
    weights: tl.tensor,
    source: tl.tensor,
    stored1: tl.tensor,
    beside1: tl.tensor,
    seed1: tl.int64,
    stored2: tl.tensor,
    beside2: tl.tensor,
    seed2: tl.int64,
    stored3: tl.tensor,
    beside3: tl.tensor,
    seed3: tl.int64,
    owed: tl.tensor,
    owed_table: tl.tensor,
    first_table: tl.tensor,
    first_seed: tl.int64,
    second_table: tl.tensor,
    second_seed: tl.int64,
    keep: tl.tensor,
    take: tl.tensor,
    rate: tl.tensor,
    decay: tl.tensor,
    sign: tl.tensor,
    keep_square: tl.tensor,
    take_square: tl.tensor,
    root_correction: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    RULE: tl.constexpr,
    KIND1: tl.constexpr,
    KIND2: tl.constexpr,
    KIND3: tl.constexpr,
    ROUNDING: tl.constexpr,
    OUTPUT: tl.constexpr,
    BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(INDEX) * BLOCKS + tl.arange(0, BLOCKS)
    index = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = load_floats(weights + index, index < count)
    slope = load_floats(source + index, index < count)
    if RULE == "sgd" or RULE == "nesterov":  # Triton has no `in`
        slope = slope * sign + values * decay
    mean = slope
    if KIND1 != "none":
        mean = _read(stored1, beside1, keep, block, index, count, KIND1) + slope * take
        _write(mean, stored1, beside1, seed1, block, index, count, KIND1)
    if RULE == "nesterov":
        change = (mean * keep + slope) * rate
    elif KIND2 == "none":
        change = mean * rate
    else:
        fresh = slope * take_square * slope
        square = _read(stored2, beside2, keep_square, block, index, count, KIND2) + fresh
        _write(square, stored2, beside2, seed2, block, index, count, KIND2)
        if KIND3 != "none":
            largest = _read(stored3, beside3, 1.0, block, index, count, KIND3)
            square = tl.maximum(largest, square, tl.PropagateNan.ALL)
            _write(square, stored3, beside3, seed3, block, index, count, KIND3)
        size = tl.sqrt_rn(square) * root_correction + eps
        change = tl.div_rn(mean, size) * rate + values * decay

    if OUTPUT == "change":
        store_floats(target + index, change, index < count)
    elif OUTPUT == "weights":
        if owed is not None:
            change += _read(owed, owed_table, 1.0, block, index, count, "nearest")
        new = values + change
        if first_table is not None:
            new = _round(new, first_table, first_seed, index, ROUNDING, False)
        if second_table is not None:
            new = _round(new, second_table, second_seed, index, ROUNDING, False)
        if owed is not None:
            _write(change - (new - values), owed, owed_table, 0, block, index, count, "nearest")
        store_floats(target + index, new, index < count)
