"""Where rows of the logits come from: the one copy that is held, or the head's own operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.tensors import storage_has_one_tensor, versions_of
from tightfit.logits.formulas import Rows, Source
from tightfit.replay.fingerprint import differing, fingerprint

_BLOCKS = 8  # at least, so that a block is a small share of the logits
_EFFICIENT_ROWS = 128  # a product of fewer rows spends its time on reading the weight


class _Unchanged:
    """Notices a change to tensors, even by a fused optimiser, which leaves their versions alone."""

    def __init__(self, tensors: Sequence[Tensor], samples_devices: bool):
        self._tensors, self._versions = tensors, versions_of(tensors)
        self._sampled = [tensor for tensor in tensors if tensor.is_cpu or samples_devices]
        self._samples = [fingerprint(tensor, whole=False) for tensor in self._sampled]

    def holds(self, may_wait: bool) -> bool:
        if versions_of(self._tensors) != self._versions:
            return False
        if not (may_wait or all(tensor.is_cpu for tensor in self._tensors)):
            return True
        return not differing(self._samples, [fingerprint(t, whole=False) for t in self._sampled])


class StoredLogits(Source):
    """Logits that torch has computed whole."""

    def __init__(self, logits: Tensor):
        super().__init__(logits.shape[-1], logits.dtype)
        self._take(logits)

    def _take(self, logits: Tensor) -> None:
        # Detached last, because a view would hold its base, as a second tensor on the storage.
        self._memory: Tensor | Callable[[], Tensor] = logits.detach().view(-1, self.width).detach()
        self._unchanged = _Unchanged([self.memory], samples_devices=False)

    @property
    def memory(self) -> Tensor:
        if not isinstance(self._memory, Tensor):
            self._take(self._memory())
        assert isinstance(self._memory, Tensor)
        return self._memory

    def give_up_memory(self, read_back: Callable[[], Tensor]) -> None:
        """Something else has been written over it. The logits come back if they are read again."""
        self._memory, self._unchanged = read_back, _Unchanged([], samples_devices=False)

    def block_rows(self, tile_rows: int) -> int:
        return tile_rows

    def block(self, rows: Rows) -> Tensor:
        return self.memory[rows] if isinstance(rows, slice) else self.memory.index_select(0, rows)

    def check(self) -> None:
        if not self._unchanged.holds(may_wait=False):
            raise RuntimeError(
                "The logits were changed in place after the loss had read them, and this plan "
                "holds no other copy. Change a clone, or plan on a step that makes this change."
            )

    def is_private(self) -> bool:
        """Whether no other tensor shares its memory."""
        return storage_has_one_tensor(self.memory)


class Gradients(NamedTuple):
    """Those of a head's operands that need one. The sums over rows are in float32 at least."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Product(Source):
    """Logits that are computed from the head's operands each time that rows are needed."""

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor | None],
        needs: Sequence[bool],
        dtype: torch.dtype,
    ):
        hidden, self._weight, self._bias = (
            None if each is None else each.detach().to(dtype) for each in operands
        )
        assert hidden is not None
        assert self._weight is not None
        super().__init__(len(self._weight), dtype)
        self._hidden, self.needs = hidden.reshape(-1, hidden.shape[-1]), needs
        held = [each for each in (self._hidden, self._weight, self._bias) if each is not None]
        self._unchanged = _Unchanged(held, samples_devices=True)
        self.has_run_backward = False  # so an optimiser may have stepped

    def block_rows(self, tile_rows: int) -> int:
        count, features = self._hidden.shape
        rows = min(max(features, _EFFICIENT_ROWS), count // _BLOCKS)
        return max(rows // tile_rows, 1) * tile_rows

    def block(self, rows: Rows) -> Tensor:
        assert self._weight is not None
        return F.linear(self._hidden[rows], self._weight, self._bias)

    def check(self) -> None:
        if not self._unchanged.holds(may_wait=self.has_run_backward and running_node() is None):
            raise RuntimeError(
                "These logits were never stored, because of `reorder=True`, and the head's weight "
                "or input has been modified by an inplace operation since the forward. Read them "
                "before the optimiser steps, or keep `logits.detach().clone()`."
            )

    def new_gradients(self) -> Gradients:
        wide = torch.promote_types(self.dtype, torch.float32)
        operands = (self._hidden, self.dtype), (self._weight, wide), (self._bias, wide)
        return Gradients(
            *(
                torch.zeros_like(operand, dtype=dtype) if needed and operand is not None else None
                for (operand, dtype), needed in zip(operands, self.needs, strict=True)
            )
        )

    def add_to(self, gradients: Gradients, rows: Rows, block: Tensor) -> None:
        """Takes the gradient of these rows of the logits."""
        assert self._weight is not None
        if gradients.hidden is not None:
            gradients.hidden[rows] = block @ self._weight
        if gradients.bias is not None:
            gradients.bias.add_(block.sum(0, dtype=gradients.bias.dtype))
        if gradients.weight is None:
            return
        hidden = self._hidden[rows]
        if gradients.weight.dtype == block.dtype:
            gradients.weight.addmm_(block.t(), hidden)
        else:  # in pieces, so that no 16-bit copy of the whole gradient is made
            for total, part in zip(
                gradients.weight.chunk(_BLOCKS), block.t().chunk(_BLOCKS), strict=True
            ):
                total.add_(part @ hidden)
