"""`Paged`: a tensor whose bytes are a page's, and come to its device when an operator needs them.

A weight becomes one in place, so it keeps its identity, its hooks and its gradient. Its storage is
then a *placeholder*, which has no memory and leads to the page. Views of it are made by torch, and
are `Paged` too, so autograd saves no bytes. There is no moment at which its values are missing.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage, nn

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.compiler import inside_a_compiled_function, only_itself_uncompiled
from tightfit.core.torch_private.graph import inside_a_custom_function
from tightfit.core.torch_private.modes import no_function_modes, no_subclass_dispatch
from tightfit.core.torch_private.subclasses import (
    CAN_REUSE_A_STORAGE_WITHOUT_AN_ADDRESS,
    PARAMETER_MARK,
    bytes_without_an_address,
    change_class,
    count_as_plain_for_foreach,
    no_torch_function,
    storage_of,
    storage_without_memory,
)
from tightfit.core.views import CACHE_LINE, PagedTensor, View, bytes_of, is_paged
from tightfit.formats.layout import is_dense
from tightfit.storage.homes import Home
from tightfit.storage.paging.page import Page, page_in
from tightfit.storage.paging.pager import Pager
from tightfit.storage.timeline import Role

SMALL = 4096  # bytes; a tensor of this size or less stays on the device
_NO_ADDRESS = (
    "this tensor shares the memory of a weight, a gradient or a state that offload pages, and was "
    "read past torch's operators, as by a C++ extension or by another thread during a step. Give "
    "that code `weight.clone()`, or leave offload out"
)
_NOT_COMPILED = (
    "a compiled function was given a weight, a gradient or a state that offload pages. It would "
    "run eagerly, with other bits. Pass it `weight.clone()`, compile the module that holds the "
    "weight, or leave offload out"
)
_DATA: Any = Tensor.data


class Pageable(PagedTensor):
    """What `Paged` shares with the paged forms of libraries' own classes of parameter."""

    plain_class: ClassVar[type[Tensor]] = Tensor
    dispatch: ClassVar[Callable[..., Any]]  # from `operators.py`, which imports this file

    @classmethod
    @only_itself_uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if inside_a_compiled_function():
            raise RuntimeError(_NOT_COMPILED)
        return Pageable.dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        replace_data(self, value)

    # Torch implements these by reading a tensor's memory, or refuses them to any subclass.

    def data_ptr(self) -> int:
        return _by_address(self, pins=True).data_ptr()

    def untyped_storage(self) -> UntypedStorage:
        page = page_of(self)
        if page is None or page.pager.is_in_step:  # where it is asked only for its identity
            return storage_of(self)  # type: ignore[no-any-return]
        return _by_address(self).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        alias = _by_address(self) if self.is_cpu else lend(self)
        return alias.requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return lend(self).tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        alias = lend(self, will_write=True).requires_grad_(self.requires_grad)
        return alias.__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        bring_back(self)
        return self.share_memory_()

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return repr(_plain_twin(self, lend(self)))

    def __format__(self, spec: str) -> str:
        return format(_plain_twin(self, lend(self)), spec)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if _plain_class(self) is not Tensor:
            with in_memory([], read_only=[self]):
                return copy.deepcopy(self, memo)
        # Torch would tell storages apart by their addresses, which pages use one after another.
        page = page_of(self) or storage_of(self)  # so that views of one page stay so
        if page not in memo:
            memo[page] = bytes_of(lend(self).untyped_storage()).clone()
        twin = View.of(self).over(memo[page]).detach().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the plain tensor's, from the home, so that the device needs no room for it."""
        alias = _by_address(self, is_for_a_file=True)
        _saved_as[alias.untyped_storage()] = self.device
        return _plain_twin(self, alias).__reduce_ex__(protocol)


class Paged(Pageable):
    __torch_function__ = no_torch_function


count_as_plain_for_foreach(Paged)


