"""One stack for everything that decides how a saved tensor is stored.

Torch fires only its innermost pair of saved-tensor hooks, and stops checking for in-place changes
while there is one. Here each *saver* gets the tensor and the store beneath it, so packing can hand
its codes to a checkpoint, and a checkpoint its inputs to anyone's hooks. The bottom of the stack
keeps the tensor and does torch's check.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx

from tightfit.core.identity import Identity
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private.backward import BackwardLocal, running_node
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.graph import (
    function_of,
    innermost_saved_tensor_hooks,
    next_node_number,
    node_number,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    unpack_saved_tensors,
)
from tightfit.core.versions import Versioned
from tightfit.core.views import is_plain, is_weight


class Stored(Protocol):
    def load(self) -> Tensor:
        """The tensor with its values, shape and strides, and no history."""


Store = Callable[[Tensor], Stored]
Saver = Callable[[Tensor, Store], Stored]


class Kept(Versioned):
    """A tensor stored as it is."""

    __slots__ = ("_is_itself",)

    def __init__(self, tensor: Tensor, itself: bool = False):
        # An operator's own output would keep itself alive. A parameter is held `itself`, as
        # autograd holds any input, so that the backward sees new `.data` in the same way.
        self._is_itself = itself or type(tensor) is nn.Parameter
        Versioned.__init__(self, tensor if self._is_itself else tensor.detach())

    def load(self) -> Tensor:
        self.check()
        return self.tensor.detach() if self._is_itself else self.tensor


def is_saved_as_output(tensor: Tensor, next_node: int | None = None) -> bool:
    """Whether the tensor that autograd is saving is a result of the operator that saves it.

    To ask later, pass what `next_node_number` gave as it was saved.
    """
    if tensor.grad_fn is None:
        return False
    return node_number(tensor.grad_fn) + 1 == (
        next_node_number() if next_node is None else next_node
    )


@dataclass(slots=True)
class _HeldByHooks:
    packed: Any
    unpack: Callable[[Any], Tensor]

    def load(self) -> Tensor:
        return self.unpack(self.packed).detach()


@left_uncompiled
def _save_for_backward(ctx: Any, *tensors: Any) -> None:
    """Replaces the method of this name for every custom Function, which may read attributes.

    Autograd wraps whatever an unpack hook returns in a new, bare tensor, so no hook can keep them.
    """
    FunctionCtx.save_for_backward(ctx, *tensors)
    hooks, function = innermost_saved_tensor_hooks(), function_of(ctx)
    is_users = not str(getattr(function, "__module__", "")).startswith(("tightfit.", "torch._"))
    if hooks is not None and hooks[1] is _load and is_users:
        ctx.tightfit_identities = [
            Identity(tensor, follows_changes=True) if isinstance(tensor, Tensor) else None
            for tensor in tensors
        ]
        _set_once(type(ctx), "saved_tensors", _saved_tensors)


@property  # type: ignore[misc]
@left_uncompiled
def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Autograd drops the identity of a Function's own output, with or without hooks."""
    tensors = unpack_saved_tensors(ctx)
    identities = getattr(ctx, "tightfit_identities", None)
    if identities is None or running_node() is not ctx:  # `jvp` gets other tensors
        return tensors
    return tuple(
        tensor if identity is None or tensor.grad_fn is ctx else identity.original_or(tensor)
        for tensor, identity in zip(tensors, identities, strict=True)
    )


def _set_once(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name) is not value:  # each assignment empties the interpreter's caches
        setattr(kind, name, value)


def _load(stored: Stored) -> Tensor:
    return stored.load()


def current_store() -> Store:
    """Stores a tensor in the way that autograd would store one saved here and now."""
    hooks = innermost_saved_tensor_hooks()
    if hooks is None:
        return Kept
    pack, unpack = hooks
    return pack if unpack is _load else lambda tensor: _HeldByHooks(pack(tensor), unpack)


def push_store(store: Store) -> None:
    _set_once(BackwardCFunction, "save_for_backward", _save_for_backward)
    push_saved_tensor_hooks(store, _load)


class storing(Restoring):
    """Within this context, `saver` stores what autograd saves."""

    def __init__(self, saver: Saver):
        self._saver: Saver | None = saver

    def start(self) -> None:
        self._beneath: Store | None = current_store()
        store = self._pack
        self.pack_hook: Store | None = store
        self.defer(self._stop)
        push_store(store)

    def _stop(self) -> None:
        hooks = innermost_saved_tensor_hooks()
        if hooks is not None and hooks[0] is self.pack_hook:
            pop_saved_tensor_hooks()
        # Each saved tensor keeps its pack hook alive, out of the garbage collector's sight.
        self._saver = self._beneath = self.pack_hook = None

    @left_uncompiled
    def _pack(self, tensor: Tensor) -> Stored:
        if self._saver is None or self._beneath is None:  # a thread that outlived the context
            return Kept(tensor)
        return self._saver(tensor, self._beneath)


class SavedBytes(storing):
    """Within this context, `total` adds up the memory that autograd saves, weights aside."""

    def __init__(self) -> None:
        super().__init__(self._count)
        self.total = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _count(self, tensor: Tensor, beneath: Store) -> Stored:
        if is_plain(tensor) and not is_weight(tensor):
            storage = tensor.untyped_storage()
            if storage not in self._counted:
                self._counted.add(storage)
                self.total += storage.nbytes()
        return beneath(tensor)


_savings = BackwardLocal("savings are on", True)
savings_are_on = _savings.get


def savings_off() -> AbstractContextManager[None]:
    """Runs the plain step: nothing is recomputed or packed. Rounding still happens."""
    return _savings.set(False)
