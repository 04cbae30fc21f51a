"""Stores a saved tensor as packed codes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.formats.quantize import Packed, take_apart
from tightfit.memory.saved import Store, Stored
from tightfit.memory.views import storage_id


@dataclass(slots=True)
class _AsCodes:
    rebuild: Callable[..., Packed]
    parts: list[Stored]

    def load(self) -> Tensor:
        return self.rebuild(*(part.load() for part in self.parts)).unpack()


def store_codes(packed: Packed, source: Tensor, beneath: Store) -> Stored:
    """Hands the tensors of `packed`, which was made from `source`, to the store beneath."""
    (codes, *rest), rebuild = take_apart(packed)
    return _AsCodes(rebuild, [beneath(part) for part in (_shared(codes, source), *rest)])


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
