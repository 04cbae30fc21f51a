"""`ckpt=auto` holds the step peak to a budget, and `ckpt=fit` the total memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

import tightfit
from tightfit.budget.amounts import parse_budget
from tightfit.budget.runtime.packing import storage_format
from tightfit.lab.ckpt.strategy import Strategy
from tightfit.lab.errors import UsageError, blaming


@contextmanager
def blaming_the_budget() -> Iterator[None]:
    """Reports a budget that cannot be met as the fault of the key `ckpt.budget`."""
    try:
        yield
    except tightfit.BudgetError as error:
        raise UsageError(f"ckpt.budget: {error}") from None


@dataclass(kw_only=True)
class _Budgeted(Strategy):
    budget: str | None = None
    lossy: str | None = None
    reorder: bool | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            with blaming("ckpt.budget"):
                parse_budget(self.budget)
        if self.lossy is not None:
            with blaming("ckpt.lossy"):
                storage_format(self.lossy)


@dataclass(kw_only=True)
class Auto(_Budgeted):
    names = ("auto",)

    def plan(self, loss: Callable[[], Tensor]) -> tightfit.Plan:
        # A lossy plan changes the results, so it must follow from the seed and not from timings.
        plan = functools.partial(
            tightfit.plan,
            loss,
            lossy=self.lossy,
            reorder=bool(self.reorder),
            repeatable=self.lossy is not None,
        )
        with blaming_the_budget():
            try:
                return plan(self.budget or "50%")
            except tightfit.BudgetError as error:
                if self.budget is not None:
                    raise
                return plan(error.minimum)


@dataclass(kw_only=True)
class Total(_Budgeted):
    names = ("fit",)
    knows_of_shards = True
    offload: str | None = None

    def fit(self, loss: nn.Module, optimizer: Optimizer) -> tightfit.Fit:
        with blaming("ckpt.offload"):
            return tightfit.fit(
                loss, self.budget, optimizer, bool(self.reorder), self.lossy, self.offload
            )
