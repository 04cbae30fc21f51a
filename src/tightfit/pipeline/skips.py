"""Skip connections between the layers of a Sequential, which work with or without a pipeline.

They are modules, so a pipeline sees where each starts and ends before it runs anything.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tightfit.core.restoring import Restoring
from tightfit.core.versions import Versioned
from tightfit.pipeline.portal import changed_since_stash
from tightfit.recompute.region import is_recomputing


class Key(NamedTuple):
    name: str
    namespace: Hashable

    def __str__(self) -> str:
        within = "" if self.namespace is None else f" in the namespace {self.namespace!r}"
        return f"the skip {self.name!r}{within}"


Skips = dict[Key, Tensor | None]


class Shelf(Restoring):
    """The tensors that have been stashed and not yet popped. Within this context, layers use it."""

    def __init__(self, skips: Skips):
        self.held: dict[Key, Versioned | None] = {}
        for key, tensor in skips.items():
            self.stash(key, tensor)

    def start(self) -> None:
        self.defer(setattr, _current, "shelf", _current.shelf)
        _current.shelf = self

    def stash(self, key: Key, tensor: Tensor | None) -> None:
        self.held[key] = None if tensor is None else Versioned(tensor)

    def take(self, key: Key) -> Tensor | None:
        if key not in self.held:
            advice = "; a checkpoint must hold its Stash too" if is_recomputing() else ""
            raise RuntimeError(f"{key} is popped, but was not stashed in this forward{advice}")
        if (held := self.held.pop(key)) is None:
            return None
        # Across devices the change would not reach the copy, so it is refused everywhere.
        if held.has_changed():
            raise changed_since_stash(str(key))
        return held.tensor


class _Current(threading.local):
    def __init__(self) -> None:
        self.shelf = Shelf({})


_current = _Current()


class SkipEnd(nn.Module):
    def __init__(self, name: str, *, namespace: Hashable = None):
        super().__init__()
        if not isinstance(name, str):
            raise TypeError(f"a skip's name is a string, not {name!r}")
        if not isinstance(namespace, Hashable):
            raise TypeError(f"a namespace must be hashable, unlike {namespace!r}")
        self.key = Key(name, namespace)

    def extra_repr(self) -> str:
        name, namespace = self.key
        return repr(name) if namespace is None else f"{name!r}, namespace={namespace!r}"


class Stash(SkipEnd):
    """Keeps its input for the `Pop` of the same name and namespace, and returns it.

    It may be a layer of the Sequential, or a part of one.

    Args:
        name: What the `Pop` asks for.
        namespace: Any hashable value that tells equal names apart, such as the depth in a U-Net.

    Example:
        >>> import torch
        >>> from tightfit.pipeline import Pop, Stash
        >>> residual = torch.nn.Sequential(Stash("x"), torch.nn.ReLU(), Pop("x", torch.add))
        >>> residual(torch.tensor([-1.0, 2.0]))
        tensor([-1.,  4.])
    """

    def forward(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"{self.key} takes a tensor or None, not {type(tensor).__name__}")
        _current.shelf.stash(self.key, tensor)
        return tensor


class Pop(SkipEnd):
    """Takes what the `Stash` of the same name and namespace kept.

    `pop()` returns that tensor. As a layer, `pop(x)` returns `merge(x, skip)`.

    Args:
        name: The name of the `Stash`.
        merge: Combines the layer's input with the skip. Without it, the layer returns the pair.
        namespace: The namespace of the `Stash`.

    Example:
        >>> import torch
        >>> from tightfit.pipeline import Pop, Stash
        >>> _ = Stash("skip", namespace=1)(torch.ones(2))
        >>> Pop("skip", namespace=1)()
        tensor([1., 1.])
    """

    def __init__(
        self, name: str, merge: Callable[..., Any] | None = None, *, namespace: Hashable = None
    ):
        super().__init__(name, namespace=namespace)
        if merge is not None and not callable(merge):
            raise TypeError(f"merge takes a function of the input and the skip, not {merge!r}")
        self.merge = merge

    def forward(self, *inputs: Any) -> Any:
        skip = _current.shelf.take(self.key)
        if self.merge is not None:
            return self.merge(*inputs, skip)
        return (*inputs, skip) if inputs else skip


def find_routes(layers: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[Key, int, int]]:
    """Each skip between layers, with the positions of its stash and its pop."""
    waiting: dict[Key, int] = {}
    for position, (name, layer) in enumerate(layers):
        parts = [part for _, part in layer.named_modules(remove_duplicate=False)]
        stashes = Counter(part.key for part in parts if isinstance(part, Stash))
        pops = Counter(part.key for part in parts if isinstance(part, Pop))
        for key in stashes + pops:
            left = (key in waiting) + stashes[key] - pops[key]
            if left < 0:
                raise ValueError(f"layer {name} pops {key}, which no layer before it stashes")
            if left > 1:
                raise ValueError(
                    f"layer {name} stashes {key} again before it is popped; give each a namespace"
                )
            if key in waiting:
                yield key, waiting.pop(key), position
            if left:
                waiting[key] = position
    for key, position in waiting.items():
        raise ValueError(f"layer {layers[position][0]} stashes {key}, which no later layer pops")
