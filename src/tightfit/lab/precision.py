"""Applies `precision=` to a model and its updates."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import tightfit
from tightfit.formats.format import check_choice
from tightfit.lab.settings import PrecisionSettings, UsageError, blaming

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Torch's 2,000 would keep a short run at a scale that its first, largest gradients chose.
_STEPS_BEFORE_SCALE_DOUBLES = 200


class Precision:
    def __init__(self, model: nn.Module, settings: PrecisionSettings, device: torch.device):
        self._model, self._settings, self._device = model, settings, device
        if settings.autocast is not None:
            with blaming("precision.autocast"):
                check_choice("type", settings.autocast, _AUTOCAST_DTYPES)
        self._weight_format = (
            None if settings.master_weights else settings.format or settings.autocast
        )
        if settings.format is not None:
            tightfit.emulate(model, tightfit.Recipe.uniform(settings.format, settings.rounding))
        elif settings.rounding != "nearest" and self._weight_format is None:
            raise UsageError("precision.rounding has nothing to round; set precision.format too")
        self.scaler = torch.amp.GradScaler(
            device.type,
            init_scale=settings.loss_scale or 1,
            growth_interval=_STEPS_BEFORE_SCALE_DOUBLES,
            enabled=settings.loss_scale is not None,
        )
        self._round_weights()

    def autocast(self) -> torch.autocast:
        dtype = _AUTOCAST_DTYPES.get(self._settings.autocast or "")
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Steps the optimiser, unless a gradient overflowed; then it halves the loss scale."""
        self.scaler.step(optimizer)
        self.scaler.update()
        self._round_weights()

    @torch.no_grad()
    def _round_weights(self) -> None:
        if self._weight_format is not None:
            for weight in self._model.parameters():
                weight.copy_(
                    tightfit.quantize(weight, self._weight_format, self._settings.rounding)
                )
