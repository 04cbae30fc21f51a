"""A checkpoint whose recomputation is a node of its own.

A plain checkpoint recomputes when its backward first asks for a saved tensor, by which time the
device has waited for the gradient. This node needs no gradient, so it can be placed ahead of that
wait, and run while the gradient is still being copied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nodes import attach
from tightfit.core.torch_private.backward import backward_keeps_graph, backward_number
from tightfit.core.views import exact_copy
from tightfit.pipeline.ordering import Value, fork, join, needing_gradients
from tightfit.pipeline.portal import Portal
from tightfit.recompute.options import CheckpointOptions
from tightfit.recompute.region import Region
from tightfit.storage.saved import Stored


@dataclass(slots=True)
class _InPortal:
    portal: Portal

    def load(self) -> Tensor:
        if backward_keeps_graph():  # another backward may follow, so this is not the last use
            return self.portal._held().receive()
        with torch.no_grad():
            return self.portal.take()


class ScheduledRegion(Region):
    """Call `run`, and then `schedule` on its output, or on what has been made of that since."""

    keeps_a_tail = False

    def __init__(self, function: Callable[..., Any], options: CheckpointOptions, name: str):
        super().__init__(function, options, function, name)
        self.portals: dict[int, Portal] = {}
        """By the `id` of an input, the portal that keeps it for the replay. Set it before `run`."""
        self._replayed_in: int | None = None

    @property
    def saved_anything(self) -> bool:
        """It recomputes even with nothing saved, so that the schedule is the same for any stage."""
        return True

    def _store_inputs(self, at_start: list[Tensor], given: list[Tensor], output: Any) -> None:
        if self.slots or needing_gradients(output):
            super()._store_inputs(at_start, given, output)
        self.portals = {}

    def _store(self, tensor: Tensor) -> Stored:
        if not self.slots:  # a stage such as Flatten hands on its input, which may then change
            return super()._store(exact_copy(tensor))
        portal = self.portals.get(id(tensor))
        return _InPortal(portal) if portal and not self.options.offload else super()._store(tensor)

    def recompute(self) -> None:
        super().recompute()
        self._replayed_in = backward_number()

    def schedule(self, value: Value) -> Value:
        """Returns `value`, such that a backward recomputes the region as it passes here."""
        value, phony = fork(value)
        if not phony.requires_grad:
            return value
        return join(value, *attach([phony], [phony], functools.partial(_recompute, [self])))


def _recompute(regions: list[ScheduledRegion], _: None) -> None:
    """The list has one region, until a backward frees the graph and so must free its inputs."""
    for region in regions:
        # A result that left the region by another way may have asked for the replay already.
        if region._replayed_in != backward_number():
            region.recompute()
    if not backward_keeps_graph():
        regions.clear()
