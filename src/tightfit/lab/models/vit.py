"""A Vision Transformer that averages its patches, and the Rev-ViT of Mangalam et al. 2022."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.limits import check_counts
from tightfit.lab.models.transformer import Transformer

_LARGEST_PATCH = 256


class PatchEmbedding(nn.Module):
    def __init__(self, input_shape: Sequence[int], patch: int, width: int):
        super().__init__()
        channels, rows, columns = input_shape
        self.padding = 0, -columns % patch, 0, -rows % patch  # so that no pixel is left out
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.positions = nn.Embedding(math.ceil(rows / patch) * math.ceil(columns / patch), width)

    def forward(self, images: Tensor) -> Tensor:
        if any(self.padding):
            images = F.pad(images, self.padding)
        x = self.patches(images).flatten(2).transpose(1, 2).contiguous()
        places: Tensor = self.positions(torch.arange(x.shape[1], device=x.device))
        return torch.add(x, places)


class ViT(Transformer):
    has_bias = True
    is_causal = False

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
        check_counts(_LARGEST_PATCH, patch=patch)
        blocks = self.make_blocks(depth, width, heads, dropout, reversible=reversible, exact=exact)
        self.stem = PatchEmbedding(input_shape, patch, width)
        self.blocks = blocks
        streams = 2 if reversible else 1
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(streams))
        self.head = nn.Linear(streams * width, classes)
        self.initialize()

    def after_blocks(self, x: Any) -> Any:
        streams = x if self.reversible else [x]
        means = [norm(stream).mean(1) for norm, stream in zip(self.norms, streams, strict=True)]
        return self.head(torch.cat(means, 1))
