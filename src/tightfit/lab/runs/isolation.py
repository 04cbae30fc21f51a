"""Undoes what a job's own code changes for the whole process, before a sweep's next job starts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import map_leaves
from tightfit.lab.config import Settings
from tightfit.lab.train.own_changes import globals_in
from tightfit.lab.train.own_restore import StateRestorer
from tightfit.lab.train.own_state import StateStorer, checksum_of_stored
from tightfit.replay.generators import GENERATOR_TYPES


@contextmanager
def leaving_the_process_as_found(settings: Settings, device: torch.device) -> Iterator[None]:
    """What an import has set stays, since the next job does not import the module again."""
    # Of the data's variables only generators count. Others may be a cache as large as the data.
    every = globals_in(settings.own_code())
    places = {key: place for key, place in every if isinstance(place.get(), GENERATOR_TYPES)}
    places |= globals_in(settings.own_code(with_data=False))
    values = {key: place.get() for key, place in places.items()}
    states = {key: map_leaves(StateStorer().stored(x, key), _copied) for key, x in values.items()}
    dtype, precision = torch.get_default_dtype(), _matmul_precision()
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if precision not in (None, _matmul_precision()):
            torch.set_float32_matmul_precision(str(precision))
        for key, place in places.items():
            if place.get() is not values[key]:
                place.set(values[key])
            now = StateStorer().stored(values[key], key)
            if checksum_of_stored(now) != checksum_of_stored(states[key]):
                place.restore(states[key], StateRestorer(), key, device)


def _copied(leaf: Any) -> Any:
    return leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it has been set for each back end, and there is no one answer
        return None
