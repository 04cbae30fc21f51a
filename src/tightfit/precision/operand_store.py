"""Stores what an emulated layer's operator saves: its input as codes, and its weight not at all.

The operands are already on a format's grid, so this loses nothing. An operator may save a copy of
an operand instead, as under autocast, or when it pads or needs a contiguous input. A CPU recognises
such a copy by its values. An accelerator reads its autograd history, to avoid a wait.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tightfit.core.torch_private.operators import COPYING_NODES, PADDING_NODES
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import View, is_plain
from tightfit.formats.format import ScaledFormat
from tightfit.formats.layout import dense, is_dense
from tightfit.formats.names import parse_format
from tightfit.formats.quantize import pack_without_waiting
from tightfit.formats.rounder import Quantizer, Rounder, can_pack
from tightfit.precision.points import RoundingPoint, SeededRounding
from tightfit.storage.compact import from_packed
from tightfit.storage.saved import Store, Stored
from tightfit.storage.shared_codes import shared

_LAYOUTS = torch.preserve_format, torch.contiguous_format


class Operand(NamedTuple):
    source: Tensor
    values: Tensor  # `source`, rounded
    point: RoundingPoint
    rounder: Rounder | SeededRounding
    is_input: bool


class OperandStore:
    """For one call of an operator. `RoundOperands` fills the two lists."""

    def __init__(self) -> None:
        self.arguments: list[Tensor] = []  # all that the operator gets, rounded or not
        self.rounded: list[Operand] = []

    def __call__(self, saved: Tensor, beneath: Store) -> Stored:
        if not is_plain(saved) or not saved.is_floating_point() or saved.numel() == 0:
            return beneath(saved)
        storage = saved.untyped_storage()
        for operand in self.rounded:
            if storage is operand.values.untyped_storage():
                return _as_view_of(operand, saved, None, beneath)
        if saved.dim() < 2 or saved.storage_offset() or not is_dense(saved):
            return beneath(saved)  # such as statistics
        for operand, layout in itertools.product(self.rounded, _LAYOUTS):
            if saved.numel() == operand.values.numel() and self._is_copy(saved, operand, layout):
                return _as_view_of(operand, saved, layout, beneath)
        for operand in self.rounded:
            if operand.is_input and saved.numel() > operand.values.numel():
                return _as_padded(operand, saved, beneath)
        return beneath(saved)

    def _is_copy(self, saved: Tensor, operand: Operand, layout: torch.memory_format) -> bool:
        """Whether `saved` is a view of the operand's values, copied to `layout`."""
        values, base = operand.values, base_of(saved)
        if saved.is_cpu:
            return torch.equal(_view(View.of(saved), layout, values.detach()), saved)
        if layout is torch.contiguous_format:
            is_laid_out = base.is_contiguous() and base.numel() == values.numel()
        else:
            is_laid_out = (base.shape, base.stride()) == (values.shape, values.stride())
        if not is_laid_out or base.storage_offset():
            return False
        if values.grad_fn is not None:
            return _comes_from(values, base, through=COPYING_NODES)
        # A frozen weight has no history. Its cast has autocast's dtype, and a size that no other
        # frozen operand has.
        alike = [x for x in self.arguments if not x.requires_grad and x.numel() == base.numel()]
        return (
            layout is torch.preserve_format
            and not (operand.is_input or base.requires_grad)
            and len(alike) == 1
            and base.dtype == torch.get_autocast_dtype(base.device.type) != values.dtype
        )


def _comes_from(values: Tensor, saved: Tensor, through: set[str]) -> bool:
    node, number = saved.grad_fn, saved.output_nr
    while node is not None and node.name() in through:
        node, number = node.next_functions[0]
    return node is not None and node is values.grad_fn and number == values.output_nr


def _view(view: View, layout: torch.memory_format | None, values: Tensor) -> Tensor:
    """A view of `values` or, given a `layout`, of a copy in that layout and the view's dtype."""
    if layout is not None:
        values = values.to(view.dtype, memory_format=layout, copy=True)
    return view.over(values)


@dataclass(slots=True)
class _RoundedAgain:
    """A weight is rounded again, from the same seed and scales."""

    weight: Stored
    rounder: Rounder | SeededRounding
    view: View
    layout: torch.memory_format | None

    def load(self) -> Tensor:
        return _view(self.view, self.layout, self.rounder.values(self.weight.load()))


@dataclass(slots=True)
class _Unpacked:
    codes: Stored
    view: View
    layout: torch.memory_format | None

    def load(self) -> Tensor:
        return _view(self.view, self.layout, self.codes.load())


def _as_view_of(
    operand: Operand, saved: Tensor, layout: torch.memory_format | None, beneath: Store
) -> Stored:
    source, _, point, rounder, is_input = operand
    if not is_input:
        return _RoundedAgain(beneath(source), rounder, View.of(saved), layout)
    quantizer = point.quantizer
    if not is_worth_packing(quantizer, saved.dtype):
        return beneath(saved)
    repeats = point.history is None and quantizer.rounding != "stochastic"
    how = (quantizer, point.axis) if repeats else None
    share = partial(shared, source, how)
    codes = from_packed(rounder.packed(dense(source.detach()), may_wait=False), beneath, share)
    return _Unpacked(codes, View.of(saved), layout)


def _as_padded(operand: Operand, saved: Tensor, beneath: Store) -> Stored:
    """A convolution pads with zeros or with the input's own values, which are all on the grid."""
    values, point = operand.values, operand.point
    format = parse_format(point.quantizer.format)
    if isinstance(format, ScaledFormat) or format.element.code_dtype.itemsize >= saved.itemsize:
        return beneath(saved)
    is_known = point.quantizer.overflow == "saturate" and saved.dtype == values.dtype
    if saved.is_cpu or (is_known and _comes_from(values, saved, through=PADDING_NODES)):
        packed = pack_without_waiting(saved, format.name)
        if not saved.is_cpu or torch.equal(packed.unpack(), saved.detach()):
            return from_packed(packed, beneath, partial(shared, saved, None))
    return beneath(saved)


def is_worth_packing(quantizer: Quantizer, dtype: torch.dtype) -> bool:
    code_dtype = parse_format(quantizer.format).element.code_dtype
    return code_dtype.itemsize < dtype.itemsize and can_pack(quantizer)
