"""`data=custom`: the user's function gives a training and a validation `Dataset`."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from tightfit.lab.data.batches import FROM_THE_DATA, Batches, Data, Encoding
from tightfit.lab.data.dataset_batches import DatasetBatches
from tightfit.lab.data.reading import seeded
from tightfit.lab.errors import UsageError
from tightfit.lab.schema import NotNegative, Positive
from tightfit.lab.targets import WithTarget, building, offering


@dataclass(kw_only=True)
class Custom(WithTarget, Data):
    names = ("custom",)
    workers: NotNegative[int] = 2
    classes: Positive[int | None] = None
    epoch_size: Positive[int | None] = None
    checked_samples: Positive[int | None] = None

    def load(
        self, batch_size: int, seed: int, device: torch.device, encoding: Encoding = FROM_THE_DATA
    ) -> Batches:
        offers = {"seed": seed, "classes": self.classes}
        offers |= {"tokenizer": encoding.tokenizer, "processor": encoding.processor}
        make = offering(self.target("data"), {k: x for k, x in offers.items() if x is not None})
        with building("data"), seeded(seed):  # for a function that splits at random
            splits = make()
        if not (isinstance(splits, (tuple, list)) and len(splits) == 2):
            raise UsageError(
                f"data: {self._target_} must return a training and a validation Dataset, "
                f"not {_described(splits)}"
            )
        classes = self.classes or (encoding.tokenizer and len(encoding.tokenizer))
        workers = min(self.workers, os.cpu_count() or 1)
        batches = DatasetBatches(
            train=splits[0],
            validation=splits[1],
            size=batch_size,
            seed=seed,
            device=device,
            workers=workers,
            classes=classes,
            epoch_size=self.epoch_size,
        )
        batches.checked_samples = self.checked_samples
        return batches


def _described(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return f"{len(value)} values"
    return f"a {type(value).__name__}"
