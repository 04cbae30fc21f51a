"""What the training loop does with the model's output, which planning cannot see.

The loop may compute a loss from it, hold it, or call the model again before the backward. The first
plan guesses. Each backward then shows what the loop really did.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from tightfit.core.nested import tensors_in
from tightfit.core.views import is_weight, parts_of
from tightfit.fit.calls import tensors_within
from tightfit.logits.deferred import Deferred
from tightfit.logits.origin import Cell
from tightfit.replay.graph import nodes_behind

_VOCABULARY = 512  # an output at least this wide may be logits


class Habits(NamedTuple):
    """The loss's memory is in multiples of the bytes of the outputs that it reads."""

    reads: frozenset[int] = frozenset()  # places among the `differentiable` outputs
    is_cross_entropy: bool = False
    runs_in_tiles: bool | None = None  # once the loss has met logits that a plan had deferred
    upcasts: bool = False
    saved: float = 0  # from the loss's forward until its backward
    scratch: float = 0  # in its backward, with the gradient that it hands to the model
    holds: bool = False  # the outputs, through the backward
    carries: bool = False  # and on, until the next forward has returned
    copies: bool = False  # deferred logits that the loss does not read, as DDP may
    calls: int = 1  # of the model, for each backward

    def __or__(self, other: Habits) -> Habits:
        """Those of a loop that does now the one and now the other."""
        losses = [each.is_cross_entropy for each in (self, other) if each.reads]
        tiles = [each.runs_in_tiles for each in (self, other) if each.runs_in_tiles is not None]
        kinds = bool(losses) and all(losses), min(tiles, default=None)
        return Habits(self.reads | other.reads, *kinds, *map(max, self[3:], other[3:]))  # type: ignore[arg-type]

    @property
    def is_tiled(self) -> bool:
        return self.is_cross_entropy if self.runs_in_tiles is None else self.runs_in_tiles

    def extra_bytes(self, sizes: OutputSizes) -> int:
        """Roughly what these habits add to a plain step."""
        read = sum(size for place, size in enumerate(sizes.each) if place in self.reads)
        return (
            int((self.saved + self.scratch) * read)
            + (self.holds + self.carries + self.copies) * sizes.in_all
        )


class OutputSizes(NamedTuple):
    each: list[int]  # of the differentiable outputs
    in_all: int  # of all the tensors in the output
    in_memory: int  # less than that if the logits are never whole


def differentiable(output: object) -> list[Tensor]:
    for tensors in (tensors_in, tensors_within):
        if found := [tensor for tensor in tensors(output) if tensor.grad_fn is not None]:
            return found
    return []


def nbytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def memories_of(output: object, batch: Sequence[Tensor]) -> dict[object, int]:
    """What stays alive as long as the output does, with its bytes."""
    found: dict[object, int] = {}
    for tensor in tensors_within(output):
        if type(tensor) is Deferred:
            found[tensor.cell] = 0 if tensor.cell.memory is None else tensor.cell.nbytes
        elif tensor.numel() > 1 and not is_weight(tensor):
            found |= {p.untyped_storage(): p.untyped_storage().nbytes() for p in parts_of(tensor)}
    for part in (part for tensor in batch for part in parts_of(tensor)):
        found.pop(part.untyped_storage(), None)
    return found


def sizes_of(output: object, batch: Sequence[Tensor]) -> OutputSizes:
    memories = memories_of(output, batch)
    in_all = sum(each.nbytes if isinstance(each, Cell) else n for each, n in memories.items())
    return OutputSizes(list(map(nbytes_of, differentiable(output))), in_all, sum(memories.values()))


def guess(outputs: Sequence[Tensor]) -> Habits:
    """An output that leads to no other is either a loss already, or is there for one."""
    behind: set[Node] = set()
    for output in outputs:
        if output.grad_fn not in behind:
            behind |= nodes_behind([output], behind) - {output.grad_fn}
    last = {n: x for n, x in enumerate(outputs) if x.grad_fn not in behind and x.numel() > 1}
    if not last:
        return Habits()
    first, *others = last.values()
    is_logits = not others and first.dim() > 1 and first.shape[-1] >= _VOCABULARY
    upcast = max(4 / first.itemsize, 1)
    scratch = (2 if is_logits else 4) * upcast
    return Habits(frozenset(last), is_logits, None, upcast > 1, upcast, scratch, True, True)
