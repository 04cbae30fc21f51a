"""Tells which calls of torch's functions draw from a default generator.

A generator's state cannot show whether a forward drew from it, since a loader's thread may have.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.graph import is_of_torch_ops

_ALWAYS = (
    *("rand", "bernoulli", "normal", "uniform", "multinomial", "poisson", "binomial", "cauchy"),
    *("exponential", "geometric", "log_normal", "standard_gamma", "sample_dirichlet", "rrelu"),
    *("gumbel_softmax", "fractional_max_pool", "kaiming"),
)
_WITH_DROPOUT = ("dropout", "attention", "lstm", "gru", "rnn_")
_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})


@functools.lru_cache(maxsize=4096)
def _always_draws(function: Any) -> bool:
    name = getattr(function, "__name__", "").lstrip("_")
    return is_of_torch_ops(function) or (name.startswith(_ALWAYS) and name != "normalize")


def may_draw(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return _always_draws(function) or any(part in name for part in _WITH_DROPOUT)


def device_drawn_on(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.device | None:
    """For a call with no `generator`, of a function that `may_draw`. None if it draws nothing."""
    if not _always_draws(function):
        rates = kwargs.get("p"), kwargs.get("dropout_p"), *(x for x in args if type(x) is float)
        if not any(rates) or not kwargs.get("training", True):
            return None
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    return tensors[0].device if tensors else torch.get_default_device()


def draws_within_cudnn(function: Any, args: Sequence[Any]) -> bool:
    """Whether it is a recurrent layer whose dropout draws from a state that only cuDNN holds."""
    if function not in _RECURRENT:
        return False
    at = next((at for at, value in enumerate(args) if type(value) is float), None)
    if at is None:
        return False
    layers, rate, is_training = args[at - 1 : at + 2]
    has_dropout = layers > 1 and rate > 0 and is_training
    return bool(has_dropout and torch.backends.cudnn.is_acceptable(args[0]))
