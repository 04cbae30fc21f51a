"""Chooses which of a run's tensors are paged, under `offload=`.

A *paged* tensor's bytes wait on the host or in a folder whenever the guard needs their room, and
come back when an operator reads them. `storage/paging/` does the moving.
"""

from __future__ import annotations

import errno
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.nested import tensors_in
from tightfit.core.torch_private.autocast import watch_operators
from tightfit.core.torch_private.hooks import hooks_on, remove_gradient_hook
from tightfit.core.torch_private.subclasses import storage_of
from tightfit.core.torch_private.tensors import users_of
from tightfit.core.views import is_paged
from tightfit.storage.homes import Home, home_behind
from tightfit.storage.mappings import Mapping, private_mappings
from tightfit.storage.meter import format_bytes
from tightfit.storage.paging import overrides
from tightfit.storage.paging.page import page_in
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import adopt, bring_back, can_be_paged, page_of
from tightfit.storage.places import Folder
from tightfit.storage.timeline import Role


class PagedWeights:
    """Being paged costs a weight nothing but some Python, until the guard needs its room."""

    def __init__(self, pager: Pager):
        overrides.register()
        watch_operators()
        self.pager = pager
        self._staying: set[int] = set()  # the identities of weights that are not to be paged

    def take(self, model: nn.Module, may_yet_move: bool = False) -> None:
        """A model that `may_yet_move` to an accelerator is paged even if it waits where it is."""
        staying = list(_read_by_address(model))
        if not (may_yet_move and torch.accelerator.is_available()):
            staying += (w for w in model.parameters() if not self.pager.place.takes_from(w.device))
        self._staying = set(map(id, staying))
        release(staying)
        self.follow(model.parameters())

    def follow(self, weights: Iterable[nn.Parameter]) -> None:
        """Weights may be new, or be trained from now on."""
        mappings = functools.cache(private_mappings)
        for weight in weights:
            if not is_paged(weight):
                if not self._is_to_be_paged(weight):
                    continue
                adopt(self.pager, weight, Role.WEIGHT, home=_file_behind(weight, mappings))
                _page_the_gradient(weight)
            if weight.requires_grad and _after_accumulating not in hooks_on(weight):
                weight.register_post_accumulate_grad_hook(_after_accumulating)

    def _is_to_be_paged(self, weight: Tensor) -> bool:
        is_a_weight = isinstance(weight, nn.Parameter)  # `functional_call` puts others there
        return is_a_weight and id(weight) not in self._staying and can_be_paged(weight)


def _file_behind(weight: Tensor, mappings: Callable[[], Sequence[Mapping]]) -> Home | None:
    """A weight that was loaded by mapping a file is read from there, unless it shares memory."""
    storage = storage_of(weight)
    return home_behind(storage, mappings) if users_of(storage) == 1 else None


def _read_by_address(module: nn.Module) -> Iterator[nn.Parameter]:
    """Scripted code and cuDNN's recurrent kernels take their weights' addresses."""
    if isinstance(module, (nn.RNNBase, torch.jit.ScriptModule)):
        yield from module.parameters()
    else:
        for child in module.children():
            yield from _read_by_address(child)


def _after_accumulating(weight: Any) -> None:
    """DDP's hook comes next, and asks for the gradient's address. So until then it is plain."""
    if (page := page_of(weight)) is not None and weight.grad is not None:
        with page.pager.working():
            bring_back(weight.grad)
            page.pager.after_this_node(functools.partial(_page_the_gradient, weight))


def _page_the_gradient(weight: Tensor) -> None:
    page, gradient = page_of(weight), weight.grad
    if page is None or gradient is None or gradient.requires_grad or not can_be_paged(gradient):
        return
    if page_in(storage_of(gradient)) or users_of(storage_of(gradient)) == 1:  # no bucket of DDP's
        adopt(page.pager, gradient, Role.GRADIENT, key=("gradient", page.key))


def release(weights: Iterable[nn.Parameter]) -> None:
    """Brings them back for good, with their gradients."""
    for weight in filter(is_paged, weights):
        remove_gradient_hook(weight, _after_accumulating)
        bring_back(weight)
        if weight.grad is not None:
            bring_back(weight.grad)


def state_of(optimizer: Optimizer) -> list[Tensor]:
    return tensors_in(list(optimizer.state.values()))


def page_the_state(pager: Pager, state: Iterable[Tensor]) -> None:
    for tensor in state:
        if pager.place.takes_from(tensor.device) and tensor.grad_fn is None:
            adopt(pager, tensor, Role.STATE)
            if (page := page_of(tensor)) is not None and page.role is Role.SCRATCH:
                page.role = Role.STATE


def check_room(pager: Pager, nbytes: int) -> None:
    """Before so many bytes in all have to wait in the pager's place."""
    place = pager.place
    placed = sum(page.nbytes for page in list(pager.pages) if page.home is not None)
    if (missing := nbytes - placed) <= (free := place.free_bytes()):
        return
    is_a_folder = isinstance(place, Folder)
    way_out = "Free some space there, or name another" if is_a_folder else "Give offload= a folder"
    raise OSError(
        errno.ENOSPC if is_a_folder else errno.ENOMEM,
        f"offload needs {format_bytes(missing)} more in {place} for weights, gradients and "
        f"optimiser state, but {format_bytes(free)} is free. {way_out}. Nothing has changed",
    )
