"""Predicts an optimiser's state and scratch before its first update, from samples."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.nested import leaves, tensors_in
from tightfit.core.torch_private.tensors import shard_of
from tightfit.formats.shards import is_dtensor
from tightfit.optim.optimizers import SGD, AdamW
from tightfit.optim.pieces import can_be_cut
from tightfit.optim.piecewise import elements_at_a_time
from tightfit.optim.samples import SampleWeights, is_elementwise
from tightfit.optim.spans import piece_size
from tightfit.optim.state import needs_a_mask
from tightfit.optim.weights import Weight
from tightfit.replay.trial import Trial
from tightfit.storage.gauge import allocated
from tightfit.storage.live_timeline import peak_of
from tightfit.storage.paging.tensor import SMALL, page_of
from tightfit.storage.timeline import bytes_on

# Of paged pieces. One batch is coming, one is being updated, and on a card one is leaving.
_BATCHES_ON_A_CPU, _BATCHES_ON_A_CARD = 2, 3
_WHOLE_BLOCKS = 4096  # elements, in any format
_SAMPLE_ROW = 64  # elements
_PLAIN_DATA = int, float, str, type(None), torch.dtype, torch.device


def local_part(weight: Tensor) -> Tensor:
    """What this rank holds of it."""
    return shard_of(weight) if is_dtensor(weight) else weight


def resident_state(optimizer: Optimizer) -> list[Tensor]:
    """The tensors of its state that are not paged out just now."""
    state = tensors_in(list(optimizer.state.values()))
    return [tensor for tensor in state if (page := page_of(tensor)) is None or page.takes_room]


class Needs(NamedTuple):
    """Bytes on one device."""

    state: int = 0
    state_that_stays: int = 0  # if the rest is paged
    plain_scratch: int = 0
    scratch: int = 0  # of an update in pieces, for the optimisers that allow one
    scratch_with_offload: int = 0
    is_in_pieces: bool = False
    is_predicted: bool = True  # or else it is just the state that exists by now

    def __or__(self, other: Needs) -> Needs:
        """Both states are held at once, and the updates come one after the other."""
        return Needs(
            state=self.state + other.state,
            state_that_stays=self.state_that_stays + other.state_that_stays,
            plain_scratch=max(self.plain_scratch, other.plain_scratch),
            scratch=max(self.scratch, other.scratch),
            scratch_with_offload=max(self.scratch_with_offload, other.scratch_with_offload),
            is_in_pieces=self.is_in_pieces or other.is_in_pieces,
            is_predicted=self.is_predicted and other.is_predicted,
        )


def needs_of(optimizer: Optimizer, device: torch.device) -> Needs:
    existing = bytes_on(device, tensors_in(list(optimizer.state.values())))
    unknown = Needs(existing, is_predicted=False)
    is_known = is_elementwise(optimizer) or type(optimizer) in (SGD, AdamW)
    if not (is_known or _holds_only_options(optimizer)):
        return unknown
    needs = Needs()
    with Trial():  # which puts the generators back
        for group in optimizer.param_groups:
            alike: dict[torch.dtype, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                has_state = weight.requires_grad or optimizer.state.get(weight)
                if has_state and weight.device == device and local_part(weight).numel():
                    alike[weight.dtype].append(local_part(weight))
            for weights in alike.values():
                if is_known:
                    needs |= _scaled_up(optimizer, group, weights)
                    continue
                try:
                    needs |= _by_shape(optimizer, group, weights)
                except torch.OutOfMemoryError:
                    raise
                except Exception:  # it needs a closure, sparse gradients, or the like
                    return unknown
    if not is_known and existing > needs.state:
        return needs._replace(state=existing)
    return needs


def _holds_only_options(optimizer: Optimizer) -> bool:
    """Otherwise a twin's step might reach the real weights, as through an inner optimiser."""
    own = vars(optimizer).keys() - vars(Optimizer([nn.Parameter()], {})).keys() - {"step"}
    return all(isinstance(x, _PLAIN_DATA) for x in leaves([vars(optimizer)[name] for name in own]))


def _measure(
    optimizer: Optimizer,
    group: dict[str, Any],
    weight: Tensor,
    shapes: Sequence[Sequence[int]],
    is_transposed: bool = False,
    gradient: float = 1.0,
) -> tuple[list[Tensor], int]:
    """The first sample's state, and the scratch of an update of them all."""
    sample = SampleWeights(optimizer, group, weight, shapes, is_transposed, gradient)
    sample.step()
    return tensors_in(sample.state), peak_of(sample.step, weight.device)


def _scratch_for_the_rest(
    optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor], shape: Sequence[int]
) -> int:
    """What the weights besides the largest add, if all are updated at once, as by `foreach`."""
    two, three = (_measure(optimizer, group, weights[0], [shape] * n)[1] for n in (2, 3))
    counts = [weight.numel() for weight in weights]
    bytes_for_each = round(max(three - two, 0) / torch.Size(shape).numel())
    return bytes_for_each * (sum(counts) - max(counts))


