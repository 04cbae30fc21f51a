"""Reads a `Dataset` batch by batch, so that a batch depends only on its place in the run.

Each batch is read with all random generators seeded anew. So random augmentation gives the same
batch in any worker, with any number of workers, and after a resume.
"""

from __future__ import annotations

import itertools
import os
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError, first_line
from tightfit.replay.generators import GENERATOR_TYPES, get_state, set_state

_DEEPEST_GENERATOR = 4  # as in subset.dataset.transform.generator
_LONGEST_LIST = 64  # a longer list holds samples, and no transforms
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@contextmanager
def seeded(*numbers: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Seeds the CPU's global generators and the `own` ones, and puts their states back on exit."""
    generators: list[Any] = [random, np.random, torch.default_generator, *own]
    states = [get_state(generator) for generator in generators]
    seeds = np.random.SeedSequence(numbers).generate_state(len(generators)).tolist()
    try:
        for generator, seed in zip(generators, seeds, strict=True):
            if isinstance(generator, np.random.Generator):
                set_state(generator, type(generator.bit_generator)(seed).state)
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            else:
                generator.seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def _parts_of(value: Any, depth: int = _DEEPEST_GENERATOR) -> Iterator[Any]:
    """The value, its attributes, and theirs."""
    yield value
    if depth and isinstance(value, (list, tuple)) and len(value) <= _LONGEST_LIST:
        for item in value:
            yield from _parts_of(item, depth)
    elif depth and not isinstance(value, (type, type(os))):
        for item in getattr(value, "__dict__", {}).values():
            yield from _parts_of(item, depth - 1)


def attribute_of(dataset: Any, name: str) -> Any:
    """It also looks within a `Subset`. None if there is no such attribute."""
    while not hasattr(dataset, name) and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class _Reader:
    """`place` is the numbers that tell this pass over the data from any other."""

    def __init__(self, dataset: Any, place: tuple[int, ...]):
        self.dataset, self._place = dataset, place
        self._generators = [x for x in _parts_of(dataset) if isinstance(x, GENERATOR_TYPES)]

    def seeded(self, number: int) -> Any:
        return seeded(*self._place, number, own=self._generators)

    def collated(self, samples: list[Any]) -> Batch | UsageError:
        """An error is returned, because a worker would wrap a raised one in its traceback."""
        try:
            batch = (attribute_of(self.dataset, "collate_fn") or default_collate)(samples)
        except (TypeError, RuntimeError) as error:
            return UsageError(
                f"data: cannot make a batch: {first_line(error)}; return tensors of one shape, "
                "or give the Dataset a collate_fn"
            )
        is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
        if not (is_pair and all(isinstance(part, Tensor) for part in batch)):
            return UsageError(
                "data: a sample must be a pair of an input and a target, each a tensor, an array "
                f"or a number, not {_kinds_in(samples[0])}"
            )
        # NumPy's default dtypes are not those of a model and of torch's losses.
        inputs, targets = (x.float() if x.dtype == torch.float64 else x for x in batch)
        return inputs, targets if targets.is_floating_point() else targets.long()


def _kinds_in(sample: object) -> str:
    if isinstance(sample, (tuple, list)):
        return f"({', '.join(type(part).__name__ for part in sample[:5])})"
    return f"a {type(sample).__name__}"


class IndexedBatches(_Reader, Dataset[Any]):
    """Batch `n` has the samples at `indices[n]`."""

    def __init__(self, dataset: Any, place: tuple[int, ...], indices: Sequence[Any] | np.ndarray):
        super().__init__(dataset, place)
        self._indices = indices

    def __getitem__(self, number: int) -> Batch | UsageError:
        try:
            with self.seeded(number):
                return self.collated([self.dataset[int(index)] for index in self._indices[number]])
        except UsageError as error:
            return error


class StreamedBatches(_Reader, IterableDataset[Any]):
    """Cuts a stream into batches of `size`, and gives the part `share` of those in `wanted`."""

    def __init__(
        self, dataset: Any, place: tuple[int, ...], size: int, wanted: range | None, share: slice
    ):
        """With `wanted=None` it gives all batches, and the last may be short."""
        super().__init__(dataset, place)
        self._size, self._wanted, self._share = size, wanted, share

    def __iter__(self) -> Iterator[Batch | UsageError]:
        stream, wanted = None, self._wanted
        numbers = itertools.count() if wanted is None else range(wanted.stop)
        for number in numbers:
            with self.seeded(number):
                stream = iter(self.dataset) if stream is None else stream
                samples = list(itertools.islice(stream, self._size))
                if wanted is not None and len(samples) < self._size:
                    count = number * self._size + len(samples)
                    batch: Batch | UsageError = UsageError(
                        f"data: the training set ends after {count:,} samples, before its epoch "
                        "does; set data.epoch_size to at most that"
                    )
                elif not samples:
                    return
                elif wanted is None or number in wanted:
                    batch = self.collated(samples[self._share])
                else:
                    continue
            yield batch


def load(
    batches: Dataset[Any], numbers: Iterable[int] | None, workers: int, pinned: bool
) -> Iterator[Batch]:
    """`numbers` picks from `IndexedBatches`, and is None for `StreamedBatches`."""
    # Several workers would each read the whole of a stream, unless it is written for them.
    workers = min(workers, 1) if numbers is None else workers
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        # A launcher such as joblib changes the default, to one that torch's workers cannot use.
        multiprocessing_context=_START_METHOD if workers else None,
        collate_fn=_unchanged,
        pin_memory=pinned,
        worker_init_fn=_leave_process_group,
        generator=torch.Generator(),  # or it would draw a seed from the run's generator
    )
    for batch in loader:
        if isinstance(batch, UsageError):
            raise batch
        yield batch


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_process_group(_: int) -> None:
    """Ctrl-C goes to the whole group, and a worker must live until the run has its snapshot."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
