"""How an optimiser reads and writes one weight and its state, whatever kind of tensor it is."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_paged
from tightfit.formats.kernels.reference import seed_from
from tightfit.formats.layout import working_dtype
from tightfit.formats.names import parse_format
from tightfit.formats.quantize import check_tensor, round_with_seed
from tightfit.formats.rounder import Quantizer, checked_quantizer, draw_seed
from tightfit.formats.scales import tensor_maximum
from tightfit.formats.shards import from_shard, is_dtensor
from tightfit.optim.moments import OWED, Packing, as_written
from tightfit.optim.packed_state import guarded
from tightfit.optim.spans import equal_spans, piece_size
from tightfit.optim.state import (
    EIGHT_BIT,
    StateVector,
    alignment_of,
    has_tensor_scale,
    needs_the_whole,
)

HALF_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq")


def elements_of(tensor: Any) -> Tensor:
    """The real numbers that this rank holds of a tensor."""
    local: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return torch.view_as_real(local.resolve_conj()) if local.dtype.is_complex else local


def shard_suffix(parameter: Any) -> str:
    """Ends the names of packed state, which no other rank can use or cut up differently.

    Under one name, `torch.distributed.checkpoint` would keep the state of a single rank.
    """
    if not is_dtensor(parameter):
        return ""
    mesh = parameter.device_mesh
    return f"@shard {list(mesh.get_coordinate())} of {list(mesh.shape)}"


def check_weight(parameter: Any) -> None:
    check_tensor(elements_of(parameter), "a weight")
    if is_dtensor(parameter) and any(each.is_partial() for each in parameter.placements):
        raise TypeError("a weight cannot be a Partial DTensor; redistribute it first")


def check_gradient(parameter: Any) -> None:
    """Torch checks this when a gradient is set, but not when the weight gets new `.data`."""
    gradient = parameter.grad
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise ValueError(
            f"a weight of shape {tuple(parameter.shape)} on {parameter.device} has a gradient of "
            f"shape {tuple(gradient.shape)} on {gradient.device}; set its grad to None"
        )


def _vector(tensor: Tensor, span: range) -> Tensor:
    """Elements in the order of their indices. Unless they are contiguous, `span` is whole rows."""
    if len(span) == tensor.numel():
        return tensor.reshape(len(span))
    return _rows(tensor, span).reshape(len(span))


def _rows(tensor: Tensor, span: range) -> Tensor:
    if tensor.is_contiguous():
        return tensor.view(-1)[span.start : span.stop]
    row = tensor.numel() // len(tensor)
    return tensor[span.start // row : span.stop // row]


def _seed_at(seed: int, span: range) -> Tensor:
    return torch.tensor(seed_from(seed, span.start), device="cpu")


@functools.lru_cache  # all weights ask for the same ones in a step
def _seed_of_step(name: str, step: int) -> int:
    return random.Random(f"{name} {step}").getrandbits(63)


class Weight:
    """A parameter during one step, which goes through its pieces and then calls `finish`.

    `state[name]` is a tensor shaped like the parameter or, if it is packed, a list of tensors.
    How a weight is cut changes no bit of the result.
    """

    def __init__(
        self,
        parameter: Tensor,
        state: dict[str, Any],
        group: dict[str, Any],
        packing: Packing | None = None,
        may_draw: bool = True,
    ):
        self._parameter: Any = parameter
        self.packing, self.may_draw = packing or as_written(group), may_draw
        self.elements, self.group, self.state = elements_of(parameter).detach(), group, state
        self.count, self.device = self.elements.numel(), self.elements.device
        self.dtype = working_dtype(self.elements.dtype)
        self.dtype_format = HALF_FORMATS.get(self.elements.dtype)
        self.rounding = "nearest" if group["update"] == "kahan" else group["update"]
        self._gradient: Tensor | None = None
        self._vectors: dict[str, StateVector] = {}
        self._seeds: dict[str, Tensor | None] = {}

    def gradient(self) -> Tensor:
        if self._gradient is None:
            gradient = self._parameter.grad
            if is_dtensor(gradient):
                gradient = gradient.redistribute(placements=self._parameter.placements)
            is_dense = gradient.layout is torch.strided
            self._gradient = elements_of(gradient if is_dense else gradient.to_dense()).detach()
        return self._gradient

    def spans(self) -> list[range]:
        size, format = piece_size(self.device), self.group["weight_format"]
        is_plain = type(self.elements) is Tensor or is_paged(self.elements)
        is_plain &= not self._parameter.is_conj()
        if self.count <= size or not is_plain or has_tensor_scale(format):
            return [range(self.count)]
        packed = [held[0] for held in self.state.values() if isinstance(held, list)]
        formats = format, self.packing.format, *(vars(t).get("format") for t in packed)
        if any(map(needs_the_whole, formats)):
            return [range(self.count)]
        tensors = (
            [self.elements] if self._parameter.grad is None else [self.elements, self.gradient()]
        )
        row = 1 if all(t.is_contiguous() for t in tensors) else self.count // len(self.elements)
        return equal_spans(self.count, size, math.lcm(row, *map(alignment_of, formats)))

    def pieces(self) -> Iterator[Piece]:
        return (Piece(self, span) for span in self.spans())

    def update(self, change_of: Callable[[Piece], Tensor]) -> None:
        """Adds `change_of(piece)` to each piece. That function also advances the state."""
        if has_tensor_scale(self.packing.format) and len(spans := self.spans()) > 1:
            for span in spans:
                change_of(_Survey(self, span))
        for piece in self.pieces():
            piece.add(change_of(piece))
        self.finish()

    def round_to_nearest(self) -> None:
        for piece in self.pieces():
            piece.assign(piece.rounded(piece.values, "nearest"))
        self.mark_changed()

    def vectors_to_update_in_place(self) -> tuple[Tensor, Tensor] | None:
        """The weights and the gradient, if all that an update needs is the dtype's own rounding."""
        tensors = self.elements, self.gradient()
        rounds = self.dtype_format and self.group["update"] != "nearest"
        if rounds or self.group["weight_format"] or self._parameter.is_conj():
            return None
        if any(t.dtype is torch.float64 or not t.is_contiguous() for t in tensors):
            return None
        return tensors[0].view(-1), tensors[1].view(-1)

    def _held(self, name: str) -> Any:
        """In either form, since the group's format may have changed."""
        return self.state.get(name + shard_suffix(self._parameter), self.state.get(name))

    def has(self, name: str) -> bool:
        return self._held(name) is not None

    def keep(self, name: str, held: Tensor | list[Tensor]) -> None:
        of_a_shard = name + shard_suffix(self._parameter)
        key, other = (of_a_shard, name) if isinstance(held, list) else (name, of_a_shard)
        self.state[key] = guarded(held, self.packing.format, self.count)
        if other != key:
            self.state.pop(other, None)

    def format_of(self, name: str) -> str | None:
        if name == OWED:
            return self.group["weight_format"] or self.dtype_format
        return None if name in _SQUARES and not self.packing.packs_squares else self.packing.format

    def vector(self, name: str) -> StateVector:
        """A state, which starts as zeros."""
        if name not in self._vectors:
            held = self._held(name)
            if isinstance(held, Tensor):
                held = elements_of(held).reshape(self.count)
            like = self.elements.new_empty(0, dtype=self.dtype)
            self._vectors[name] = StateVector(held, self.format_of(name), like, self.count)
        return self._vectors[name]

    def seed(self, use: str, quantizer: Quantizer, span: range) -> Tensor | None:
        """One seed is drawn for each use, and gives each piece its part of the whole's noise."""
        if not self.may_draw and quantizer.rounding == "stochastic":
            return _seed_at(self.seed_of_this_step(use), span)
        if use not in self._seeds:
            self._seeds[use] = draw_seed(quantizer)
        seed = self._seeds[use]
        return seed if seed is None or not span.start else _seed_at(int(seed), span)

    def seed_of_this_step(self, name: str) -> int:
        """It draws from no generator, so a resumed run repeats it, and replicas agree."""
        return _seed_of_step(name, self.state["step"])

    def assign(self, values: Tensor) -> None:
        self._parameter.copy_(self._like_parameter(values))

    def mark_changed(self) -> None:
        """Tells autograd, since a write to `elements` may have gone around the parameter."""
        torch.autograd.graph.increment_version(self._parameter)

    def finish(self) -> None:
        for name, vector in self._vectors.items():
            if isinstance(written := vector.written(), list):
                self.keep(name, written)
            elif written is not None:
                self.keep(name, self._like_parameter(written))
        if self.rounding == "stochastic" and is_dtensor(self._parameter):
            self._parameter.copy_(self._like_parameter(self.elements, is_random=True))
        self.mark_changed()

    def _like_parameter(self, vector: Tensor, is_random: bool = False) -> Tensor:
        local = vector.view_as(self.elements)
        local = torch.view_as_complex(local) if self._parameter.dtype.is_complex else local
        is_shard = is_dtensor(self._parameter)
        return from_shard(local, self._parameter, is_random) if is_shard else local


