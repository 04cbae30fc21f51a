"""Finds out, in one wait for the accelerator, whether a forward's sums left the exact range.

A sum beyond that range may have been rounded, so its elements have to be stored. A CPU looks at
each sum as it is made. On an accelerator each region only notes its largest magnitude. In the rare
forward where one is too large, the regions up to that one run again to get the elements.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.replay.readings import read
from tightfit.reversible.branch_region import BranchRegion
from tightfit.reversible.grid import refuse_coarse_rounding, to_grid
from tightfit.reversible.grid_loop import exact_range
from tightfit.reversible.region import ReversibleRegion
from tightfit.storage.saved import Kept


class _Run(NamedTuple):
    """Exact regions, each of which takes the outputs of the one before."""

    inputs: list[Kept]
    are_rounded: bool
    regions: list[ReversibleRegion]


class RangeCheck:
    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self.rounding_losses: list[Tensor] = []
        # By device and dtype, so that each group can be stacked and compared at once.
        self._magnitudes: dict[Any, dict[ReversibleRegion, Tensor]] = defaultdict(dict)

    def add(self, region: ReversibleRegion, inputs: list[Tensor], are_rounded: bool) -> None:
        """`inputs` may be the tensors before rounding, which the caller usually holds anyway."""
        if (magnitude := region.magnitude) is not None:
            self._magnitudes[magnitude.device, magnitude.dtype][region] = magnitude
            region.magnitude = None
        if self._runs and self._runs[-1].regions[-1].after.next is region:
            self._runs[-1].regions.append(region)
        elif magnitude is not None:
            self._runs.append(_Run(list(map(Kept, inputs)), are_rounded, [region]))

    def finish(self) -> None:
        beyond = self._regions_beyond_range() if self._runs or self.rounding_losses else set()
        for inputs, are_rounded, regions in self._runs:
            count = max((n for n, region in enumerate(regions, 1) if region in beyond), default=0)
            hidden = [stored.load() for stored in inputs] if count else []
            with torch.no_grad(), no_dispatch_modes():
                hidden = hidden if are_rounded else list(map(to_grid, hidden))
                for region in regions[:count]:
                    outputs = region.after.laid_out(region.redo(hidden))
                    if isinstance(region, BranchRegion) and region in beyond:
                        region.keep_beyond_range(hidden, outputs)
                    hidden = outputs

    def _regions_beyond_range(self) -> set[ReversibleRegion]:
        with no_function_modes(), no_dispatch_modes():
            are_within = [
                (torch.stack(list(group.values())) < exact_range(dtype)).long()
                for (_, dtype), group in self._magnitudes.items()
            ]
        losses, self.rounding_losses = self.rounding_losses, []
        values = read([*losses, *are_within])
        refuse_coarse_rounding(values[: len(losses)])
        found = zip(chain(*self._magnitudes.values()), chain(*values[len(losses) :]), strict=True)
        return {region for region, is_within in found if not is_within}
