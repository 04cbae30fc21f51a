"""The saver of one replay: it checks each tensor, puts it in its slot, and stops when it can."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container

from torch import Tensor

from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.recompute.audit import Audit
from tightfit.recompute.entries import Mismatch
from tightfit.recompute.slots import Slot, current_reader
from tightfit.storage.saved import Store, Stored


class _StopRecomputing(Exception):
    pass


class Refill:
    def __init__(
        self,
        audit: Audit,
        hold: Callable[[Tensor, bool], Stored],
        intact: Container[int],
        slots: list[weakref.ref[Slot]] | None,
        may_stop: bool,
        stops_at_once: bool,
    ):
        """Unless it `stops_at_once` with the last tensor, it may stop when one more is saved."""
        self.audit, self._hold, self._intact, self._slots = audit, hold, intact, slots
        self.may_stop, self._stops_at_once = may_stop, may_stop and stops_at_once
        self.reader = current_reader()
        self.failures: list[Mismatch] = []  # in case the function swallows the exception

    @property
    def has_stopped(self) -> bool:
        """By the state and not by an exception's type, which TorchScript would change."""
        return bool(self.failures) or (self.may_stop and self.audit.is_settled)

    @left_uncompiled
    def save(self, tensor: Tensor, _: Store) -> Stored:
        audit = self.audit
        if audit.is_settled and self.may_stop:
            raise _StopRecomputing
        position = audit.count
        with no_function_modes():
            try:
                audit.add(tensor)
            except Mismatch as mismatch:
                self.failures.append(mismatch.with_traceback(None))
                raise _StopRecomputing from None
            kept = self._hold(tensor, position in self._intact)
        if self._slots is not None and (slot := self._slots[position]()) is not None:
            slot[self.reader] = kept
        if audit.is_settled and self._stops_at_once:
            raise _StopRecomputing
        return kept
