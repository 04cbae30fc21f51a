"""Applies `ckpt=` to a model's blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.formats.format import check_choice
from tightfit.lab.settings import CheckpointSettings, UsageError, blaming
from tightfit.memory.offload import HOST
from tightfit.memory.saved import Store, Stored, storing
from tightfit.memory.views import is_weight, storage_id
from tightfit.recompute.sequential import segment_lengths
from tightfit.wrapping import wrap_forward

_STRATEGIES = ("none", "block", "sequential", "binomial", "selective", "offload")
# A block's backward holds gradients and kernel scratch of about this many times its input.
_TEMPORARIES = 5


def apply_checkpointing(
    model: nn.Module,
    settings: CheckpointSettings,
    trial_forward: Callable[[], object],
    device: torch.device,
    run_folder: Path,
) -> str:
    """Returns what it did, in words. `trial_forward` runs the model on a few samples."""
    with blaming("ckpt.name"):
        check_choice("strategy", settings.name, _STRATEGIES)
    if settings.name == "none":
        return "none"
    blocks = getattr(model, "blocks", None)
    if not isinstance(blocks, nn.Sequential):
        raise UsageError(f"ckpt={settings.name} needs a model with a Sequential named 'blocks'")

    offload = _offload_target(settings, device, run_folder) if settings.name == "offload" else None
    with blaming("ckpt.keep"):
        options = tightfit.CheckpointOptions(
            reentrant=settings.reentrant, keep=settings.keep, offload=offload
        )
    schedule: Callable[..., Any]
    if settings.name == "sequential":
        with blaming("ckpt"):
            lengths = segment_lengths(len(blocks), settings.segments, settings.blocks_per_segment)
        if settings.blocks_per_segment is None:
            lengths = balanced_lengths(block_bytes(blocks, trial_forward), len(lengths))
        schedule = functools.partial(tightfit.checkpoint_sequential, blocks_per_segment=lengths)
        done = f"segments of {', '.join(map(str, lengths))} blocks"
    elif settings.name == "binomial":
        snapshots = settings.snapshots
        snapshots = max(1, math.ceil(math.log2(len(blocks)))) if snapshots is None else snapshots
        if snapshots < 1:
            raise UsageError(f"ckpt.snapshots must be above 0, not {snapshots}")
        schedule = functools.partial(tightfit.checkpoint_binomial, snapshots=snapshots)
        done = f"{snapshots} snapshots for {len(blocks)} blocks"
    else:
        tightfit.checkpoint_modules(model, list(blocks), options)
        return f"each of {len(blocks)} blocks" + (f", inputs to {offload}" if offload else "")
    schedule = functools.partial(schedule, checkpoint_options=options)
    wrap_forward(blocks, "checkpoint", functools.partial(_run_schedule, schedule))
    return done


def _run_schedule(
    schedule: Callable[..., Any], blocks: nn.Module, _: object, args: tuple[Any, ...], __: object
) -> Any:
    return schedule(blocks, input=args[0])


def _offload_target(
    settings: CheckpointSettings, device: torch.device, run_folder: Path
) -> str | Path:
    if settings.directory is not None:
        return Path(settings.directory)
    return run_folder if device.type == "cpu" else HOST


class BlockBytes(NamedTuple):
    input: int
    saved: int


def block_bytes(blocks: nn.Sequential, forward: Callable[[], object]) -> list[BlockBytes]:
    """What each block takes in and saves, in the precision that the model has now."""
    sizes: list[BlockBytes] = []
    saved: dict[int, int] = {}

    def count(tensor: Tensor, beneath: Store) -> Stored:
        if not is_weight(tensor):
            saved[storage_id(tensor)] = tensor.untyped_storage().nbytes()
        return beneath(tensor)

    def run_counted(_: nn.Module, __: object, args: tuple[Any, ...], ___: object) -> Any:
        (x,) = args
        for block in blocks:
            before, input_bytes = sum(saved.values()), x.nbytes
            x = block(x)
            sizes.append(BlockBytes(input_bytes, sum(saved.values()) - before))
        return x

    wrap_forward(blocks, "checkpoint", run_counted)
    try:
        with storing(count):
            forward()
    finally:
        tightfit.undo(blocks, "checkpoint")
    return sizes


def balanced_lengths(blocks: Sequence[BlockBytes], segments: int) -> list[int]:
    """The cut with the lowest peak: one segment's saved tensors, over the inputs of those so far."""
    # best[start] is the peak and the lengths for the blocks from `start` on, in so many segments.
    best: dict[int, tuple[float, list[int]]] = {len(blocks): (0, [])}
    for _ in range(segments):
        longer = {}
        for start in range(max(best)):
            peak, lengths = math.inf, []
            saved = own_peak = 0
            for stop in range(start + 1, len(blocks) + 1):
                saved += blocks[stop - 1].saved
                own_peak = max(own_peak, saved + _TEMPORARIES * blocks[stop - 1].input)
                if own_peak >= peak:
                    break
                if stop in best and max(own_peak, best[stop][0]) < peak:
                    peak, lengths = max(own_peak, best[stop][0]), [stop - start, *best[stop][1]]
            longer[start] = blocks[start].input + peak, lengths
        best = longer
    return best[0][1]
