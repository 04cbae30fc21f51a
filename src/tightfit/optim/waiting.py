"""Keeps the state of one of torch's optimisers away from its device between updates."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit.core.views import is_plain
from tightfit.optim.samples import Sample, is_per_element
from tightfit.optim.spans import equal_spans, piece_size
from tightfit.storage.meter import format_bytes
from tightfit.storage.places import HOST, Arrival, place_for


def in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _laid_out_like(tensor: Tensor, vector: Tensor) -> Tensor:
    return vector.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def _to_vector(values: Tensor, like: Tensor) -> Tensor:
    """`values` in the memory order of `like`, which is dense."""
    if values.stride() != like.stride():
        values = torch.empty_like(like, device=values.device).copy_(values)
    return in_memory_order(values)


def can_wait(weight: Tensor, target: str | Path) -> bool:
    """Whether this weight's state can leave. A sparse gradient may make sparse state."""
    is_sparse = weight.grad is not None and weight.grad.layout is not torch.strided
    is_there = target == HOST and weight.is_cpu
    return is_plain(weight) and weight.dim() > 0 < weight.numel() and not (is_sparse or is_there)


class WaitingState:
    """The state stays in `optimizer.state`, as CPU tensors whose memory is in the place."""

    def __init__(self, target: str | Path):
        self.target, self.place = target, place_for(target)
        self._reserved: dict[Tensor, dict[str, Tensor]] = {}  # for state that does not exist yet
        self._loading: dict[Tensor, dict[str, Tensor]] = {}
        self._failure: OSError | None = None

    def _weights(self, optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
        for group in optimizer.param_groups:
            yield from ((group, w) for w in group["params"] if can_wait(w, self.target))

    def send_away(self, optimizer: Optimizer) -> None:
        """Moves the state that has not left yet, and takes room for that which an update will make.

        If there is no room it raises, and all state is still valid.
        """
        needed: dict[torch.dtype, list[tuple[Tensor, str]]] = defaultdict(list)
        names: dict[int, list[str]] = {}
        for group, weight in self._weights(optimizer):
            if state := optimizer.state.get(weight):
                for name, value in state.items():
                    if is_per_element(value) and is_plain(value) and not self.place.holds(value):
                        needed[value.dtype].append((weight, name))
            elif weight.requires_grad and weight not in self._reserved:
                if id(group) not in names:
                    (sample := Sample(optimizer, group, weight, [(2,)])).step()
                    names[id(group)] = [k for k, v in sample.state.items() if is_per_element(v)]
                for name in names[id(group)]:
                    needed[weight.dtype].append((weight, name))
                if not names[id(group)]:
                    self._reserved[weight] = {}
        try:
            rooms = {
                dtype: self.place.allocate([weight for weight, _ in wanted], dtype)
                for dtype, wanted in needed.items()
            }
            for dtype, wanted in needed.items():
                for (weight, name), vector in zip(wanted, rooms[dtype], strict=True):
                    self._move_in(optimizer, weight, name, vector)
        except OSError as error:
            size = sum(w.numel() * dtype.itemsize for dtype in needed for w, _ in needed[dtype])
            outcome = "No weight or state has changed"
            raise self._error(error, f"{format_bytes(size)} of ", outcome) from None

    def _move_in(self, optimizer: Optimizer, weight: Tensor, name: str, vector: Tensor) -> None:
        if not (state := optimizer.state.get(weight)):
            self._reserved.setdefault(weight, {})[name] = _laid_out_like(weight, vector)
            return
        away = _laid_out_like(state[name], vector)
        values = _to_vector(state[name], away)
        for span in equal_spans(len(vector), piece_size(weight.device)):
            self.place.store(vector[span.start : span.stop], values[span.start : span.stop])
        self.place.end_step()
        state[name] = away

    def _error(self, error: OSError, amount: str, outcome: str) -> OSError:
        return OSError(
            error.errno,
            f"cannot offload {amount}the optimiser's state to {self.target}: {error.strerror}. "
            f"{outcome}. Free some space there, or offload to another directory",
        )

    def bring_home(self, optimizer: Optimizer) -> None:
        self._reserved.clear()
        for weight, state in optimizer.state.items():
            for name, value in state.items():
                if self.is_away(value, weight):
                    state[name] = value.to(weight.device, copy=True)

    def is_away(self, value: Any, weight: Tensor) -> bool:
        """It may be on the host and outside the place, after a failure to store it there."""
        if not (is_per_element(value) and is_plain(value)):
            return False
        return value.device != weight.device or self.place.holds(value)

    def take_reserved(self, weight: Tensor) -> dict[str, Tensor]:
        return self._reserved.pop(weight, {})

    def fetch(self, away: Tensor, span: range, device: torch.device) -> Arrival:
        part = in_memory_order(away)[span.start : span.stop]
        if self.place.holds(away):
            return self.place.fetch(part, device)
        return functools.partial(part.to, device, copy=True)

    def store(self, away: Tensor, span: range, values: Tensor) -> Tensor:
        """Returns `away`. If the disk fails it returns a copy in memory, and the step can end."""
        vector = _to_vector(values, away) if values.shape == away.shape else values
        if self.place.holds(away):
            try:
                self.place.store(in_memory_order(away)[span.start : span.stop], vector)
                return away
            except OSError as error:
                self._failure, away = error, away.clone()
        in_memory_order(away)[span.start : span.stop] = vector
        return away

    def end_step(self) -> None:
        self.place.end_step()
        if (failure := self._failure) is not None:
            self._failure = None
            outcome = "The update is complete, and the state that did not fit is in host memory"
            raise self._error(failure, "", outcome)

    # Hooks around `load_state_dict`, which would put all the state on the device at once.

    def before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        indices = (index for group in saved["param_groups"] for index in group["params"])
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self._loading, rest = {}, dict(saved["state"])
        for index, weight in zip(indices, weights, strict=False):  # torch checks the counts
            if index in rest and can_wait(weight, self.target):
                large = {k: v for k, v in rest[index].items() if is_per_element(v) and is_plain(v)}
                self._loading[weight] = large
                rest[index] = {k: None if k in large else v for k, v in rest[index].items()}
        return {**saved, "state": rest}

    def after_loading(self, optimizer: Optimizer) -> None:
        loading, self._loading = self._loading, {}
        for weight, large in loading.items():
            optimizer.state[weight].update({k: v.to(weight.dtype) for k, v in large.items()})
        self._reserved.clear()
        self.send_away(optimizer)
