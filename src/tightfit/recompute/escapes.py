"""Notices a write through `.data` or NumPy to a saved tensor, after its region has returned.

Autograd does not see such a write, so the plain backward reads the new values. A replay would give
the old ones. Only memory that has *escaped* from the region can be written, such as its output's.
That is checksummed when the region returns, and again when it is last seen.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from tightfit.core.torch_private import no_dispatch_modes, no_function_modes, version_of
from tightfit.recompute.options import CheckpointError
from tightfit.replay.fingerprint import Fingerprint, checksum_of_storage, differing
from tightfit.replay.readings import read_later


def _checksum(storage: torch.UntypedStorage) -> Fingerprint:
    return checksum_of_storage(storage) if storage.nbytes() else None


class _Follower(weakref.ref[Tensor]):
    """Holds a tensor's memory, to read it one last time when the tensor itself is freed."""

    alias: Tensor | None
    version: int
    was_changed_openly = False
    last: Fingerprint = None

    def look(self) -> Fingerprint:
        if (alias := self.alias) is not None:
            with no_function_modes():
                # Autograd sees this kind of change. The replay makes the tensor anew, as it was.
                self.was_changed_openly = version_of(alias) != self.version
                return _checksum(alias.untyped_storage())
        return self.last

    def let_go(self) -> None:
        try:
            self.last = self.look()
        finally:
            self.alias = None


class Escape:
    def __init__(
        self,
        storage: torch.UntypedStorage,
        tensor: Tensor | None,
        known: Fingerprint,
        is_an_operand: bool,
    ):
        """`tensor` owns `storage`, if it is still alive. The checksum may be `known` already.

        Autograd holds an operand itself, and so the plain backward would see it get new `.data`.
        """
        self._is_an_operand = is_an_operand
        self._storage = weakref.ref(storage)
        self._expected = _checksum(storage) if known is None else known
        self._follower: _Follower | None = None
        if tensor is not None:
            self.follow(tensor)

    def follow(self, tensor: Tensor) -> None:
        """Does nothing unless `tensor` has the escaped memory."""
        if tensor.untyped_storage() is self._storage():
            self._follower = follower = _Follower(tensor, _Follower.let_go)
            with no_dispatch_modes():
                follower.alias, follower.version = tensor.detach(), version_of(tensor)

    def check(self, region_name: str) -> None:
        follower, storage = self._follower, self._storage()
        tensor = follower() if follower is not None and self._is_an_operand else None
        with no_function_modes():
            if tensor is not None and tensor.untyped_storage() is not storage:
                raise _error(region_name)
        found = None if follower is None else follower.look()
        if storage is not None and (follower is None or follower.alias is None):
            found = _checksum(storage)
        if found is None or self._expected is None or (follower and follower.was_changed_openly):
            return
        if isinstance(found, Tensor) and isinstance(self._expected, Tensor):
            read_later([self._expected, found], functools.partial(_compare, region_name))
        elif differing([self._expected], [found]):
            raise _error(region_name)


def _compare(region_name: str, checksums: list[list[int]]) -> None:
    if checksums[0] != checksums[1]:
        raise _error(region_name)


def _error(region_name: str) -> CheckpointError:
    return CheckpointError(
        f"A tensor that {region_name} saved for the backward was changed in place, through .data, "
        "NumPy or another alias, after the region had returned. A recomputation would not see "
        "that. Make the change within the region, or change a clone."
    )