class Piece:
    """A span of a weight. All its numbers are flat vectors, in float32 or wider."""

    def __init__(self, weight: Weight, span: range):
        self.weight, self.span = weight, span
        self.values = _vector(weight.elements, span).to(weight.dtype)

    def slope(self) -> Tensor:
        """The gradient, before `maximize` turns it round."""
        return _vector(self.weight.gradient(), self.span).to(self.weight.dtype)

    def gradient(self) -> Tensor:
        return -self.slope() if self.weight.group.get("maximize") else self.slope()

    def read(self, name: str) -> Tensor:
        return self.weight.vector(name).read(self.span)

    def write(self, name: str, value: Tensor) -> None:
        weight, packing, format = self.weight, self.weight.packing, self.weight.format_of(name)
        rounding, seed = (weight.rounding if name == OWED else packing.rounding), None
        if format == EIGHT_BIT:
            seed = torch.tensor(weight.seed_of_this_step(name), device="cpu")
        elif format and name != OWED and packing.noise_from_step:
            seed = _seed_at(weight.seed_of_this_step(name), self.span)
        elif format:
            seed = weight.seed(name, checked_quantizer(format, rounding), self.span)
        floor = packing.floor if name in _SQUARES else 0
        weight.vector(name).write(self.span, value, rounding, seed, floor)

    def add(self, change: Tensor) -> None:
        weight = self.weight
        if weight.group["update"] == "kahan" and weight.format_of(OWED):
            change += self.read(OWED)
            new = self.rounded(self.values + change, "nearest")
            self.write(OWED, change - (new - self.values))
        else:
            new = self.rounded(self.values + change, weight.rounding)
        self.assign(new)

    def assign(self, values: Tensor) -> None:
        if len(self.span) == self.weight.count:
            self.weight.assign(values)
        else:
            rows = _rows(self.weight.elements, self.span)
            rows.copy_(values.view_as(rows))

    def rounded(self, values: Tensor, rounding: str) -> Tensor:
        """Rounds to `weight_format`, and then to a 16-bit parameter's dtype if that is coarser."""
        weight = self.weight
        format, own = weight.group["weight_format"], weight.dtype_format
        if format:
            quantizer = checked_quantizer(format, rounding)
            shaped = values.view(weight.elements.shape) if needs_the_whole(format) else values
            seed = weight.seed("format", quantizer, self.span)
            values = round_with_seed(shaped, quantizer, seed).reshape(len(self.span))
        if own and not (format and parse_format(format).precision <= parse_format(own).precision):
            if rounding == "nearest":
                return values.to(weight.elements.dtype)
            quantizer = checked_quantizer(own, rounding, "nonfinite")
            return round_with_seed(values, quantizer, weight.seed("dtype", quantizer, self.span))
        return values


class _Survey(Piece):
    """Writes nothing, and only finds the largest magnitude that each state is about to get."""

    def write(self, name: str, value: Tensor) -> None:
        vector, found = self.weight.vector(name), tensor_maximum(value)
        vector.maximum = found if vector.maximum is None else vector.maximum.maximum(found)
