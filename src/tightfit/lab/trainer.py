"""A model with its data, savings and optimiser: all that one training step needs."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tightfit
from tightfit.lab.budget import make_plan
from tightfit.lab.building import build_model, check_fit, logits_in
from tightfit.lab.checkpointing import apply_checkpointing
from tightfit.lab.data.batches import Batch, Batches
from tightfit.lab.data.image_folder import load_image_folder
from tightfit.lab.data.sources import load_images
from tightfit.lab.data.text import load_text
from tightfit.lab.data.windows import Windows
from tightfit.lab.optimizers import build_optimizer
from tightfit.lab.precision import Precision
from tightfit.lab.sampling import write_sample
from tightfit.lab.settings import TEXTS, Settings, UsageError
from tightfit.precision.diagnostics import Diagnostics
from tightfit.recompute.nested import tensors_in
from tightfit.recompute.randomness import RandomState

_TRIAL_SAMPLES = 8


class Trainer:
    def __init__(self, settings: Settings, run_folder: Path):
        self.device = _choose_device(settings.device)
        self.batches = _load_batches(settings, self.device)
        inputs, targets = next(self.batches.training(epoch=0))
        few = inputs[:_TRIAL_SAMPLES].clone(), targets[:_TRIAL_SAMPLES]
        self.plan: tightfit.Plan | None = None
        self._seed, self._clip = settings.seed, settings.optim.clip

        _seed_everything(settings.seed)
        self.model = build_model(settings.model, self.batches).to(self.device)
        with self._evaluating():  # also gives lazy modules their shapes
            check_fit(self.model, few, self.batches.classes)
        with self._leaving_no_trace():
            check_fit(self.model, few, self.batches.classes)
        self.precision = Precision(self.model, settings.precision, self.device)
        self.optimizer = build_optimizer(
            self.model, settings.optim, self.precision.optimizer_formats
        )
        with self._leaving_no_trace():
            self.checkpointing = apply_checkpointing(
                self.model, settings.ckpt, lambda: self._loss(few), self.device, run_folder
            )
        if settings.ckpt.name == "auto":
            self.plan = make_plan(settings.ckpt, lambda: self._loss((inputs, targets)))

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.zero_grad()
        loss = self._loss(batch)
        self.precision.backward(loss)
        self.precision.update(self.optimizer, self._clip)
        return loss.detach()

    def validate(self) -> dict[str, float]:
        loss = correct = count = 0.0
        with self._evaluating():
            for inputs, targets in self.batches.validation():
                logits, targets = self._logits(inputs).flatten(0, -2), targets.flatten()
                loss += F.cross_entropy(logits, targets, reduction="sum").item()
                correct += (logits.argmax(1) == targets).sum().item()
                count += len(targets)
        figures = {"val/loss": loss / count, "val/accuracy": correct / count}
        if isinstance(self.batches, Windows):
            # Through torch, where too large a loss gives infinity and no error.
            figures["val/perplexity"] = torch.tensor(loss / count, dtype=torch.float64).exp().item()
        return figures

    def sample(self) -> str | None:
        """Text that the model writes, if it is a language model."""
        if not isinstance(self.batches, Windows):
            return None
        with self._evaluating():
            return write_sample(self._logits, self.batches, self._seed)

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
        weights = tensors_in(self.model.state_dict(keep_vars=True))  # tied ones count once
        return {
            "memory/weight_bytes": sum(t.nbytes for t in weights),
            "memory/optimizer_bytes": sum(t.nbytes for t in state),
        }

    def _logits(self, inputs: Tensor) -> Tensor:
        with self.precision.autocast():
            return logits_in(self.model(inputs)).float()

    def _loss(self, batch: Batch) -> Tensor:
        """Every training loss comes from here, in trial steps too."""
        with self.plan or nullcontext():
            return F.cross_entropy(self._logits(batch[0]).flatten(0, -2), batch[1].flatten())

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()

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


def _load_batches(settings: Settings, device: torch.device) -> Batches | Windows:
    data = settings.data
    serving = data, settings.train.batch_size, settings.seed, device
    if data.name in TEXTS:
        return Windows(load_text(data), *serving)
    load = load_image_folder if data.name == "image_folder" else load_images
    return Batches(load(data), *serving)
