"""Gets a block's true inputs back when its inverse has drifted, by running earlier blocks again.

The first of a run of blocks stores its inputs. A recovery starts from the nearest stored ones, and
stores more at half of the way, at three quarters, and so on. So even if every inverse fails, n
blocks hold about log n inputs, and run about log n / 2 more times each.
"""

from __future__ import annotations

from torch import Tensor

from tightfit.reversible.region import ReversibleRegion
from tightfit.storage.saved import Stored

_SHORTEST_LEAP = 3  # blocks; fewer are not worth an input's memory


class Stop:
    """One block on the way from the stored inputs."""

    def __init__(self, region: ReversibleRegion, source: Stop | list[Stored]):
        """`source` is the stop before, or the block's own inputs.

        Stops lead towards the inputs, so `region` must not lead to any later region.
        """
        self._region = region
        self._previous = source if isinstance(source, Stop) else None
        self._inputs = None if isinstance(source, Stop) else source

    def take_snapshot(self) -> list[Tensor] | None:
        """The inputs that the recovery of a later block has left here, if it has."""
        if self._previous is None:
            return None
        stored, self._inputs = self._inputs, None
        return None if stored is None else [each.load() for each in stored]

    def true_inputs(self) -> list[Tensor]:
        path = [self]
        # Read once, since another thread's backward may take them.
        while (stored := path[-1]._inputs) is None:
            assert path[-1]._previous is not None
            path.append(path[-1]._previous)
        hidden, leap = [each.load() for each in stored], len(path) // 2
        while len(path) > 1:
            hidden = path.pop()._region.redo(hidden)
            if len(path) - 1 == leap >= _SHORTEST_LEAP:
                path[-1]._inputs, leap = path[-1]._region.store(hidden), leap // 2
        return hidden
