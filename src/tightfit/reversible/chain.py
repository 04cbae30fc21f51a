"""Joins the regions of one forward, and stores the hidden states that could not be rebuilt."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.torch_private.tensors import versions_of
from tightfit.core.versions import changed_in_place
from tightfit.recompute.options import CheckpointOptions
from tightfit.reversible.arguments import Shared
from tightfit.reversible.block_region import BlockRegion, as_hidden, same_bits, trailing_arguments
from tightfit.reversible.branch import Branch
from tightfit.reversible.branch_region import BranchRegion
from tightfit.reversible.ranges import RangeCheck
from tightfit.reversible.region import Hidden, Joint, ReversibleRegion


class Chain:
    def __init__(self, options: CheckpointOptions):
        self.options = options
        self.block = ""
        """The name of the running block."""
        self._last: ReversibleRegion | None = None  # until a later one takes its outputs over
        self._hidden: list[Tensor] = []
        self._versions: list[int] = []
        self._ranges = RangeCheck()
        self._unrounded: list[Tensor] | None = None  # from `convert` until the next region

    def run_branch(self, branch: Branch, hidden: Hidden, shared: Shared) -> list[Tensor]:
        self._expect(hidden)
        region = BranchRegion(branch, self.options, self.block, hidden[branch.target].is_cpu)
        outputs = region.call(list(hidden), shared)
        self._append(region, hidden, outputs)
        return outputs

    def run_block(
        self, block: nn.Module, hidden: Sequence[Any], shared: Shared, may_trail: bool
    ) -> Any:
        """If `may_trail`, the last of `hidden` may turn out to be shared arguments."""
        self._expect(hidden)
        # An exact coupling must stay exact, whatever block follows it or wraps it.
        must_be_exact = (self._last is not None and self._last.exact) or any(
            getattr(part, "exact", None) is True for part in block.modules()
        )
        region = BlockRegion(block, self.options, self.block, must_be_exact)
        output = region.call(hidden, shared)
        if may_trail:
            trailing = trailing_arguments(getattr(block, "inverse", None), hidden, output)
            hidden = hidden[: len(hidden) - len(trailing)]
            shared = Shared((*trailing, *shared.args), shared.kwargs)
        self._hold(region.at_start(self._hidden))
        inputs, outputs = region.at_start(hidden), as_hidden(output)
        region.settle_with(hidden, shared, outputs)
        previous = self._last.stop if isinstance(self._last, BlockRegion) else None
        region.follow(previous, inputs, outputs)
        self._append(region, inputs, outputs)
        return output

    def offer_to(self, block: nn.Module, hidden: Sequence[Any], shared: Shared) -> Any:
        """Calls `block` as usual, with its hooks, and lets its forward add regions to the chain."""
        try:
            _offer.block, _offer.chain = block, self
            return shared.call(block, *hidden)
        finally:
            _offer.block = _offer.chain = None

    def convert(self, given: list[Tensor], hidden: list[Tensor]) -> None:
        """A coupling goes on with `hidden`, which it rounded from `given`."""
        self._expect(given)
        self._unrounded = given
        if self._last is not None and same_bits(given, hidden):
            self._hold(hidden)

    def check_rounding(self, losses: list[Tensor]) -> None:
        """Leaves these `rounding_losses` to the one wait at the end of the forward."""
        self._ranges.rounding_losses += losses

    def finish(self) -> None:
        """Call this after the last block."""
        self.close()
        self._ranges.finish()

    def close(self) -> None:
        """Stores the last region's outputs."""
        if self._last is not None:
            if versions_of(self._hidden) != self._versions:
                raise changed_in_place(f"The output of {self._last.name}")
            self._last.after.stored = self._last.store(self._hidden)
        self._last, self._hidden = None, []

    def _expect(self, hidden: Sequence[Any]) -> None:
        """A hook, or rounding, may have put other tensors in place of the last region's outputs."""
        is_same = len(hidden) == len(self._hidden) and all(map(is_, hidden, self._hidden))
        if not is_same or versions_of(self._hidden) != self._versions:
            self.close()

    def _hold(self, hidden: Hidden) -> None:
        self._hidden, self._versions = list(hidden), versions_of(hidden)

    def _append(self, region: ReversibleRegion, inputs: Hidden, outputs: Hidden) -> None:
        last, unrounded, self._unrounded = self._last, self._unrounded, None
        if last is not None and region.is_reversed and (region.exact or not last.exact):
            last.after.stored, last.after.next = None, region
            region.before = weakref.ref(last.after)
        else:
            self.close()
        if region.is_reversed:
            self._ranges.add(region, unrounded or list(inputs), are_rounded=unrounded is None)
            self._last, region.after = region, Joint(outputs)
            self._hold(outputs)


class _OpenChain(threading.local):
    block: nn.Module | None = None
    chain: Chain | None = None


_offer = _OpenChain()


def chain_for(block: nn.Module) -> Chain | None:
    """The chain that has been offered to this call of `block`, if any."""
    if torch.compiler.is_compiling() or _offer.block is not block:
        return None
    _offer.block = None
    return _offer.chain
