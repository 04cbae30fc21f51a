"""A trial puts back the Python state that a model changes in place."""

import collections
import copy
import functools
import queue
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tightfit


class Changing(nn.Linear):
    def __init__(self, state, change):
        super().__init__(4, 4)
        self.state, self.change = state, change

    def forward(self, x):
        self.change(self.state)
        return super().forward(x)


def count(state):
    state.steps += 1


STATES = {
    "list": ([1], lambda state: state.append(2)),
    "dict": ({"steps": 0}, lambda state: state.update(steps=state["steps"] + 1, new=1)),
    "counter": (collections.Counter("aab"), lambda state: state.update("bc")),
    "ordered": (collections.OrderedDict(a=1, b=1), lambda state: state.move_to_end("a")),
    "set": ({0}, lambda state: state.add(len(state))),
    "deque": (collections.deque([1, 2], maxlen=2), lambda state: state.append(3)),
    "array": (np.zeros(1), lambda state: state.__iadd__(1)),
    "object": (types.SimpleNamespace(steps=0), count),
    "nested": ({"a": ([types.SimpleNamespace(steps=0)],)}, lambda state: count(state["a"][0][0])),
    "in an object": (types.SimpleNamespace(seen=[]), lambda state: state.seen.append(1)),
}
TRIALS = {
    "plan": lambda model, x: tightfit.plan(lambda: model(x).sum(), "100%"),
    "verify": lambda model, x: tightfit.verify(model, lambda: model(x).sum()),
}


@pytest.mark.parametrize("trial", TRIALS)
def test_each_kind_of_state_is_as_it_was(trial):
    states = {name: copy.deepcopy(state) for name, (state, _) in STATES.items()}
    model = nn.Sequential(*[Changing(states[name], change) for name, (_, change) in STATES.items()])
    TRIALS[trial](model, torch.randn(2, 4))
    assert states == {name: state for name, (state, _) in STATES.items()}
    model(torch.randn(2, 4))
    assert all(states[name] != state for name, (state, _) in STATES.items())


def test_hooks_collect_nothing_from_the_planning_of_fit():
    class Collector:
        def __init__(self):
            self.found = []

        def collect(self, *_):
            self.found.append(1)

        __call__ = collect

    model, lists, objects = nn.Linear(4, 4), ([], []), (Collector(), Collector())
    first = lists[0]
    model.register_forward_pre_hook(lambda *_: first.append(1))
    model.register_forward_hook(functools.partial(lambda found, *_: found.append(1), lists[1]))
    model.register_forward_hook(objects[0])
    model.register_forward_hook(objects[1].collect)
    tightfit.fit(model, "1GiB")
    model(torch.randn(2, 4))
    assert [*lists, *(each.found for each in objects)] == [[1]] * 4


def test_a_module_that_sets_itself_up_does_so_once():
    def set_up(state):
        if not state:
            state.append(model.register_forward_hook(lambda *call: call[-1] * 2))

    model = Changing([], set_up)
    TRIALS["plan"](model, x := torch.randn(2, 4))
    model(x)
    assert len(model._forward_hooks) == 1


def test_a_dead_proxy_and_a_lazy_mapping_are_not_touched():
    class Lazy(dict):
        def __iter__(self):
            raise AssertionError

    dead = weakref.proxy(Lazy())
    model = Changing([dead, types.SimpleNamespace(owner=dead), Lazy(a=1)], list.reverse)
    TRIALS["plan"](model, torch.randn(2, 4))
    assert model.state[0] is dead


def test_a_queue_that_other_threads_may_read_is_left_alone():
    model = Changing(queue.Queue(), lambda state: state.put(1))
    TRIALS["verify"](model, torch.randn(2, 4))
    assert model.state.qsize() == model.state.unfinished_tasks > 0
