"""Copies the contents of many storages, and later writes them back, with few calls."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor, UntypedStorage

from tightfit.core.torch_private.modes import no_dispatch_modes
from tightfit.core.torch_private.tensors import copy_each
from tightfit.core.views import bytes_of
from tightfit.replay.raw_memory import read_bytes

# Bytes. Up to here, torch's operators take far longer than the copy. Beyond it, the copy should
# be one that budgets and meters count.
_COPIED_BY_PYTHON = 1 << 13
_CPU = torch.device("cpu")


def _copies(memories: list[Tensor]) -> list[Tensor]:
    """Copies of vectors of bytes, which takes one launch if they share a device."""
    if len(memories) > 1 and len({memory.device for memory in memories}) == 1:
        return list(torch.cat(memories).split_with_sizes([m.numel() for m in memories]))
    return [memory.clone() for memory in memories]


class Backup:
    """It writes past the version counters of the tensors that use the storages."""

    def __init__(self, storages: list[UntypedStorage]):
        self.storages = storages
        self._on_host: list[tuple[UntypedStorage, bytes]] = []
        self._aliases: list[Tensor] = []
        self._copies: list[Tensor] = []
        others = []
        for storage in storages:
            size = storage.nbytes()
            if size <= _COPIED_BY_PYTHON and storage.device == _CPU:
                self._on_host.append((storage, read_bytes(storage.data_ptr(), size)))
            else:
                others.append(storage)
        if others:
            with no_dispatch_modes():
                self._aliases = list(map(bytes_of, others))
                self._copies = _copies(self._aliases)

    def restore(self) -> None:
        for storage, contents in self._on_host:
            if storage.nbytes() >= (size := len(contents)):
                ctypes.memmove(storage.data_ptr(), contents, size)
        copy_each(self._aliases, self._copies)
