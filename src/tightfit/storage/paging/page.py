"""A *page* is the bytes of one weight, gradient or state, wherever they are just now.

They are in `memory` on the device, in a `home` in the pager's place, or in both. The memory is
lent as ordinary tensors, and leaves the device only while none of those is alive.

Callers hold the pager's lock. Any allocation here may make the guard evict other pages.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from tightfit.core.torch_private.tensors import users_of
from tightfit.core.views import bytes_of
from tightfit.storage.files import Finish, cannot_offload
from tightfit.storage.homes import Home, HostHome
from tightfit.storage.places import ANOTHER_FOLDER
from tightfit.storage.timeline import Role

if TYPE_CHECKING:
    from tightfit.storage.paging.pager import Pager

Change = Callable[[Tensor], object]
"""Changes any vector of a page's bytes in place, each element by itself."""

_COPIED_AT_ONCE = 1 << 20  # bytes, from one home to another
_MOST_CHANGES = 4

_by_memory: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Page]]
_by_memory = weakref.WeakKeyDictionary()


def page_in(memory: UntypedStorage) -> Page | None:
    """The page whose memory this is."""
    page = _by_memory[memory]() if memory in _by_memory else None
    return page if page is not None and page.memory is memory else None


class Page:
    def __init__(self, pager: Pager, role: Role, nbytes: int, device: torch.device, lead: int = 0):
        """Some CPU kernels round by the alignment, so it stays `lead` bytes into a cache line."""
        self.pager, self.role, self.nbytes, self.device = pager, role, nbytes, device
        self._lead = lead
        self.key: Hashable = None  # the same for the gradient of one weight in each iteration
        self.placeholder: Callable[[], UntypedStorage | None] = lambda: None  # see `tensor.py`
        self.memory: UntypedStorage | None = None
        self.is_dirty = False  # the memory differs from the home
        self.is_mapped = False  # the memory is the home itself, and so takes no room
        self.home: Home | None = None
        self.owns_home = False  # or else it may only read that
        self.changes: tuple[Change, ...] = ()  # that the home's bytes have yet to get
        self.is_stranded = False  # its home is on the host, since its place has failed
        self._finish_copy: Finish | None = None  # of one that may be on its way
        self._is_arriving = False

    @property
    def takes_room(self) -> bool:
        return self.memory is not None and not self.is_mapped

    def is_in_use(self) -> bool:
        copies = 0 if self._finish_copy is None else 1  # a copy on its way holds one tensor
        return self.memory is not None and users_of(self.memory) > copies

    def take(self, memory: UntypedStorage, is_dirty: bool, is_mapped: bool = False) -> None:
        _by_memory[memory] = weakref.ref(self)
        self.memory, self.is_dirty, self.is_mapped = memory, is_dirty, is_mapped
        self.pager.note(self)

    # To the device.

    def lend(self, will_write: bool, needs_values: bool = True) -> Tensor:
        """Its bytes, which stay on the device for as long as the result or a view of it lives."""
        if self.is_mapped:
            self.pager.check_the_process()
        lent = self._fetch(needs_values) if self.memory is None else bytes_of(self.memory)
        if self._is_arriving or will_write:
            self._finish(lent)
        self.is_dirty |= will_write
        return lent

    def prefetch(self) -> None:
        self._fetch(needs_values=True)

    def _fetch(self, needs_values: bool) -> Tensor:
        """Returns the bytes, which may still be on their way."""
        lent = self.pager.allocate(self, self.nbytes + self._lead)
        if self._lead:
            lent = bytes_of(lent.untyped_storage()[self._lead :])
        if needs_values:
            self._finish_copy, self._is_arriving = self.fetch_part(0, lent.detach()), True
        self.take(lent.untyped_storage(), is_dirty=not needs_values)
        return lent

    def fetch_part(self, start: int, bytes_: Tensor) -> Finish:
        """From the home. The `changes` are still to be made."""
        assert self.home is not None
        self.pager.check_the_process()
        self.pager.place.traffic.read += bytes_.numel()
        return self.home.fetch(start, bytes_)

    def _finish(self, bytes_: Tensor | None = None) -> None:
        """Ends the copy that may be on its way. One that arrives needs the `bytes_`."""
        finish, self._finish_copy = self._finish_copy, None
        if self._is_arriving:
            self._is_arriving = False
            if finish is not None and bytes_ is not None:
                finish()
                apply(self.changes, bytes_)
        elif finish is not None:
            self._write_or_stay_dirty(finish)

    # Away from it.

    def start_writing_back(self) -> None:
        if not self.is_dirty or self.is_mapped:
            return
        assert self.memory is not None
        if not self.owns_home:
            self.home, self.owns_home = self.new_home(), True
        self.changes, self.is_dirty = (), False
        memory = bytes_of(self.memory)
        self._finish_copy = self._write_or_stay_dirty(lambda: self.store_part(0, memory))
        if self.device.type == "cpu":  # where it has ended already
            self._finish_copy = None

    def store_part(self, start: int, bytes_: Tensor) -> Finish:
        assert self.home is not None
        self.pager.check_the_process()
        self.pager.place.traffic.written += bytes_.numel()
        return self.home.store(start, bytes_)

    def _write_or_stay_dirty(self, write: Callable[[], Finish | object]) -> Finish | None:
        try:
            result = write()
        except BaseException as error:
            self.is_dirty = True
            if isinstance(error, OSError):
                raise cannot_offload(error, self.nbytes, self.pager.place, ANOTHER_FOLDER) from None
            raise
        return result if callable(result) else None

    def evict(self) -> bool:
        """False if its memory is in use, and stays."""
        if self.is_in_use():
            return False
        self.start_writing_back()
        self._finish()
        assert self.memory is not None
        memory, is_mapped = weakref.ref(self.memory), self.is_mapped
        self.memory, self.is_mapped = None, False
        if (held := memory()) is not None and not is_mapped:  # as a storage, and by no tensor
            self.take(held, is_dirty=True)
            return False
        self.pager.note(self)
        return True

    def new_home(self) -> Home:
        self.pager.check_the_process()
        return self.pager.place.new_home(self.nbytes, self.device, self._lead)

    def make_home_writable(self) -> None:
        """While it is away: gives it a home of its own that holds its true values."""
        if self.owns_home and not self.changes:
            return
        self.move_to(self.new_home())

    def move_to(self, home: Home) -> None:
        for start in range(0, self.nbytes, _COPIED_AT_ONCE):
            length = min(_COPIED_AT_ONCE, self.nbytes - start)
            part = torch.empty(length, dtype=torch.uint8, device=self.device)
            self.fetch_part(start, part)()
            apply(self.changes, part)
            self.pager.place.traffic.written += length
            home.store(start, part)()
        self.home, self.owns_home, self.changes = home, True, ()

    def strand(self, error: OSError) -> None:
        """Its place has failed within an update, which must end. It waits on the host meanwhile."""
        home = HostHome(torch.empty(self.nbytes, dtype=torch.uint8, device="cpu"), self.device)
        if self.home is None:
            self.home, self.owns_home = home, True
        else:
            self.move_to(home)
        self.pager.failure, self.is_stranded = error, True
        self.pager.note_failure(error)

    def try_to_return(self) -> None:
        if self.memory is None:
            with suppress(OSError):
                self.move_to(self.new_home())
                self.is_stranded = False
        elif self.takes_room:
            self._finish(bytes_of(self.memory))
            self.home, self.owns_home, self.changes = None, False, ()
            self.is_dirty, self.is_stranded = True, False

    def expose(self) -> UntypedStorage | None:
        """Its true values as the CPU's memory, which takes no room. None if it is in use."""
        self.pager.check_the_process()
        if self.is_mapped:
            return self.memory
        if self.memory is not None and not self.evict():
            return None
        self.make_home_writable()
        assert self.home is not None
        self.pager.exposed.append(storage := self.home.storage())
        if self.device.type == "cpu":  # operators use it too, so both see each other's writes
            self.take(storage, is_dirty=False, is_mapped=True)
        return storage

    # Changes that need not be written.

    def defer(self, change: Change) -> bool:
        """Makes a change each time that the page is read from its home, if that saves a write."""
        if self.is_dirty or self.is_mapped or len(self.changes) >= _MOST_CHANGES:
            return False
        if self.memory is not None:
            self._finish(lent := bytes_of(self.memory))
            change(lent)
        self.changes += (change,)
        return True


def apply(changes: Iterable[Change], bytes_: Tensor) -> None:
    for change in changes:
        change(bytes_)
