"""What the user asked of `fit`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tightfit.budget.amounts import Budget


class Options(NamedTuple):
    budget: Budget | None  # None for all that the device has
    reorder: bool
    lossy: str | None
    offload: str | Path | None

    @property
    def limits_bytes(self) -> bool:
        """Whether the budget is a number of bytes, and so is known before any step."""
        return self.budget is not None and not (self.budget.is_share or self.budget.takes_the_least)
