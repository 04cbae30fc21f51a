"""The update with 8-bit state in Triton. It gives the bits of `reference.py`.

The tests run it in Triton's interpreter and compile it for sm_90. It has not run on a GPU.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tightfit.formats.kernels.triton import backend
from tightfit.formats.kernels.triton.common import load_floats, store_floats
from tightfit.optim.kernels import reference
from tightfit.optim.kernels.reference import Coefficients, Moment

_BLOCKS = 16  # for each program

# A kernel may read only globals that are marked as constants.
_BLOCK, _STRIDE = tl.constexpr(reference.BLOCK), tl.constexpr(reference.STRIDE)
_LEAST_BITS, _NOISE_BITS = map(tl.constexpr, (reference.LEAST_MAXIMUM_BITS, reference.NOISE_BITS))
_NOISE_UNIT = tl.constexpr(2.0**-reference.NOISE_BITS)
_FIRST_SHIFT, _FIRST_KNEE, _FIRST_TOP = map(tl.constexpr, reference.FIRST)
_SECOND_SHIFT, _SECOND_KNEE, _SECOND_TOP = map(tl.constexpr, reference.SECOND)


def update(
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    moments: Sequence[Moment],
    rule: str,
    coefficients: Coefficients,
    offset: int,
) -> None:
    count, state = len(weights), [part for moment in moments for part in moment]
    backend.launch(
        update_kernel,
        -(-count // (_BLOCKS * reference.BLOCK)),
        *map(backend.memory_of, (target, weights, gradient)),
        *state,
        *[None] * (6 - len(state)),
        backend.seed_halves(offset)[0],
        *map(float, coefficients),
        count,
        RULE=rule,
        IN_PLACE=target is weights,
        BLOCKS=_BLOCKS,
        INDEX=backend.index_type(count),
    )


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


@triton.jit(do_not_specialize=["offset"])
def update_kernel(
    target: tl.tensor,
    weights: tl.tensor,
    source: tl.tensor,
    codes1: tl.tensor,
    maxima1: tl.tensor,
    codes2: tl.tensor,
    maxima2: tl.tensor,
    codes3: tl.tensor,
    maxima3: tl.tensor,
    offset: tl.tensor,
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
    IN_PLACE: tl.constexpr,
    BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(INDEX) * BLOCKS + tl.arange(0, BLOCKS)
    index = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    phase = index.to(tl.uint32) * _STRIDE + offset.to(tl.uint32)
    noise = (phase >> (32 - _NOISE_BITS)).to(tl.float32) * _NOISE_UNIT
    values = load_floats(weights + index, index < count)
    gradient = load_floats(source + index, index < count)
    if RULE == "sgd" or RULE == "nesterov":  # Triton has no `in`
        gradient = gradient * sign + values * decay
    mean = _unpack(codes1, maxima1, keep, block, index, count) + gradient * take
    _pack(mean, codes1, maxima1, noise, block, index, count)
    if RULE == "sgd":
        change = mean * rate
    elif RULE == "nesterov":
        change = (mean * keep + gradient) * rate
    else:
        fresh = gradient * take_square * gradient
        square = _unpack(codes2, maxima2, keep_square, block, index, count) + fresh
        _pack(square, codes2, maxima2, noise, block, index, count)
        if RULE == "amsgrad":
            largest = _unpack(codes3, maxima3, 1.0, block, index, count)
            square = tl.maximum(largest, square, tl.PropagateNan.ALL)
            _pack(square, codes3, maxima3, noise, block, index, count)
        size = tl.sqrt_rn(square) * root_correction + eps
        change = tl.div_rn(mean, size) * rate + values * decay
    store_floats(target + index, change + values if IN_PLACE else change, index < count)
