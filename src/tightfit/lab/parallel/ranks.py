"""The processes of one job, and what they tell each other. A job may have just one."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.launch import Launch
from tightfit.lab.parts.device import choose_device, find_device

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_LAST_TURN = 2
Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """This process among those of its job. Every rank must make the same calls in one order."""

    device: torch.device
    index: int = 0
    count: int = 1
    index_on_machine: int = 0

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share_of(self, samples: int) -> slice:
        """This rank's samples. If they do not divide evenly, the first ranks get one more."""
        each, left = divmod(samples, self.count)
        start = self.index * each + min(self.index, left)
        count = each + 1 if self.index < left else each
        return slice(start, start + count)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor := tensor.to(self.device, copy=True))
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """For large values. The other ranks get an empty list."""
        if self.count == 1:
            return [value]
        # Plain pickle, which `gather_object` uses, cannot read back dtypes such as uint32.
        torch.save(value, file := io.BytesIO())
        received = [b""] * self.count if self.is_first else None
        dist.gather_object(file.getvalue(), received)
        return [torch.load(io.BytesIO(each), weights_only=False) for each in received or ()]

    def wait_for_all(self) -> None:
        self.gather(None)

    def highest(self, number: int) -> int:
        """The highest over all ranks. It does not wait for the device, so each step can call it."""
        if self.count == 1:
            return number
        dist.all_reduce(box := torch.tensor(number), dist.ReduceOp.MAX, _group_on_cpus())
        return int(box)

    def any(self, condition: bool) -> bool:
        """Whether it holds on any rank."""
        return bool(self.highest(int(condition)))

    def from_rank(self, index: int, value: Value) -> Value:
        box: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, index)
        received: Value = box[0]
        return received

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Lets rank 0 download first, then the first rank of each other machine, then the rest."""
        if self.is_first:
            turn = 0
        elif self.index_on_machine == 0:
            turn = 1
        else:
            turn = _LAST_TURN
        for _ in range(turn):
            self.wait_for_all()
        yield
        for _ in range(_LAST_TURN - turn):
            self.wait_for_all()


@functools.cache
def _group_on_cpus() -> Any:
    return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def join_ranks(launch: Launch, device_name: str, timeout_seconds: float) -> Ranks:
    """The jobs of a sweep share one process group."""
    device = _device_of(launch, device_name)
    backend = _BACKENDS[device.type]
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
    elif dist.get_backend() != backend:
        raise UsageError("the jobs of a sweep under torchrun must all use the same kind of device")
    return Ranks(device, launch.rank, launch.processes, launch.local_rank)


def _device_of(launch: Launch, name: str) -> torch.device:
    device = find_device(name)
    # A rank tries only its own GPU, and has no fallback, as the others would stay on their GPUs.
    if device.type != "cuda":
        device = choose_device(name, make_current=False)
    if device.type not in _BACKENDS:
        raise UsageError(f"ranks run on cpu or cuda, not on {device.type}; use device=cpu")
    if device.type == "cpu":
        return device
    if device.index is not None:
        raise UsageError(f"each rank takes a GPU of its own; use device=cuda, not {name}")
    if launch.local_rank >= (count := torch.accelerator.device_count()):
        raise UsageError(f"this machine has {count} GPUs; pass torchrun --nproc-per-node {count}")
    return choose_device(f"cuda:{launch.local_rank}")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
