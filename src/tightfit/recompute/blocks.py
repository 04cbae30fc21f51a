"""Finds the blocks of any model, and checkpoints them without a change to the model's code."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.compiler import set_stance

from tightfit.core.module_calls import observe
from tightfit.recompute.balance import balanced_lengths, block_bytes
from tightfit.recompute.marking import mark
from tightfit.recompute.options import CheckpointOptions, resolve_options
from tightfit.recompute.revolve import first_chains
from tightfit.recompute.sequential import checkpoint_binomial, checkpoint_sequential
from tightfit.wrapping import wrap_forward

Block = list[nn.Module]  # one module, or neighbouring layers such as a convolution and its ReLU
Schedule = Callable[..., Any]


class ModelBlocks(list[Block]):
    """A model's blocks, in the order that they run.

    `trial_forward` runs the model on a few samples, and must leave no trace.
    """

    def __init__(self, model: nn.Module, trial_forward: Callable[[], object]):
        self._trial_forward = trial_forward
        self._paths = {module: path for path, module in model.named_modules()}
        self[:], self._sequential = _find_blocks(model, trial_forward)

    def balanced_lengths(self, segments: int) -> list[int]:
        """How many blocks each segment takes for the lowest peak."""
        return balanced_lengths(block_bytes(self, self._trial_forward), segments)

    def take_in_stem(self, stem: nn.Module) -> bool:
        """Makes the module before the blocks the first of them if that pays, and says if so.

        A segment keeps its input as floats. Beside saved tensors in few bits, the first block's
        input costs as much as dropping them saves, but the stem's is usually much smaller.
        """
        within = {part for block in self for module in block for part in module.modules()}
        if not within.isdisjoint(stem.modules()):
            return False
        own, first = block_bytes([[stem], self[0]], self._trial_forward)
        has_a_smaller_input = 0 < 2 * own.input <= first.input
        pays = has_a_smaller_input and 2 * first.input > first.saved
        if pays:
            self.insert(0, [stem])
            self._sequential = None  # which runs only the others
        return pays

    def checkpoint_each(self, options: CheckpointOptions) -> None:
        for block in self:
            if len(block) == 1:
                mark(block[0], self._paths[block[0]], options)
            else:
                self._link([block], options)

    def checkpoint_segments(self, lengths: Sequence[int], options: CheckpointOptions) -> None:
        if self._sequential is not None:  # one region for a segment costs less than its links
            self._run_with(checkpoint_sequential, options, blocks_per_segment=lengths)
            return
        for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths[:-1])]):
            self._link(self[start:stop], options)

    def checkpoint_binomially(self, snapshots: int, options: CheckpointOptions) -> None:
        if self._sequential is not None:
            self._run_with(checkpoint_binomial, options, snapshots=snapshots)
            return
        options = resolve_options(options, early_stop=False)
        for chain, spare in first_chains(len(self), snapshots):
            self._link(self[chain.start : chain.stop], options, spare)

    def _run_with(self, schedule: Schedule, options: CheckpointOptions, **cut: Any) -> None:
        assert self._sequential is not None
        run_blocks_with(
            self._sequential, functools.partial(schedule, checkpoint_options=options, **cut)
        )

    def _link(
        self, blocks: list[Block], options: CheckpointOptions, spare: int | None = None
    ) -> None:
        for place, module in enumerate(itertools.chain(*blocks)):
            mark(module, self._paths[module], options, place, spare)


def run_blocks_with(blocks: nn.Module, schedule: Schedule) -> None:
    """Makes `blocks(x)` call `schedule(blocks, input=x)`."""
    wrap_forward(blocks, "checkpoint", functools.partial(_run_schedule, schedule))


def _run_schedule(
    schedule: Schedule, blocks: nn.Module, _: object, args: tuple[Any, ...], __: object
) -> Any:
    return schedule(blocks, input=args[0])


def _find_blocks(
    model: nn.Module, trial_forward: Callable[[], object]
) -> tuple[list[Block], nn.Sequential | None]:
    """The blocks in the order that they run, and the Sequential that runs them all, if one does."""
    calls: dict[nn.Module, None] = {}
    with set_stance("force_eager"), observe(before=lambda module, _: calls.setdefault(module)):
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
    """A subclass with its own `forward` counts only if it sets `runs_in_order`."""
    forward = getattr(type(module), "forward", None)
    return forward is nn.Sequential.forward or getattr(module, "runs_in_order", False)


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
            if _is_sequential(module):
                layers.append(child)
        elif _is_list(child):
            is_flat = _is_sequential(child) and all(map(_is_layer, child.children()))
            if is_flat and _is_list(module):
                yield [child]
            else:
                yield from _blocks_in(child, kinds)
        elif kinds[type(child)] > 1:
            yield [child]
        elif within := list(_blocks_in(child, kinds)):
            yield from within
        elif _is_list(module):
            yield [child]
    if layers:
        yield layers
