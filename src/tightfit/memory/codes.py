"""Stores a tensor whose values are on a format's grid as that format's codes, with no loss."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.formats.format import parse_format
from tightfit.formats.quantize import Packed, Quantizer, pack, take_apart
from tightfit.memory.saved import Store, Stored
from tightfit.memory.views import View, storage_id


@dataclass(slots=True)
class _AsCodes:
    rebuild: Callable[..., Packed]
    parts: list[Stored]
    view: View | None

    def load(self) -> Tensor:
        values = self.rebuild(*(part.load() for part in self.parts)).unpack()
        return values if self.view is None else self.view.over(values)


def codes_are_smaller(tensor: Tensor, quantizer: Quantizer) -> bool:
    """Whether all that `quantizer` can give has a code, and one narrower than `tensor`'s type."""
    format = parse_format(quantizer.format)
    has_code_for_all = quantizer.overflow != "infinity" or format.infinity_code is not None
    return has_code_for_all and format.code_dtype.itemsize < tensor.itemsize


def store_codes(
    rounded: Tensor,
    quantizer: Quantizer,
    source: Tensor,
    beneath: Store,
    view: Tensor | None = None,
) -> Stored:
    """Stores `rounded`, which `quantizer` made from `source`, or a `view` of it."""
    (codes, *rest), rebuild = take_apart(
        pack(rounded, quantizer.format, "nearest", quantizer.overflow)
    )
    parts = [beneath(part) for part in (_shared(codes, source), *rest)]
    return _AsCodes(rebuild, parts, None if view is None else View.of(view))


_latest_codes: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
    weakref.WeakValueDictionary()
)


def _shared(codes: Tensor, source: Tensor) -> Tensor:
    """Layers that read one tensor, such as a block and its shortcut, hold one set of codes."""
    earlier = _latest_codes.get(storage_id(source))
    if earlier is not None and earlier.nbytes() == codes.nbytes and earlier.device == codes.device:
        candidate = codes.new_empty(0).set_(earlier)
        if torch.equal(candidate, codes):
            return candidate
    _latest_codes[storage_id(source)] = codes.untyped_storage()
    return codes
