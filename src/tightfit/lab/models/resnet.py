"""The CIFAR ResNets of He et al. 2016, whose shortcuts have no parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.limits import MOST_DEPTH, check_counts
from tightfit.lab.models.layout import BlockModel

_CHANNELS = (16, 32, 64)  # at each resolution


def make_stem(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    )


def initialize_convolutions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int):
        super().__init__()
        self.added_channels = channels - in_channels
        stride = 2 if self.added_channels else 1
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = F.relu(self.bn1(self.conv1(x)), inplace=True)
        residual = self.conv2(residual)  # in a line of its own, so that its input is freed
        residual = self.bn2(residual)
        if self.added_channels:  # the shortcut takes every other pixel, and adds channels of zeros
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
        residual += x
        return F.relu(residual, inplace=True)


class ResNet(BlockModel):
    def __init__(self, input_shape: Sequence[int], classes: int, depth: int):
        super().__init__()
        check_counts(MOST_DEPTH, depth=depth)
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"depth must be 6n + 2, such as 8, 20 or 56, not {depth!r}")
        in_channels = _CHANNELS[0]
        self.stem = make_stem(input_shape[0], in_channels)
        self.blocks = nn.Sequential()
        for channels in _CHANNELS:
            for _ in range(depth // 6):
                self.blocks.append(BasicBlock(in_channels, channels))
                in_channels = channels
        self.head = nn.Linear(in_channels, classes)
        initialize_convolutions(self)

    def after_blocks(self, x: Tensor) -> Any:
        return self.head(x.mean((2, 3)))
