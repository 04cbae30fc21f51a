"""A portal takes a tensor past the stages between its maker and its user.

In the graph its three nodes are joined by phonies alone. The tensor and its gradient travel beside
the graph, and so are copied once, straight to where they are needed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.identity import Identity
from tightfit.core.nodes import attach
from tightfit.core.torch_private.backward import after_this_backward, backward_number
from tightfit.core.torch_private.tensors import version_of
from tightfit.pipeline import copies
from tightfit.pipeline.copies import Parcel, resolve_device
from tightfit.pipeline.ordering import needing_gradients, new_phony


class _Gradient:
    """Where the backward of one node leaves the gradient for the node before it.

    Nodes hold this and not the portal, which holds their phony and would close a cycle.
    """

    def __init__(self) -> None:
        self._by_backward: dict[int, Parcel] = {}  # several may run at once, in threads

    def leave(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._add(Parcel.of(gradient))

    def pass_on(self, to: _Gradient, device: torch.device, _: None) -> None:
        if parcel := self._by_backward.pop(backward_number(), None):
            to._add(_moved(parcel, device))

    def collect(self, _: None) -> list[Tensor]:
        parcel = self._by_backward.pop(backward_number(), None)
        return [parcel.receive()] if parcel else []

    def _add(self, parcel: Parcel) -> None:
        if earlier := self.collect(None):
            parcel = Parcel.of(earlier[0] + parcel.receive())
        self._by_backward[backward_number()] = parcel
        # `autograd.grad` may never come for it.
        forget: Any = functools.partial(self._by_backward.pop, backward_number(), None)
        after_this_backward(forget)


def _moved(parcel: Parcel, device: torch.device) -> Parcel:
    return parcel if copies.is_on(parcel.tensor, device) else parcel.send(device)


class Portal:
    """Carries a tensor past a part of the graph, and its gradient back.

    Call `put`, then `copy` if the device changes, then `take`. Each takes or returns a phony,
    with which `fork` and `join` fix when its backward runs. The gradient gets back without those
    ties too. A tensor that needs no gradient gets none, and makes no node.

    Args:
        tensor: What to carry.
        uses: How often it will be taken out. The portal frees it after the last time.

    Example:
        >>> import torch
        >>> from tightfit.pipeline import Portal, fork, join
        >>> x = torch.ones(3, requires_grad=True)
        >>> portal = Portal(x * 2)
        >>> main, phony = fork(join(x * 3, portal.put()))
        >>> (main + portal.take(phony)).sum().backward()
        >>> x.grad, portal.tensor
        (tensor([5., 5., 5.]), None)
    """

    def __init__(self, tensor: Tensor, uses: int = 1):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a Portal holds a tensor, not {type(tensor).__name__}")
        if type(uses) is not int or uses < 1:
            raise ValueError(f"uses must be a whole number, 1 or more, not {uses!r}")
        self.uses = uses
        """How many more times the tensor will be taken out."""
        self._parcel: Parcel | None = Parcel.of(tensor)
        self._version = version_of(tensor)
        self._gradient = _Gradient()
        self._phony: Tensor | None = None  # of the latest node

    @property
    def tensor(self) -> Tensor | None:
        """What the portal holds: None after the last use."""
        return None if self._parcel is None else self._parcel.tensor

    def put(self) -> Tensor:
        """Hides the tensor from the graph. Returns a phony to join into the main path."""
        if self._phony is not None:
            raise RuntimeError("this portal's tensor has been put in already")
        parcel = self._held()
        phony = new_phony(parcel.tensor.device)
        (self._phony,) = attach([parcel.tensor], [phony], self._gradient.collect)
        self._parcel = Parcel(Identity(parcel.tensor).give_to(parcel.tensor.detach()), parcel.ready)
        return self._phony

    def copy(self, device: torch.device | str | int, phony: Tensor | None = None) -> Tensor:
        """Moves the tensor. Takes a phony forked from the main path, and returns one to join."""
        phonies, target = self._phonies(phony), resolve_device(device)
        self._parcel = _moved(self._held(), target)
        self._version = version_of(self._parcel.tensor)
        if not needing_gradients(phonies[0]):
            return new_phony(target)
        here, self._gradient = self._gradient, _Gradient()
        pass_on = functools.partial(self._gradient.pass_on, here, phonies[0].device)
        (self._phony,) = attach(phonies, [new_phony(target)], pass_on)
        return self._phony

    def take(self, phony: Tensor | None = None) -> Tensor:
        """The tensor, back in the graph. Takes a phony forked from the main path."""
        phonies, tensor = self._phonies(phony), self._held().receive()
        self.uses -= 1
        if not self.uses:
            self._parcel = None
        if needing_gradients(phonies[0]):
            (tensor,) = attach(phonies, [tensor], self._gradient.leave)
        return tensor

    def _phonies(self, forked: Tensor | None) -> list[Tensor]:
        """The previous node's comes first. Its edge brings the gradient if the main path is cut."""
        if self._phony is None:
            raise RuntimeError("call put() on a portal before copy() or take()")
        return [self._phony] if forked is None else [self._phony, forked]

    def _held(self) -> Parcel:
        if self._parcel is None:
            raise RuntimeError(
                "this portal has freed its tensor after the last of its uses; for a second "
                "backward, pass retain_graph=True to the first"
            )
        if version_of(self._parcel.tensor) != self._version:
            raise changed_since_stash("the tensor in a portal")
        return self._parcel


def changed_since_stash(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} was changed in place after it was stashed; stash a clone, or use inplace=False"
    )
