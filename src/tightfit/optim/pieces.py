"""A span of a weight, with that of its gradient and state, as an optimiser's twin gets them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tightfit.core.versions import Versioned
from tightfit.core.views import is_paged, is_plain
from tightfit.formats.layout import flat, is_dense
from tightfit.optim.samples import is_per_element
from tightfit.optim.spans import cuts_keep_the_bits
from tightfit.storage.files import Finish
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import SMALL, fills_its_page
from tightfit.storage.paging.windows import Window, blank_like


def _is_a_vector(tensor: Tensor) -> bool:
    return is_plain(tensor) or (is_paged(tensor) and fills_its_page(tensor))


def can_be_cut(weight: Tensor, *others: Tensor) -> bool:
    """Whether the weight, and others such as its gradient, are vectors in one order."""
    if weight.is_complex() or not (all(map(_is_a_vector, (weight, *others))) and is_dense(weight)):
        return False
    if weight.is_cpu and not cuts_keep_the_bits():
        return False
    return all(_have_one_order(weight, other) for other in others)


def _have_one_order(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())


class Piece:
    """The span is in memory order. The pieces of one weight share `wide`."""

    def __init__(
        self,
        weight: Any,
        span: range,
        state: dict[str, Any],
        wide: dict[str, Tensor],
        pager: Pager | None,
    ):
        """`wide` holds the state that has a value for each element.

        With a `pager`, only this span of what is paged comes to the device.
        """
        self._weight, self.span, self._state, self._wide = weight, span, state, wide
        self._pager, self._is_whole = pager, len(span) == weight.numel()
        self._windows: dict[int, Window] = {}  # by the identity of the tensor
        self._views: dict[str, Tensor] = {}
        self._gradient: Versioned | None = None

    def prefetch(self) -> None:
        if self._pager is not None:
            tensors = self._weight, self._weight.grad, *self._state.values()
            self._windows = {id(t): Window(t, self.span) for t in tensors if is_paged(t)}

    def _part(self, tensor: Tensor) -> Tensor:
        if (window := self._windows.get(id(tensor))) is not None:
            vector = window.open()
            return vector.as_strided(tensor.shape, tensor.stride()) if self._is_whole else vector
        if self._is_whole:
            return tensor
        return flat(tensor.detach())[self.span.start : self.span.stop]

    def open(self) -> tuple[Tensor, dict[str, Any]]:
        """The weight and the state for the twin. Each piece advances its own copy of a count."""
        weight, state = self._weight, dict(self._state)
        for name, value in self._state.items():
            if is_per_element(value):
                state[name] = self._views[name] = self._part(self._wide[name])
            elif isinstance(value, Tensor) and self.span.stop < weight.numel():
                state[name] = value.clone()
        if self._windows or not self._is_whole:
            weight = self._part(weight).detach()
            weight.grad = self._part(self._weight.grad)
            self._gradient = Versioned(weight.grad)
        return weight, state

    def close(self, weight: Any, state: dict[str, Any], has_new_gradient: bool) -> list[Finish]:
        """Takes what the twin has made of them. Returns the copies that are still on their way.

        The optimiser sees new state only after the last piece, so that each piece starts it.
        """
        wide, written = self._wide, []
        if id(self._weight) in self._windows:
            written.append((self._weight, weight))
            torch.autograd.graph.increment_version(self._weight)
        has_new_gradient |= self._gradient is not None and self._gradient.has_changed()
        if has_new_gradient and id(self._weight.grad) in self._windows:
            written.append((self._weight.grad, weight.grad))
        for name, value in state.items():
            if not is_per_element(value):
                continue
            if name not in wide:
                wide[name] = self._new_state(value)
            if self._pager is not None and is_paged(wide[name]):
                written.append((wide[name], value))
            elif self._is_whole:
                wide[name] = value
            elif value is not self._views.get(name):
                self._part(wide[name]).copy_(value)
        leaving = [self._window_on(whole).write(flat(part)) for whole, part in written]
        if self.span.stop == self._weight.numel():
            self._state.update({name: wide.get(name, value) for name, value in state.items()})
        self._views, self._windows, self._gradient = {}, {}, None
        return [finish for finish in leaving if finish is not None]

    def _window_on(self, tensor: Tensor) -> Window:
        return self._windows.get(id(tensor)) or Window(tensor, self.span, needs_values=False)

    def _new_state(self, part: Tensor) -> Tensor:
        weight, pager = self._weight, self._pager
        is_large = weight.numel() * part.itemsize > SMALL
        if pager is not None and is_large and pager.place.takes_from(weight.device):
            return blank_like(pager, weight, part.dtype)
        if self._is_whole:
            return part
        return torch.empty_strided(
            weight.shape, weight.stride(), dtype=part.dtype, device=weight.device
        )
