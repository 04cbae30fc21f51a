"""Follows the lookups of embedding tables, whose gradients may be half of all the gradients.

The guard drops a tensor only if the backward is sure to have room to rebuild it, beside all the
gradients. But whatever is saved after a table's last lookup is read before its gradient exists.
A table that is also a head has its gradient by then, and the lookup's is added to that by rows.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Set

import torch
from torch import Tensor, nn

from tightfit.core.views import is_paged
from tightfit.fit.tensors import gradient_bytes
from tightfit.logits.ledger import TileLedger
from tightfit.logits.lookup_gradient import add_gradient_by_rows


class Lookups:
    def __init__(self, device: torch.device, ledger: TileLedger):
        self._device, self._ledger = device, ledger
        # These go by the module's name.
        self._weights: dict[str, weakref.ref[nn.Parameter]] = {}  # that no other module shares
        self.of_heads: set[str] = set()  # those that a head may share
        self._in_this_step = Counter[str]()
        self._in_the_last_step = Counter[str]()  # that had any

    def look_for_tables_in(self, model: nn.Module, head_shapes: Set[tuple[int, int]]) -> None:
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        tables = {
            name: weight
            for name, module in model.named_modules(prefix=type(model).__name__)
            if isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        }
        self._weights = {name: weakref.ref(w) for name, w in tables.items() if owners[id(w)] == 1}
        self.of_heads = {name for name, w in tables.items() if tuple(w.shape) in head_shapes}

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

    def add_by_rows(self, module: nn.Module, output: object) -> None:
        """For a call of one of `of_heads`."""
        if type(output) is Tensor and output.requires_grad:
            for table in module.parameters(recurse=False):
                add_gradient_by_rows(output, table, self._ledger)
