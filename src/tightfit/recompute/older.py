"""The saved tensors that have no history, such as weights. A replay may not make those anew."""

from __future__ import annotations

import weakref

from torch import Tensor

from tightfit.core.torch_private.tensors import version_of
from tightfit.core.versions import changed_in_place, describe


class OlderTensors:
    """Their versions, without their memory."""

    def __init__(self) -> None:
        self._noted: list[tuple[int, weakref.ref[Tensor], int, bool]] = []

    def add(self, position: int, base: Tensor, may_change: bool) -> None:
        """`position` is that of its slot. One that a replay rewinds `may_change`."""
        self._noted.append((position, weakref.ref(base), version_of(base), may_change))

    def check(self) -> set[int]:
        """Raises if one has changed that must not. Returns the positions of the intact ones."""
        intact = set()
        for position, reference, version, may_change in self._noted:
            if (base := reference()) is None:
                continue
            if version_of(base) == version:
                intact.add(position)
            elif not may_change:
                raise changed_in_place(describe(base))
        return intact
