"""Torchvision's classifiers, fitted to the data at hand."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.core.names import suggestion
from tightfit.lab.limits import LARGEST_IMAGE, check_counts


def from_torchvision(name: str, classes: int, size: int | None = None, **options: Any) -> nn.Module:
    """The model has torchvision's own `state_dict`. It also takes grey images, scaled to `size`."""
    from torchvision import models

    names = models.list_models(module=models)
    if name not in names:
        raise ValueError(f"torchvision has no classifier named {name!r}{suggestion(name, names)}")
    model: nn.Module = models.get_model(name, num_classes=classes, **options)
    if size is None:
        size = getattr(model, "image_size", None)  # a ViT has a fixed size
    if size is not None:
        check_counts(LARGEST_IMAGE, size=size)
    model.register_forward_pre_hook(functools.partial(_fit_images, size))
    return model


def _fit_images(size: int | None, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    (images,) = args
    if size is not None and images.shape[2:] != (size, size):
        images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
    return images.expand(-1, 3, -1, -1)
