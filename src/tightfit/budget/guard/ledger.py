"""Connects tiled logits to a guard."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.budget.guard.guard import Guard
from tightfit.core.views import View, bytes_of
from tightfit.logits.ledger import TileLedger


class GuardedLedger(TileLedger):
    def __init__(self, guard: Guard):
        self._guard = guard

    def park_if_short(self, logits: Tensor) -> Callable[[], Tensor] | None:
        storage, view, device = logits.untyped_storage(), View.of(logits), logits.device
        nbytes = storage.nbytes()
        if device != self._guard.gauge.device or self._guard.try_to_make_room(nbytes):
            return None
        place = self._guard.place
        parked = place.park(bytes_of(storage))
        place.traffic.written += nbytes

        def read() -> Tensor:
            parked.fetch(bytes_ := torch.empty(nbytes, dtype=torch.uint8, device=device))()
            place.traffic.read += nbytes
            return view.over(bytes_)

        return read
