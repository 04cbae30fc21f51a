"""What is noted of one saved tensor, and how a difference from that is reported."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from tightfit.replay.fingerprint import Fingerprint, Form


class Mismatch(Exception):
    """A replay has not repeated its first forward. `explanation.py` words it for the user."""

    def __init__(self, what: str, module: nn.Module | None, of_values: bool = False):
        self.what, self.module, self.of_values = what, module, of_values


@dataclass(slots=True)
class LedgerEntry:
    form: Form
    module: nn.Module | None  # that was running
    may_be_scratch: bool
    whole: bool  # whether `values` covers every bit, or only a sample
    values: Fingerprint = None  # stays None on an accelerator

    def mismatch(self) -> Mismatch:
        return Mismatch(f"{self.form} has other values", self.module, of_values=True)


def other_output() -> Mismatch:
    return Mismatch("its output has other values", None, of_values=True)
