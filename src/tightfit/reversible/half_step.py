"""The step of one branch. One replay gives both what the branch saves and what to subtract."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tightfit.memory.saved import Stored
from tightfit.recompute.fingerprint import Fingerprint, differing, fingerprint
from tightfit.recompute.ledger import Mismatch
from tightfit.recompute.options import CheckpointOptions
from tightfit.reversible.arguments import Shared
from tightfit.reversible.grid import exact_range, is_in_range, subtract_on_grid
from tightfit.reversible.half import Half, call_branch
from tightfit.reversible.sample import Sample
from tightfit.reversible.step import Step, for_reversal


class HalfStep(Step):
    def __init__(self, half: Half, options: CheckpointOptions, block: str):
        super().__init__(
            functools.partial(call_branch, half.branch),
            for_reversal(options, may_drift=not half.exact),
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
        outputs = half.add(streams, update)
        self.settle({id(self._given[0]): 1 - half.target} if self.can_replay else None)
        if not self.is_reversed:
            return outputs
        if self.exact and not is_in_range(outputs[half.target]):
            self._keep_beyond_range(streams[half.target], outputs[half.target])
        if self._checks_values and not self.exact:
            self._sample = Sample(update, f"The output of {self.name}")
        elif self._checks_values and not self.saved_anything:  # or the ledger compares it
            self._update = fingerprint(update, whole=True)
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
        self._check(update)
        inputs, target = list(outputs), self._half.target
        inputs[target] = (subtract_on_grid if self.exact else torch.sub)(outputs[target], update)
        match [stored.load() for stored in self._beyond_range]:
            case [whole]:
                inputs[target] = whole
            case [places, values]:
                inputs[target].put_(places, values)
        return inputs

    def _check(self, update: Tensor) -> None:
        if self._update is not None and differing([self._update], [fingerprint(update, True)]):
            raise self._explain(Mismatch("its output has other values", None, of_values=True))
        if self._sample is not None:
            self._sample.compare(update)
