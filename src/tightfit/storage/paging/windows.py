"""Reads and writes a page one span at a time, so that it need never be whole on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from tightfit.core.views import View
from tightfit.storage.files import Finish
from tightfit.storage.paging.page import Page, apply
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import page_of, view_of
from tightfit.storage.timeline import Role


class Window:
    """On a span of the elements of a tensor that fills its page, in memory order.

    Making it starts the copy, unless the span is only to be written.
    """

    def __init__(self, tensor: Tensor, span: range, needs_values: bool = True):
        page = page_of(tensor)
        assert page is not None
        self._page, self._dtype, self._start = page, tensor.dtype, span.start * tensor.itemsize
        nbytes = len(span) * tensor.itemsize
        self._is_a_copy, self._changes = page.memory is None, page.changes
        self._arrive: Finish | None = None
        self._bytes: Tensor | None = None
        with page.pager.working():
            if not self._is_a_copy:
                self._bytes = page.lend(will_write=False)[self._start : self._start + nbytes]
            elif needs_values:
                self._bytes = torch.empty(nbytes, dtype=torch.uint8, device=page.device)
                self._arrive = page.fetch_part(self._start, self._bytes)

    def open(self) -> Tensor:
        assert self._bytes is not None
        if self._arrive is not None:
            self._arrive()
            self._arrive = None
            apply(self._changes, self._bytes)
        return self._bytes.view(self._dtype)

    def write(self, values: Tensor) -> Finish | None:
        """`values` is a contiguous vector. If the place fails, the page moves to the host."""
        page, bytes_ = self._page, values.view(torch.uint8)
        with page.pager.working():
            if page.memory is not None:
                target = page.lend(will_write=True)[self._start : self._start + bytes_.numel()]
                if target.data_ptr() != bytes_.data_ptr():
                    target.copy_(bytes_)
                return None
            return self._store(bytes_)

    def _store(self, bytes_: Tensor) -> Finish | None:
        page = self._page

        def store_on_the_host(error: OSError) -> None:
            page.strand(error)
            page.store_part(self._start, bytes_)()

        def finish() -> None:
            try:
                arrive()
            except OSError as error:
                store_on_the_host(error)

        try:
            page.make_home_writable()
            arrive = page.store_part(self._start, bytes_)
        except OSError as error:
            store_on_the_host(error)
            return None
        return None if bytes_.is_cpu else finish


def blank_like(pager: Pager, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """State for a dense weight, with no values yet. It is on the device only if that has room."""
    page = Page(pager, Role.STATE, weight.numel() * dtype.itemsize, weight.device)
    account = pager.account_of(page.device)
    with pager.working():
        if account is not None and account.has_spare(page.nbytes):
            page.lend(will_write=True, needs_values=False)
        else:
            try:
                page.home, page.owns_home = page.new_home(), True
            except OSError as error:
                page.strand(error)
        pager.add(page)
        return view_of(page, View(dtype, weight.shape, weight.stride(), 0))
