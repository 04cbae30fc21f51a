"""A GPT in nanoGPT's layout: no biases, and one matrix to embed tokens and to score them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tightfit.lab.models.transformer import Transformer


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


class GPT(Transformer):
    has_bias = False
    is_causal = True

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
        blocks = self.make_blocks(depth, width, heads, dropout, reversible=reversible, exact=exact)
        self.stem = TokenEmbedding(vocabulary, context, width, dropout)
        self.blocks = blocks
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.stem.tokens.weight
        self.initialize()

    def after_blocks(self, x: Any) -> Any:
        if self.reversible:  # added up and not joined, because the head has the embedding's width
            x = x[0] + x[1]
        return self.head(self.norm(x))
