"""What every `data=` option is, and the batches that it gives to the training loop."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.lab.runs.checksums import BASIC
from tightfit.lab.schema import Choice, keys_of

Batch = tuple[Tensor, Tensor]
WHOLE = slice(None)
DOWNLOAD_TIMEOUT_SECONDS = 20
IGNORED = -100  # a target that torch's cross-entropy leaves out, such as padding


class Encoding(NamedTuple):
    """How a trained model's inputs were encoded. The data follows whatever is set."""

    tokenizer: Any = None  # of transformers
    processor: Any = None  # of transformers, for images
    characters: list[str] | None = None
    normalization: tuple[Tensor, Tensor] | None = None  # each channel's mean and deviation
    checksum: int | None = None  # of the run's data, if this should be the same data
    labels: list[str] | None = None  # of that data's classes
    text_encoding: str | None = None  # in place of `data.encoding`, for a plain text file


FROM_THE_DATA = Encoding()


class Batches:
    per_epoch: int
    classes: int | None  # None if the targets are not classes
    checksum: int  # of all the data if that is in memory, and else of its lengths and its start
    is_repeatable = True  # whether the seed decides every batch
    is_read_as_needed = False
    description: str
    model_arguments: dict[str, Any]  # a model gets those that it has a parameter for
    labels: list[str] | None = None  # the name of each class, if the user's data gives one
    normalization: tuple[Tensor, Tensor] | None = None
    is_text = False

    def training(self, epoch: int, share: slice = WHOLE) -> Iterator[Batch]:
        """Yields the part `share` of each batch. Only the seed and the epoch decide the batches."""
        raise NotImplementedError

    def training_from(self, start: int, epoch: int, share: slice) -> Iterator[Batch]:
        """The same, without the first `start` batches."""
        return (batch for at, batch in enumerate(self.training(epoch, share)) if at >= start)

    def first(self, share: slice = WHOLE) -> Batch:
        """The first batch of the run, for trials."""
        return next(self.training(0, share))

    def validation(self) -> Iterator[Batch]:
        raise NotImplementedError

    def checksums(self, steps: int) -> dict[str, int]:
        """They tell whether the data of a run of so many steps has changed.

        Each has a name for what it covers, so only those of the same name can be compared.
        """
        return {BASIC: self.checksum}

    def unshifted_targets(self) -> str | None:
        """Describes the problem if a text's targets are its inputs."""
        return None

    def repeated_stream(self, steps: int) -> str | None:
        """Describes the problem if every epoch reads the same start of a longer stream."""
        return None


class Data(Choice):
    def load(
        self, batch_size: int, seed: int, device: torch.device, encoding: Encoding = FROM_THE_DATA
    ) -> Batches:
        raise NotImplementedError

    def how_to_score_more(self) -> str | None:
        """Advice, if validation gets only the share `data.holdout` of the user's files."""
        return None

    def raw_records(self) -> str | None:
        """Describes the problem if a file of records would be read as a plain text."""
        return None

    @classmethod
    def own_values(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A sweep over data sets may say where downloads go, or turn augmentation off, for all."""
        for_all = {"root", "download", *(key for key in ("shift", "flip") if not given.get(key))}
        return {key: x for key, x in given.items() if key in keys_of(cls) or key not in for_all}


@dataclass(kw_only=True)
class Downloadable(Data):
    root: str = "."
    download: bool = False


def arguments_for_images(shape: Iterable[int], classes: int) -> dict[str, Any]:
    shape = tuple(shape)
    arguments = {"input_shape": shape, "classes": classes, "num_classes": classes}
    if shape:
        arguments |= {"in_channels": shape[0], "in_chans": shape[0]}
    return arguments


def arguments_for_text(context: int, vocabulary: int) -> dict[str, Any]:
    return {"context": context, "vocabulary": vocabulary, "vocab_size": vocabulary}


def checksum_of(arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
