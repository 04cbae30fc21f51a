"""Spares a replay its last operators, if the next region stores their result anyway.

A residual block ends in a batch norm, an addition and a ReLU. A replay would run all three only to
get back the ReLU's result, which is the next block's input, and the norm's few statistics. Those
saved tensors are the region's *tail*. Once another region stores that result as it is, the tail is
kept, as the plain step keeps it, and the replay stops before the norm.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from tightfit.core.views import is_plain
from tightfit.replay.fingerprint import Fingerprint
from tightfit.storage.saved import Kept

MOST_STATISTICS = 4  # cuDNN's batch norm saves three
_LARGEST_SHARE = 1 / 64  # of the result's bytes, for the statistics together


def statistics_before(position: int, result: Tensor, small: dict[int, Tensor]) -> list[Tensor]:
    """Those of the `small` tensors, by position, that were saved just before the `result`."""
    statistics: list[Tensor] = []
    room = result.nbytes * _LARGEST_SHARE
    while (tensor := small.get(position - len(statistics) - 1)) is not None and is_plain(tensor):
        room -= tensor.untyped_storage().nbytes()
        if room < 0:
            break
        statistics.insert(0, tensor)
    return statistics


class Tail:
    def __init__(
        self,
        start: int,
        statistics: list[Tensor],
        result: Tensor,
        earlier_tips: dict[int, Fingerprint],
    ):
        """`start` is its first position in the ledger.

        A replay that stops there reads the `earlier_tips` whole, in place of the result.
        """
        self.start, self.earlier_tips = start, earlier_tips
        self.statistics = kept = list(map(Kept, statistics))
        self.result = weakref.ref(result, lambda _: kept.clear())  # no region can store it then
