"""Keeps a forward that calls `backward()` itself from adding to a gradient again in its replay."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import tensors_in
from tightfit.core.restoring import Undos
from tightfit.replay import watch
from tightfit.replay.graph import ancestry


class ReachedLeaves(watch.Observer):
    """The leaves that such a backward has added to. It leaves them out of one that it observes."""

    def __init__(self) -> None:
        self._leaves = weakref.WeakValueDictionary[int, Tensor]()

    @property
    def has_leaves(self) -> bool:
        return bool(self._leaves)

    def add_those_behind(self, roots: Any) -> None:
        self._leaves.update({id(leaf): leaf for leaf in ancestry(tensors_in(roots)).leaves})

    def protect_gradients(self, undos: Undos) -> None:
        """The replay may call `zero_grad`."""
        for leaf in self._leaves.values():
            undos.append(functools.partial(setattr, leaf, "grad", leaf.grad))
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        if keywords is not None:
            wanted = tensors_in(keywords.get("inputs")) or ancestry(tensors_in(roots)).leaves
            new = [tensor for tensor in wanted if id(tensor) not in self._leaves]
            keywords["inputs"] = new or [torch.empty(0, device="cpu", requires_grad=True)]