def _may_be_staged_later(group: dict[str, Any]) -> bool:
    """Some states are staged only in a first step, or after a NaN."""
    owed = group["weight_format"] if group["update"] == "kahan" else None
    return needs_a_mask(group["state_format"]) or needs_a_mask(owed)


def _scaled_up(optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> Needs:
    """For an optimiser whose needs grow in step with the number of elements."""
    device, largest = weights[0].device, max(weight.numel() for weight in weights)
    is_torchs, is_sharded = is_elementwise(optimizer), any(map(is_dtensor, group["params"]))
    size = paged_size = piece_size(device)
    if is_torchs:
        size = elements_at_a_time(optimizer, device, is_paged=False)
        paged_size = elements_at_a_time(optimizer, device, is_paged=True)
    # The samples take room too.
    count = min(largest + -largest % _WHOLE_BLOCKS, paged_size - paged_size % _WHOLE_BLOCKS)
    # The fused kernels update only contiguous weights in place.
    is_strided = not (is_torchs or all(weight.is_contiguous() for weight in weights))
    sample = optimizer, group, weights[0], [(count // _SAMPLE_ROW, _SAMPLE_ROW)], is_strided
    state, scratch = _measure(*sample)
    if not is_torchs and _may_be_staged_later(group):
        scratch = max(scratch, _measure(*sample, gradient=math.nan)[1])
    state = [tensor for tensor in state if tensor.device == device]
    wide = [tensor for tensor in state if tensor.numel() > 1]
    scalars = bytes_on(device, [tensor for tensor in state if tensor.numel() == 1])

    def wide_bytes(elements: int) -> int:
        total = 0
        for tensor in wide:
            held = elements
            if tensor.numel() < count:  # codes narrower than a byte are packed eight at a time
                held += -elements % 8
            total += allocated(-(-held * tensor.numel() // count) * tensor.itemsize, device)
        return total

    def state_of(chosen: Iterable[Tensor]) -> int:
        return scalars * len(weights) + sum(wide_bytes(weight.numel()) for weight in chosen)

    if is_torchs:
        whole = [weight.numel() for weight in weights if is_sharded or not can_be_cut(weight)]
        at_a_time = max([min(size, sum(weight.numel() for weight in weights)), *whole])
        plain = scratch * largest // count
        plain += _scratch_for_the_rest(optimizer, group, weights, (count,))
    else:
        # Without a gradient, a weight's spans depend on its own layout alone.
        at_a_time = max(len(Weight(w.detach(), {}, group).spans()[0]) for w in weights)
        plain = scratch * at_a_time // count
    # Half as much again: a piece's last result is still held while the next piece starts.
    in_pieces = 3 * scratch * at_a_time // (2 * count)
    if scratch > 0:
        in_pieces += wide_bytes(at_a_time)
    staying = [weight for weight in weights if weight.nbytes <= SMALL or weight.is_complex()]
    if is_torchs:
        piece = max([min(paged_size, at_a_time), *whole])
        on_the_device = piece * (_BATCHES_ON_A_CPU if device.type == "cpu" else _BATCHES_ON_A_CARD)
    else:
        piece, on_the_device = at_a_time, largest
    with_offload = in_pieces * piece // at_a_time + wide_bytes(on_the_device)
    with_offload += 2 * weights[0].itemsize * on_the_device  # the weight's and the gradient's
    return Needs(
        state=state_of(weights),
        state_that_stays=state_of(staying),
        plain_scratch=plain,
        scratch=in_pieces,
        scratch_with_offload=with_offload,
        is_in_pieces=True,
    )


def _by_shape(optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> Needs:
    """For any other optimiser, which is tried on one weight of each shape."""
    device = weights[0].device
    sizes: dict[torch.Size, int] = {}
    staying: dict[torch.Size, int] = {}
    scratch = with_one_weight = 0
    for shape in {weight.shape for weight in weights}:
        state, peak = _measure(optimizer, group, weights[0], [shape])
        sizes[shape], scratch = bytes_on(device, state), max(scratch, peak)
        staying[shape] = bytes_on(device, (tensor for tensor in state if tensor.nbytes <= SMALL))
        weight_and_gradient = 2 * weights[0].itemsize * shape.numel()
        with_one_weight = max(with_one_weight, weight_and_gradient + sizes[shape] + peak)
        del state
    small = [shape for shape in sizes if shape.numel() <= piece_size(device)]
    shape = max(small, key=torch.Size.numel) if small else min(sizes, key=torch.Size.numel)
    rest = _scratch_for_the_rest(optimizer, group, weights, shape)
    return Needs(
        state=sum(sizes[weight.shape] for weight in weights),
        state_that_stays=sum(staying[weight.shape] for weight in weights),
        plain_scratch=scratch + rest,
        scratch=3 * scratch // 2 + rest,
        scratch_with_offload=with_one_weight,
    )
