"""The region of one branch. One replay gives both what the branch saves and what to subtract."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_plain
from tightfit.recompute.entries import other_output
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.replay.fingerprint import Fingerprint, differing
from tightfit.replay.plain_values import PlainValues
from tightfit.reversible.arguments import Shared
from tightfit.reversible.branch import Branch
from tightfit.reversible.grid import add_and_inspect, largest_magnitude, subtract_on_grid
from tightfit.reversible.grid_loop import exact_range
from tightfit.reversible.region import ReversibleRegion, for_reversal
from tightfit.reversible.sample import Sample
from tightfit.storage.saved import Stored


def _far(name: str) -> CheckpointError:
    return CheckpointError(
        f"The output of {name} is very different in the backward, so discard the gradients. Either "
        "the branch reads something that has changed since the forward, or the hidden states have "
        "drifted too far, which exact=True prevents."
    )


class BranchRegion(ReversibleRegion):
    def __init__(self, branch: Branch, options: CheckpointOptions, block: str, is_on_cpu: bool):
        name = f"branch {branch.name} of {block}"
        # On a CPU an exact branch compares its whole output itself, in the pass that subtracts it.
        self._inspects = branch.exact and is_on_cpu
        replay_options = options if self._inspects else for_reversal(options, not branch.exact)
        super().__init__(branch.with_cast(), replay_options, branch.function, name)
        self.exact, self._branch = branch.exact, branch
        self._beyond_range: list[Stored] = []
        self._checks_values = options.check in ("sample", "all")
        self._update: Fingerprint = None
        self._sample: Sample | None = None
        self._plain_values: list[PlainValues] = []  # from before and after the first forward

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A float branch's replay drifts, which would hide a small change in what it reads."""
        if self.exact or not self._checks_values:
            return super()._call(args, kwargs)
        read = functools.partial(PlainValues, self._branch.function, [*args, *kwargs.values()])
        if not self._plain_values:
            before = read()
            output = super()._call(args, kwargs)
            self._plain_values = [before, read()]
            return output
        if (what := read().first_difference(*self._plain_values)) is not None:
            raise CheckpointError(
                f"{self.name} may read {what}, which has changed since the forward. Change it "
                "after the backward, or pass it as an argument."
            )
        return super()._call(args, kwargs)

    def call(self, hidden: list[Tensor], shared: Shared) -> list[Tensor]:
        branch = self._branch
        update = branch.update(hidden, lambda x: self.run((x, *shared.args), shared.kwargs))
        self.settle({id(self._given[0]): 1 - branch.target} if self.can_replay else None)
        if self.is_reversed and self._inspects:
            outputs, before = list(hidden), hidden[branch.target]
            outputs[branch.target], found = add_and_inspect(before, update, self._checks_values)
            self._update = found.update
            if not found.is_in_range:
                self.keep_beyond_range(hidden, outputs)
            return outputs
        outputs = branch.add(hidden, update)
        if self.is_reversed and self.exact:
            self.magnitude = largest_magnitude(outputs[branch.target])
        elif self.is_reversed and self._checks_values:
            self._sample = Sample(hidden[1 - branch.target], update, self.rounds(hidden))
        return outputs

    def redo(self, inputs: list[Tensor]) -> list[Tensor]:
        update = self.replay(self.inputs_with(inputs), fill_slots=False, whole=True)[1]
        return self._branch.add(inputs, update.detach())

    @torch.no_grad()
    def keep_beyond_range(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Stores the elements whose sum may have been rounded, or all if that takes fewer bytes."""
        before, after = inputs[self._branch.target], outputs[self._branch.target]
        kept = [before]
        if is_plain(before):
            places = (~(after.abs() < exact_range(after.dtype))).flatten().nonzero().flatten()
            if len(places) * (places.itemsize + before.itemsize) < before.nbytes:
                kept = [places, before.take(places)]
        self._beyond_range = self.store(kept)

    def fill_slots(self, outputs: list[Tensor]) -> None:
        if self.exact:
            self.replay(self.inputs_with(outputs), fill_slots=True, whole=False)
        else:  # only its output shows whether it has drifted
            self.undo(outputs, fill_slots=True)

    def undo(self, outputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        update = self.replay(self.inputs_with(outputs), fill_slots, whole=True)[1].detach()
        inputs, target = list(outputs), self._branch.target
        if not self.exact:
            if self._sample is not None:
                self._sample.compare(
                    outputs[1 - target], update, functools.partial(_far, self.name)
                )
            inputs[target] = outputs[target] - update
            return inputs
        inputs[target], found = subtract_on_grid(outputs[target], update, self._update is not None)
        if differing([self._update], [found]):
            raise self._refuse(other_output())
        match [stored.load() for stored in self._beyond_range]:
            case [whole]:
                inputs[target] = whole
            case [places, values]:
                # Torch refuses `put_` under deterministic algorithms.
                inputs[target][torch.unravel_index(places, inputs[target].shape)] = values
        return inputs
