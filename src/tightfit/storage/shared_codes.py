"""Lets layers that read one tensor, such as a block and its shortcut, hold one set of codes.

A CPU compares the codes. That would make the host wait for an accelerator, so there codes are
shared by their origin: the same memory, at the same version, rounded in the same way.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import version_of
from tightfit.core.views import View, is_plain, storage_id


def shared(source: Tensor, how: Hashable, codes: Tensor) -> Tensor:
    """The `codes` of `source`, or equal ones that another layer holds.

    `how` is equal for roundings that give equal codes, and None for one that does not repeat.
    """
    if codes.is_cpu:
        return _shared_by_value(codes, source)
    return _shared_by_origin(codes, source, how)


_latest_codes: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
    weakref.WeakValueDictionary()
)


def _shared_by_value(codes: Tensor, source: Tensor) -> Tensor:
    earlier = _latest_codes.get(storage_id(source))
    if earlier is not None and earlier.nbytes() == codes.nbytes and earlier.device == codes.device:
        candidate = codes.new_empty(0).set_(earlier)
        if torch.equal(candidate, codes):
            return candidate
    _latest_codes[storage_id(source)] = codes.untyped_storage()
    return codes


_CodesByOrigin = weakref.WeakValueDictionary[Hashable, torch.UntypedStorage]


class _ThisForward(threading.local):
    """`emulate` gives `codes` a dictionary for the length of each outermost forward."""

    # Keyed by the storage that was rounded. None marks a storage whose version cannot be trusted.
    codes: weakref.WeakKeyDictionary[torch.UntypedStorage, _CodesByOrigin | None] | None = None


running_forward = _ThisForward()


def note_raw_access(tensor: Tensor) -> None:
    """Stops sharing for a tensor that may now be written with no new version, as by `.data`."""
    if running_forward.codes is not None and not tensor.is_cpu and is_plain(tensor):
        running_forward.codes[tensor.untyped_storage()] = None


def _shared_by_origin(codes: Tensor, source: Tensor, how: Hashable) -> Tensor:
    if how is None or running_forward.codes is None or not is_plain(source):
        return codes
    known = running_forward.codes.setdefault(source.untyped_storage(), _CodesByOrigin())
    if known is None:
        return codes
    origin = how, View.of(source), version_of(source)
    storage = known.setdefault(origin, codes.untyped_storage())
    return codes if storage is codes.untyped_storage() else codes.new_empty(0).set_(storage)
