"""A tensor's Python class and attributes, which `detach` and autograd's hooks would both lose."""

from __future__ import annotations

import types
import weakref

import torch
from torch import Tensor

from tightfit.core.class_cache import cached_by_class
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.subclasses import leaf_of_class
from tightfit.core.views import inner_tensors, storage_id


@cached_by_class
def _slots_of(kind: type[Tensor]) -> list[str]:
    """A wrapper's slots hold its memory, and are left out."""
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, value in members if type(value) is types.MemberDescriptorType]


class Identity:
    """Holds a tensor's class and attributes, but not its memory."""

    __slots__ = ("_attributes", "_class", "_original", "_slots")

    def __init__(self, tensor: Tensor, follows_changes: bool = False):
        """With `follows_changes`, attributes that the tensor gets later are included."""
        self._class, self._original = type(tensor), weakref.ref(tensor)
        slots = _slots_of(self._class)
        self._slots = {name: getattr(tensor, name) for name in slots if hasattr(tensor, name)}
        self._attributes = attributes = vars(tensor)
        inner = inner_tensors(tensor) if attributes else {}
        if inner or not follows_changes:
            self._attributes = {k: value for k, value in attributes.items() if k not in inner}

    def original(self) -> Tensor | None:
        """The tensor that this was taken from, while it lives."""
        return self._original()

    def give_to(self, tensor: Tensor) -> Tensor:
        """The tensor with this class and these attributes. It may be changed, or aliased."""
        if type(tensor) is not self._class:
            with no_function_modes(), no_dispatch_modes(), torch.enable_grad():
                if tensor.grad_fn is None:
                    tensor = leaf_of_class(tensor, self._class)
                else:
                    tensor = Tensor.as_subclass(tensor, self._class)
        for name, value in self._slots.items():
            setattr(tensor, name, value)
        if self._attributes:
            vars(tensor).update(self._attributes)
        return tensor

    def original_or(self, tensor: Tensor) -> Tensor:
        """The very object that this was taken from, if `tensor` is no more than an alias of it."""
        with no_function_modes():
            original = self._original()
            if original is not None and storage_id(original) == storage_id(tensor):
                return original
            return self.give_to(tensor if tensor.requires_grad else tensor.detach())
