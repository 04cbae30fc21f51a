"""How an optimiser reads and writes one weight and its state, whatever kind of tensor it is."""

from __future__ import annotations

import functools
import math
import random
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import PLAIN_TYPES, is_paged
from tightfit.formats.format import DTYPES, HALF_FORMATS
from tightfit.formats.kernels.reference import seed_from
from tightfit.formats.layout import working_dtype
from tightfit.formats.names import cached_by_name, parse_format
from tightfit.formats.quantize import check_tensor, round_with_seed
from tightfit.formats.rounder import checked_quantizer, draw_seed
from tightfit.formats.shards import from_shard, is_dtensor
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, FLOATS, Codec
from tightfit.optim.moments import OWED, Packing, as_written
from tightfit.optim.packed_state import guarded
from tightfit.optim.spans import equal_spans, piece_size
from tightfit.optim.state import (
    SQUARES,
    StateVector,
    alignment_of,
    format_of_codes,
    has_tensor_scale,
    layout_of,
    needs_a_mask,
    needs_the_whole,
)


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
    is_usual = type(parameter) in PLAIN_TYPES and parameter.layout is torch.strided
    if is_usual and parameter.dtype in DTYPES and not parameter.is_nested:
        return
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


@functools.lru_cache  # all weights ask for the same ones in a step
def _seed_of_step(use: str, step: int, is_eight_bit: bool) -> int:
    """It draws from no generator, so a resumed run repeats it, and replicas agree."""
    if is_eight_bit:  # an element's moments share their noise
        return random.Random(step).getrandbits(32)
    return random.Random(f"{use} {step}").getrandbits(63)


