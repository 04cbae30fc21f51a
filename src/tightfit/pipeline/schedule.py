"""Runs micro-batches through stages in GPipe's clock order, and builds the backward's order.

One thread queues all the work. Accelerators run it side by side, while autocast, function modes and
the order of random draws stay as the caller has them.

From one stage to the next, a micro-batch passes these nodes. The backward meets them in reverse:

    stage -> depart -> recompute -> portals in -> fork | join -> arrive -> portals out -> stage
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tightfit.core.nested import substitute, tensors_in
from tightfit.core.torch_private.tensors import versions_of
from tightfit.pipeline.copies import Crossing
from tightfit.pipeline.micro_batches import separated
from tightfit.pipeline.ordering import depend, fork, needing_gradients, tie
from tightfit.pipeline.portal import Portal
from tightfit.pipeline.recomputation import ScheduledRegion
from tightfit.pipeline.skips import Key, Skips
from tightfit.pipeline.stage import Stage
from tightfit.recompute.options import CheckpointOptions
from tightfit.replay.graph import stand_alone


def clock_order(micro_batches: int, stages: int) -> Iterator[tuple[int, int]]:
    """Pairs of a micro-batch and a stage. Those with the same sum can run at the same time."""
    for clock in range(micro_batches + stages - 1):
        for stage in range(max(0, clock - micro_batches + 1), min(clock + 1, stages)):
            yield clock - stage, stage


@dataclass
class _MicroBatch:
    value: Any
    is_recomputed: bool
    crossing: Crossing
    portals: dict[Key, Portal | None] = field(default_factory=dict)


class Schedule:
    """One forward of a pipeline, which recomputes the first `recomputed` micro-batches."""

    def __init__(
        self, stages: list[Stage], inputs: list[Any], recomputed: int, options: CheckpointOptions
    ):
        self._stages, self._options = stages, options
        self._batches = [
            _MicroBatch(value, index < recomputed, Crossing(stages[0].device))
            for index, value in enumerate(inputs)
        ]

    def outputs(self) -> list[Any]:
        return [batch.value for batch in self._batches]

    def run(self, index: int, position: int) -> None:
        """Takes one micro-batch through one stage. Call it in `clock_order`."""
        batch, stage = self._batches[index], self._stages[position]
        if position == 0:
            batch.value = batch.crossing.depart(separated(batch.value, stage.device))
        if index and needing_gradients(batch.value):
            # The micro-batch before has just left this stage, and has not yet entered the next.
            before = self._batches[index - 1]
            before.value, batch.value = depend(before.value, batch.value)

        portals = {key: batch.portals.pop(key) for key in stage.entering if key in batch.portals}
        held = [portal.tensor for portal in portals.values() if portal]
        is_shared = _share_memory(tensors_in((batch.value, held)))
        batch.value = batch.crossing.arrive(batch.value)
        skips = {key: portal and _take_out(portal, batch, stage) for key, portal in portals.items()}
        inputs = zip(tensors_in((batch.value, skips)), is_shared, strict=True)
        aliases = [tensor for tensor, shared in inputs if shared]
        versions = versions_of(aliases)

        region = None
        if batch.is_recomputed:
            region = ScheduledRegion(stage, self._options, f"stage {position}")
            region.portals = {id(skips[key]): portal for key, portal in portals.items() if portal}
            batch.value, skips = region.run((batch.value, skips), {})
        else:
            batch.value, skips = stage(batch.value, skips)
        if versions_of(aliases) != versions:
            raise RuntimeError(
                f"stage {position} changed in place an input that shares memory with another, "
                "and between stages the change would not reach that other; use inplace=False, "
                "or cut elsewhere"
            )
        self._send_on(batch, skips, region, position)

    def _send_on(
        self, batch: _MicroBatch, skips: Skips, region: ScheduledRegion | None, position: int
    ) -> None:
        if position + 1 < len(self._stages):
            batch.crossing = Crossing(self._stages[position + 1].device)
            batch.value = batch.crossing.depart(batch.value)
        if region is not None:
            batch.value, skips = region.schedule((batch.value, skips))
        for key, tensor in skips.items():
            portal = None if tensor is None else Portal(tensor, uses=1 + batch.is_recomputed)
            batch.portals[key] = portal
            if portal is not None:
                batch.value = tie(batch.value, portal.put())


def run_plainly(stages: Sequence[Stage], value: Any) -> Any:
    """Runs the stages in turn without our autograd nodes, which `torch.func` cannot transform."""
    skips = Skips()
    for stage in stages:
        inputs = value, {key: skips.pop(key) for key in stage.entering if key in skips}
        tensors = tensors_in(inputs)
        value, stashed = stage(*substitute(inputs, tensors, [t.to(stage.device) for t in tensors]))
        skips |= stashed
    return value


def _take_out(portal: Portal, batch: _MicroBatch, stage: Stage) -> Tensor:
    batch.value, phony = fork(batch.value)
    batch.value, phony = fork(tie(batch.value, portal.copy(stage.device, phony)))
    return portal.take(phony)


def _share_memory(tensors: list[Tensor]) -> list[bool]:
    alone = set(map(id, stand_alone(tensors, ())))
    return [id(tensor) not in alone for tensor in tensors]
