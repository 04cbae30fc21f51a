"""Tells whether a tensor has been changed in place, by autograd's own version counter.

Autograd makes this check for the tensors that it saves, but not while a saved-tensor hook is set.
Like autograd, these miss a write through `.data` or NumPy.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from tightfit.core.torch_private.tensors import base_of, version_of


def changed_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} is needed for the backward, but has been modified by an inplace operation since "
        "the forward. Change it after the backward, or change a clone."
    )


def describe(tensor: Tensor) -> str:
    return f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)}"


class Versioned:
    """A tensor, with the version that it had when this was made."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: Tensor):
        self.tensor, self._version = tensor, version_of(tensor)

    def has_changed(self) -> bool:
        return version_of(self.tensor) != self._version

    def check(self) -> None:
        if version_of(self.tensor) != self._version:
            raise changed_in_place(describe(self.tensor))


class WeaklyVersioned:
    """The same, without keeping the tensor's memory alive. A freed one counts as unchanged."""

    __slots__ = ("_base", "_version")

    def __init__(self, tensor: Tensor):
        self._base, self._version = weakref.ref(base_of(tensor)), version_of(tensor)

    def base(self) -> Tensor | None:
        return self._base()

    def is_intact(self) -> bool:
        """Whether the tensor is still alive and has not changed."""
        base = self._base()
        return base is not None and version_of(base) == self._version

    def changed(self) -> Tensor | None:
        """The tensor, if it is still alive and has changed."""
        base = self._base()
        if base is None or version_of(base) == self._version:
            return None
        return base

    def check(self) -> None:
        if (base := self.changed()) is not None:
            raise changed_in_place(describe(base))
