"""The optimisers that train a fitted model. A trainer may make its own, so they are also found."""

from __future__ import annotations

import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tightfit.core.nested import tensors_in
from tightfit.optim.needs import Needs, bytes_on, needs_of
from tightfit.optim.piecewise import Piecewise
from tightfit.optim.samples import is_elementwise
from tightfit.replay.trial import is_trial

Listener = Callable[[Optimizer], None]
# One for each optimiser, though several fitted models may share it.
_pieces: weakref.WeakKeyDictionary[Optimizer, Piecewise] = weakref.WeakKeyDictionary()
_listening: weakref.WeakSet[Optimizers] = weakref.WeakSet()


def innermost(optimizer: Any) -> Optimizer:
    """The optimiser within the wrappers of accelerate and Lightning."""
    while "param_groups" not in getattr(optimizer, "__dict__", ()):
        if not isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            break
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer takes a torch optimiser, not {type(optimizer).__name__}")
    return optimizer


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [
        weight for group in vars(optimizer).get("param_groups", ()) for weight in group["params"]
    ]


def trains(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(map(id, model.parameters())).isdisjoint(map(id, _weights_of(optimizer)))


def check_offload(optimizer: Optimizer) -> None:
    if not is_elementwise(optimizer):
        raise ValueError(
            f"offload cannot move the state of {type(optimizer).__module__}."
            f"{type(optimizer).__name__}. It takes torch's own AdamW, Adam, SGD, RMSprop and their "
            "like, and no subclass of them. Use one of those, or leave offload out"
        )


def _tell(which: int, optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _listening and not is_trial():
        for each in list(_listening):
            if (listener := each._listeners[which]()) is not None:
                listener(optimizer)


@functools.cache
def _listen_to_all_optimizers() -> None:
    """For good: were a finaliser to remove the hooks, it might do so while torch walks them."""
    register_optimizer_step_pre_hook(functools.partial(_tell, 0))
    register_optimizer_step_post_hook(functools.partial(_tell, 1))


class Optimizers:
    """It holds them weakly, since a trainer that starts again makes new ones."""

    def __init__(self, offload: str | Path | None, before_update: Listener, after_update: Listener):
        """The listeners are methods. They hear of every optimiser in the process."""
        self._offload, self.is_away = offload, False
        self._all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.buckets = 0  # the copies of the gradients that DDP holds
        self._listeners = weakref.WeakMethod(before_update), weakref.WeakMethod(after_update)
        _listen_to_all_optimizers()
        _listening.add(self)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._all))

    def __contains__(self, optimizer: object) -> bool:
        return optimizer in self._all

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            if self._offload is not None:
                check_offload(optimizer)
            if is_elementwise(optimizer) and optimizer not in _pieces:
                _pieces[optimizer] = Piecewise(optimizer)
            self._all.add(optimizer)

    def search(self, model: nn.Module, takes_optimizers: bool) -> None:
        """Looks through Python's live objects, since nothing leads from a weight to its users."""
        gc.collect()
        kinds = Optimizer, DistributedDataParallel
        found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        replicas = [each for each in found if isinstance(each, DistributedDataParallel)]
        # Under `no_sync`, gradients that were set to None are made anew beside their buckets.
        self.buckets = sum(
            not (each.gradient_as_bucket_view and each.require_backward_grad_sync)
            for each in replicas
            if hasattr(each, "reducer") and any(module is model for module in each.modules())
        )
        if takes_optimizers:
            self.adopt(o for o in found if isinstance(o, Optimizer) and trains(o, model))

    def weights(self) -> list[Tensor]:
        return [weight for optimizer in self for weight in _weights_of(optimizer)]

    def needs(self, device: torch.device) -> Needs:
        each = (needs_of(optimizer, device, self._offload) for optimizer in self)
        return functools.reduce(operator.or_, each, Needs())

    def state_bytes(self, device: torch.device) -> int:
        return bytes_on(device, tensors_in([list(each.state.values()) for each in self]))

    def keep_state_away(self, is_away: bool) -> None:
        self.is_away = is_away
        for optimizer in self if self._offload is not None else ():
            _pieces[optimizer].keep_state_in(optimizer, self._offload if is_away else None)

    def release(self) -> None:
        _listening.discard(self)
        for optimizer in self:
            if (pieces := _pieces.pop(optimizer, None)) is not None:
                pieces.remove(optimizer)
        self._all.clear()
