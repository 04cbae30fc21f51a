"""Stores a region's inputs so that a write which the plain backward would see does not go unseen.

Autograd misses a write through `.data` or NumPy, and new `.data`. The plain backward then reads the
new values of an input that was saved. A replay must read them too, so that its comparison fails.
"""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import is_plain
from tightfit.recompute.escapes import (
    Escape,
    checksum_unless_freed,
    let_go_of_unused_memory,
    store_input,
)
from tightfit.recompute.ledger import Ledger
from tightfit.storage.offload import is_a_small_view, is_offloaded, offload
from tightfit.storage.saved import Kept, Stored, current_store


class SavedInputs:
    """All goes by identity, which holds while the first forward keeps its inputs alive."""

    def __init__(self, inputs: list[Tensor]):
        self._bases = {id(base_of(tensor)) for tensor in inputs}
        self._saved_bases: set[int] = set()
        self._operands: set[int] = set()

    def note(self, saved: Tensor, base: Tensor) -> None:
        if id(base) in self._bases:
            self._saved_bases.add(id(base))
            self._operands.add(id(saved))

    def forget(self) -> None:
        """As the first forward ends, since other tensors may then get these identities."""
        self._saved_bases.clear()

    def store(self, tensor: Tensor, target: str | Path | None, ledger: Ledger) -> Stored:
        beneath, base = current_store(), base_of(tensor)
        is_saved = ledger.checks_values and id(base) in self._saved_bases and is_plain(tensor)
        is_an_operand = is_saved and id(tensor) in self._operands
        # Such as a batch of a data set, which stays anyway, and is too large to be watched.
        if target is None or (is_saved and base.grad_fn is None and is_a_small_view(tensor)):
            if is_an_operand and beneath is Kept:
                return Kept(tensor, itself=True)
            return store_input(tensor, beneath)
        with no_dispatch_modes():
            stored = offload(target, tensor, beneath)
        let_go_of_unused_memory()  # the copies of the region before have ended
        if is_saved and is_offloaded(stored):
            storage, owner = tensor.untyped_storage(), tensor if is_an_operand else base
            checksum = checksum_unless_freed(storage)
            ledger.escapes.append(Escape(storage, owner, checksum, is_an_operand))
        return stored
