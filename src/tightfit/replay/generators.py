"""The random generators of torch, Python and NumPy behind one interface."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightfit.core.devices import accelerator_type
from tightfit.replay.raw_memory import read_bytes

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def default_generators() -> list[Any]:
    """Torch's generators for the CPU and for each device in use."""
    if accelerator_type() is None:
        return [torch.default_generator]
    backend = torch.get_device_module(accelerator_type())
    # A back end with a single device, such as MPS, has no generator objects and stands for its own.
    return [torch.default_generator, *getattr(backend, "default_generators", [backend])]


def default_generator_of(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    on_devices = default_generators()[1:]
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return on_devices[index]


def get_state(generator: Any) -> Any:
    if generator is random:
        return random.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.get_state() if hasattr(generator, "get_state") else generator.get_rng_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        if state is not None:
            generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.set_rng_state(state)


def _bytes_of(state: Tensor) -> object:
    """A generator's state is a vector on the host, whatever its device."""
    return read_bytes(state.data_ptr(), state.nbytes)


def same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return _bytes_of(first) == _bytes_of(second)
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, dict):
        return all(same_state(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and isinstance(first[0], str):  # NumPy's, with an array inside
        return all(map(same_state, first, second))
    return bool(first == second)


def name_of(generator: Any) -> str:
    if generator is random or generator is np.random:
        return f"the generator of {generator.__name__}"
    if generator in default_generators():
        return f"torch's {getattr(generator, 'device', accelerator_type())} generator"
    return repr(generator)