@cached_by_name
def _roundings(format: str | None, dtype_format: str | None, rounding: str) -> dict[str, Codec]:
    """To `weight_format`, and then to a 16-bit parameter's dtype if that is coarser."""
    roundings = {} if format is None else {"format": Codec(format, rounding)}
    if dtype_format is None:
        return roundings
    if format is None or parse_format(format).precision > parse_format(dtype_format).precision:
        roundings["dtype"] = Codec(dtype_format, rounding, overflow="nonfinite")
    return roundings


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
        self.roundings = _roundings(group["weight_format"], self.dtype_format, self.rounding)
        self.has_kahans_sum = group["update"] == "kahan" and bool(self.roundings)
        self._gradient: Tensor | None = None
        self._vectors: dict[str, StateVector] = {}
        self._seeds: dict[str, int] = {}
        self._drawn: set[str] = set()  # the uses whose seeds came from torch's generator
        self._shard = shard_suffix(parameter)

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
        has_own_memory = type(self.elements) is Tensor or is_paged(self.elements)
        can_be_cut = has_own_memory and not self._parameter.is_conj()
        if self.count <= size or not can_be_cut or has_tensor_scale(format):
            return [range(self.count)]
        packed = [held[0] for held in self.state.values() if isinstance(held, list)]
        formats = format, self.packing.format, *(vars(t).get("format") for t in packed)
        if any(map(needs_the_whole, formats)):
            return [range(self.count)]
        tensors = [self.elements]
        if self._parameter.grad is not None:
            tensors.append(self.gradient())
        row = 1 if all(t.is_contiguous() for t in tensors) else self.count // len(self.elements)
        return equal_spans(self.count, size, math.lcm(row, *map(alignment_of, formats)))

    @property
    def is_plain(self) -> bool:
        return type(self._parameter) in PLAIN_TYPES and not self._parameter.is_complex()

    @functools.cached_property
    def is_strided(self) -> bool:
        """Whether a piece of the weight or of its gradient is a copy."""
        is_contiguous = self.elements.is_contiguous() and self.gradient().is_contiguous()
        return not is_contiguous or self._parameter.is_conj()

    def round_to_nearest(self) -> None:
        self.roundings = _roundings(self.group["weight_format"], self.dtype_format, "nearest")
        for span in self.spans():
            piece = WeightSpan(self, span)
            piece.assign(piece.round_in_place(piece.values.contiguous()))
        self.mark_changed()

    def held(self, name: str) -> Any:
        """In either form, since the group's format may have changed."""
        return self.state.get(name + self._shard, self.state.get(name))

    def state_tensors(self) -> list[Tensor]:
        tensors = []
        for held in self.state.values():
            if isinstance(held, list):
                tensors += held
            elif isinstance(held, Tensor):
                tensors.append(elements_of(held))
        return tensors

    def has(self, name: str) -> bool:
        return self.held(name) is not None

    def keep(self, name: str, held: Tensor | list[Tensor]) -> None:
        of_a_shard = name + self._shard
        key, other = name, of_a_shard
        if isinstance(held, list):
            key, other = of_a_shard, name
        self.state[key] = guarded(held, self.packing.format, self.count)
        if other != key:
            self.state.pop(other, None)

    def codec_of(self, name: str) -> Codec:
        packing = self.packing
        if name == OWED:
            return Codec(self.group["weight_format"] or self.dtype_format)
        if packing.format is None or (name in SQUARES and not packing.packs_squares):
            return FLOATS
        if packing.format == EIGHT_BIT:
            return Codec(EIGHT_BIT, "stochastic")
        floor = packing.floor if name in SQUARES else 0.0
        return Codec(packing.format, packing.rounding, floor=floor)

    def state_in_place(
        self, name: str, format: str | None, real: torch.dtype
    ) -> list[Tensor] | None:
        """A state's vectors, for a kernel to update; or None if it is held in another form.

        The kernels take raw pointers, so the wrong tensor would not fail by itself.
        """
        held = self.held(name)
        if format is None:
            if held is None:
                held = self._like_parameter(self._zeros((self.count,), real))
                self.keep(name, held)
            if isinstance(held, list) or held.is_conj():
                return None
            floats = elements_of(held)
            if floats.dtype is not real or not floats.is_contiguous():
                return None
            tensors, layout = [floats.view(-1)], [((self.count,), real)]
        else:
            layout = layout_of(format, self.count, name in SQUARES)
            if needs_a_mask(format) and not (isinstance(held, list) and len(held) == len(layout)):
                return None  # its zero bytes may be no zeros, and no kernel reads a mask
            if held is None:
                held = [self._zeros(*each) for each in layout]
                vars(held[0])["format"] = format
                self.keep(name, held)
            if not isinstance(held, list) or format_of_codes(held, format) != format:
                return None
            tensors = list(held)
        found = [
            (t.shape, t.dtype) for t in tensors if t.device == self.device and t.is_contiguous()
        ]
        if found != layout or len(tensors) != len(layout):
            raise self._mismatch(name, tensors[0])
        return tensors

    def _zeros(self, shape: tuple[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _mismatch(self, name: str, held: Tensor) -> ValueError:
        return ValueError(
            f"the state {name} does not belong to this weight of {self.count:,} elements on "
            f"{self.device}: it has {held.numel():,} on {held.device}"
        )

    def vector(self, name: str) -> StateVector:
        """A state that is staged. It starts as zeros."""
        if name not in self._vectors:
            held = self.held(name)
            if isinstance(held, list) and held[0].device != self.device:
                raise self._mismatch(name, held[0])
            if isinstance(held, Tensor):
                held = elements_of(held).reshape(self.count)
            like = self.elements.new_empty(0, dtype=self.dtype)
            codec, is_square = self.codec_of(name), name in SQUARES
            self._vectors[name] = StateVector(held, codec, like, self.count, is_square)
        return self._vectors[name]

    def draw_seed(self, use: str, codec: Codec) -> None:
        """For a state or a rounding, once in a step."""
        if codec.format is None or codec.rounding != "stochastic":
            return
        is_eight_bit = codec.format == EIGHT_BIT
        is_state = use not in self.roundings
        if is_eight_bit or not self.may_draw or (is_state and self.packing.noise_from_step):
            self._seeds[use] = _seed_of_step(use, self.state["step"], is_eight_bit)
        elif (seed := draw_seed(checked_quantizer(codec.format, codec.rounding))) is not None:
            self._seeds[use] = int(seed)
            self._drawn.add(use)

    def seed_of_all(self, use: str) -> int | None:
        """The seed that all weights have at this step, or None if each draws its own."""
        return None if use in self._drawn else self._seeds.get(use, 0)

    def seed_at(self, use: str, codec: Codec, span: range) -> int:
        """The seed that gives a piece its part of the whole's noise."""
        move = eight_bit.offset_at if codec.format == EIGHT_BIT else seed_from
        return move(self._seeds.get(use, 0), span.start)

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
        if self._parameter.dtype.is_complex:
            local = torch.view_as_complex(local)
        if is_dtensor(self._parameter):
            return from_shard(local, self._parameter, is_random)
        return local


class WeightSpan:
    """A span of a weight. Its numbers are flat vectors, which may be views of the weight's."""

    def __init__(self, weight: Weight, span: range):
        self.weight, self.span = weight, span
        self.elements = _vector(weight.elements, span)

    @functools.cached_property
    def values(self) -> Tensor:
        """The elements, in float32 or wider."""
        return self.elements.to(self.weight.dtype)

    @property
    def gradient(self) -> Tensor:
        return _vector(self.weight.gradient(), self.span)

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.weight.vector(name).read(self.span).to(dtype)

    def write(self, name: str, value: Tensor) -> None:
        seed = self.weight.seed_at(name, self.weight.codec_of(name), self.span)
        self.weight.vector(name).write(self.span, value, seed)

    def add(self, change: Tensor) -> None:
        """It may write over `change`."""
        if not self.weight.has_kahans_sum:
            self.assign(self.round_in_place(change.add_(self.values)))
            return
        change += self.read(OWED, change.dtype)
        new = self.round_in_place(self.values + change)
        self.write(OWED, change.sub_(new - self.values))
        self.assign(new)

    def assign(self, values: Tensor) -> None:
        if len(self.span) == self.weight.count:
            self.weight.assign(values)
        else:
            rows = _rows(self.weight.elements, self.span)
            rows.copy_(values.view_as(rows))

    def round_in_place(self, values: Tensor) -> Tensor:
        weight = self.weight
        for use, codec in weight.roundings.items():
            shaped = values.view(weight.elements.shape) if needs_the_whole(codec.format) else values
            quantizer = checked_quantizer(codec.format, codec.rounding, codec.overflow)
            seed = torch.tensor(weight.seed_at(use, codec, self.span), device="cpu")
            round_with_seed(shaped, quantizer, seed, in_place=True)
        return values
