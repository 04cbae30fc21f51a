"""Finds the blocks of any model, and checkpoints them where the model calls them one by one."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from tightfit.lab.models.streams import TwoStreams
from tightfit.recompute.chain import Link
from tightfit.recompute.options import CheckpointOptions
from tightfit.wrapping import Forward, wrap_forward

Block = list[nn.Module]  # one module, or neighbouring layers such as a convolution and its ReLU


def find_blocks(
    model: nn.Module, trial_forward: Callable[[], object]
) -> tuple[list[Block], nn.Sequential | None]:
    """The blocks in the order that they run, and the Sequential that runs them all, if one does."""
    calls: dict[nn.Module, None] = {}
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: calls.setdefault(m)))
        trial_forward()

    named: Any = getattr(model, "blocks", None)
    if _is_list(named) and not all(map(_is_layer, named.children())):
        if named in calls and _is_sequential(named):
            return [[block] for block in named], named
        blocks = [[block] for block in named.children()]
    else:
        blocks = list(_blocks_in(model, Counter(map(type, model.modules()))))
    order = {module: place for place, module in enumerate(calls)}
    # A layer that several blocks share belongs to the first.
    placed = [[(order.pop(m), m) for m in block if m in order] for block in blocks]
    placed = sorted(filter(None, placed), key=lambda block: block[0][0])
    return [[module for _, module in block] for block in placed], None


def _is_sequential(module: object) -> bool:
    return getattr(type(module), "forward", None) in (nn.Sequential.forward, TwoStreams.forward)


def _is_list(module: object) -> bool:
    return _is_sequential(module) or isinstance(module, (nn.ModuleList, nn.ModuleDict))


def _is_layer(module: nn.Module) -> bool:
    return not any(list(child.parameters()) for child in module.children())


def _blocks_in(module: nn.Module, kinds: Counter[type]) -> Iterator[Block]:
    """The outermost parts whose class recurs, and the items of lists."""
    layers: Block = []
    for child in module.children():
        starts_anew = not _is_layer(child) or any(w.dim() > 1 for w in child.parameters())
        if layers and starts_anew:
            yield layers
            layers = []
        if _is_layer(child):
            layers += [child] if _is_sequential(module) else []
        elif _is_list(child):
            is_flat = _is_sequential(child) and all(map(_is_layer, child.children()))
            yield from [[child]] if is_flat and _is_list(module) else _blocks_in(child, kinds)
        elif kinds[type(child)] > 1:
            yield [child]
        else:
            yield from list(_blocks_in(child, kinds)) or ([[child]] if _is_list(module) else [])
    if layers:
        yield layers


class _Latest:
    link: weakref.ref[Link] | None = None


@dataclass(frozen=True)
class _Linked:
    name: str
    options: CheckpointOptions
    is_first: bool
    spare: int | None
    latest: _Latest

    def __call__(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        previous = None if self.is_first or self.latest.link is None else self.latest.link()
        link = Link(forward, self.options, module, self.name, previous, self.spare)
        self.latest.link = weakref.ref(link)
        return link.call(args, kwargs)


def link_blocks(
    model: nn.Module, blocks: Sequence[Block], options: CheckpointOptions, spare: int | None = None
) -> None:
    """Makes one segment of `blocks`: only its input is stored, and `spare` snapshots later on."""
    names, latest = {module: name for name, module in model.named_modules()}, _Latest()
    for place, module in enumerate(module for block in blocks for module in block):
        name = f"{names[module]} ({type(module).__name__})"
        wrap_forward(module, "checkpoint", _Linked(name, options, place == 0, spare, latest))
