"""The blocks that the vision and language Transformers share, in plain and reversible form."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.limits import MOST_DEPTH, check_counts, check_flags, check_memory
from tightfit.lab.models.layout import BlockModel
from tightfit.lab.models.streams import TwoStreams
from tightfit.reversible.coupling import Coupling

_DEVIATION = 0.02  # of the first weights, as in GPT-2
_MOST_WIDTH = 2**16
_BLOCK_BYTES = 12 * 4  # for each width squared: 12 matrices' worth of float32


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, bias: bool, causal: bool):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))
        dropout = self.dropout.p if self.training else 0
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=self.causal
        )
        update: Tensor = self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return update


class FeedForward(nn.Module):
    def __init__(self, width: int, dropout: float, bias: bool):
        super().__init__()
        self.norm = nn.LayerNorm(width, bias=bias)
        self.hidden = nn.Linear(width, 4 * width, bias)
        self.out = nn.Linear(4 * width, width, bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.dropout(self.out(F.gelu(self.hidden(self.norm(x)))))
        return update


class Block(nn.Module):
    def __init__(self, attention: Attention, feed_forward: FeedForward):
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        output: Tensor = x + self.feed_forward(x)
        return output


class Transformer(BlockModel):
    """A subclass sets its stem and its head around `make_blocks`, and then calls `initialize`."""

    has_bias: bool
    is_causal: bool

    def make_blocks(
        self, depth: int, width: int, heads: int, dropout: float, *, reversible: bool, exact: bool
    ) -> nn.Sequential:
        """Reversible blocks have attention as f and the feed-forward as g, with no inner skips."""
        check_counts(MOST_DEPTH, depth=depth)
        check_counts(_MOST_WIDTH, width=width, heads=heads)
        check_flags(reversible=reversible, exact=exact)
        if width % heads:
            raise ValueError(f"width must be a multiple of the {heads} heads, not {width}")
        if not isinstance(dropout, (int, float)) or not 0 <= dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {dropout!r}")
        check_memory(f"{depth} blocks of width {width}", _BLOCK_BYTES * depth * width**2)
        self.reversible = reversible
        blocks = TwoStreams() if reversible else nn.Sequential()
        for _ in range(depth):
            f = Attention(width, heads, dropout, bias=self.has_bias, causal=self.is_causal)
            g = FeedForward(width, dropout, bias=self.has_bias)
            blocks.append(Coupling(f, g, exact) if reversible else Block(f, g))
        return blocks

    def initialize(self) -> None:
        """Layers that add to the residual start smaller, so that depth does not raise the sum."""
        adding = [part.out for part in self.modules() if isinstance(part, (Attention, FeedForward))]
        for layer in self.modules():
            if isinstance(layer, (nn.Linear, nn.Embedding)):
                scale = math.sqrt(len(adding)) if layer in adding else 1
                nn.init.normal_(layer.weight, std=_DEVIATION / scale)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
