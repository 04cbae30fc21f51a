"""Notices a write through `.data` or NumPy to a saved tensor, after its region has returned.

Autograd does not see such a write, so the plain backward reads the new values. A replay would give
the old ones. Only memory that has *escaped* from the region can be written, such as its output's.
That is checksummed when the region returns, and again once nobody else holds it.

A plan's tape has no such bounds, so it watches each tensor that it drops from when that is saved.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.tensors import base_of, users_of, version_counter_of
from tightfit.core.versions import Versioned
from tightfit.core.views import View, bytes_of, is_plain
from tightfit.formats.layout import fills_its_storage
from tightfit.recompute.options import CheckpointError
from tightfit.replay.device_checksums import take_over_from
from tightfit.replay.fingerprint import Fingerprint, checksum_of_storage, fingerprint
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


def _checksum_of(storage: torch.UntypedStorage, part: View | None) -> Fingerprint:
    if part is None or not storage.nbytes():
        return checksum_unless_freed(storage)
    with no_function_modes(), no_dispatch_modes():
        return fingerprint(part.over(bytes_of(storage)), whole=True)


class _Memory:
    """Holds escaped memory for as long as anyone can write to it, to read it one last time."""

    def __init__(self, storage: torch.UntypedStorage):
        with no_dispatch_modes():
            self.alias: Tensor | None = bytes_of(storage)
        device = storage.device
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self.stored_inputs = 0  # its aliases that later regions hold, which nobody writes to
        self.is_orphaned = False  # an owner has died, and other aliases have not
        # By each part that is watched, or None for all of it: its checksum as it was let go.
        self.last: dict[View | None, Fingerprint] = {}

    def look(self, part: View | None) -> Fingerprint:
        if self.alias is None:
            return self.last.get(part)
        with no_function_modes():
            if self._stream is not None:
                take_over_from(self._stream, self.alias)
            return _checksum_of(self.alias.untyped_storage(), part)

    def other_aliases(self) -> int:
        assert self.alias is not None
        with no_function_modes():
            return users_of(self.alias.untyped_storage()) - 1

    def let_go_if_unused(self, dying_tensors: int = 0) -> None:
        if self.alias is None:
            return
        # First, so that it is read later if this fails. A callback's error reaches nobody.
        _orphans[id(self)], self.is_orphaned = self, True
        if self.other_aliases() <= self.stored_inputs + dying_tensors:
            self.last = {part: self.look(part) for part in self.last}
            self.alias = None
            _orphans.pop(id(self), None)


# Nothing tells when the last alias of a tensor is freed, so each region looks at these.
_orphans = weakref.WeakValueDictionary[int, _Memory]()
_by_storage = weakref.WeakValueDictionary[int, _Memory]()


def let_go_of_unused_memory() -> None:
    if _orphans:
        for reference in _orphans.valuerefs():
            if (memory := reference()) is not None:
                memory.let_go_if_unused()


def _watched_memory(storage: torch.UntypedStorage) -> _Memory | None:
    memory = _by_storage.get(id(storage))
    return None if memory is None or memory.alias is None else memory


def store_input(tensor: Tensor, store: Store) -> Stored:
    """`store(tensor)`. A budget can free the memory only if no escape holds it for that alias."""
    memory = None
    if _by_storage and is_plain(tensor):
        memory = _watched_memory(tensor.untyped_storage())
    if memory is None:
        return store(tensor)
    storage = tensor.untyped_storage()
    before = users_of(storage)
    stored = store(tensor)
    memory.stored_inputs += users_of(storage) - before
    return stored


class _Owner(weakref.ref[Tensor]):
    memory: _Memory
    base: weakref.ref[Tensor] | None = None  # of a view, which keeps it alive
    had_new_data = False  # as it died

    def on_death(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or (alias := self.memory.alias) is None:
            return
        holders = 1
        if self.base is not None and (base := self.base()) is not None:
            with no_function_modes():
                holders += base.untyped_storage() is alias.untyped_storage()
        self.had_new_data = self.memory.other_aliases() < holders
        self.memory.let_go_if_unused(dying_tensors=1)


class Escape:
    def __init__(
        self,
        storage: torch.UntypedStorage,
        tensor: Tensor | None,
        expected: Fingerprint,
        is_an_operand: bool,
        part: View | None = None,
    ):
        """`tensor` owns `storage`, if it is still alive. With nothing `expected`, it only watches.

        Autograd holds an operand itself, and so the plain backward would see it get new `.data`.
        """
        self.is_an_operand = is_an_operand
        self._storage, self._expected, self._part = weakref.ref(storage), expected, part
        self._owners: list[_Owner] = []
        self._version: Versioned | None = None
        if tensor is None or not self.follow(tensor):
            self._watch(storage)
            self._memory.let_go_if_unused()

    @classmethod
    def of_elements(cls, tensor: Tensor, is_an_operand: bool) -> Escape:
        """The rest of its storage may change, such as the other half of a double buffer."""
        storage = tensor.untyped_storage()
        part = None if fills_its_storage(tensor) else View.of(tensor)
        return cls(storage, tensor, _checksum_of(storage, part), is_an_operand, part)

    def follow(self, tensor: Tensor) -> bool:
        """Does nothing, and returns False, unless `tensor` has the escaped memory."""
        if (storage := tensor.untyped_storage()) is not self._storage():
            return False
        self._watch(storage)
        with no_dispatch_modes():
            self._version = Versioned(version_counter_of(tensor))
        self._owners = [self._new_owner(tensor)]
        if (base := base_of(tensor)) is not tensor:
            self._owners.append(self._new_owner(base))
            self._owners[0].base = weakref.ref(base)
        return True

    def _new_owner(self, tensor: Tensor) -> _Owner:
        owner = _Owner(tensor, _Owner.on_death)
        owner.memory = self._memory
        return owner

    def _watch(self, storage: torch.UntypedStorage) -> None:
        """Escapes share a storage's one alias, since two would each wait for the other to go."""
        self._memory = _by_storage[id(storage)] = _watched_memory(storage) or _Memory(storage)
        self._memory.last[self._part] = None

    def check(self, message: Callable[[], str]) -> Fingerprint:
        """Returns the checksum of the bytes that the plain backward would read, if it is known."""
        memory, storage = self._memory, self._storage()
        if self.is_an_operand and self._owners:
            if (tensor := self._owners[0]()) is None:
                has_new_data = self._owners[0].had_new_data
            else:
                with no_function_modes():
                    has_new_data = tensor.untyped_storage() is not storage
            if has_new_data:
                raise CheckpointError(message())
        if memory.is_orphaned:
            memory.let_go_if_unused()
        # Autograd sees this kind of change. The replay makes the tensor anew, as it was.
        if self._version is not None and self._version.has_changed():
            return None
        found = memory.look(self._part)
        expect_equal(self._expected, found, message)
        return found


def written_after_the_region(region_name: str) -> str:
    return (
        f"A tensor that {region_name} saved for the backward was changed in place, through .data, "
        "NumPy or another alias, after the region had returned. A recomputation would not see "
        "that. Make the change within the region, or change a clone."
    )
