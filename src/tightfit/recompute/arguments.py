"""A region's arguments without their tensors, and the arguments that a replay gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tightfit.core.identity import Identity
from tightfit.core.nested import are_leaves, leaves, map_leaves
from tightfit.core.nodes import attach
from tightfit.core.views import exact_copy, is_plain


class Input:
    """Stands for an input tensor in the stored arguments."""

    def __init__(self, tensor: Tensor):
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.identity, self.is_changed = Identity(tensor), False

    def rebuilt(self, values: Tensor) -> Tensor:
        """The argument that a replay gets."""
        tensor = exact_copy(values) if self.is_changed else values.detach()
        tensor = tensor.requires_grad_() if self.requires_grad else tensor
        if not self.is_leaf:  # autocast would cache a leaf's cast, and so sum in another order
            if is_plain(tensor) and not self.is_changed:
                tensor = tensor.view_as(tensor)
            else:  # a leaf's view may not be changed in place, and a sparse tensor has none
                (tensor,) = attach([tensor], [tensor], lambda gradient: [gradient])
        return self.identity.give_to(tensor)


class Arguments:
    """Positional and keyword arguments, in one row."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]):
        """`names` are those of the last values."""
        self._values, self._names = values, names

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return cls((*args, *kwargs.values()), tuple(kwargs))

    def leaves(self) -> Sequence[object]:
        return self._values if are_leaves(self._values) else _leaves_of(self._values)

    def replaced(self, old: Sequence[object], new: Sequence[object]) -> Arguments:
        """Containers are copied, since the function may change them."""
        partners = dict(zip(map(id, old), new, strict=True))
        return Arguments(_replaced(self._values, partners), self._names)

    def for_a_call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = len(self._values) - len(self._names)
        keywords = zip(self._names, self._values[count:], strict=True)
        return tuple(self._values[:count]), dict(keywords)


# These two do what `leaves` and `map_leaves` do, more quickly for leaves and plain tuples of them.


def _leaves_of(values: Sequence[Any]) -> list[object]:
    found: list[object] = []
    for value in values:
        items = value if type(value) is tuple else (value,)
        found += items if are_leaves(items) else leaves(value)
    return found


def _replaced(values: Sequence[Any], partners: dict[int, object]) -> list[Any]:
    result = []
    for value in values:
        if id(value) in partners:
            value = partners[id(value)]
        elif type(value) is tuple:
            value = tuple(_replaced(value, partners))
        elif not are_leaves((value,)):
            value = map_leaves(value, lambda leaf: partners.get(id(leaf), leaf))
        result.append(value)
    return result
