"""Stores a region's inputs so that a write which the plain backward would see does not go unseen.

Autograd misses a write through `.data` or NumPy, and new `.data`. The plain backward then reads the
new values of an input that was saved. A replay must read them too, so that its comparison fails.
"""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes
from tightfit.core.views import is_plain, storage_id
from tightfit.recompute.escapes import Escape, let_go_of_unused_memory, store_input
from tightfit.recompute.ledger import Ledger
from tightfit.storage.offload import is_offloaded, offload
from tightfit.storage.saved import Kept, Stored, current_store


class SavedInputs:
    """All goes by identity, which holds while the first forward keeps its inputs alive."""

    def __init__(self, target: str | Path | None):
        """`target` is where they are offloaded to, if anywhere."""
        self._target = target
        self._operands: set[int] = set()
        self._storages: set[int] = set()

    def note(self, saved: Tensor) -> None:
        self._operands.add(id(saved))
        if self._target is not None:
            self._storages.add(storage_id(saved))

    def forget(self) -> None:
        """As the first forward ends, since other tensors may then get these identities."""
        self._operands.clear()
        self._storages.clear()

    def store(self, tensor: Tensor, ledger: Ledger) -> Stored:
        beneath = current_store()
        is_an_operand = ledger.checks_values and id(tensor) in self._operands and is_plain(tensor)
        if self._target is None:
            if is_an_operand and beneath is Kept:
                return Kept(tensor, itself=True)
            return store_input(tensor, beneath)
        with no_dispatch_modes():
            stored = offload(self._target, tensor, beneath)
        let_go_of_unused_memory()  # the copies of the region before have ended
        if ledger.checks_values and is_offloaded(stored) and storage_id(tensor) in self._storages:
            ledger.escapes.append(Escape.of_elements(tensor, is_an_operand))
        return stored
