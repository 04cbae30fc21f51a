"""`state_format="8bit"`: keeps a weight's moments as bytes, and picks the kernel that steps it."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats.kernels.fallback import TritonOrReference
from tightfit.optim.kernels import cpu, reference
from tightfit.optim.kernels.reference import BLOCK, Coefficients, Moment
from tightfit.optim.state import EIGHT_BIT
from tightfit.optim.weights import Weight

_cuda_kernels = TritonOrReference(reference, "tightfit.optim.kernels.triton")


class Update(NamedTuple):
    """One step of one weight, as the kernels take it."""

    rule: str
    names: Sequence[str]  # of the moments; the first is the one with a sign
    coefficients: Coefficients


def kernels_for(*tensors: Tensor) -> Any:
    if any(map(dispatcher_has_work, tensors)):
        return reference
    return cpu if tensors[0].is_cpu else _cuda_kernels if tensors[0].is_cuda else reference


def step(weight: Weight, update: Update) -> None:
    if not weight.count:
        return
    rule, names, coefficients = update
    moments = [_moment(weight, name, number) for number, name in enumerate(names)]
    offset = _noise_offset(weight.state["step"])
    if (vectors := weight.vectors_to_update_in_place()) is not None:
        values, gradient = vectors
        kernels_for(*vectors).update(values, values, gradient, moments, rule, coefficients, offset)
        weight.mark_changed()
        return
    for piece in weight.pieces():
        values, gradient = piece.values.float().contiguous(), piece.slope().float().contiguous()
        change, parts = torch.empty_like(values), [moment.part(piece.span) for moment in moments]
        kernels, own = kernels_for(values, gradient), reference.offset_at(offset, piece.span.start)
        kernels.update(change, values, gradient, parts, rule, coefficients, own)
        piece.add(change.to(piece.values.dtype))
    weight.finish()


@functools.lru_cache  # all weights ask for the same one in a step
def _noise_offset(step: int) -> int:
    """The noise depends on the step alone, so a resumed run repeats it, and replicas agree."""
    return random.Random(step).getrandbits(32)


def _moment(weight: Weight, name: str, number: int) -> Moment:
    """Makes the moment if it is new, or was in another format until now."""
    old, count, device = weight.vector(name), weight.count, weight.device
    dtype, blocks = torch.uint8 if number else torch.int8, -(-count // BLOCK)
    if old.held_format == EIGHT_BIT:
        # The kernels take raw pointers, so the wrong tensor would not fail by itself.
        found = [(t.shape, t.dtype, t.device, t.is_contiguous()) for t in old.held]
        if found != [((count,), dtype, device, True), ((blocks,), torch.float32, device, True)]:
            raise ValueError(
                f"the 8-bit {name} does not belong to this weight of {count:,} elements on "
                f"{device}: it has {len(old.held[0]):,} on {old.held[0].device}"
            )
        return Moment(old.held[0], old.held[1])
    codes = torch.zeros(count, dtype=dtype, device=device)
    moment = Moment(codes, codes.new_zeros(blocks, dtype=torch.float32))
    for span in weight.spans() if old.held is not None else ():
        noise = reference.noise_of(span, _noise_offset(0), device)  # no step has this noise
        reference.pack(moment.part(span), old.read(span).float(), noise)
    vars(codes)["format"] = EIGHT_BIT
    weight.keep(name, [codes, moment.maxima])
    return moment
