"""Finds what a trainer has put around a model: its optimiser, DDP, and `torch.compile`.

Nothing leads from a model to those objects, and the budget must allow for them from the first call.
So they are looked for among all of Python's live objects. That is slow, so it is done before the
first step, and again only once the model has been moved, changed or wrapped.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tightfit.core.torch_private.compiler import compiled_module_class, uncompiled
from tightfit.core.torch_private.modules import has_first_buckets
from tightfit.fit.interceptors import data_parallel_error
from tightfit.fit.optimizers import trains


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for each in children:
        yield from _subclasses(each)


class Surroundings:
    def __init__(self, model: nn.Module):
        found = _live_objects()
        if sum(isinstance(each, Optimizer) and trains(each, model) for each in found) > 1:
            del found
            gc.collect()  # which takes several times as long, so only if one may be garbage
            found = _live_objects()

        def wraps(each: Any) -> bool:
            return "_modules" in vars(each) and any(part is model for part in each.modules())

        if any(isinstance(each, nn.DataParallel) and wraps(each) for each in found):
            raise data_parallel_error()
        self.optimizers = [o for o in found if isinstance(o, Optimizer) and trains(o, model)]
        self._replicas = weakref.WeakSet(
            each for each in found if isinstance(each, DistributedDataParallel) and wraps(each)
        )
        self.compiled_wrappers = [each for each in found if _compiles(each, model)]
        """What `torch.compile` has made of the model, or of DDP around it."""

    def first_buckets(self) -> int:
        """How many copies of the gradients DDP still holds from when it was made."""
        return sum(hasattr(each, "reducer") and has_first_buckets(each) for each in self._replicas)


def _compiles(wrapper: Any, model: nn.Module) -> bool:
    return (
        not isinstance(wrapper, Optimizer)
        and wrapper is not uncompiled(wrapper)
        and unwrapped(wrapper) is model
    )


def unwrapped(model: Any) -> Any:
    """The module within `torch.compile` and DDP."""
    while isinstance(model := uncompiled(model), DistributedDataParallel):
        model = model.module
    return model


def _live_objects() -> list[Any]:
    """Optimisers, and wrappers of models. Of millions of objects, so no loop runs in Python."""
    bases = Optimizer, DistributedDataParallel, nn.DataParallel, compiled_module_class()
    wanted = {id(kind) for base in filter(None, bases) for kind in _subclasses(base)}
    objects = gc.get_objects()
    is_wanted = map(wanted.__contains__, map(id, map(type, objects)))
    return list(itertools.compress(objects, is_wanted))
