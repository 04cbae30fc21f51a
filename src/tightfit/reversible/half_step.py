"""The step of one branch. One replay gives both what the branch saves and what to subtract."""

from __future__ import annotations

import dataclasses
import functools
import warnings

import torch
from torch import Tensor

from tightfit.memory.saved import Stored
from tightfit.recompute.fingerprint import Fingerprint, differing, fingerprint
from tightfit.recompute.ledger import Mismatch
from tightfit.recompute.options import CheckpointOptions
from tightfit.reversible.arguments import Shared
from tightfit.reversible.grid import exact_range, is_in_range
from tightfit.reversible.half import Half, call_branch
from tightfit.reversible.step import Step

_SAMPLE = 256  # elements of a float coupling's update that are kept, to notice a gross difference
_GROSS = 0.5


def _sample(update: Tensor) -> Tensor:
    spacing = update.numel() // _SAMPLE | 1  # odd, so as not to fall in step with the rows
    places = torch.arange(0, update.numel(), spacing, device=update.device)[:_SAMPLE]
    return update.detach().take(places).float()


@functools.lru_cache(maxsize=16)
def allowing_drift(options: CheckpointOptions) -> CheckpointOptions:
    return options if options.check == "none" else dataclasses.replace(options, check="shapes")


class HalfStep(Step):
    def __init__(self, half: Half, options: CheckpointOptions, block: str):
        super().__init__(
            functools.partial(call_branch, half.branch),
            options if half.exact else allowing_drift(options),
            half.branch,
            f"branch {half.name} of {block}",
        )
        self.exact, self._half = half.exact, half
        self._beyond_range: list[Stored] = []
        self._checks_values = options.check in ("sample", "all")
        self._update: Fingerprint = None
        self._sample: Tensor | None = None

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
            self._sample = _sample(update)
        elif self._checks_values and not self.saved_anything:  # or the ledger compares it
            self._update = fingerprint(update, whole=True)
        return outputs

    @torch.no_grad()
    def _keep_beyond_range(self, before: Tensor, after: Tensor) -> None:
        """Stores the elements whose sum may have been rounded, or all if that takes less."""
        places = (~(after.abs() < exact_range(after.dtype))).flatten().nonzero().flatten()
        is_sparse = len(places) * (places.itemsize + before.itemsize) < before.nbytes
        self._beyond_range = self.store([places, before.take(places)] if is_sparse else [before])

    def undo(self, outputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        update = self.replay(self.inputs_with(outputs), fill_slots, whole=True)[1].detach()
        self._check(update)
        inputs, target = self._half.add(outputs, update, sign=-1), self._half.target
        match [stored.load() for stored in self._beyond_range]:
            case [whole]:
                inputs[target] = whole
            case [places, values]:
                inputs[target].put_(places, values)
        return inputs

    def _check(self, update: Tensor) -> None:
        if self._update is not None and differing([self._update], [fingerprint(update, True)]):
            raise self._explain(Mismatch("its output has other values", None, of_values=True))
        first = self._sample
        if first is not None and (_sample(update) - first).norm() > _GROSS * first.norm():
            warnings.warn(
                f"{self.name} gave a very different output in the backward, so the gradients are "
                "wrong: its input has drifted, or it reads something that has changed. "
                "Use exact=True.",
                stacklevel=1,
            )
