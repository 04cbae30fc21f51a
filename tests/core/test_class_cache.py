"""A class that a forward defines goes with that call, and so do the tensors of its closures."""

import gc
import weakref

import pytest
import torch
from torch import nn

import tightfit
from tightfit.core.class_cache import cached_by_class


def test_each_class_is_asked_about_once():
    class Local:
        pass

    asked = []
    name_of = cached_by_class(lambda kind: asked.append(kind.__name__) or kind.__name__)
    assert list(map(name_of, [int, nn.Linear, Local] * 2)) == ["int", "Linear", "Local"] * 2
    assert asked == ["int", "Linear", "Local"]


def with_a_module(x, mask):
    class Masking(nn.Module):
        def forward(self, x):
            return x * mask

    return Masking()(x)


def with_a_function(x, mask):
    class Masking(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * mask)
        backward = staticmethod(lambda _, gradient: gradient * mask)

    return Masking.apply(x)


@pytest.mark.parametrize("masked", [with_a_module, with_a_function])
def test_a_checkpoint_keeps_no_class_that_its_function_has_made(masked):
    mask = torch.ones(8)
    memory = weakref.ref(mask.untyped_storage())
    tightfit.checkpoint(masked, torch.ones(8, requires_grad=True), mask).sum().backward()
    del mask
    gc.collect()
    assert memory() is None
