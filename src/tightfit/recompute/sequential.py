"""Checkpoints a list of blocks: in segments, or by the binomial schedule."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from tightfit.recompute.chain import Link
from tightfit.recompute.checkpoint import can_save_memory, name_of, run_region
from tightfit.recompute.options import CheckpointOptions, resolve_options
from tightfit.recompute.region import Region
from tightfit.recompute.revolve import first_chains

Block = Callable[..., Any]
_NO_INPUT: Any = object()


def checkpoint_sequential(
    functions: Iterable[Block],
    segments: int | None = None,
    input: Any = _NO_INPUT,
    use_reentrant: bool | None = None,
    *,
    blocks_per_segment: int | Sequence[int] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    checkpoint_options: CheckpointOptions | None = None,
    preserve_rng_state: bool | None = None,
) -> Any:
    """Runs the blocks in turn on `input`, and checkpoints every segment of them but the last.

    A tuple that a block returns is passed on as one argument, or spread if the next block
    requires an argument for each item.

    Args:
        functions: An `nn.Sequential`, or a list of modules or functions.
        segments: How many even segments to cut. The default is the square root of the number of
            blocks, rounded up.
        input: The first block's input.
        use_reentrant: As in `checkpoint`.
        blocks_per_segment: In place of `segments`: one length for all, or a length for each.
        args: More arguments for every block.
        kwargs: Keyword arguments for every block.
        checkpoint_options: The options of each segment.
        preserve_rng_state: As in `checkpoint`.

    Example:
        >>> import torch, tightfit
        >>> blocks = [torch.nn.Linear(8, 8) for _ in range(6)]
        >>> tightfit.checkpoint_sequential(blocks, 3, torch.randn(4, 8)).sum().backward()
    """
    blocks = _as_list(functions)
    if input is _NO_INPUT:
        raise TypeError("checkpoint_sequential takes the segments before the input; use input=...")
    lengths = segment_lengths(len(blocks), segments, blocks_per_segment)
    options = resolve_options(
        checkpoint_options, use_reentrant, preserve_rng_state=preserve_rng_state
    )
    extra = tuple(args), dict(kwargs or {})
    start = 0
    for length in lengths[:-1]:
        segment = tuple(blocks[start : start + length])
        name = f"blocks {start} to {start + length - 1}"
        region = Region(functools.partial(_run_blocks, segment), options, segment, name)
        input = run_region(region, (input, *extra), {})
        start += length
    # Not through `_run_blocks`, whose caller would keep the segment's input alive.
    for block in blocks[start:]:
        input = _run_blocks([block], input, *extra)
    return input


def checkpoint_binomial(
    functions: Iterable[Block],
    snapshots: int,
    input: Any,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    checkpoint_options: CheckpointOptions | None = None,
) -> Any:
    """Runs the blocks in turn, holding at most `snapshots` of their inputs, `input` included.

    The backward makes the fewest forward calls that this allows. Blocks get their arguments as in
    `checkpoint_sequential`.

    Args:
        functions: An `nn.Sequential`, or a list of modules or functions.
        snapshots: How many blocks' inputs may be held at once.
        input: The first block's input.
        args: More arguments for every block.
        kwargs: Keyword arguments for every block.
        checkpoint_options: The options of each block's region.

    Example:
        >>> import torch, tightfit
        >>> blocks = [torch.nn.Linear(8, 8) for _ in range(10)]
        >>> tightfit.checkpoint_binomial(blocks, 3, torch.randn(4, 8)).sum().backward()
    """
    blocks = _as_list(functions)
    if not _is_integer(snapshots) or snapshots < 1:
        raise ValueError(f"snapshots must be a whole number, 1 or more, not {snapshots!r}")
    options = resolve_options(checkpoint_options, early_stop=False)
    extra = tuple(args), dict(kwargs or {})
    if not can_save_memory():
        return _run_blocks(blocks, input, *extra)

    for chain, spare in first_chains(len(blocks), snapshots):
        for index in chain:
            block = blocks[index]
            function = functools.partial(_run_blocks, (block,))
            name = f"block {index} ({name_of(block)})"
            # The variable keeps a link that saved nothing alive until the next one follows it.
            link = Link(function, options, block, name, index > chain.start, spare)
            input = link.call((input, *extra), {})
    return _run_blocks(blocks[-1:], input, *extra)


def segment_lengths(
    blocks: int, segments: int | None, blocks_per_segment: int | Sequence[int] | None
) -> list[int]:
    if segments is not None and blocks_per_segment is not None:
        raise ValueError("give segments or blocks_per_segment, not both")
    if isinstance(blocks_per_segment, Sequence):
        lengths = list(blocks_per_segment)
        if not all(_is_integer(n) and n > 0 for n in lengths) or sum(lengths) != blocks:
            raise ValueError(
                f"blocks_per_segment must be positive and add up to {blocks}, not {lengths}"
            )
        return lengths
    if blocks_per_segment is not None:
        _check_count("blocks_per_segment", blocks_per_segment, blocks)
        cuts = [*range(0, blocks, blocks_per_segment), blocks]
    else:
        segments = math.ceil(math.sqrt(blocks)) if segments is None else segments
        _check_count("segments", segments, blocks)
        cuts = [index * blocks // segments for index in range(segments + 1)]
    return [stop - start for start, stop in itertools.pairwise(cuts)]


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_count(name: str, value: int, blocks: int) -> None:
    if not _is_integer(value):
        raise TypeError(f"{name} takes a whole number, not {value!r}")
    if not 1 <= value <= blocks:
        raise ValueError(f"{name} must be from 1 to {blocks}, the number of blocks, not {value!r}")


def _as_list(functions: Iterable[Block]) -> list[Block]:
    if not isinstance(functions, Iterable):
        raise TypeError(f"expected a Sequential or a list of blocks, not {name_of(functions)}")
    blocks = list(functions)
    if not blocks:
        raise ValueError("there are no blocks to checkpoint")
    return blocks


def _run_blocks(
    blocks: Sequence[Block], value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    for block in blocks:
        values = value if _is_spread(block, value, args, kwargs) else (value,)
        value = block(*values, *args, **kwargs)
    return value


def _is_spread(block: Block, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the block requires an argument for each item of the tuple `value`."""
    if not isinstance(value, tuple) or len(value) < 2:
        return False
    try:
        signature = inspect.signature(block.forward if isinstance(block, nn.Module) else block)
        signature.bind(*value, *args, **kwargs)
    except (TypeError, ValueError):
        return False
    takers = list(signature.parameters.values())[: len(value)]
    return all(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in takers)
