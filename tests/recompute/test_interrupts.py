"""Ctrl-C may arrive at any line of a step, and the next step must not notice."""

import gc
import random
import sys

import pytest
import torch
from bits import assert_same_bits
from interrupts import run_traced
from torch import nn
from twin import checkpointer, mlp

import tightfit
from tightfit.core.torch_private.graph import innermost_saved_tensor_hooks
from tightfit.core.torch_private.modes import function_modes

_PLUMBING = ("contextlib.py", "overrides.py")


def interrupted_at(line, step):
    """Returns the interrupt, or None if the step ran fewer lines than that."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        path = frame.f_code.co_filename
        if "/tightfit/" not in path and not path.endswith(_PLUMBING):
            return None
        # Python never delivers a signal between the end of a `with` body and its `__exit__`.
        is_exit = event == "line" and frame.f_lineno < lines.get(frame, 0)
        lines[frame] = frame.f_lineno
        if event in ("call", "line") and not is_exit and (count := count + 1) == line:
            lines.clear()
            raise KeyboardInterrupt
        return trace

    lines = {}
    if interrupt := run_traced(step, trace):
        return interrupt
    # Python swallows an interrupt within a finaliser, which the collector may run at any moment.
    return KeyboardInterrupt() if count >= line else None


class Noisy(nn.BatchNorm1d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return nn.functional.dropout(super().forward(x)) * random.random()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [97, pytest.param(7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keep", [(), ["addmm"]])
def test_the_next_step_is_exact(stride, keep, reentrant):
    model, x = nn.Sequential(mlp(), Noisy(8)), torch.randn(4, 8)
    run = checkpointer(reentrant, keep=keep)

    def step():
        torch.manual_seed(0)
        random.seed(0)
        model.zero_grad()
        run(model, x).square().sum().backward()
        return [weight.grad for weight in model.parameters()]

    gc.collect()  # earlier tests' finalisers are not this test's to interrupt
    expected, line = step(), 1
    # The interrupt is kept during the next step, as a notebook keeps it.
    while (interrupt := interrupted_at(line, step)) is not None:
        where = f"after an interrupt at line {line}"
        assert not function_modes(), where
        assert not torch._C._len_torch_dispatch_stack(), where
        assert innermost_saved_tensor_hooks() is None, where
        assert not nn.modules.module._global_forward_pre_hooks, where
        assert sys.getprofile() is None, where
        assert sys.exc_info()[0] is None, where
        assert not tightfit.is_recomputing(), where
        assert not tightfit.is_first_forward(), where
        calls = model[1].calls
        assert_same_bits(step(), expected)
        assert model[1].calls == calls + 1, where
        del interrupt
        line += stride
    assert line > 1000
