"""Compares a replay with its first forward's ledger.

This check is what turns everything that `ReplayState` cannot rewind into an error.

Values on the CPU are compared as the replay goes. Those on an accelerator are compared when the
backward has ended, so the replay must know beforehand how far to run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tightfit.recompute.device_ledger import is_on_accelerator, output_key
from tightfit.recompute.entries import LedgerEntry, Mismatch, other_output
from tightfit.recompute.ledger import Ledger
from tightfit.replay.device_checksums import DeviceChecksums
from tightfit.replay.fingerprint import Fingerprint, differing, form_of
from tightfit.replay.readings import read_later


class Audit:
    """Follows one replay, and raises `Mismatch` where it departs from the ledger."""

    def __init__(self, ledger: Ledger, enough: int):
        """If the first `enough` saved tensors are right, the others need not be computed."""
        self._ledger, self._entries, self._enough = ledger, ledger.entries, enough
        self._differing_scratch: LedgerEntry | None = None
        on_device = ledger.on_device
        self._expected = on_device.taken if ledger.is_closed else on_device.so_far()
        self._device_keys = {key for keys, _ in self._expected for key in keys}
        self._held = DeviceChecksums(on_device.reads_all)
        self.count = 0
        self.is_settled = enough == 0
        """Whether enough saved tensors are back and right, so that the rest need not run."""

    def add(self, tensor: Tensor) -> None:
        position = self.count
        self.count = count = position + 1
        try:
            entry, form = self._entries[position], form_of(tensor)
        except IndexError:
            what = f"it saved more than the first forward's {position} tensors"
            raise Mismatch(what, None) from None
        if form is not entry.form and form != entry.form and self._ledger.check != "none":
            raise Mismatch(f"it saved {form} in place of {entry.form}", entry.module)
        if entry.values is not None:
            values = form.fingerprint(tensor, entry.whole)
            if type(values) is not int or values != entry.values:
                self._compare(entry, values)
        if self._device_keys:
            self._hold(position, tensor)
        if count >= self._enough and count in (self._enough, len(self._entries)):
            ledger = self._ledger
            needs_outputs = self._differing_scratch is not None or ledger.on_device.needs_outputs
            self.is_settled = not (needs_outputs and ledger.is_closed)

    def _hold(self, key: int, tensor: Tensor) -> None:
        if key in self._device_keys and is_on_accelerator(tensor):
            self._held.hold(key, tensor)

    def _compare(self, entry: LedgerEntry, values: Fingerprint) -> None:
        if differing([entry.values], [values]):
            if not entry.may_be_scratch:
                raise entry.mismatch()
            self._differing_scratch = self._differing_scratch or entry

    def close(self, output: Any) -> None:
        """A difference in what may be scratch memory is forgiven if the outputs are the same."""
        entries, expected = self._entries, self._ledger.outputs
        if self.count < len(entries):
            what = f"it saved {self.count} tensors, and the first forward {len(entries)}"
            raise Mismatch(what, entries[self.count].module)
        outputs = self._ledger.checked_outputs(output)
        found = self._ledger.fingerprints_of(outputs)
        if len(found) != len(expected) or differing(expected, found):
            raise _cause_of_other_output(self._differing_scratch)
        for number, tensor in enumerate(outputs):
            self._hold(output_key(number), tensor)

    @property
    def has_device_values(self) -> bool:
        return bool(self._held)

    def compare_later(self, outputs_count: bool, refuse: Callable[[Mismatch], Exception]) -> None:
        """Has the values on accelerators compared when the backward ends.

        Unless `outputs_count`, the outputs serve only to vouch for scratch.
        """
        held, self._held = self._held, DeviceChecksums(self._ledger.on_device.reads_all)
        taken = [*self._expected, *held.take(held.intact(), self._ledger.on_device.whole)]
        judge = functools.partial(
            _judge,
            entries=self._entries,
            keys=[keys for keys, _ in taken],
            differing_scratch=self._differing_scratch,
            outputs_count=outputs_count,
            refuse=refuse,
        )
        read_later([checksums for _, checksums in taken], judge)


def _cause_of_other_output(differing_scratch: LedgerEntry | None) -> Mismatch:
    return other_output() if differing_scratch is None else differing_scratch.mismatch()


def _judge(
    checksums: list[list[int]],
    *,
    entries: list[LedgerEntry],
    keys: list[list[int]],
    differing_scratch: LedgerEntry | None,
    outputs_count: bool,
    refuse: Callable[[Mismatch], Exception],
) -> None:
    different = _keys_with_two_checksums(keys, checksums)
    for position in sorted(key for key in different if key >= 0):
        entry = entries[position]
        if not entry.may_be_scratch:
            raise refuse(entry.mismatch())
        differing_scratch = differing_scratch or entry
    an_output_differs = any(key < 0 for key in different)
    if an_output_differs and (outputs_count or differing_scratch is not None):
        raise refuse(_cause_of_other_output(differing_scratch))


def _keys_with_two_checksums(keys: list[list[int]], checksums: list[list[int]]) -> set[int]:
    """A key occurs once for the first forward, and again if the replay got as far."""
    first: dict[int, int] = {}
    different = set()
    for its_keys, its_checksums in zip(keys, checksums, strict=True):
        for key, checksum in zip(its_keys, its_checksums, strict=True):
            if first.setdefault(key, checksum) != checksum:
                different.add(key)
    return different
