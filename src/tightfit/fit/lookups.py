"""Tells when the gradient of an embedding table comes, which may be half of all the gradients.

The guard drops a tensor only if the backward is sure to have room to rebuild it, beside all the
gradients. But whatever is saved after a table's last lookup is read before its gradient exists.
"""

from __future__ import annotations

import weakref
from collections import Counter

import torch
from torch import nn

from tightfit.core.views import is_paged
from tightfit.fit.tensors import gradient_bytes


class Lookups:
    def __init__(self, device: torch.device):
        self._device = device
        # These go by the module's name.
        self._weights: dict[str, weakref.ref[nn.Parameter]] = {}  # that no other module shares
        self._in_this_step = Counter[str]()
        self._in_the_last_step = Counter[str]()  # that had any

    def look_for_tables_in(self, model: nn.Module) -> None:
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        self._weights = {
            name: weakref.ref(weight)
            for name, module in model.named_modules(prefix=type(model).__name__)
            if isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
            if owners[id(weight)] == 1
        }

    def begin_step(self) -> None:
        if self._in_this_step:
            self._in_the_last_step, self._in_this_step = self._in_this_step, Counter()

    def note_call(self, name: str) -> int:
        """Returns the bytes of a gradient that is to come, if this is a table's last lookup."""
        if name not in self._weights or not torch.is_grad_enabled():
            return 0
        self._in_this_step[name] += 1
        weight = self._weights[name]()
        if self._in_this_step[name] != self._in_the_last_step[name] or weight is None:
            return 0
        is_to_come = weight.requires_grad and weight.grad is None and not is_paged(weight)
        return gradient_bytes([weight], self._device) if is_to_come else 0
