"""A GPT in nanoGPT's layout: no biases, and one matrix to embed tokens and to score them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tightfit.lab.models.transformer import initialize, make_blocks


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, dropout: float):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x: Tensor = self.dropout(self.tokens(tokens) + self.positions(places))
        return x


class GPT(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        context: int,
        depth: int,
        width: int,
        heads: int,
        dropout: float = 0,
        reversible: bool = False,
        exact: bool = True,
    ):
        super().__init__()
        blocks = make_blocks(
            depth,
            width,
            heads,
            dropout,
            bias=False,
            causal=True,
            reversible=reversible,
            exact=exact,
        )
        self.reversible = reversible
        self.stem = TokenEmbedding(vocabulary, context, width, dropout)
        self.blocks = blocks
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.stem.tokens.weight
        initialize(self)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.after_blocks(self.blocks(self.before_blocks(tokens)))

    def before_blocks(self, tokens: Tensor) -> Any:
        x = self.stem(tokens)
        return (x, x) if self.reversible else x

    def after_blocks(self, x: Any) -> Tensor:
        # The streams are added, not joined, for the head has the embedding's width.
        logits: Tensor = self.head(self.norm(torch.add(*x) if self.reversible else x))
        return logits
