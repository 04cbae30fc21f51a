"""Serves a text as sequences of tokens. The target of each token is the one that follows it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from tightfit.lab.data.batches import WHOLE, Batch, Batches, arguments_for_text, checksum_of
from tightfit.lab.data.characters import Text
from tightfit.lab.data.vocabularies import tokens_of
from tightfit.lab.errors import UsageError

_SAMPLE_LENGTH = 300  # characters
_SAMPLE_SUBWORDS = 40
_SAMPLE_TEMPERATURE = 0.8


class TextBatches(Batches):
    is_text = True

    def __init__(
        self,
        text: Text,
        context: int,
        holdout: float,
        size: int,
        seed: int,
        device: torch.device,
        tokenizer: Any = None,
    ):
        """Without a `tokenizer`, each character is a token."""
        tokens, ends = tokens_of(text, tokenizer)
        count, unit = len(tokens), "characters" if tokenizer is None else "tokens"
        has_splits = text.training_records is not None
        cut = int(count * (1 - holdout))
        if text.training_records is not None:
            cut = [0, *ends][text.training_records]
        self._train, self._validation = np.split(tokens, [cut])
        # One sequence is spare, so that each epoch can start at another offset.
        self.per_epoch = (len(self._train) // context - 1) // size
        if self.per_epoch < 1 and has_splits:
            raise UsageError(
                f"the training split of {text.source} is too short: it has {cut:,} {unit}, and "
                f"train.batch_size={size} with data.context={context} needs "
                f"{(size + 1) * context:,}"
            )
        if self.per_epoch < 1 or len(self._validation) < 2:
            least = max((size + 1) * context / (1 - holdout), 2 / max(holdout, 1e-38))
            raise UsageError(
                f"{text.source} is too short: it has {count:,} {unit}, and "
                f"train.batch_size={size} with data.context={context} and data.holdout={holdout} "
                f"needs {math.ceil(least) + 1:,}"
            )
        self.labels = text.characters if tokenizer is None else None
        self.classes = classes = len(text.characters if tokenizer is None else tokenizer)
        # Stored snapshots have the checksum of 32-bit tokens, unless a byte holds them.
        dtype = np.uint8 if classes <= 256 else np.int32
        self.checksum = checksum_of(x.astype(dtype) for x in np.array_split(tokens, 64))
        known = f"{classes} distinct" if tokenizer is None else f"from a vocabulary of {classes:,}"
        records = f" in {len(ends):,} records" if ends else ""
        self.description = f"{count:,} {unit}{records} of {text.source}, {known}"
        if has_splits:  # a record that moves to the other split changes no token
            self.checksum = checksum_of([np.array([self.checksum, cut], np.int64)])
            self.description += f"; {count - cut:,} in its validation split"
        self.model_arguments = arguments_for_text(context, classes)
        self._characters, self._tokenizer, self._context = text.characters, tokenizer, context
        self._size, self._seed, self._device = size, seed, device

    def training(self, epoch: int, share: slice = WHOLE) -> Iterator[Batch]:
        random = np.random.default_rng([self._seed, epoch])
        sequences = self._cut(self._train[random.integers(self._context) :])
        order = random.permutation(len(sequences))[: self.per_epoch * self._size]
        for chosen in order.reshape(self.per_epoch, self._size):
            yield self._on_device(sequences[chosen[share]])

    def validation(self) -> Iterator[Batch]:
        """Every held-out token except the first is a target exactly once."""
        whole = (len(self._validation) - 1) // self._context
        for start in range(0, whole, self._size):
            yield self._on_device(self._cut(self._validation)[start : start + self._size])
        if len(rest := self._validation[whole * self._context :]) > 1:
            yield self._on_device(rest[None])

    def write_sample(self, logits_of: Callable[[Tensor], Tensor]) -> str:
        """Lets a model continue the start of the validation text."""
        generator = torch.Generator().manual_seed(self._seed)
        tokens, written = next(self.validation())[0][:1], []
        for _ in range(_SAMPLE_LENGTH if self._tokenizer is None else _SAMPLE_SUBWORDS):
            logits = logits_of(tokens[:, -self._context :])[0, -1, : self.classes].cpu()
            if not (chances := (logits / _SAMPLE_TEMPERATURE).softmax(0)).isfinite().all():
                break
            token = torch.multinomial(chances, 1, generator=generator)
            tokens = torch.cat([tokens, token[None].to(tokens.device)], 1)
            written.append(int(token))
        if self._tokenizer is not None:
            return str(self._tokenizer.decode(written))
        return "".join(self._characters[token] for token in written)

    def _cut(self, tokens: np.ndarray) -> np.ndarray:
        """A view with a row for each sequence. A row ends with the first token of the next."""
        return sliding_window_view(tokens, self._context + 1)[:: self._context]

    def _on_device(self, sequences: np.ndarray) -> Batch:
        tokens = torch.from_numpy(sequences.astype(np.int64)).to(self._device)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
