"""Runs one of torch's own optimisers on a piece of the weights at a time, with the same bits.

Its scratch is then a few pieces and not a few weights, and what is paged is never whole. Torch's
own `step` does all the arithmetic, on a twin of the optimiser that holds views of the weights.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.torch_private.optimizers import optimizer_like, step_without_hooks
from tightfit.optim.pieces import Piece, can_be_cut
from tightfit.optim.samples import is_per_element
from tightfit.optim.spans import equal_spans, piece_size, spans_with_torchs_tails
from tightfit.storage.files import Finish
from tightfit.storage.paging.page import Page
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.phases import LoopPhase
from tightfit.storage.paging.tensor import page_of

_Group = dict[str, Any]
_PIECES, _LEAST_PIECE = 32, 1 << 12  # a small model gets smaller pieces, down to so many elements
_PIECES_IF_PAGED = 128  # since each then takes room for its weights, gradients and state too


def elements_at_a_time(optimizer: Optimizer, device: torch.device, is_paged: bool) -> int:
    total = sum(w.numel() for g in optimizer.param_groups for w in g["params"] if w.requires_grad)
    pieces = _PIECES_IF_PAGED if is_paged else _PIECES
    return min(piece_size(device), max(total // pieces, _LEAST_PIECE))


class Piecewise:
    """It works through hooks, which the wrappers of schedulers and trainers leave in place."""

    def __init__(self, optimizer: Optimizer, pager: Pager | None = None):
        """The `pager` takes the state that an update makes."""
        self.pager = pager
        self.runs_the_next_whole = False
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def remove(self) -> None:
        self._hook.remove()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Hands `step` a twin with no weights, and a closure that does the update.

        So the update comes after the user's own hooks and closure, and nothing has to be put back.
        """
        runs_whole, self.runs_the_next_whole = self.runs_the_next_whole, False
        if runs_whole:
            return None
        if len(args) + len(kwargs) > 2 or kwargs.keys() - {"closure"}:
            return None  # for torch to refuse
        if torch.compiler.is_compiling() and self.pager is None:
            return None  # in pieces it would run eagerly, with other bits
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def update() -> Any:
            loss = None if closure is None else closure()
            try:
                with torch.no_grad():
                    self._update(optimizer)
            finally:  # after an error no hook says that it has ended
                if self.pager is not None:
                    self.pager.begin(LoopPhase.BETWEEN)
            return loss

        return (optimizer_like(optimizer, [], {}), update), {}

    def _update(self, optimizer: Optimizer) -> None:
        shared = set() if self.pager is None else _get_pages_ready(optimizer, self.pager)
        batches = [
            (group, batch)
            for group in optimizer.param_groups
            for batch in self._batches(optimizer, group, shared)
        ]
        if batches:
            _, first_batch = batches[0]
            for piece in first_batch:
                piece.prefetch()
        leaving: list[Finish] = []
        try:
            for (group, batch), (_, following) in itertools.pairwise([*batches, ({}, [])]):
                for piece in following:
                    piece.prefetch()
                earlier, leaving = leaving, _step(optimizer, group, batch)
                _finish(earlier)
        finally:
            _finish(leaving)
        for weight in [weight for weight, state in optimizer.state.items() if not state]:
            del optimizer.state[weight]  # as for SGD without momentum, which makes no entry
        if self.pager is not None:
            _raise_any_failure(self.pager)

    def _batches(
        self, optimizer: Optimizer, group: _Group, shared: set[Page]
    ) -> Iterator[list[Piece]]:
        """Small weights go together, since each call of `step` has a cost of its own."""
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        size = elements_at_a_time(optimizer, weights[0].device, is_paged=bool(self.pager))
        batch: list[Piece] = []
        elements = 0
        for weight in weights:
            for piece in self._pieces(weight, optimizer.state[weight], group, size, shared):
                # Two pieces of one weight would advance its counts before both had read them.
                if batch and (elements + len(piece.span) > size or piece.span.start):
                    yield batch
                    batch, elements = [], 0
                batch.append(piece)
                elements += len(piece.span)
        if batch:
            yield batch

    def _pieces(
        self, weight: Any, state: dict[str, Any], group: _Group, size: int, shared: set[Page]
    ) -> list[Piece]:
        wide = {name: value for name, value in state.items() if is_per_element(value)}
        if not can_be_cut(weight, weight.grad, *wide.values()) or page_of(weight) in shared:
            return [Piece(weight, range(weight.numel()), state, wide, pager=None)]
        count, is_fused = weight.numel(), group.get("fused")
        has_nothing_to_gain = is_fused and self.pager is None  # a fused kernel takes no scratch
        if count <= size or has_nothing_to_gain:
            spans = [range(count)]
        elif weight.is_cpu and not is_fused:
            spans = list(spans_with_torchs_tails(count, size))
        else:
            spans = equal_spans(count, size)
        return [Piece(weight, span, state, wide, self.pager) for span in spans]


def _step(optimizer: Optimizer, group: _Group, batch: list[Piece]) -> list[Finish]:
    """Returns the copies that are still on their way."""
    opened = [piece.open() for piece in batch]
    twin = optimizer_like(optimizer, [{**group, "params": [w for w, _ in opened]}], dict(opened))
    step_without_hooks(twin)
    unscales = getattr(optimizer, "grad_scale", None) is not None  # as a fused kernel does
    leaving = []
    for piece, (weight, _) in zip(batch, opened, strict=True):
        leaving += piece.close(weight, twin.state[weight], unscales)
    return leaving


def _finish(copies: list[Finish]) -> None:
    while copies:
        copies.pop()()


def _get_pages_ready(optimizer: Optimizer, pager: Pager) -> set[Page]:
    """Takes the room that the update writes to. Returns the pages that several weights share."""
    refuse_graph_capture("An update with offload", "the host fetches the state")
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
    state = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
    pages = Counter(filter(None, map(page_of, [*weights, *state])))
    try:
        with pager.working():
            for page in pages:
                if page.memory is None:
                    page.make_home_writable()
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}. No weight or state has changed") from None
    return {page for page, count in pages.items() if count > 1}


def _raise_any_failure(pager: Pager) -> None:
    if (error := pager.failure) is not None:
        pager.failure = None
        raise OSError(
            error.errno,
            f"cannot offload to {pager.place}: {error.strerror}. The update is complete, and what "
            "did not fit is in host memory. Save the run, or free some space there and go on",
        )
