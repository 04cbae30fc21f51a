"""Keeps the names of moved modules loading, since a pickle names the module of each class."""

import importlib
import sys
from typing import NamedTuple

_MOVED = {
    "budget.logits.sites": "logits.sites",
    "budget.schedule": "budget.runtime.instructions",
    "memory.meter": "storage.meter",
    "precision.optimizers": "optim.optimizers",
    "recompute.randomness": "replay.randomness",
}
_RENAMED = {
    "budget.report.Point": "Tradeoff",
    "budget.schedule.Entry": "Instruction",
}


class _Footprint(NamedTuple):
    """A pickled plan holds one of these, and drops it as it is loaded."""

    saved_bytes: int
    held_bytes: int


def register_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"tightfit.{old}"] = importlib.import_module(f"tightfit.{new}")
    vars(sys.modules["tightfit.budget.schedule"])["Footprint"] = _Footprint
    for old, new in _RENAMED.items():
        home, _, name = f"tightfit.{old}".rpartition(".")
        setattr(sys.modules[home], name, getattr(sys.modules[home], new))
