"""Updates one weight with one kernel, whatever the optimiser's settings.

The kernel reads and writes a state in place if it knows the state's format, and rounds the weights
if it knows theirs. Everything else is *staged*: the kernel gets a piece of it as plain floats, and
the formats' own kernels unpack and pack that piece. Both ways give the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats.kernels.fallback import TritonOrReference
from tightfit.formats.names import cached_by_name, parse_format
from tightfit.formats.scales import tensor_maximum
from tightfit.optim.kernels import cpu, reference
from tightfit.optim.kernels.lane_states import NOTES_BYTES
from tightfit.optim.kernels.lane_update import LONGEST_GROUP
from tightfit.optim.kernels.variant import EIGHT_BIT, FLOATS, Codec, Coefficients, Rule, Variant
from tightfit.optim.moments import OWED
from tightfit.optim.repeated import RepeatedStep
from tightfit.optim.state import add_mask_if_needed, has_tensor_scale, needs_a_mask, part_of
from tightfit.optim.weights import Weight, WeightSpan

_cuda_kernels = TritonOrReference(reference, "tightfit.optim.kernels.triton")


class Update(NamedTuple):
    """One step of one weight, as the kernels take it."""

    rule: Rule
    moments: Sequence[str]  # their names; only the first has a sign
    coefficients: Coefficients


def kernels_for(*tensors: Tensor) -> Any:
    first = tensors[0]
    if any(map(dispatcher_has_work, tensors)):
        return reference
    if first.is_cpu:
        return cpu
    # Triton would take the coefficients as float32.
    return _cuda_kernels if first.is_cuda and first.dtype is not torch.float64 else reference


@cached_by_name
def _can_round(format: str, is_numba: bool) -> bool:
    return cpu.can_round(format) if is_numba else reference.can_round(format)


@cached_by_name
def _can_store(format: str, is_numba: bool, has_whole_groups: bool) -> bool:
    if is_numba:
        return cpu.can_store(format) and (has_whole_groups or not cpu.needs_whole_groups(format))
    element = parse_format(format).element  # the others write neither halves of bytes nor masks
    return reference.can_round(format) and element.bits >= 8 and element.nan_code is not None


class FusedStep:
    def __init__(self, weight: Weight, update: Update):
        self._weight, self._update = weight, update
        self._kernels = kernels_for(weight.elements, weight.gradient(), *weight.state_tensors())
        self._codecs = {name: weight.codec_of(name) for name in update.moments}
        has_eight_bits = bool(update.moments) and weight.packing.format == EIGHT_BIT
        self._real = torch.float32 if has_eight_bits else weight.dtype
        # In this order, so that the generator's draws do not depend on what is staged.
        for use, codec in (self._codecs | weight.roundings).items():
            weight.draw_seed(use, codec)

        self._scaled = [name for name, c in self._codecs.items() if has_tensor_scale(c.format)]
        self._in_place: dict[str, list[Tensor]] = {}  # the states that are not staged
        self._masks: dict[str, np.ndarray] = {}
        for name, codec in self._codecs.items():
            self._try_in_place(name, codec)
        self._rounds_weights = self._real is weight.dtype and all(
            map(self._knows_rounding, weight.roundings.values())
        )
        if self._rounds_weights and weight.has_kahans_sum:
            self._rounds_weights = self._try_in_place(OWED, weight.codec_of(OWED))

    def _knows_rounding(self, codec: Codec) -> bool:
        assert codec.format is not None
        if self._real is torch.float64:
            return False
        return _can_round(codec.format, self._kernels is cpu)

    def _knows_storage(self, codec: Codec) -> bool:
        if codec.format is None or codec.format == EIGHT_BIT:
            return True
        if self._real is torch.float64:
            return False
        has_whole_groups = self._weight.count % LONGEST_GROUP == 0
        return _can_store(codec.format, self._kernels is cpu, has_whole_groups)

    def _try_in_place(self, name: str, codec: Codec) -> bool:
        if not self._knows_storage(codec):
            return False
        tensors = self._weight.state_in_place(name, codec.format, self._real)
        if tensors is None:
            return False
        if needs_a_mask(codec.format):
            self._masks[name] = np.zeros(-(-self._weight.count // 8), np.uint8)
            tensors.append(torch.from_numpy(self._masks[name]))
        if has_tensor_scale(codec.format):
            tensors.append(torch.from_numpy(np.zeros(NOTES_BYTES, np.uint8)))
        self._in_place[name] = tensors
        return True

    def _is_whole(self) -> bool:
        """Whether nothing is staged or copied."""
        is_in_place = self._rounds_weights and self._codecs.keys() <= self._in_place.keys()
        return is_in_place and not self._weight.is_strided

    def repeated(self) -> RepeatedStep | None:
        """For other weights like this one, if the CPU's kernels do all of it in place."""
        weight, codecs = self._weight, self._codecs
        if self._kernels is not cpu or not self._is_whole() or not weight.is_plain:
            return None
        variants = [self._variant(codecs, "weights", rounds=True)]
        if self._scaled:  # these moments come first, so the survey can take the same addresses
            scaled = {name: codecs[name] for name in self._scaled}
            variants.insert(0, self._variant(scaled, "nothing", rounds=False))
        owed, dtypes = variants[-1].owed, [weight.elements.dtype] * 3
        states = codecs if owed is None else {**codecs, OWED: owed}
        return RepeatedStep(
            cpu.Kernel(variants, self._update.coefficients, *dtypes),
            formats={name: codec.format for name, codec in states.items()},
            real=self._real,
            seeds=[weight.seed_of_all(use) for use in codecs | weight.roundings],
            step=weight.state.get("step"),
        )

    def run(self) -> None:
        weight = self._weight
        spans = [range(weight.count)] if self._is_whole() else weight.spans()
        if any(name in self._in_place or len(spans) > 1 for name in self._scaled):
            for span in spans:
                self._survey(WeightSpan(weight, span))
        for span in spans:
            self._advance(WeightSpan(weight, span))
        for name, mask in self._masks.items():
            add_mask_if_needed(weight.held(name), mask)
        weight.finish()

    def _survey(self, piece: WeightSpan) -> None:
        """Finds the largest magnitude that each moment with a tensor scale is about to get."""
        values = (piece.elements if self._rounds_weights else piece.values).contiguous()
        for name, staged in self._launch(piece, self._scaled, "nothing", values, values).items():
            self._weight.vector(name).raise_maximum(tensor_maximum(staged))

    def _advance(self, piece: WeightSpan) -> None:
        weight, names = self._weight, self._update.moments
        if self._rounds_weights:
            elements = piece.elements.contiguous()
            staged = self._launch(piece, names, "weights", elements, elements, rounds=True)
            if weight.is_strided:
                piece.assign(elements)
        elif self._real is weight.dtype and not weight.has_kahans_sum:
            values = piece.values.contiguous()
            staged = self._launch(piece, names, "weights", values, values)
            piece.assign(piece.round_in_place(values))
        else:
            values = piece.values.to(self._real).contiguous()
            change = torch.empty_like(values)
            staged = self._launch(piece, names, "change", change, values)
            piece.add(change.to(weight.dtype))
        for name, values in staged.items():
            piece.write(name, values)

    def _launch(
        self,
        piece: WeightSpan,
        names: Sequence[str],
        output: Any,
        target: Tensor,
        weights: Tensor,
        rounds: bool = False,
    ) -> dict[str, Tensor]:
        """Returns the new values of the moments that are staged."""
        weight, span = self._weight, piece.span
        staged = {
            name: piece.read(name, self._real) for name in names if name not in self._in_place
        }
        codecs = {name: FLOATS if name in staged else self._codecs[name] for name in names}
        roundings = weight.roundings if rounds else {}
        variant = self._variant(codecs, output, rounds)
        stored = codecs if variant.owed is None else {**codecs, OWED: variant.owed}
        seeds = [weight.seed_at(use, codec, span) for use, codec in (codecs | roundings).items()]
        states = [
            [staged[name]] if name in staged else self._part(name, codec, span)
            for name, codec in stored.items()
        ]
        gradient = piece.gradient.contiguous()
        if gradient.dtype is not weights.dtype:
            gradient = gradient.to(self._real)
        if span:
            coefficients = self._update.coefficients
            self._kernels.update(variant, coefficients, target, weights, gradient, states, seeds)
        return staged

    def _variant(self, moments: dict[str, Codec], output: Any, rounds: bool) -> Variant:
        weight = self._weight
        return Variant(
            rule=self._update.rule,
            moments=tuple(moments.values()),
            output=output,
            roundings=tuple(weight.roundings.values()) if rounds else (),
            owed=weight.codec_of(OWED) if rounds and weight.has_kahans_sum else None,
        )

    def _part(self, name: str, codec: Codec, span: range) -> list[Tensor]:
        tensors = self._in_place[name]
        if len(span) == self._weight.count:
            return tensors
        if has_tensor_scale(codec.format):
            return [*part_of(tensors[:-1], codec.format, span), tensors[-1]]
        return part_of(tensors, codec.format, span)
