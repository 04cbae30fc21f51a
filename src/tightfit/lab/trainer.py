"""A model with its data, savings and optimiser: all that one training step needs."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import Tensor, nn

import tightfit
from tightfit.lab.checkpointing import apply_checkpointing
from tightfit.lab.data.batches import Batch, Batches
from tightfit.lab.data.sources import load_images
from tightfit.lab.optimizers import build_optimizer
from tightfit.lab.precision import Precision
from tightfit.lab.settings import Settings, UsageError
from tightfit.precision.diagnostics import Diagnostics
from tightfit.recompute.nested import tensors_in
from tightfit.recompute.randomness import RandomState

_TRIAL_SAMPLES = 8


class Trainer:
    def __init__(self, settings: Settings, run_folder: Path):
        self.device = _choose_device(settings.device)
        data = load_images(settings.data)
        self.batches = Batches(
            data, settings.data, settings.train.batch_size, settings.seed, self.device
        )

        _seed_everything(settings.seed)
        self.model = _build_model(settings, self.batches).to(self.device)
        self.precision = Precision(self.model, settings.precision, self.device)
        self.optimizer = build_optimizer(
            self.model, settings.optim, self.precision.optimizer_formats
        )
        images, labels = next(self.batches.training(epoch=0))
        few = images[:_TRIAL_SAMPLES].clone(), labels[:_TRIAL_SAMPLES]
        with self._leaving_no_trace():
            self.checkpointing = apply_checkpointing(
                self.model, settings.ckpt, lambda: self._loss(few), self.device, run_folder
            )

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.zero_grad()
        loss = self._loss(batch)
        self.precision.backward(loss)
        self.precision.update(self.optimizer)
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        self.model.eval()
        loss = correct = count = 0.0
        for images, labels in self.batches.validation():
            logits = self._logits(images)
            loss += F.cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
            count += len(labels)
        self.model.train()
        return {"val/loss": loss / count, "val/accuracy": correct / count}

    def measure_step_peak(self) -> int:
        """On trial steps, since the profiler would slow a real one."""
        batch = next(self.batches.training(epoch=0))

        def forward_and_backward() -> None:
            self.precision.backward(self._loss(batch))

        with self._leaving_no_trace():
            forward_and_backward()  # allocates the gradients, which are no part of the step peak
            return tightfit.measure(forward_and_backward, self.device).peak_bytes

    def diagnose(self) -> Diagnostics:
        """On a trial step, which leaves the run as it would be without."""
        with self._leaving_no_trace(), tightfit.diagnose(self.model) as found:
            self.precision.backward(self._loss(next(self.batches.training(epoch=0))))
        return found

    def clock(self) -> float:
        """The time in seconds, once the device has done all that it was asked to."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def held_bytes(self) -> dict[str, int]:
        """The memory that stays allocated between steps."""
        state = tensors_in(list(self.optimizer.state.values()))
        return {
            "memory/weight_bytes": sum(t.nbytes for t in self.model.state_dict().values()),
            "memory/optimizer_bytes": sum(t.nbytes for t in state),
        }

    def _logits(self, images: Tensor) -> Tensor:
        with self.precision.autocast():
            logits: Tensor = self.model(images)
        return logits.float()

    def _loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self._logits(batch[0]), batch[1])

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Trial runs must not move BatchNorm's statistics or a random generator."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        random_state = RandomState()
        yield
        random_state.rewind()
        for buffer, before in buffers:
            buffer.copy_(before)


def _choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type != "cpu":
        present = accelerator is not None and accelerator.type == device.type
        if not present or (device.index or 0) >= torch.accelerator.device_count():
            raise UsageError(f"device {name!r} is not available here; use device=auto")
        torch.accelerator.set_device_index(device.index or 0)
    return device


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    # Otherwise two runs on a GPU differ, whatever their checkpointing.
    torch.backends.cudnn.deterministic = True


def _build_model(settings: Settings, batches: Batches) -> nn.Module:
    try:
        model = instantiate(
            settings.model, input_shape=batches.input_shape, classes=batches.classes
        )
    except InstantiationException as error:
        raise UsageError(f"model: {str(error.__cause__ or error).splitlines()[0]}") from None
    if not isinstance(model, nn.Module):
        raise UsageError("model: its _target_ must make an nn.Module")
    return model
