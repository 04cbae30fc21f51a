"""Budgets as people write them, and the error for one that cannot be met."""

from __future__ import annotations

import math
import numbers
import re
from typing import NamedTuple

_AMOUNT = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:(%)|(?:([kmgt])(i?))?b?)")
_LARGEST_NUMBER = 1e30


class BudgetError(ValueError):
    """Even the least way to run does not fit the budget. The message says what holds the bytes.

    Args:
        message: What the error says.
        minimum: The least budget that works, in bytes. It is also an attribute.

    Example:
        >>> import torch, tightfit
        >>> from torch import nn
        >>> model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU()), torch.randn(512, 32)
        >>> try:
        ...     plan = tightfit.plan(lambda: model(x).sum(), "1KiB")
        ... except tightfit.BudgetError as error:
        ...     plan = tightfit.plan(lambda: model(x).sum(), error.minimum)
        >>> plan.budget_bytes > 1024
        True
    """

    def __init__(self, message: str, minimum: int):
        super().__init__(message, minimum)  # both, so that it survives pickling
        self.minimum = minimum

    def __str__(self) -> str:
        return str(self.args[0])


class Budget(NamedTuple):
    amount: float
    is_share: bool

    @property
    def takes_the_least(self) -> bool:
        """Whether it is "min". Its amount is then zero, since only a run can tell."""
        return self.amount == 0

    def in_bytes(self, plain_peak: int) -> int:
        return math.floor(self.amount * plain_peak if self.is_share else self.amount)


def parse_budget(budget: object) -> Budget:
    """Reads "2GB" and "2G" as powers of 1,000, and "2GiB" as powers of 1,024, in any case."""
    advice = (
        "use a number of bytes, a size such as '2GiB' or '512MB', a share such as '40%', or 'min'"
    )
    if isinstance(budget, bool) or not isinstance(budget, (str, numbers.Real)):
        raise TypeError(f"a budget cannot be {budget!r}; {advice}")
    text = budget if isinstance(budget, str) else repr(float(budget))
    if text.strip().lower() == "min":
        return Budget(0, is_share=False)
    match = _AMOUNT.fullmatch(text.strip().lower())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"cannot read {budget!r} as a budget above zero; {advice}")
    number, percent, prefix, binary = float(match[1]), *match.groups()[1:]
    if number > _LARGEST_NUMBER:
        raise ValueError(f"a budget of {budget!r} is beyond any machine; {advice}")
    if percent:
        return Budget(number / 100, is_share=True)
    is_a_small_fraction = number % 1 != 0 and number < 1000
    if not prefix and (number <= 1 or is_a_small_fraction):  # such as 0.4 for 40%, or 1.5 for GiB
        raise ValueError(f"a budget of {budget!r} has no unit, and so would be bytes; {advice}")
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return Budget(number * (1024 if binary else 1000) ** power, is_share=False)
