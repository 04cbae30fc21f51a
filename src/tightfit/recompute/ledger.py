"""What a first forward saved, and whether a recomputation saved the same.

This check is what turns everything that `ReplayState` cannot rewind into an error.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, nn

from tightfit.memory.saved import Kept
from tightfit.recompute import watch
from tightfit.recompute.fingerprint import WHOLE_UP_TO, Fingerprint, differing, fingerprint
from tightfit.recompute.nested import tensors_in


class Mismatch(Exception):
    def __init__(self, what: str, module: nn.Module | None, of_values: bool = False):
        self.what, self.module, self.of_values = what, module, of_values


@dataclass(slots=True)
class _Entry:
    form: tuple[Any, ...]
    module: nn.Module | None
    values: Fingerprint
    whole: bool
    # Kernels also save workspaces (LSTM, CTC), whose unused bytes differ from run to run.
    may_be_scratch: bool


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device


def _describe(form: tuple[Any, ...]) -> str:
    return f"a {form[1]} tensor of shape {tuple(form[0] or ())} on {form[2]}"


class Ledger:
    def __init__(self, check: str, output_is_used: bool):
        """`output_is_used` if a replay's output will be computed with, or differentiated."""
        self.check = check
        self._whole_outputs = output_is_used or check == "all"
        self.checks_values = check in ("sample", "all")
        self.entries: list[_Entry] = []
        self.outputs: list[Fingerprint] | None = None  # until the forward ends
        self._last_sampled: tuple[_Entry, Kept] | None = None
        self._writes_at_last = 0  # when the last sampled tensor was saved, or else the last of all

    def add(self, tensor: Tensor, is_activation: bool, is_rewound: bool, writes: int) -> None:
        """`writes` is the forward's count of quiet writes so far."""
        whole = self.check == "all"
        values = fingerprint(tensor, whole) if self.checks_values and not is_rewound else None
        may_be_scratch = not tensor.requires_grad and not watch.is_argument(tensor)
        entry = _Entry(_form(tensor), watch.running_module(), values, whole, may_be_scratch)
        self.entries.append(entry)
        if may_be_scratch and tensor.nbytes > WHOLE_UP_TO:
            self._whole_outputs = True  # they may have to vouch for it
        if is_activation and values is not None and not whole and tensor.nbytes > WHOLE_UP_TO:
            self._last_sampled, self._writes_at_last = (entry, Kept(tensor)), writes
        elif self._last_sampled is None:
            self._writes_at_last = writes

    def is_current(self, writes: int) -> bool:
        """Whether no quiet write has followed the last tensors."""
        return writes == self._writes_at_last

    def close(self, output: Any, may_have_changed: bool) -> None:
        # The last large activation depends on nearly all before it, so reading it whole catches
        # what the samples missed. If it is no longer as it was saved, the outputs stand in.
        if may_have_changed:
            self._last_sampled, self._whole_outputs = None, True
        elif self._last_sampled is not None:
            (entry, kept), self._last_sampled = self._last_sampled, None
            with suppress(RuntimeError):  # changed in place since, which leaves the sample
                entry.values, entry.whole = fingerprint(kept.load(), whole=True), True
        self.outputs = self.fingerprints_of(output)

    def fingerprints_of(self, output: Any) -> list[Fingerprint]:
        outputs = tensors_in(output) if self.checks_values and self.entries else []
        return [fingerprint(tensor, self._whole_outputs) for tensor in outputs]


class Audit:
    """Follows one recomputation, and raises `Mismatch` where it departs from the ledger."""

    def __init__(self, ledger: Ledger):
        self._ledger = ledger
        self._values: list[Fingerprint] = []
        self._doubted: _Entry | None = None
        self.count = 0
        self.is_settled = not ledger.entries
        """Whether all saved tensors are back and right, so that the rest need not run."""

    def add(self, tensor: Tensor) -> None:
        entries = self._ledger.entries
        self.count += 1
        if self.count > len(entries):
            raise Mismatch(f"it saved more than the first forward's {len(entries)} tensors", None)
        entry = entries[self.count - 1]
        if _form(tensor) != entry.form and self._ledger.check != "none":
            self._compare_values()  # an earlier difference is nearer to the cause
            what = f"it saved {_describe(_form(tensor))} in place of {_describe(entry.form)}"
            raise Mismatch(what, entry.module)
        self._values.append(None if entry.values is None else fingerprint(tensor, entry.whole))
        if self.count == len(entries):
            self._compare_values()
            self.is_settled = self._doubted is None or self._ledger.outputs is None

    def _compare_values(self) -> None:
        entries = self._ledger.entries[: len(self._values)]
        for position in differing([entry.values for entry in entries], self._values):
            self._doubted = self._doubted or entries[position]
            if not entries[position].may_be_scratch:
                self._fail(entries[position])

    def close(self, output: Any) -> None:
        """A difference in what may be scratch memory is forgiven if the outputs are the same."""
        entries, expected = self._ledger.entries, self._ledger.outputs or []
        if self.count < len(entries):
            self._compare_values()
            what = f"it saved {self.count} tensors, and the first forward {len(entries)}"
            raise Mismatch(what, entries[self.count].module)
        found = self._ledger.fingerprints_of(output)
        if len(found) != len(expected) or differing(expected, found):
            if self._doubted is not None:
                self._fail(self._doubted)
            raise Mismatch("its output has other values", None, of_values=True)

    @staticmethod
    def _fail(entry: _Entry) -> NoReturn:
        raise Mismatch(f"{_describe(entry.form)} has other values", entry.module, of_values=True)