@functools.cache
def _paged_class(kind: type[Tensor]) -> type[Pageable]:
    if kind in (Tensor, nn.Parameter):
        return Paged

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Such a class makes a new instance of the result, which torch refuses for a subclass."""
        with in_memory([], read_only=[self]):
            return self.to(*args, **kwargs)

    # `kind` comes before `Tensor`, so that it keeps its own methods and `__torch_function__`.
    return type(kind.__name__, (Pageable, kind), {"plain_class": kind, "to": to})


_saved_as: weakref.WeakKeyDictionary[UntypedStorage, torch.device] = weakref.WeakKeyDictionary()


def _location_in_a_file(storage: Any) -> str | None:
    """So `torch.load` puts a paged tensor on its device, though it was saved from its home."""
    device = _saved_as.get(storage)
    return None if device is None or device == storage.device else str(device)


torch.serialization.register_package(0, _location_in_a_file, lambda *_: None)


def page_of(tensor: Tensor) -> Page | None:
    return vars(storage_of(tensor)).get("page") if is_paged(tensor) else None


def fills_its_page(tensor: Tensor) -> bool:
    return tensor.nbytes == storage_of(tensor).nbytes() and is_dense(tensor)


def lend(tensor: Tensor, will_write: bool = False, needs_values: bool = True) -> Tensor:
    """A plain alias of a paged tensor, with no history. The page stays while that lives."""
    if (page := page_of(tensor)) is None:  # torch has given it other memory, as `set_` does
        _unmark(tensor)
        return tensor.detach()
    with page.pager.working():
        lent = View.of(tensor).over(page.lend(will_write, needs_values))
        page.pager.use(page)
        return lent.conj() if tensor.is_conj() else lent


def _by_address(tensor: Tensor, pins: bool = False, is_for_a_file: bool = False) -> Tensor:
    """A plain alias for code that takes its address, and may read or write at any time.

    Between steps that is as a rule to save all tensors, which cannot all be on the device. So it
    is then an alias of the home, on the CPU.
    """
    if (page := page_of(tensor)) is None:
        return lend(tensor)
    pager = page.pager
    with pager.working():
        is_for_a_kernel = pager.is_in_step or pager.pages_results or inside_a_custom_function()
        may_stay = page.takes_room and (pager.is_in_a_fork or not pager.has_evicted)
        if (is_for_a_file or not is_for_a_kernel) and not may_stay:
            try:
                if (home := page.expose()) is not None:
                    return View.of(tensor).over(bytes_of(home))
            except OSError as error:  # after a disk has filled up, the run can still be saved
                pager.note_failure(error)
        lent = lend(tensor, will_write=True)
        if pins:
            pager.pin(lent)
        return lent


def _plain_twin(tensor: Any, alias: Tensor) -> Tensor:
    """Gives an alias the class and the attributes that the tensor had before it was paged."""
    vars(alias).update(vars(tensor))
    alias.__class__ = _plain_class(tensor)
    vars(alias).pop(PARAMETER_MARK, None)
    return alias.requires_grad_(tensor.requires_grad)


def _plain_class(tensor: Any) -> type[Tensor]:
    return nn.Parameter if PARAMETER_MARK in vars(tensor) else tensor.plain_class


def _unmark(tensor: Tensor) -> None:
    if is_paged(tensor):
        change_class(tensor, _plain_class(tensor))
        vars(tensor).pop(PARAMETER_MARK, None)


def mark_if_paged(tensor: Tensor) -> None:
    """For a tensor that may have become a view of a placeholder."""
    has_storage = tensor.layout is torch.strided and not tensor.is_nested
    if not is_paged(tensor) and has_storage and "page" in vars(storage_of(tensor)):
        mark(tensor)


def mark(tensor: Tensor) -> None:
    """If it turns out to have no page, its next operator makes it plain again."""
    if type(tensor) is nn.Parameter:
        vars(tensor)[PARAMETER_MARK] = True
    change_class(tensor, _paged_class(type(tensor)))


def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, after which the tensor is paged if the value is."""
    with no_function_modes(), no_subclass_dispatch():
        plain = value.detach() if is_paged(value) else value
        _unmark(tensor)
        try:
            _DATA.__set__(tensor, plain)
        finally:
            mark_if_paged(tensor)


