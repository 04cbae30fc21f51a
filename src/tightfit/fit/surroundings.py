"""Finds what a trainer has put around a model. Nothing leads from a model to those objects."""

from __future__ import annotations

import gc
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tightfit.core.torch_hooks import compiled_originals, has_first_buckets
from tightfit.fit.entries import data_parallel_error
from tightfit.fit.optimizers import trains


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for each in children:
        yield from _subclasses(each)


class Surroundings:
    """One look through Python's live objects."""

    def __init__(self, model: nn.Module):
        found, functions = _live_objects()
        if sum(isinstance(each, Optimizer) and trains(each, model) for each in found) > 1:
            del found, functions
            gc.collect()  # which takes several times as long, so only if one may be garbage
            found, functions = _live_objects()

        def wraps(each: Any) -> bool:
            return "_modules" in vars(each) and any(part is model for part in each.modules())

        if any(isinstance(each, nn.DataParallel) and wraps(each) for each in found):
            raise data_parallel_error()
        self.optimizers = [o for o in found if isinstance(o, Optimizer) and trains(o, model)]
        self._replicas = weakref.WeakSet(
            each for each in found if isinstance(each, DistributedDataParallel) and wraps(each)
        )
        weighty = {id(part) for part in model.modules() if any(True for _ in part.parameters())}
        self.has_compiled_loss = any(
            id(getattr(original, "__self__", original)) not in weighty
            for original in compiled_originals(functions)
        )
        """Whether there is compiled code that may get the model's logits."""

    def first_buckets(self) -> int:
        """How many copies of the gradients DDP still holds from when it was made."""
        return sum(hasattr(each, "reducer") and has_first_buckets(each) for each in self._replicas)


def _live_objects() -> tuple[list[Any], list[types.FunctionType]]:
    """Optimisers and wrappers of models; and functions. There are millions, so C loops."""
    bases = Optimizer, DistributedDataParallel, nn.DataParallel
    wanted = {id(kind) for base in bases for kind in _subclasses(base)}
    objects = gc.get_objects()
    kinds = list(map(id, map(type, objects)))
    return (
        list(itertools.compress(objects, map(wanted.__contains__, kinds))),
        list(itertools.compress(objects, map(id(types.FunctionType).__eq__, kinds))),
    )
