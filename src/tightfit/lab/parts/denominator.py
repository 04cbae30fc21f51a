"""What a loss divides its sum by. The pieces of a batch are weighted by their shares of that.

For most losses it is the number of targets. Torch's `cross_entropy` and `nll_loss` leave out an
`ignore_index`, and with class weights they divide by the sum of the targets' weights. A loss may
call them anywhere, and with weights that change, so its calls are watched.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tightfit.lab.data.batches import IGNORED

_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}


class Denominator:
    """That of the loss's latest call. Nothing here waits for the device."""

    def __init__(self) -> None:
        self.weights: Tensor | None = None
        self.ignored = IGNORED

    def watching(self) -> TorchFunctionMode:
        """Wraps a call of the loss."""
        self.weights, self.ignored = None, IGNORED
        return _LossCalls(self)

    def of(self, targets: Tensor) -> Tensor:
        """For targets that are integers."""
        is_counted = (targets != IGNORED) & (targets != self.ignored)
        if self.weights is None:
            return is_counted.sum()
        weights = self.weights.to(targets.device).float()
        return (weights[targets.where(is_counted, 0)] * is_counted).sum()

    def with_one_that_counts(self, targets: Tensor) -> Tensor:
        """A mean over nothing is NaN, even with a share of 0, so such targets become any class."""
        stand_in: Any = 1 if self.ignored == 0 else 0
        if self.weights is not None:
            classes = self.weights.topk(min(2, len(self.weights))).indices.to(targets.device)
            stand_in = classes[0].where(classes[0] != self.ignored, classes[-1])
        return targets.where(self.of(targets) > 0, stand_in)


class _LossCalls(TorchFunctionMode):
    def __init__(self, denominator: Denominator):
        super().__init__()
        self._denominator = denominator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SIGNATURES:
            call = _SIGNATURES[func].bind(*args, **kwargs or {})
            call.apply_defaults()
            given = call.arguments
            if given["reduction"] == "mean" and not given["target"].is_floating_point():
                self._denominator.weights = given["weight"]
                self._denominator.ignored = given["ignore_index"]
        return func(*args, **kwargs or {})
