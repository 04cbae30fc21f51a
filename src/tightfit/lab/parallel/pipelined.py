"""`parallel=pipeline`: one process, with the model's layers in stages on several devices."""

from __future__ import annotations

import torch
from torch import Tensor

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError, blaming
from tightfit.lab.parallel.choices import InPipeline
from tightfit.lab.parallel.engine import Engine
from tightfit.lab.parallel.layers import as_layers
from tightfit.lab.parts.device import choose_device
from tightfit.pipeline import Pipeline
from tightfit.wrapping import TECHNIQUES, wrapper_of


class Pipelined(Engine):
    settings: InPipeline

    def spread(self, sample: Batch) -> None:
        settings, self.devices = self.settings, self._choose_devices()
        self._is_plain = not any(wrapper_of(m, t) for m in self.model.modules() for t in TECHNIQUES)
        layers = as_layers(self.model, sample[0][:2])
        with blaming("parallel"), self.precision.autocast():
            self.objective.model = pipeline = Pipeline(
                layers,
                settings.balance,
                self.devices,
                settings.chunks,
                settings.checkpoint,
                deferred_batch_norm=settings.deferred_batch_norm,
                sample=sample[0],
            )
        self.balance = pipeline.balance
        self.description = f"a pipeline with {pipeline.extra_repr()}"

    def _backward(self, piece: Batch, share: float, is_last: bool) -> Tensor:
        # Each GPU has its own autograd thread, but the threads share the random generators.
        # Checkpoints rewind those and stochastic rounding draws from them, so they need one thread.
        with torch.autograd.set_multithreading_enabled(self._is_plain):
            return super()._backward(piece, share, is_last)

    def _choose_devices(self) -> list[torch.device]:
        settings, own = self.settings, self.ranks.device
        if settings.devices is None:
            every = [own]
            if own.type != "cpu" and own.index is None:
                every = [torch.device(own.type, n) for n in range(torch.accelerator.device_count())]
            is_listed = isinstance(settings.balance, list)
            stages = len(settings.balance) if is_listed else max(2, len(every))
            return [every[stage * len(every) // stages] for stage in range(stages)]
        devices = [choose_device(name, make_current=False) for name in settings.devices]
        if any(device.type != own.type for device in devices):
            # Autocast and the loss scale serve one kind of device.
            raise UsageError(f"parallel.devices must all be of the kind of device={own.type}")
        return devices
