"""Runs a step with and without a saving, and compares all that "exact" promises."""

import contextlib
import functools
import queue
import random
from collections import UserList

import numpy as np
import pytest
import torch
from bits import assert_same_bits
from torch import nn

import tightfit

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch no longer has TorchScript"
)


_assert_close = functools.partial(torch.testing.assert_close, equal_nan=True)


class Log(UserList):
    """A list that keeps what replays and trials append: what goes into a queue has been sent."""

    def __init__(self, items=()):
        self._sent = queue.Queue()
        self._sent.queue = list(items)

    @property
    def data(self):
        return self._sent.queue

    @data.setter
    def data(self, items):
        self._sent.queue = items


class Unseen:
    """An iterator that stands for the world outside, such as a clock: no walk can reach it."""

    def __init__(self, values):
        self._outside = queue.Queue()
        self._outside.queue = iter(values)

    def __next__(self):
        return next(self._outside.queue)


def call(function, /, *args, **kwargs):
    return function(*args, **kwargs)


def checkpointer(reentrant=False, **options):
    options = tightfit.CheckpointOptions(reentrant=reentrant, **options)

    def run(function, /, *args, **kwargs):
        return tightfit.checkpoint(function, *args, checkpoint_options=options, **kwargs)

    return run


def observe(step, run):
    """`step(run)` builds a model, runs it, and returns what to compare; modules stand for their
    gradients, buffers and weights."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    found = {}
    _flatten(step(run), "result", found)
    found["next random numbers"] = torch.rand(1).item(), random.random(), np.random.rand()
    return found


def _flatten(value, name, found):
    if isinstance(value, nn.Module):
        for key, parameter in value.named_parameters():
            _flatten(parameter, f"{name}.{key}", found)
        for key, buffer in value.named_buffers():
            found[f"{name}.{key}"] = buffer
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            _flatten(item, f"{name}[{index}]", found)
    else:
        found[name] = value
        if isinstance(value, torch.Tensor):
            found[f"{name}.requires_grad"] = value.requires_grad
            found[f"{name}.grad"] = value.grad if value.is_leaf else None


def assert_exact(step, run, up_to_order=False):
    expected, actual = observe(step, call), observe(step, run)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            compare = _assert_close if up_to_order else assert_same_bits
            compare(actual[name], value, msg=lambda message, name=name: f"{name}: {message}")
        else:
            assert actual[name] == value, name


@contextlib.contextmanager
def unwritten_memory_is_nan():
    """Otherwise it may hold the right values by chance, from an earlier run."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def batch(*shape):
    return torch.randn(*(shape or (4, 8)), requires_grad=True)


def held_after(forward):
    """The bytes that torch still holds for the result of `forward`, its graph included."""
    extra, kept = 1 << 28, []

    def step():
        kept.append(forward())
        torch.empty(extra, dtype=torch.uint8)  # makes the end of the step its peak

    return tightfit.measure(step).peak_bytes - extra
