"""Applies `ckpt=` to a model's blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tightfit
from tightfit.formats.names import check_choice
from tightfit.lab.segments import balanced_lengths, block_bytes, run_blocks_with
from tightfit.lab.settings import CheckpointSettings, UsageError, blaming
from tightfit.memory.offload import HOST
from tightfit.recompute.sequential import segment_lengths

_STRATEGIES = ("none", "block", "sequential", "binomial", "selective", "offload")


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
    run_blocks_with(blocks, functools.partial(schedule, checkpoint_options=options))
    return done


def _offload_target(
    settings: CheckpointSettings, device: torch.device, run_folder: Path
) -> str | Path:
    if settings.directory is not None:
        return Path(settings.directory)
    return run_folder if device.type == "cpu" else HOST
