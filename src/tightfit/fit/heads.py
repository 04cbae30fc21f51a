"""Chooses, as each head is called, whether its logits are deferred.

A *head* is the product that makes a language model's logits. Those are a step's largest tensor, and
torch's loss holds them three times. *Deferred* logits are computed, and go through the loss, a few
rows at a time. `logits/` does that; this file decides when.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tightfit.budget.guard.guard import Guard
from tightfit.budget.guard.ledger import GuardedLedger
from tightfit.core.torch_private.backward import running_node
from tightfit.logits.calls import Head
from tightfit.logits.deferred import make_plain
from tightfit.logits.origin import LogitsOrigin, Outcome
from tightfit.logits.sites import Handling, LogitsPlan, Site
from tightfit.logits.sources import Product
from tightfit.logits.survey import may_be_a_head
from tightfit.logits.tied import other_uses
from tightfit.logits.tiling import Tiling

_MOST_ALIKE = 3  # weights of one shape; more of them are the layers of repeated blocks
_FEWEST_ROWS = 32  # fewer, as in generating, are not worth their tiles
_COPIES = 5  # of the logits in float32, that a loss which is not tiled may hold


class Heads:
    """What a run knows of the model's heads. A `Site` names one call of a head, or of a loss."""

    def __init__(self, reorders: bool):
        self.reorders = reorders
        self.shapes: set[tuple[int, int]] = set()  # of the weights that may be a head's
        self.owners: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # a head may be called in these
        self.tied: dict[Site, bool] = {}  # whether its weight is the embedding's too
        self.outcomes: dict[Site, list[Outcome]] = {}  # in the last step that deferred each
        self.are_all_linears: bool | None = None  # None until a head's product has been seen
        # The rest is of the current step.
        self.this_step: dict[Site, list[Outcome]] = {}
        self.running: list[nn.Module] = []  # the modules in whose calls we are, outermost first
        self.origins: weakref.WeakSet[LogitsOrigin] = weakref.WeakSet()  # of deferred logits
        self.logits: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # that are held once
        self.most_rows = 0  # of logits in any step, whether or not they were deferred

    def look_for_them_in(self, model: nn.Module) -> None:
        counts = Counter(_shape_of(weight) for weight in model.parameters() if weight.dim() == 2)
        rare = (shape for shape, count in counts.items() if count <= _MOST_ALIKE)
        self.shapes = {shape for shape in rare if may_be_a_head(*shape)}
        self.owners.clear()
        self.are_all_linears = None
        if self.shapes:
            self.owners.update(filter(self._may_call_one, model.modules()))

    def _may_call_one(self, module: nn.Module) -> bool:
        # Some of torch's own layers choose other kernels under a function mode.
        if type(module).__module__.startswith("torch.") and not isinstance(module, nn.Linear):
            return False
        return any(w.dim() == 2 and _shape_of(w) in self.shapes for w in module.parameters())

    def end_step(self) -> None:
        self.outcomes |= self.this_step
        self.this_step = {}
        self.origins.clear()

    def before_compiled_code(self) -> None:
        """Turns deferred logits into plain tensors, in case the compiled code is given them.

        The compiler cannot trace deferred logits. The code would run eagerly, with other bits.
        """
        if not self.origins or running_node() is not None:
            return
        innermost = self.running[-1] if self.running else None
        has_weights = innermost is not None and next(innermost.parameters(), None) is not None
        if has_weights and innermost not in self.owners:  # a block reads no logits
            return
        for origin in list(self.origins):
            make_plain(origin)
        self.origins.clear()

    def are_logits(self, site: Site, is_at_a_loss: bool) -> bool:
        """Whether the site has a head's shape. At a loss, only the width is known."""
        if is_at_a_loss:
            return any(site.width == width for width, _ in self.shapes)
        return (site.width, site.features) in self.shapes

    def is_ruled_out(self, site: Site) -> bool:
        """Whether an earlier step has shown that deferring there is of no use."""
        outcomes = self.outcomes.get(site._replace(needs_gradient=True), [])
        return bool(outcomes) and all(o.is_no_head or o.met_the_compiler for o in outcomes)

    @property
    def were_tiled(self) -> bool:
        return any(o.reached_a_loss for each in self.outcomes.values() for o in each)

    @property
    def are_bypassed(self) -> bool:
        """Whether the model has a head's weight, but no usual product has been seen with it."""
        return bool(self.shapes) and not self.most_rows

    def why_not_tiled(self) -> str:
        if any(o.met_the_compiler for each in self.outcomes.values() for o in each):
            return "the logits go to compiled code"
        if self.are_bypassed:
            return "the loss computes the logits in its own way, and so sets their peak"
        if 0 < self.most_rows < _FEWEST_ROWS:
            return f"logits of fewer than {_FEWEST_ROWS} rows are not worth tiles"
        return "no wide logits reach a loss"

    def loss_can_run_in_tiles(self) -> bool:
        """Whether a loss has read logits that nothing needed whole, as `reorder=True` requires."""
        steps = self.outcomes | self.this_step
        outcomes = [o for site, each in steps.items() if site.features for o in each]
        return any(outcome.reached_a_loss and not outcome.made_whole for outcome in outcomes)


