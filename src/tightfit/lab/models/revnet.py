"""The CIFAR RevNets of Gomez et al. 2017."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.limits import check_counts, check_flags, check_memory
from tightfit.lab.models.layout import BlockModel
from tightfit.lab.models.resnet import initialize_convolutions, make_stem
from tightfit.lab.models.streams import TwoStreams
from tightfit.reversible.coupling import Coupling

_EXPANSION = 4  # of a bottleneck
_MOST_UNITS = 1000
_UNIT_BYTES = 12  # at least, for each width squared


def _residual(in_channels: int, channels: int, stride: int, bottleneck: bool) -> nn.Sequential:
    if bottleneck:
        inner = channels // _EXPANSION
        convolutions = [(in_channels, inner, 1), (inner, inner, 3), (inner, channels, 1)]
    else:
        convolutions = [(in_channels, channels, 3), (channels, channels, 3)]
    layers = nn.Sequential()
    for reads, writes, size in convolutions:
        layers.extend([nn.BatchNorm2d(reads), nn.ReLU(inplace=True)])
        layers.append(nn.Conv2d(reads, writes, size, stride, padding=size // 2, bias=False))
        stride = 1  # only the first has one
    return layers


class _PoolAndPad(nn.Module):
    def __init__(self, added_channels: int, stride: int):
        super().__init__()
        self.added_channels, self.stride = added_channels, stride

    def forward(self, x: Tensor) -> Tensor:
        x = F.avg_pool2d(x, self.stride, ceil_mode=True)
        before = self.added_channels // 2
        return F.pad(x, (0, 0, 0, 0, before, self.added_channels - before))


class Transition(nn.Module):
    """The first unit at a resolution. It changes the shape of its pair, and so has no inverse."""

    def __init__(self, f: nn.Module, g: nn.Module, shortcuts: Sequence[nn.Module]):
        super().__init__()
        self.f, self.g = f, g
        self.shortcut1, self.shortcut2 = shortcuts

    def forward(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        y1 = self.f(x2) + self.shortcut1(x1)
        return y1, self.g(y1) + self.shortcut2(x2)


class RevNet(BlockModel):
    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        units: int,
        channels: Sequence[int],
        bottleneck: bool = False,
        exact: bool = True,
    ):
        """`channels` lists the stem's and then each resolution's. Each resolution has `units`."""
        super().__init__()
        check_counts(_MOST_UNITS, units=units)
        check_flags(bottleneck=bottleneck, exact=exact)
        are_even = isinstance(channels, Sequence) and all(
            type(count) is int and count > 0 and count % 2 == 0 for count in channels
        )
        if not are_even or len(channels) < 2:
            raise ValueError(f"channels must be a list of two or more even numbers, not {channels}")
        stem_width, *widths = channels
        size = _UNIT_BYTES * units * sum(width**2 for width in widths)
        check_memory("weights with these channels", size)
        self.stem = make_stem(input_shape[0], stem_width)
        self.blocks = TwoStreams()
        before = stem_width // 2  # each of the two streams has half of the channels
        for level, width in enumerate(widths):
            half = width // 2
            if bottleneck:
                half *= _EXPANSION
            for unit in range(units):
                stride = 2 if level > 0 and unit == 0 else 1
                f = _residual(before, half, stride, bottleneck)
                g = _residual(half, half, stride=1, bottleneck=bottleneck)
                if not self.blocks:
                    del f[:2]  # the stem has just normalised and rectified
                if stride == 1 and before == half:
                    self.blocks.append(Coupling(f, g, exact))
                else:
                    shortcuts = [_shortcut(before, half, stride, bottleneck) for _ in range(2)]
                    self.blocks.append(Transition(f, g, shortcuts))
                before = half
        self.norm = nn.BatchNorm2d(2 * before)
        self.head = nn.Linear(2 * before, classes)
        initialize_convolutions(self)

    def before_blocks(self, images: Tensor) -> Any:
        return self.stem(images).chunk(2, 1)

    def after_blocks(self, x: tuple[Tensor, Tensor]) -> Any:
        features = F.relu(self.norm(torch.cat(x, 1)), inplace=True)
        return self.head(features.mean((2, 3)))


def _shortcut(in_channels: int, channels: int, stride: int, projects: bool) -> nn.Module:
    if projects:
        return nn.Conv2d(in_channels, channels, 1, stride, bias=False)
    return _PoolAndPad(channels - in_channels, stride)