def replace_data(tensor: Tensor, value: Tensor) -> None:
    """`set_data`, after which a tensor that was paged still is."""
    old = page_of(tensor)
    set_data(tensor, value)
    if old is not None and not is_paged(tensor):
        adopt(old.pager, tensor, old.role)


def view_of(page: Page, view: View) -> Tensor:
    """A new paged tensor."""
    with page.pager.working():
        placeholder = page.placeholder()
        if placeholder is None or not CAN_REUSE_A_STORAGE_WITHOUT_AN_ADDRESS:
            placeholder = storage_without_memory(page.nbytes, page.device)
            vars(placeholder)["page"], page.placeholder = page, weakref.ref(placeholder)
        bytes_ = bytes_without_an_address(placeholder, _NO_ADDRESS)
        tensor = view.over(bytes_.view(view.dtype)).detach()
    mark_if_paged(tensor)
    return tensor


def can_be_paged(tensor: Tensor) -> bool:
    """A part of a larger storage cannot, such as a gradient in DDP's bucket."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex())
        and not nn.parameter.is_lazy(tensor)
        and tensor.nbytes > SMALL
        and fills_its_page(tensor)
        and not (tensor.is_cpu and storage_of(tensor).is_shared())
    )


def adopt(
    pager: Pager, tensor: Tensor, role: Role, key: Hashable = None, home: Home | None = None
) -> None:
    """Pages a plain tensor in place, if it can be. Its memory stays while anything else uses that.

    With a `home` that holds its bytes already, it lets go of its memory at once.
    """
    with pager.working():
        if not can_be_paged(tensor):
            return
        memory = storage_of(tensor)
        if (page := page_in(memory)) is None:
            lead = memory.data_ptr() % CACHE_LINE if tensor.is_cpu else 0
            page = Page(pager, role, tensor.nbytes, tensor.device, lead)
            if home is None:
                page.take(memory, is_dirty=True)
            else:
                page.home = home
            pager.add(page, key)
        set_data(tensor, view_of(page, View.of(tensor)))


def bring_back(tensor: Tensor) -> None:
    """Makes it plain again. Paged views of it go on sharing its memory."""
    if (page := page_of(tensor)) is not None:
        with page.pager.working():
            if page.is_mapped:
                page.evict()
            set_data(tensor, lend(tensor, will_write=True))


@contextmanager
def in_memory(tensors: Iterable[Tensor], read_only: Iterable[Tensor] = ()) -> Iterator[None]:
    """Within it, these are plain tensors, for code that works on their memory directly."""
    paged: list[tuple[Tensor, Tensor]] = []
    try:
        for group, will_write in ((tensors, True), (read_only, False)):
            for tensor in filter(is_paged, group):
                paged.append((tensor, tensor.detach()))
                set_data(tensor, lend(tensor, will_write))
        yield
    finally:
        for tensor, alias in paged:
            if page_in(storage_of(tensor)) is page_of(alias):  # or else it has got new `.data`
                set_data(tensor, alias)


def updating_in_memory(weight: Any, state: dict[str, Any]) -> AbstractContextManager[None]:
    """`in_memory`, for an optimiser's kernel. The state that it makes is paged afterwards."""
    page = page_of(weight)
    return nullcontext() if page is None else _updating(page.pager, weight, state)


@contextmanager
def _updating(pager: Pager, weight: Any, state: dict[str, Any]) -> Iterator[None]:
    with in_memory([weight, *tensors_in(state)], read_only=[weight.grad]):
        yield
    for tensor in tensors_in(state):
        adopt(pager, tensor, Role.STATE)
