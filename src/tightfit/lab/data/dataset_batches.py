"""Serves a pair of `Dataset`s, which are read as needed and so may be larger than memory."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tightfit.lab.data.batches import (
    IGNORED,
    WHOLE,
    Batch,
    Batches,
    arguments_for_images,
    arguments_for_text,
    checksum_of,
)
from tightfit.lab.data.reading import (
    IndexedBatches,
    StreamedBatches,
    attribute_of,
    is_stream,
    load,
    seeded,
)
from tightfit.lab.errors import UsageError, say_once
from tightfit.lab.runs.checksums import BASIC

_TRAINING, _VALIDATION = 0, 1  # these go into the seeds
_FIRST_SAMPLES = 8
_FEW_SAMPLES = 10_000  # a set of no more is read whole for its checksum, however short the run
_PATIENCE_SECONDS = 10


class DatasetBatches(Batches):
    is_read_as_needed = True
    checked_samples: int | None = None  # the most of each set that `checksums` reads

    def __init__(
        self,
        train: Any,
        validation: Any,
        size: int,
        seed: int,
        device: torch.device,
        workers: int,
        classes: int | None = None,
        epoch_size: int | None = None,
    ):
        self._train, self._validation = train, validation
        self._size, self._seed, self._device, self._workers = size, seed, device, workers
        lengths = [_length_of(train, "training"), _length_of(validation, "validation")]
        if (count := epoch_size or lengths[0]) is None:
            raise UsageError("data: the training set has no length; set data.epoch_size")
        if not is_stream(train) and count > len(train):
            raise UsageError(f"data.epoch_size must be at most the {len(train):,} training samples")
        if size > count:
            raise UsageError(
                f"train.batch_size must be at most the {count} training samples, not {size}"
            )
        self.per_epoch, self._epoch_size = count // size, count
        self._may_be_cut = is_stream(train) and (lengths[0] is None or lengths[0] > count)

        self.checksum = self._checksum(lengths)
        self._first = next(self._read_training(0, 0, WHOLE, workers=0))
        inputs, targets = self._first
        self.classes = None if targets.is_floating_point() else classes or self._count_classes()
        self.is_text = not inputs.is_floating_point() and inputs.shape == targets.shape
        self.is_text &= inputs.dim() == 2 and self.classes is not None
        outputs = self.classes or classes or targets[0].numel()
        if self.is_text:
            self.model_arguments = arguments_for_text(inputs.shape[1], outputs)
        else:
            self.model_arguments = arguments_for_images(inputs.shape[1:], outputs)
        held = "a stream of" if lengths[1] is None else f"{lengths[1]:,}"
        self.description = f"{count:,} training and {held} validation samples"
        if self.classes:
            self.description += f" of {self.classes} classes"

    def training(self, epoch: int, share: slice = WHOLE) -> Iterator[Batch]:
        return self.training_from(0, epoch, share)

    def training_from(self, start: int, epoch: int, share: slice) -> Iterator[Batch]:
        return map(self._on_device, self._read_training(start, epoch, share, self._workers))

    def unshifted_targets(self) -> str | None:
        if self.is_text:
            held_out = next(self._in_order(self._validation, self._size, workers=0))
            if _are_copies(*self._first) or _are_copies(*held_out):
                return (
                    "data: the targets equal the inputs, so the model would learn to copy; the lab "
                    "does not shift them, so for the next token return (tokens[:-1], tokens[1:])"
                )
        return None

    def repeated_stream(self, steps: int) -> str | None:
        if not (self._may_be_cut and self.is_repeatable and steps > self.per_epoch):
            return None
        inputs, targets = self._first
        again = next(self._read_training(0, 1, WHOLE, workers=0))
        # Augmentation may change the inputs, so it is enough that varied targets are the same.
        is_varied = bool((targets != targets[0]).any())
        if not (torch.equal(again[0], inputs) or (is_varied and torch.equal(again[1], targets))):
            return None
        with seeded(self._seed):
            if not list(itertools.islice(self._train, self._epoch_size, self._epoch_size + 1)):
                return None  # an epoch is the whole stream
        return (
            "data: the training stream starts again in each epoch, so the samples after "
            "data.epoch_size would never be read; raise that, or give the Dataset a set_epoch"
        )

    def checksums(self, steps: int) -> dict[str, int]:
        """Of each whole set. Of a training set far larger than the run, only what the run reads."""
        sums = {BASIC: self.checksum}
        if not self.is_repeatable:
            return sums
        sums |= self._checksum_of("validation", self._validation)
        read = steps * self._size
        if not steps:
            return sums
        if not is_stream(self._train) and len(self._train) <= max(2 * read, _FEW_SAMPLES):
            self._set_epoch(0)
            return sums | self._checksum_of("training", self._train)
        if is_stream(self._train):  # all that a long run reads of one may take days
            steps = min(steps, self.per_epoch)
        epochs = (self._read_training(0, n, WHOLE, self._workers) for n in itertools.count())
        batches = itertools.islice(itertools.chain.from_iterable(epochs), steps)
        return sums | self._checksum_of_batches(f"{steps} steps", batches)

    def _checksum_of(self, name: str, dataset: Any) -> dict[str, int]:
        return self._checksum_of_batches(name, self._in_order(dataset, self._size, self._workers))

    def _checksum_of_batches(self, name: str, batches: Iterator[Batch]) -> dict[str, int]:
        if self.checked_samples is not None:
            batches = itertools.islice(batches, math.ceil(self.checked_samples / self._size))
            name += f", up to {self.checked_samples} samples"
        tensors = (tensor for batch in _saying_if_slow(batches) for tensor in batch)
        return {f"{name}, in batches of {self._size}": checksum_of(map(_bytes_of, tensors))}

    def first(self, share: slice = WHOLE) -> Batch:
        inputs, targets = self._first
        return self._on_device((inputs[share].clone(), targets[share].clone()))

    def validation(self) -> Iterator[Batch]:
        return map(self._on_device, self._in_order(self._validation, self._size, self._workers))

    def _set_epoch(self, epoch: int) -> None:
        if (set_epoch := attribute_of(self._train, "set_epoch")) is not None:
            set_epoch(epoch)

    def _read_training(self, start: int, epoch: int, share: slice, workers: int) -> Iterator[Batch]:
        self._set_epoch(epoch)
        place, wanted = (self._seed, _TRAINING, epoch), range(start, self.per_epoch)
        if is_stream(self._train):
            stream = StreamedBatches(self._train, place, self._size, wanted, share)
            return load(stream, None, workers, self._is_pinned)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._train))
        indices = order[: self.per_epoch * self._size].reshape(self.per_epoch, -1)[:, share]
        batches = IndexedBatches(self._train, (*place, share.start or 0), indices)
        return load(batches, wanted, workers, self._is_pinned)

    def _in_order(self, dataset: Any, size: int, workers: int) -> Iterator[Batch]:
        place = self._seed, _VALIDATION
        if is_stream(dataset):
            stream = StreamedBatches(dataset, place, size, None, WHOLE)
            return load(stream, None, workers, self._is_pinned)
        every = range(len(dataset))
        indices = [every[start : start + size] for start in every[::size]]
        batches = IndexedBatches(dataset, place, indices)
        return load(batches, range(len(indices)), workers, self._is_pinned)

    @property
    def _is_pinned(self) -> bool:
        return self._device.type == "cuda"

    def _on_device(self, batch: Batch) -> Batch:
        inputs, targets = batch
        if self.classes is not None:  # a GPU would fail here with a message that names no cause
            is_wrong = (targets >= self.classes) | ((targets < 0) & (targets != IGNORED))
            if is_wrong.any():
                raise UsageError(
                    f"data: a target is {int(targets[is_wrong][0])}, but the classes run from 0 to "
                    f"{self.classes - 1}; set data.classes, or give floats if they are no classes"
                )
        return inputs.to(self._device), targets.to(self._device)

    def _count_classes(self) -> int:
        """From the data set's word, or else from the targets that are cheap to reach."""
        for name in "classes", "num_classes":
            if isinstance(said := attribute_of(self._train, name), (int, Sized)):
                return said if isinstance(said, int) else len(said)
        validation = self._in_order(self._validation, self._size, self._workers)
        highest = max(int(y.max()) for _, y in itertools.chain([self._first], validation))
        if len(tensors := attribute_of(self._train, "tensors") or []) == 2:  # a TensorDataset's
            highest = max(highest, int(tensors[1].max()))
        return highest + 1

    def _checksum(self, lengths: list[int | None]) -> int:
        """Of the lengths and of each set's first samples. It also finds if those repeat."""

        def of_first_samples(dataset: Any) -> int:
            if (batch := next(self._in_order(dataset, _FIRST_SAMPLES, 0), None)) is None:
                raise UsageError("data: the training or the validation set is empty")
            return checksum_of(map(_bytes_of, batch))

        sets = self._train, self._validation
        sums, again = ([*map(of_first_samples, sets)] for _ in range(2))
        self.is_repeatable = sums == again
        numbers = [length or 0 for length in lengths] + (sums if self.is_repeatable else [])
        return checksum_of([np.array(numbers, np.int64)])


def _saying_if_slow(batches: Iterator[Batch]) -> Iterator[Batch]:
    start = time.monotonic()
    for batch in batches:
        if time.monotonic() - start > _PATIENCE_SECONDS:
            say_once(
                "data: reading it once, to notice if it changes; under data=custom, "
                "data.checked_samples=N reads less"
            )
        yield batch


def _are_copies(inputs: Tensor, targets: Tensor) -> bool:
    is_counted = targets != IGNORED
    is_alike = inputs.shape == targets.shape and is_counted.any()
    return bool(is_alike and (inputs == targets)[is_counted].all())


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()


def _length_of(dataset: Any, split: str) -> int | None:
    if isinstance(dataset, (DataLoader, Iterator)):
        raise UsageError(
            f"data: the {split} set is a {type(dataset).__name__}; return a Dataset, which the lab "
            "reads in batches, once for each epoch"
        )
    if not (hasattr(dataset, "__iter__") if is_stream(dataset) else isinstance(dataset, Sized)):
        raise UsageError(
            f"data: the {split} set, a {type(dataset).__name__}, needs __len__ and __getitem__, "
            "or __iter__"
        )
    return len(dataset) if isinstance(dataset, Sized) else None
