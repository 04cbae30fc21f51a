"""Keeps a resume within the budget, under `offload=`.

A trainer reads a whole checkpoint and hands it to an optimiser that `fit` has never seen, all
before the first call. Torch has no hook for either. So on first use both functions are wrapped, for
the life of the process. They do nothing more than before unless some run is paging.
"""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from tightfit.budget.guard.pages import PageAccount
from tightfit.core.nested import map_leaves
from tightfit.core.torch_private.tensors import after_reading_each_storage
from tightfit.core.views import bytes_of, is_plain
from tightfit.fit.paging import page_the_state, state_of
from tightfit.storage.homes import home_behind
from tightfit.storage.mappings import private_mappings
from tightfit.storage.paging.operators import away_copy
from tightfit.storage.paging.pager import Pager
from tightfit.storage.paging.tensor import SMALL, adopt, fills_its_page, page_of
from tightfit.storage.timeline import Role

_pagers: weakref.WeakKeyDictionary[Pager, int] = weakref.WeakKeyDictionary()  # with their process


def keep_resumes_within_the_budget(pager: Pager) -> None:
    _pagers[pager] = os.getpid()
    _wrap_torch()


def leave_resumes_alone(pager: Pager) -> None:
    _pagers.pop(pager, None)


@functools.cache
def _wrap_torch() -> None:
    after_reading_each_storage(_in_a_file_if_short)
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        pager = next((page.pager for page in map(page_of, weights) if page is not None), None)
        if pager is None or pager not in _pagers:
            return load(self, state_dict)
        paged = _with_paged_state(pager, state_dict, weights)
        pages_results, pager.pages_results = pager.pages_results, True  # it may cast or copy them
        try:
            load(self, paged)
        finally:
            pager.pages_results = pages_results
        return page_the_state(pager, state_of(self))

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _in_a_file_if_short(storage: UntypedStorage) -> UntypedStorage:
    """On a CPU, what `torch.load` reads counts against the budget."""
    if storage.device.type != "cpu" or storage.nbytes() <= SMALL:
        return storage
    for pager, process in list(_pagers.items()):
        account = pager.account_of(storage.device)
        if process == os.getpid() and isinstance(account, PageAccount) and account.is_half_full():
            with pager.working():
                account.trim_the_heap()
                home = pager.place.new_home(storage.nbytes(), storage.device)
                home.store(0, bytes_of(storage))()
                return home.storage()
    return storage


def _with_paged_state(pager: Pager, saved: dict[str, Any], weights: list[Tensor]) -> dict[str, Any]:
    indices = (index for group in saved["param_groups"] for index in group["params"])
    state = dict(saved["state"])
    for index, weight in zip(indices, weights, strict=False):  # torch checks the counts
        if index in state and pager.place.takes_from(weight.device):
            state[index] = map_leaves(state[index], functools.partial(_paged, pager, weight.device))
    return {**saved, "state": state}


def _paged(pager: Pager, device: torch.device, value: Any) -> Any:
    if type(value) is not Tensor or not is_plain(value) or value.nbytes <= SMALL:
        return value
    if value.is_complex():
        return value
    account = pager.account_of(device)
    if account is not None and account.has_spare(value.nbytes):
        adopt(pager, paged := value.detach().to(device, copy=True), Role.STATE)
    else:
        values = value.detach() if fills_its_page(value) else value.detach().clone()
        home = home_behind(values.untyped_storage(), private_mappings)
        paged = away_copy(pager, values, device, Role.STATE, home)
        page = page_of(paged)
        assert page is not None
        if home is not None and home.is_writable:  # ours, from `torch.load`
            page.owns_home = True
        with pager.working():
            page.make_home_writable()  # a trainer may overwrite its checkpoint
    vars(paged).update(vars(value))  # packed state names its format there
    return paged
