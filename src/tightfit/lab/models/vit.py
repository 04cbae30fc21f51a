"""A Vision Transformer that averages its patches, and the Rev-ViT of Mangalam et al. 2022."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.models.checks import check_counts
from tightfit.lab.models.transformer import initialize, make_blocks


class PatchEmbedding(nn.Module):
    def __init__(self, input_shape: Sequence[int], patch: int, width: int):
        super().__init__()
        channels, rows, columns = input_shape
        self.padding = 0, -columns % patch, 0, -rows % patch  # so that no pixel is left out
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.positions = nn.Embedding(math.ceil(rows / patch) * math.ceil(columns / patch), width)

    def forward(self, images: Tensor) -> Tensor:
        images = F.pad(images, self.padding) if any(self.padding) else images
        x = self.patches(images).flatten(2).transpose(1, 2).contiguous()
        places: Tensor = self.positions(torch.arange(x.shape[1], device=x.device))
        return torch.add(x, places)


class ViT(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        depth: int,
        width: int,
        heads: int,
        patch: int,
        dropout: float = 0,
        reversible: bool = False,
        exact: bool = True,
    ):
        super().__init__()
        check_counts(patch=patch)
        blocks = make_blocks(
            depth,
            width,
            heads,
            dropout,
            bias=True,
            causal=False,
            reversible=reversible,
            exact=exact,
        )
        self.reversible = reversible
        self.stem = PatchEmbedding(input_shape, patch, width)
        self.blocks = blocks
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 if reversible else 1))
        self.head = nn.Linear(len(self.norms) * width, classes)
        initialize(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.after_blocks(self.blocks(self.before_blocks(images)))

    def before_blocks(self, images: Tensor) -> Any:
        x = self.stem(images)
        return (x, x) if self.reversible else x

    def after_blocks(self, x: Any) -> Tensor:
        streams = x if self.reversible else [x]
        features = [norm(stream).mean(1) for norm, stream in zip(self.norms, streams, strict=True)]
        logits: Tensor = self.head(torch.cat(features, 1))
        return logits
