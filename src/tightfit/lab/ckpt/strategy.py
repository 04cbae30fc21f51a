"""What every `ckpt=` strategy is, and what it is applied to."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.lab.errors import UsageError
from tightfit.lab.schema import Choice
from tightfit.recompute.blocks import ModelBlocks
from tightfit.replay.trial import leaving_no_trace


class Target(NamedTuple):
    model: nn.Module
    forward: Callable[[], object]  # runs the model on a few samples
    device: torch.device
    run_folder: Path

    def blocks(self) -> ModelBlocks:
        if not (blocks := ModelBlocks(self.model, leaving_no_trace(self.model)(self.forward))):
            raise UsageError(
                f"ckpt found no blocks in {type(self.model).__name__}; "
                "put its layers in an nn.Sequential, or repeat a class of modules"
            )
        return blocks


class Strategy(Choice):
    works_block_by_block: ClassVar[bool] = False
    """Whether no recomputation spans two blocks. Pipelines allow only such strategies."""
    knows_of_shards: ClassVar[bool] = False
    """Whether it recomputes only while FSDP has the weights gathered, and so works there too."""

    def apply(self, target: Target) -> str:
        """Changes the model in place, and says in a few words what it did."""
        return self.name

    def plan(self, loss: Callable[[], Tensor]) -> tightfit.Plan | None:
        """A plan under which each step computes its loss, if the strategy needs one."""
        return None

    def fit(self, loss: nn.Module, optimizer: torch.optim.Optimizer) -> tightfit.Fit | None:
        """Holds the module that computes the loss to a total budget, if the strategy has one."""
        return None

    @classmethod
    def own_values(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Any strategy takes `reentrant=false`, so that a sweep can set it for all its jobs."""
        return {key: value for key, value in given.items() if (key, value) != ("reentrant", False)}


class Plain(Strategy):
    names = ("none",)
    works_block_by_block = True

    @classmethod
    def own_values(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The baseline of a sweep over `reentrant` checkpoints gets that key too."""
        return {key: value for key, value in given.items() if key != "reentrant"}
