"""Undoes what a job's own code changes for the whole process, before a sweep's next job starts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import map_leaves
from tightfit.lab.config import RunSettings
from tightfit.lab.state.attributes import globals_in
from tightfit.lab.state.decoding import Decoder
from tightfit.lab.state.encoding import Encoder, checksum_of_encoded
from tightfit.replay.generators import GENERATOR_TYPES


@contextmanager
def leaving_the_process_as_found(settings: RunSettings, device: torch.device) -> Iterator[None]:
    """What an import has set stays, since the next job does not import the module again."""
    # Of the data's variables only generators count. Others may be a cache as large as the data.
    every = globals_in(settings.own_code())
    variables = {key: each for key, each in every if isinstance(each.get(), GENERATOR_TYPES)}
    variables |= globals_in(settings.own_code(with_data=False))
    values = {key: variable.get() for key, variable in variables.items()}
    states = {key: map_leaves(Encoder().encode(x, key), _copied) for key, x in values.items()}
    dtype, precision = torch.get_default_dtype(), _matmul_precision()
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if precision not in (None, _matmul_precision()):
            torch.set_float32_matmul_precision(str(precision))
        for key, variable in variables.items():
            if variable.get() is not values[key]:
                variable.set(values[key])
            now = Encoder().encode(values[key], key)
            if checksum_of_encoded(now) != checksum_of_encoded(states[key]):
                variable.restore(states[key], Decoder(device), key)


def _copied(leaf: Any) -> Any:
    return leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it has been set for each back end, and there is no one answer
        return None
