"""The step of one branch. One replay gives both what the branch saves and what to subtract."""

from __future__ import annotations

import torch
from torch import Tensor

from tightfit.memory.saved import Stored
from tightfit.recompute.fingerprint import Fingerprint, differing
from tightfit.recompute.ledger import Mismatch
from tightfit.recompute.options import CheckpointOptions
from tightfit.reversible.arguments import Shared
from tightfit.reversible.grid import add_and_inspect, subtract_on_grid
from tightfit.reversible.grid_loop import exact_range
from tightfit.reversible.half import Half, reading_streams
from tightfit.reversible.sample import Sample
from tightfit.reversible.step import Step, for_reversal


class HalfStep(Step):
    def __init__(self, half: Half, options: CheckpointOptions, block: str):
        super().__init__(
            reading_streams(half.branch),
            # An exact half compares its whole output itself, in the pass that subtracts it.
            options if half.exact else for_reversal(options, may_drift=True),
            half.branch,
            f"branch {half.name} of {block}",
        )
        self.exact, self._half = half.exact, half
        self._beyond_range: list[Stored] = []
        self._checks_values = options.check in ("sample", "all")
        self._update: Fingerprint = None
        self._sample: Sample | None = None

    def call(self, streams: list[Tensor], shared: Shared) -> list[Tensor]:
        half = self._half
        update = half.update(streams, lambda x: self.run((x, *shared.args), shared.kwargs))
        self.settle({id(self._given[0]): 1 - half.target} if self.can_replay else None)
        if not (self.is_reversed and self.exact):
            if self.is_reversed and self._checks_values:
                self._sample = Sample(update, f"The output of {self.name}")
            return half.add(streams, update)
        outputs, before = list(streams), streams[half.target]
        outputs[half.target], found = add_and_inspect(before, update, self._checks_values)
        self._update = found.update
        if not found.is_in_range:
            self._keep_beyond_range(before, outputs[half.target])
        return outputs

    @torch.no_grad()
    def _keep_beyond_range(self, before: Tensor, after: Tensor) -> None:
        """Stores the elements whose sum may have been rounded, or all if that takes less."""
        places = (~(after.abs() < exact_range(after.dtype))).flatten().nonzero().flatten()
        is_sparse = len(places) * (places.itemsize + before.itemsize) < before.nbytes
        self._beyond_range = self.store([places, before.take(places)] if is_sparse else [before])

    def fill_slots(self, outputs: list[Tensor]) -> None:
        if self.exact:
            self.replay(self.inputs_with(outputs), fill_slots=True, whole=False)
        else:  # only its output shows whether it has drifted
            self.undo(outputs, fill_slots=True)

    def undo(self, outputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        update = self.replay(self.inputs_with(outputs), fill_slots, whole=True)[1].detach()
        inputs, target = list(outputs), self._half.target
        if not self.exact:
            if self._sample is not None:
                self._sample.compare(update)
            inputs[target] = outputs[target] - update
            return inputs
        inputs[target], found = subtract_on_grid(outputs[target], update, self._checks_values)
        if differing([self._update], [found]):
            raise self._refuse(Mismatch("its output has other values", None, of_values=True))
        match [stored.load() for stored in self._beyond_range]:
            case [whole]:
                inputs[target] = whole
            case [places, values]:
                inputs[target].put_(places, values)
        return inputs
