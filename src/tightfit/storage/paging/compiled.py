"""Lets a compiled module have paged weights. Its kernels read memory by address.

Its weights are plain tensors for the length of each call. What its graph saves of them is stored
as a view of the page, which is free to leave until the backward asks for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.subclasses import storage_of
from tightfit.core.versions import Versioned
from tightfit.core.views import View, is_plain
from tightfit.storage.paging.page import Page, page_in
from tightfit.storage.paging.tensor import in_memory, lend, page_of, view_of
from tightfit.storage.saved import Store, Stored, storing


class _SavedWeight:
    def __init__(self, paged_view: Tensor, weight: Tensor):
        self._paged_view, self._weight = paged_view, Versioned(weight)

    def load(self) -> Tensor:
        self._weight.check()
        return lend(self._paged_view)


@left_uncompiled
def call_with_plain_weights(
    module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with no_function_modes():
        weights: dict[Page | None, Tensor] = {page_of(w): w for w in module.parameters()}
        weights.pop(None, None)
        before = {page: Versioned(weight) for page, weight in weights.items()}

    def save(tensor: Tensor, beneath: Store) -> Stored:
        with no_function_modes():
            page = page_in(storage_of(tensor)) if is_plain(tensor) else None
            if page is not None and page in weights:
                return _SavedWeight(view_of(page, View.of(tensor)), weights[page])
        return beneath(tensor)

    with in_memory([], read_only=weights.values()), storing(save):
        try:
            return function(*args, **kwargs)
        finally:
            for page, weight in before.items():
                if page is not None and weight.has_changed():
                    page.is_dirty = True
