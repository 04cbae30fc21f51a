"""Says why a replay may have departed from its first forward, and what to do about it.

The advice never includes a weaker `check`, which would turn the error into wrong gradients.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from tightfit.recompute.entries import Mismatch
from tightfit.recompute.options import CheckpointError
from tightfit.replay.modules import path_of
from tightfit.replay.readings import DISCARD_GRADIENTS

_CHANGED_STATE = (
    "The region reads something that has changed since and cannot be rewound, such as a global, "
    "a Python attribute, an iterator, a cache, or a loop variable in a lambda. Pass that as an "
    "argument, register it as a buffer, or leave this region out of the checkpoint."
)
_CACHED = (
    "It ran within parametrize.cached(), whose weights the replay has to compute itself. "
    "Enter cached() inside the region, or read each weight before the region and pass it in."
)
_THREADS = (
    "A shared random generator moved while it ran. If another thread, such as a loader's, draws "
    "from the same generator, give that thread a generator of its own."
)
_UNSEEN_WRITES = "A write through `.data` or NumPy to what it reads must come after the backward."
_UNWRITTEN = (
    "Memory that nothing writes, as from torch.empty or past a grouped product's last offset, "
    "must be filled or sliced off before it is used."
)
_KERNELS = (
    "If a kernel is not deterministic, as index_add is not on a GPU, call "
    "torch.use_deterministic_algorithms(True)."
)


class Explainer(NamedTuple):
    name: str
    modules: list[nn.Module]
    drew_random_numbers: bool
    cached_parametrizations: bool

    def error(self, mismatch: Mismatch) -> CheckpointError:
        where = "" if mismatch.module is None else f" in {path_of(mismatch.module, self.modules)}"
        sentences = [
            f"Recomputing {self.name} did not repeat its first forward{where}: {mismatch.what}.",
            _CACHED if self.cached_parametrizations else _CHANGED_STATE,
            _THREADS if self.drew_random_numbers else "",
            _UNSEEN_WRITES if mismatch.of_values else "",
            _UNWRITTEN if mismatch.of_values else "",
            _KERNELS if mismatch.of_values else "",
        ]
        return CheckpointError(" ".join(filter(None, sentences)))

    def repeat_error(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"Recomputing {self.name} changed {what}, as the first forward had, and that cannot be "
            "undone. Do that outside the region, or only `if not tightfit.is_recomputing()`."
        )

    def late_error(self, mismatch: Mismatch) -> CheckpointError:
        return CheckpointError(f"{self.error(mismatch)} {DISCARD_GRADIENTS}")
