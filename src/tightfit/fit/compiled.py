"""Checkpoints compiled blocks whole, since a plan cannot drop what a compiled kernel makes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tightfit.core.restoring import Restoring
from tightfit.core.torch_private import compiled_attribute, left_uncompiled, uncompiled
from tightfit.recompute.checkpoint import run_region
from tightfit.recompute.options import CheckpointOptions
from tightfit.recompute.region import Region
from tightfit.wrapping import Forward


def compiled_blocks(module: nn.Module, path: str = "") -> Iterator[str]:
    """The names of the outermost compiled parts."""
    for name, child in module.named_children():
        if compiled_attribute(child) is None:
            yield from compiled_blocks(child, f"{path}{name}.")
        else:
            yield path + name


def refuse_blocks_that_would_compile_otherwise(model: nn.Module) -> None:
    """Under `fit`, torch 2.11 gives such a block other bits than the plain run. 2.14 does not."""
    for path in compiled_blocks(model) if torch.__version__ < "2.14" else ():
        block = model.get_submodule(path)
        is_torchs = type(block).forward.__module__.startswith("torch.nn.")
        if is_torchs and uncompiled(block) is block and "forward" not in vars(block):
            raise ValueError(
                f"before torch 2.14, fit cannot keep {path} exact, since it is torch's own "
                f"{type(block).__name__} and was compiled in place. Use torch.compile(block)"
            )


class _Checkpointing(Restoring):
    """It lasts for one call, so the model is never saved or copied with it."""

    def __init__(self, model: nn.Module, blocks: Sequence[str]):
        self._model, self._blocks = model, blocks

    def start(self) -> None:
        for path in self._blocks:
            block = self._model.get_submodule(path)
            if (name := compiled_attribute(block)) is not None:
                compiled = vars(block)[name]
                self.defer(vars(block).__setitem__, name, compiled)
                vars(block)[name] = functools.partial(_as_a_region, compiled, block, path)


@left_uncompiled
def _as_a_region(
    compiled: Forward, block: nn.Module, path: str, /, *args: Any, **kwargs: Any
) -> Any:
    return run_region(Region(compiled, CheckpointOptions(), block, path), args, kwargs)


def with_checkpoints(model: nn.Module, forward: Forward, blocks: Sequence[str]) -> Forward:
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        with _Checkpointing(model, blocks):
            return forward(*args, **kwargs)

    return checkpointed if blocks else forward