def _shape_of(weight: Tensor) -> tuple[int, int]:
    return max(weight.shape), min(weight.shape)


class LiveTiling(Tiling):
    """Decides at each call, where a plan's `Tiling` has decided in advance.

    `is_short_of` says whether there may be no room for so many more bytes.
    """

    def __init__(self, heads: Heads, guard: Guard, is_short_of: Callable[[int], bool]):
        super().__init__(LogitsPlan({}, heads.reorders), LiveLedger(guard, heads))
        self._heads, self._guard, self._is_short_of = heads, guard, is_short_of
        # Generating calls the model for each token, and the function mode would slow each call.
        # A Linear's argument shows how many rows its logits have, so the mode can wait for many.
        self.is_waiting = bool(heads.are_all_linears) and not torch.is_grad_enabled()

    def start(self) -> None:
        """Its owner tells it of each module."""
        self.defer(self._stop)
        self._mode.tiling, self._heads.running = self, self._running

    def stop_waiting_if_large(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if type(module) is nn.Linear:
            rows = args[0].shape[:-1].numel() if args and isinstance(args[0], Tensor) else math.inf
            self.is_waiting = rows < _FEWEST_ROWS

    def _looks_here(self) -> bool:
        if self.is_waiting or not self._running:
            return False
        return self._running[-1] in self._heads.owners

    def run_head(self, head: Head, run: Callable[[], Tensor]) -> Tensor:
        try:
            return super().run_head(head, run)
        finally:
            self._guard.announced = 0

    def _handling(self, site: Site, head: Head | None, rows: int) -> Handling | None:
        """`head` is None at a call of a loss, whose logits no head has deferred."""
        heads, is_at_a_loss = self._heads, head is None
        if not heads.are_logits(site, is_at_a_loss):
            return None
        if head is not None and heads.are_all_linears is not False:
            heads.are_all_linears = type(self._running[-1]) is nn.Linear
        if rows >= _FEWEST_ROWS or site.needs_gradient:  # generating says nothing about the loss
            heads.most_rows = max(heads.most_rows, rows)
        if not self._should_defer(site, rows, is_at_a_loss):
            return None
        if head is not None and not heads.reorders:
            self._announce_logits(rows * site.width * (head.dtype() or torch.float32).itemsize)
        return self._deferring(site, head)

    def _should_defer(self, site: Site, rows: int, is_at_a_loss: bool) -> bool:
        if rows < _FEWEST_ROWS or self._heads.is_ruled_out(site):
            return False
        if self._heads.reorders and not is_at_a_loss:
            return True  # that changes the results, so it must not depend on the free memory
        return self._is_short_of(_COPIES * rows * site.width * torch.float32.itemsize)

    def _announce_logits(self, nbytes: int) -> None:
        """Told of them just before, an accelerator's guard need not keep room all the time."""
        self._guard.announced = nbytes
        self._guard.control_point()

    def _deferring(self, site: Site, head: Head | None) -> Handling:
        heads = self._heads
        if site not in heads.tied:
            heads.tied[site] = head is not None and site.needs_gradient and bool(other_uses(head))
        last = heads.outcomes.get(site, [])
        # Taking the gradient during the forward pays only if the backward used it the last time.
        anticipates = len(last) == 1 and last[0].gradient_was_anticipated
        return Handling(
            defers=True, is_tied=heads.tied[site], anticipates=anticipates, whole_bytes=0
        )

    def _origin(self, site: Site, how: Handling, rows: Tensor, dtype: torch.dtype) -> LogitsOrigin:
        origin = super()._origin(site, how, rows, dtype)
        self._heads.origins.add(origin)
        return origin

    def _outcome(self, site: Site, handling: Handling, nbytes: int) -> Outcome:
        outcome = Outcome()
        self._heads.this_step.setdefault(site, []).append(outcome)
        return outcome


class LiveLedger(GuardedLedger):
    """Tells the guard what the plain step would hold in place of the tiles."""

    is_open = True

    def __init__(self, guard: Guard, heads: Heads):
        super().__init__(guard)
        self._heads = heads
        self.own = guard.timeline.own  # type: ignore[method-assign]

    def note_plain_allocation(self, owner: object, nbytes: int, device: torch.device) -> None:
        # These two have real memory of that size, which is counted already.
        if device == self._guard.gauge.device and not isinstance(owner, (Tensor, Product)):
            self._guard.timeline.stand_in(owner, nbytes)

    def note_extra_allocation(self, owner: object, nbytes: int, device: torch.device) -> None:
        if device == self._guard.gauge.device:
            self._guard.timeline.stand_in(owner, -nbytes)

    def note_plain_scratch(self, nbytes: int, device: torch.device) -> None:
        if device == self._guard.gauge.device:
            self._guard.timeline.stand_in(set(), nbytes)  # an owner that dies at once

    def note_plain_owner(self, owner: object, logits: Tensor) -> None:
        if logits.device != self._guard.gauge.device:
            return
        storage = logits.untyped_storage()
        self._heads.logits.add(storage)
        self._guard.timeline.stand_in(storage, -storage.nbytes())
        self._guard.timeline.stand_in(owner, storage.nbytes())
