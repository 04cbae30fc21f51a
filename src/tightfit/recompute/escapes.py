"""Notices a write through `.data` or NumPy to a saved tensor, after its region has returned.

Autograd does not see such a write, so the plain backward reads the new values. A replay would give
the old ones. Only memory that has *escaped* from the region can be written, such as its output's.
That is checksummed when the region returns, and again once nobody else holds it.

A plan's tape has no such bounds, so it watches each tensor that it drops from when that is saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.tensors import users_of
from tightfit.core.versions import Versioned
from tightfit.core.views import bytes_of
from tightfit.recompute.options import CheckpointError
from tightfit.replay.fingerprint import Fingerprint, checksum_of_storage
from tightfit.replay.readings import DISCARD_GRADIENTS, read_later
from tightfit.storage.saved import Store, Stored


def checksum_unless_freed(storage: torch.UntypedStorage) -> Fingerprint:
    return checksum_of_storage(storage) if storage.nbytes() else None


def expect_equal(expected: Fingerprint, found: Fingerprint, message: Callable[[], str]) -> None:
    """On an accelerator, the error comes when the backward has ended."""
    if expected is None or found is None:
        return
    if isinstance(expected, int) or isinstance(found, int):
        if found != expected:
            raise CheckpointError(message())
        return

    def compare_late(checksums: list[list[int]]) -> None:
        if checksums[0] != checksums[1]:
            raise CheckpointError(f"{message()} {DISCARD_GRADIENTS}")

    read_later([expected, found], compare_late)


class _Memory:
    """Holds escaped memory for as long as anyone can write to it, to read it one last time."""

    def __init__(self, alias: Tensor):
        self.alias: Versioned | None = Versioned(alias)
        self.stored_inputs = 0  # its aliases that later regions hold, which nobody writes to
        self.was_changed_openly = False
        self.has_lost_its_owner = False  # which was given new `.data`, and has died since
        self._is_orphaned = False  # its owner has died, and other aliases have not
        self._last: Fingerprint = None

    def look(self) -> Fingerprint:
        if (alias := self.alias) is None:
            return self._last
        with no_function_modes():
            # Autograd sees this kind of change. The replay makes the tensor anew, as it was.
            self.was_changed_openly = alias.has_changed()
            return checksum_unless_freed(alias.tensor.untyped_storage())

    def watches(self, storage: torch.UntypedStorage) -> bool:
        alias = self.alias
        if alias is None or alias.has_changed():
            return False
        return alias.tensor.untyped_storage() is storage

    def let_go_if_orphaned(self) -> None:
        if self._is_orphaned:
            self.let_go_if_unused()

    def let_go_if_unused(self, dying_tensors: int = 0) -> None:
        if (alias := self.alias) is None:
            return
        with no_function_modes():
            aliases = users_of(alias.tensor.untyped_storage()) - 1  # besides this one
        self.has_lost_its_owner |= aliases < dying_tensors
        if aliases > self.stored_inputs + dying_tensors:
            _without_an_owner[id(self)], self._is_orphaned = self, True
            return
        try:
            self._last = self.look()
        finally:
            self.alias = None
            if self._is_orphaned:
                del _without_an_owner[id(self)]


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
        expected: Fingerprint,
        is_an_operand: bool,
    ):
        """`tensor` owns `storage`, if it is still alive. With nothing `expected`, it only watches.

        Autograd holds an operand itself, and so the plain backward would see it get new `.data`.
        """
        self.is_an_operand = is_an_operand
        self._storage, self._expected = weakref.ref(storage), expected
        self._owner: _Owner | None = None
        if tensor is None or not self.follow(tensor):
            with no_dispatch_modes():
                self._memory = _Memory(bytes_of(storage))
            self._memory.let_go_if_unused()

    def follow(self, tensor: Tensor) -> bool:
        """Does nothing, and returns False, unless `tensor` has the escaped memory."""
        if (storage := tensor.untyped_storage()) is not self._storage():
            return False
        memory = _by_owner.get(id(tensor))  # two aliases would each wait for the other to go
        if memory is None or not memory.watches(storage):
            with no_dispatch_modes():
                memory = _by_owner[id(tensor)] = _Memory(tensor.detach())
        owner = _Owner(tensor, _Owner.on_death)
        owner.memory = self._memory = memory
        self._owner = owner
        return True

    def check(self, message: Callable[[], str]) -> Fingerprint:
        """Returns the checksum of the bytes that the plain backward would read, if it is known."""
        memory, storage = self._memory, self._storage()
        if self.is_an_operand and self._owner is not None:
            if (tensor := self._owner()) is None:
                has_new_data = memory.has_lost_its_owner
            else:
                with no_function_modes():
                    has_new_data = tensor.untyped_storage() is not storage
            if has_new_data:
                raise CheckpointError(message())
        memory.let_go_if_orphaned()
        found = memory.look()
        if memory.was_changed_openly:
            return None
        expect_equal(self._expected, found, message)
        return found


def written_after_the_region(region_name: str) -> str:
    return (
        f"A tensor that {region_name} saved for the backward was changed in place, through .data, "
        "NumPy or another alias, after the region had returned. A recomputation would not see "
        "that. Make the change within the region, or change a clone."
    )
