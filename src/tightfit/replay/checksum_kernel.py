"""A CUDA tensor's checksum in one pass, in Triton: the sum that `fingerprint.mixed` defines."""

import triton
import triton.language as tl
from torch import Tensor

from tightfit.formats.kernels.reference import HASH_MULTIPLIERS
from tightfit.formats.kernels.triton.backend import launch

_TILE = 8192  # words
_WARPS = 8
_PLACE, _MIXER = map(tl.constexpr, HASH_MULTIPLIERS[:2])


@triton.jit(do_not_specialize=["slot", "count"])
def checksum_kernel(
    words: tl.tensor, totals: tl.tensor, slot: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    start, offsets = tl.program_id(0).to(tl.int64) * TILE, tl.arange(0, TILE)
    inside = offsets < tl.minimum(count - start, TILE).to(tl.int32)
    if start + TILE <= count:  # with no mask it reads whole vectors, whatever the count
        loaded = tl.load(words + start + offsets)
    else:
        loaded = tl.load(words + start + offsets, inside, other=0)
    places = start.to(tl.uint32) + offsets.to(tl.uint32)
    bits = loaded.to(tl.int32).to(tl.uint32) + places * tl.full([], _PLACE, tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full([], _MIXER, tl.uint32)
    mixed = tl.where(inside, bits ^ (bits >> 15), 0)
    tl.atomic_add(totals + slot, tl.sum(mixed).to(tl.int64), sem="relaxed")


def add_checksum(words: Tensor, totals: Tensor, slot: int) -> None:
    """`words` is a vector of integers that are at most 32 bits wide, and `totals` one of int64."""
    count = words.numel()
    programs = -(-count // _TILE)
    launch(checksum_kernel, programs, words, totals, slot, count, TILE=_TILE, num_warps=_WARPS)
