"""Notices a write through `.data` or NumPy to a saved tensor, after its region has returned.

Autograd does not see such a write, so the plain backward reads the new values. A replay would give
the old ones. Only memory that has *escaped* from the region can be written, such as its output's.
That is checksummed when the region returns, and again once nobody else holds it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.tensors import users_of
from tightfit.core.versions import Versioned
from tightfit.core.views import bytes_of
from tightfit.recompute.options import CheckpointError
from tightfit.replay.fingerprint import Fingerprint, checksum_of_storage, differing
from tightfit.replay.readings import read_later
from tightfit.storage.saved import Store, Stored


def _checksum(storage: torch.UntypedStorage) -> Fingerprint:
    return checksum_of_storage(storage) if storage.nbytes() else None


class _Memory:
    """Holds escaped memory for as long as anyone can write to it, to read it one last time."""

    def __init__(self, alias: Tensor):
        self.alias: Versioned | None = Versioned(alias)
        self.stored_inputs = 0  # its aliases that later regions hold, which nobody writes to
        self.was_changed_openly = False
        self.has_lost_its_owner = False  # which was given new `.data`, and has died since
        self._last: Fingerprint = None

    def look(self) -> Fingerprint:
        if (alias := self.alias) is None:
            return self._last
        with no_function_modes():
            # Autograd sees this kind of change. The replay makes the tensor anew, as it was.
            self.was_changed_openly = alias.has_changed()
            return _checksum(alias.tensor.untyped_storage())

    def let_go_if_unused(self, dying_tensors: int = 0) -> None:
        if (alias := self.alias) is None:
            return
        with no_function_modes():
            aliases = users_of(alias.tensor.untyped_storage()) - 1  # besides this one
        self.has_lost_its_owner |= aliases < dying_tensors
        if aliases > self.stored_inputs + dying_tensors:
            _without_an_owner[id(self)] = self
            return
        try:
            self._last = self.look()
        finally:
            self.alias = None
            _without_an_owner.pop(id(self), None)


# Nothing tells when the last alias of a tensor is freed, so each region looks at these.
_without_an_owner = weakref.WeakValueDictionary[int, _Memory]()
_by_owner = weakref.WeakValueDictionary[int, _Memory]()  # by the id of the tensor


def let_go_of_unused_memory() -> None:
    if _without_an_owner:
        for reference in _without_an_owner.valuerefs():
            if (memory := reference()) is not None:
                memory.let_go_if_unused()


def store_input(tensor: Tensor, store: Store) -> Stored:
    """`store(tensor)`. A budget can free the memory only if no escape holds it for that alias."""
    memory = _by_owner.get(id(tensor))
    if memory is None or (alias := memory.alias) is None:
        return store(tensor)
    with no_function_modes():
        storage = alias.tensor.untyped_storage()
    before = users_of(storage)
    stored = store(tensor)
    memory.stored_inputs += users_of(storage) - before
    return stored


class _Owner(weakref.ref[Tensor]):
    memory: _Memory

    def on_death(self) -> None:
        self.memory.let_go_if_unused(dying_tensors=1)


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
        self._owner: _Owner | None = None
        if tensor is None or not self.follow(tensor):
            with no_dispatch_modes():
                self._memory = _Memory(bytes_of(storage))
            self._memory.let_go_if_unused()

    def follow(self, tensor: Tensor) -> bool:
        """Does nothing, and returns False, unless `tensor` has the escaped memory."""
        if tensor.untyped_storage() is not self._storage():
            return False
        with no_dispatch_modes():
            self._memory = _by_owner[id(tensor)] = _Memory(tensor.detach())
        owner = _Owner(tensor, _Owner.on_death)
        owner.memory, self._owner = self._memory, owner
        return True

    def check(self, error: Callable[[], CheckpointError]) -> None:
        memory, storage = self._memory, self._storage()
        tensor = self._owner() if self._owner is not None and self._is_an_operand else None
        with no_function_modes():
            has_new_data = tensor is not None and tensor.untyped_storage() is not storage
        if has_new_data or (self._is_an_operand and memory.has_lost_its_owner):
            raise error()
        if _without_an_owner.get(id(memory)):
            memory.let_go_if_unused()
        found = memory.look()
        if found is None or self._expected is None or memory.was_changed_openly:
            return
        if isinstance(found, Tensor) and isinstance(self._expected, Tensor):
            read_later([self._expected, found], functools.partial(_compare, error))
        elif differing([self._expected], [found]):
            raise error()


def _compare(error: Callable[[], CheckpointError], checksums: list[list[int]]) -> None:
    if checksums[0] != checksums[1]:
        raise error()


def written_after_the_region(region_name: str) -> CheckpointError:
    return CheckpointError(
        f"A tensor that {region_name} saved for the backward was changed in place, through .data, "
        "NumPy or another alias, after the region had returned. A recomputation would not see "
        "that. Make the change within the region, or change a clone."
    )
