"""The options of `parallel=`: their keys, the processes that they need, and their engines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tightfit.lab.ckpt.strategy import Strategy
from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.launch import find_launch
from tightfit.lab.parallel.ranks import Ranks, join_ranks
from tightfit.lab.parts.device import choose_device
from tightfit.lab.schema import Bounds, Choice, OneOf


class Parallel(Choice):
    names: ClassVar[tuple[str, ...]] = ("none",)
    engine: ClassVar[str] = "engine.Engine"
    """The class that runs a step. It is named, because some take a second to import."""
    splits_batches: ClassVar[bool] = False
    """Whether each rank gets only a share of a batch."""
    spreads_weights: ClassVar[bool] = False
    """Whether no device holds the whole model. The model is then built on the CPU."""

    def why_not(self, strategy: type[Strategy]) -> str | None:
        """The reason why a `ckpt=` strategy does not work under this option, if it does not."""
        return None

    def join(self, device: str) -> Ranks:
        """Chooses this process's device, and connects it with any other processes of the job."""
        if (launch := find_launch()) is not None and launch.processes > 1:
            raise UsageError(
                f"parallel={self.name} runs in one process, but {launch.processes} were "
                f"started; use one of parallel={', '.join(Distributed.options())}"
            )
        return Ranks(choose_device(device))

    def check_batch(self, size: int, accumulate: int, ranks: int) -> None:
        """Refuses a batch that cannot be cut as asked."""
        sharers = ranks if self.splits_batches else 1
        if size < accumulate * sharers:
            each = f" on each of {sharers} ranks" if sharers > 1 else ""
            raise UsageError(
                f"train.batch_size={size} is the whole step's, and too small for "
                f"train.accumulate={accumulate}{each}"
            )


@dataclass(kw_only=True)
class CutIntoStages(Parallel):
    spreads_weights = True
    balance: Any = "memory"
    chunks: Annotated[int, Bounds(most=10**6)] = 4

    def why_not(self, strategy: type[Strategy]) -> str | None:
        if strategy.works_block_by_block:
            return None
        return "it spans all blocks, and stages run them apart"


@dataclass(kw_only=True)
class InPipeline(CutIntoStages):
    names = ("pipeline",)
    engine = "pipelined.Pipelined"
    devices: list[str] | None = None
    checkpoint: str = "except_last"
    deferred_batch_norm: bool = False


@dataclass(kw_only=True)
class Distributed(Parallel):
    timeout: Annotated[float, Bounds(below=10**9)] = 600

    def join(self, device: str) -> Ranks:
        if (launch := find_launch()) is None:
            raise UsageError(
                f"parallel={self.name} needs torchrun, as in: "
                f"torchrun --standalone --nproc-per-node 2 train.py parallel={self.name}"
            )
        return join_ranks(launch, device, self.timeout)


class Replicated(Distributed):
    names = ("ddp",)
    engine = "replicas.Replicas"
    splits_batches = True


class Sharded(Distributed):
    names = ("fsdp",)
    engine = "shards.Shards"
    splits_batches = spreads_weights = True

    def why_not(self, strategy: type[Strategy]) -> str | None:
        if strategy.works_block_by_block or strategy.knows_of_shards:
            return None
        return "it recomputes with weights that are no longer gathered"


@dataclass(kw_only=True)
class InStages(CutIntoStages, Distributed):
    names = ("stages",)
    engine = "stages.Stages"
    schedule: Annotated[str, OneOf(("1f1b", "gpipe"))] = "1f1b"

    def check_batch(self, size: int, accumulate: int, ranks: int) -> None:
        if self.schedule == "1f1b" and self.chunks < ranks:
            raise UsageError(f"1f1b needs parallel.chunks of at least the {ranks} stages")
        if size % (pieces := accumulate * self.chunks):
            raise UsageError(
                "parallel=stages sends micro-batches of one size, so train.batch_size must be a "
                f"multiple of {pieces}, which is train.accumulate times parallel.chunks"
            )
