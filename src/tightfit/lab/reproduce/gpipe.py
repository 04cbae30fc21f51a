"""The `gpipe` table: the pipeline's bubble and memory against the number of micro-batches."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tightfit
from tightfit.lab.parallel.layers import as_layers
from tightfit.lab.report.sheet import Sheet
from tightfit.lab.reproduce.workload import MIB, workload_of
from tightfit.lab.reproduce.workspace import Workspace
from tightfit.lab.workload import with_random_labels
from tightfit.pipeline import Pipeline

_STAGES = 4
_CHUNKS = (1, 2, 4, 8, 16, 32)
Task = tuple[int, int]  # a micro-batch, and a stage


class _Noting(nn.Module):
    """A stage that notes which micro-batches it runs. Each micro-batch holds its own number."""

    def __init__(self, stage: int, forward: list[Task], backward: list[Task]):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self._stage, self._forward, self._backward = stage, forward, backward

    def forward(self, x: Tensor) -> Tensor:
        task = int(x.detach()), self._stage
        y = x * self.weight
        if not tightfit.is_recomputing():
            self._forward.append(task)
            y.register_hook(lambda _: self._backward.append(task))
        return y


def idle_share(tasks: Sequence[Task]) -> float:
    """The share of time that the stages would be idle, if each had a device of its own.

    Each task takes one tick, and they start in the given order. A task waits for its stage to be
    free, and for its micro-batch to leave the stage before.
    """
    stage_ends: dict[int, int] = {}
    batch_ends: dict[int, int] = {}
    start = 0
    for batch, stage in tasks:
        start = max(start, stage_ends.get(stage, 0), batch_ends.get(batch, 0))
        stage_ends[stage] = batch_ends[batch] = start + 1
    return 1 - len(tasks) / (len(stage_ends) * (start + 1))


def _idle_shares(chunks: int, device: torch.device) -> list[float]:
    forward: list[Task] = []
    backward: list[Task] = []
    stages = nn.Sequential(*(_Noting(stage, forward, backward) for stage in range(_STAGES)))
    pipeline = Pipeline(stages, [1] * _STAGES, [device] * _STAGES, chunks, checkpoint="except_last")
    pipeline(torch.arange(chunks, dtype=torch.float32, device=device)).sum().backward()
    return [idle_share(forward), idle_share(backward)]


def gpipe(workspace: Workspace) -> list[Sheet]:
    depth, size = workspace.by_scale(smoke=(14, 4), cpu=(56, 128), paper=(110, 1024))

    def peak(chunks: int | None) -> int:
        work = workload_of(workspace, f"model.depth={depth}", size)
        if chunks is None:
            return work.peak_bytes()
        images = work.inputs
        assert images is not None
        layers = as_layers(work.model, images[:2])
        devices = [workspace.device] * _STAGES
        # On a few images the weights would outweigh the activations, and skew the stages.
        pipeline = Pipeline(layers, "memory", devices, chunks, checkpoint="always", sample=images)
        return with_random_labels(pipeline, images, classes=10).peak_bytes()

    plain = workspace.measured("plain", functools.partial(peak, None))
    rows = []
    for chunks in workspace.shortened(_CHUNKS, smoke=3):
        by_formula = (_STAGES - 1) / (chunks + _STAGES - 1)
        idle = [f"{share:.1%}" for share in (*_idle_shares(chunks, workspace.device), by_formula)]
        found = workspace.measured(f"{chunks} micro-batches", functools.partial(peak, chunks))
        memory = f"{found / MIB:.1f}", f"{found / plain:.1%}", f"{1 / (_STAGES * chunks):.1%}"
        rows.append([str(chunks), *idle, *memory])
    columns = [
        *("Micro-batches M", "Idle, forward", "Idle, backward", "Formula (K-1)/(M+K-1)"),
        *("Step peak (MiB)", "Share of plain", "Formula's term 1/(KM)"),
    ]
    note = (
        f"Formulas: Huang et al. 2019 (arXiv 1811.06965), for K = {_STAGES} stages. Their peak "
        "activations are O(N + (L/K)(N/M)), of which the last column is the second term, over the "
        "plain NL. The setting differs: all our stages share one device. So the idle share is not "
        "timed: it is that of the order in which trivial stages ran, at one tick a task. The step "
        f"peak is of all stages together, for ResNet-{depth} on {size} images of CIFAR's shape "
        f"with every micro-batch recomputed. The plain step takes {plain / MIB:.1f} MiB."
    )
    return [Sheet(columns, rows, "Idle share and step peak of a pipeline", [note], labels=0)]
