"""Changes that a function makes without its name showing it, or makes more than once."""

import array

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twin import assert_exact, batch, checkpointer

from tightfit.core.torch_private.graph import next_node_number
from tightfit.replay.containers import Containers
from tightfit.replay.drawing import may_draw
from tightfit.replay.graph import ancestry


def test_a_bag_of_embeddings_is_renormalised_once(reentrant):
    def step(run):
        weight = nn.Parameter(torch.randn(50, 8))
        rows = torch.arange(50).view(10, 5)

        def bag(x):
            before = x * weight.detach().sum()
            return (before + F.embedding_bag(rows, weight, max_norm=1.0)).sin()

        run(bag, x := batch(10, 8)).sum().backward()
        return weight, x

    assert_exact(step, checkpointer(reentrant))


def test_a_held_result_may_be_changed_twice():
    class Decaying(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                self.held.mul_(0.5).add_(1)
            return (x + self.held).sin()

    def step(run):
        layer, start = Decaying(), batch()
        layer.held = start + 1
        run(layer, x := batch()).sum().backward()
        return start, x, layer.held.detach()

    assert_exact(step, checkpointer())


def test_a_generator_may_be_passed_by_position():
    def step(run):
        layer = nn.Identity()
        layer.forward = lambda x: (x * torch.poisson(torch.ones(4, 8), source.pop())).sin()
        source = _Hidden(torch.Generator().manual_seed(1))
        run(layer, x := batch()).sum().backward()
        return x, source.pop().get_state()

    assert_exact(step, checkpointer())


class _Hidden:
    """Gives its value by a name that no walk can read from the code."""

    def __init__(self, value):
        vars(self)["the value"] = value

    def pop(self):
        return vars(self)["the value"]


def test_normalize_is_not_taken_for_a_draw():
    assert may_draw(torch.normal)
    assert not may_draw(F.normalize)


@pytest.mark.parametrize("numbers", [array.array("d", [0.5, 1e9]), bytearray(b"ab")])
def test_an_array_counts_as_changed_only_when_it_is(numbers):
    containers, before = Containers(), numbers[:]
    containers.add(None, numbers)
    assert containers.changed() == []
    numbers.append(7)
    containers.changed()[0].undo()
    assert numbers == before


def test_each_result_of_an_older_node_is_found():
    first, second = batch().chunk(2)
    start = next_node_number()
    found = ancestry([first * second + first], start=start)
    assert sorted(edge.output_nr for edge in found.older_results) == [0, 1]
