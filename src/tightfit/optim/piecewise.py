"""Runs one of torch's own optimisers on a piece of the weights at a time, with the same bits.

Its scratch is then a few pieces and not a few weights, and its state can wait elsewhere. Torch's
own `step` does all the arithmetic, on a twin of the optimiser that holds views of the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.torch_private import optimizer_like, step_without_hooks
from tightfit.core.views import is_plain
from tightfit.formats.layout import is_dense
from tightfit.optim.samples import is_per_element
from tightfit.optim.spans import equal_spans, piece_size, spans_with_torchs_tails
from tightfit.optim.waiting import WaitingState, in_memory_order
from tightfit.storage.places import Arrival

_Group = dict[str, Any]
_PIECES, _LEAST_PIECE = 32, 1 << 12  # a small model gets smaller pieces, down to so many elements


def elements_at_a_time(optimizer: Optimizer, device: torch.device) -> int:
    total = sum(w.numel() for g in optimizer.param_groups for w in g["params"] if w.requires_grad)
    return min(piece_size(device), max(total // _PIECES, _LEAST_PIECE))


def can_be_cut(weight: Tensor, *others: Tensor) -> bool:
    """Whether the weight, and others such as its gradient, are vectors in one order."""
    if weight.is_complex() or not (all(map(is_plain, (weight, *others))) and is_dense(weight)):
        return False
    return all(
        other.shape == weight.shape
        and (
            other.stride() == weight.stride() or (other.is_contiguous() and weight.is_contiguous())
        )
        for other in others
    )


class _Piece:
    """A span of a weight, in memory order. The pieces of one weight share `wide`."""

    def __init__(
        self,
        weight: Tensor,
        span: range,
        state: dict[str, Any],
        wide: dict[str, Tensor],
        waiting: WaitingState | None,
    ):
        """`wide` holds the state that has a value for each element, or room that is kept for it."""
        self._weight, self.span, self._state, self._wide = weight, span, state, wide
        self._waiting, self._is_whole = waiting, len(span) == weight.numel()
        self._arrivals: dict[str, Arrival] = {}
        self._views: dict[str, Tensor] = {}

    def _is_away(self, value: object) -> bool:
        return self._waiting is not None and self._waiting.is_away(value, self._weight)

    def _part(self, tensor: Any) -> Any:
        return (
            tensor if self._is_whole else in_memory_order(tensor)[self.span.start : self.span.stop]
        )

    def prefetch(self) -> None:
        for name, value in self._state.items():
            if self._waiting is not None and self._is_away(value):
                self._arrivals[name] = self._waiting.fetch(value, self.span, self._weight.device)

    def open(self) -> tuple[Tensor, dict[str, Any]]:
        """The weight and the state for the twin. Each piece advances its own copy of a count."""
        weight, state = self._weight, dict(self._state)
        for name, value in self._state.items():
            if name in self._arrivals:
                state[name] = self._arrivals.pop(name)()
                if self._is_whole:
                    state[name] = state[name].as_strided(value.shape, value.stride())
            elif is_per_element(value):
                state[name] = self._views[name] = self._part(self._wide[name])
            elif isinstance(value, Tensor) and self.span.stop < weight.numel():
                state[name] = value.clone()
        if not self._is_whole:
            weight = self._part(weight.detach())
            weight.grad = self._part(self._weight.grad)
        return weight, state

    def close(self, state: dict[str, Any]) -> None:
        """The optimiser sees new state only after the last piece, so that each piece starts it."""
        wide = self._wide
        for name, value in state.items():
            if not is_per_element(value) or value is self._views.get(name):
                continue
            if self._waiting is not None and self._is_away(wide.get(name)):
                wide[name] = self._waiting.store(wide[name], self.span, value)
            elif self._is_whole:
                wide[name] = value
            else:
                if name not in wide:
                    wide[name] = torch.empty_like(self._weight, dtype=value.dtype)
                self._part(wide[name]).copy_(value)
        if self.span.stop == self._weight.numel():
            self._state.update({name: wide.get(name, value) for name, value in state.items()})
        self._views.clear()


class Piecewise:
    """It works through hooks, which the wrappers of schedulers and trainers leave in place."""

    def __init__(self, optimizer: Optimizer):
        self.waiting: WaitingState | None = None
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_load_state_dict_pre_hook(self._before_loading),
            optimizer.register_load_state_dict_post_hook(self._after_loading, prepend=True),
        ]

    def keep_state_in(self, optimizer: Optimizer, target: str | Path | None) -> None:
        """With None, the state comes back to its weights' device."""
        if self.waiting is not None and self.waiting.target != target:
            self.waiting.bring_home(optimizer)
            self.waiting = None
        if target is not None:
            self.waiting = self.waiting or WaitingState(target)
            self.waiting.send_away(optimizer)

    def remove(self, optimizer: Optimizer) -> None:
        self.keep_state_in(optimizer, None)
        for hook in self._hooks:
            hook.remove()

    def _before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> Any:
        return self.waiting and self.waiting.before_loading(optimizer, saved)

    def _after_loading(self, optimizer: Optimizer) -> None:
        if self.waiting is not None:
            self.waiting.after_loading(optimizer)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Hands `step` a twin with no weights, and a closure that does the update.

        So the update comes after the user's own hooks and closure, and nothing has to be put back.
        """
        if len(args) + len(kwargs) > 2 or kwargs.keys() - {"closure"}:
            return None  # for torch to refuse
        if torch.compiler.is_compiling() and self.waiting is None:
            return None  # in pieces it would run eagerly, with other bits
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def update() -> Any:
            loss = None if closure is None else closure()
            with torch.no_grad():
                self._update(optimizer)
            return loss

        return (optimizer_like(optimizer, [], {}), update), {}

    def _update(self, optimizer: Optimizer) -> None:
        if (waiting := self.waiting) is not None:
            refuse_graph_capture("An update with offload", "the host fetches the state")
            waiting.send_away(optimizer)
        batches = [
            (g, batch) for g in optimizer.param_groups for batch in self._batches(optimizer, g)
        ]
        for piece in batches[0][1] if batches else ():
            piece.prefetch()
        for (group, batch), (_, following) in itertools.pairwise([*batches, ({}, [])]):
            for piece in following:
                piece.prefetch()
            _step(optimizer, group, batch)
            if waiting is not None:
                waiting.place.end_batch()
        for weight in [weight for weight, state in optimizer.state.items() if not state]:
            del optimizer.state[weight]  # as for SGD without momentum, which makes no entry
        if waiting is not None:
            waiting.end_step()

    def _batches(self, optimizer: Optimizer, group: _Group) -> Iterator[list[_Piece]]:
        """Small weights go together, since each call of `step` has a cost of its own."""
        weights = [weight for weight in group["params"] if weight.grad is not None]
        size = elements_at_a_time(optimizer, weights[0].device) if weights else 0
        batch: list[_Piece] = []
        elements = 0
        for weight in weights:
            for piece in self._pieces(weight, optimizer.state[weight], group, size):
                # Two pieces of one weight would advance its counts before both had read them.
                if batch and (elements + len(piece.span) > size or piece.span.start):
                    yield batch
                    batch, elements = [], 0
                batch.append(piece)
                elements += len(piece.span)
        if batch:
            yield batch

    def _pieces(self, weight: Any, state: dict[str, Any], group: _Group, size: int) -> list[_Piece]:
        wide = {name: value for name, value in state.items() if is_per_element(value)}
        if self.waiting is not None and not state and weight.grad.layout is torch.strided:
            wide = self.waiting.take_reserved(weight)
        count, is_fused = weight.numel(), group.get("fused")
        has_nothing_to_gain = is_fused and self.waiting is None  # a fused kernel takes no scratch
        if (
            count <= size
            or has_nothing_to_gain
            or not can_be_cut(weight, weight.grad, *wide.values())
        ):
            spans = [range(count)]
        elif weight.is_cpu and not is_fused:
            spans = list(spans_with_torchs_tails(count, size))
        else:
            spans = equal_spans(count, size)
        return [_Piece(weight, span, state, wide, self.waiting) for span in spans]


def _step(optimizer: Optimizer, group: _Group, batch: list[_Piece]) -> None:
    opened = [piece.open() for piece in batch]
    twin = optimizer_like(optimizer, [{**group, "params": [w for w, _ in opened]}], dict(opened))
    step_without_hooks(twin)
    for piece, (weight, _) in zip(batch, opened, strict=True):
        piece.close(twin.state[weight])
