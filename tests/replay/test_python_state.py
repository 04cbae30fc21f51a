"""A replay changes no Python state twice, and sees it as the first forward did."""

import collections
import contextvars
import ctypes
import dataclasses
import functools
import itertools
import queue
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hazards import finish
from torch import nn
from twin import Log, Unseen, assert_exact, batch, checkpointer, held_after, mlp, needs_torchscript

import tightfit

LOG, CALLS, REGISTERED, REGISTRATIONS = [], 0, [], Log()
COLLECTED = contextvars.ContextVar("collected")


@dataclasses.dataclass(slots=True)
class Slotted:
    steps: int = 0


class Meter:
    def __init__(self):
        self.inner = types.SimpleNamespace(deeper=types.SimpleNamespace(values=[]))

    def update(self):
        self.inner.deeper.values.append(1)
        return len(self.inner.deeper.values)


class Tracker:
    count = 0

    @classmethod
    def note(cls):
        cls.count += 1
        return cls.count


def _through_a_helper():
    return _append_to(LOG)


def _append_to(log):
    log.append(None)
    return len(log)


def _count_globally():
    global CALLS
    CALLS += 1
    return CALLS


def _distant_append(value):
    return _first_step(value)


def _first_step(value):
    return _second_step(value)


def _second_step(value):
    return _third_step(value)


def _third_step(value):
    return _fourth_step(value)


def _fourth_step(value):
    LOG.append(value)
    if not REGISTERED:
        REGISTERED.append(True)
        REGISTRATIONS.append(True)


def _add(values, key):
    values[key] += 1
    return int(values[key])


def _step(state):
    state.steps += 1
    return state.steps


def _count_on_itself():
    _count_on_itself.calls += 1
    return _count_on_itself.calls


def counters():
    """Functions that return 1, 2, 3 and so on, each from another kind of state."""
    global CALLS
    LOG.clear()
    COLLECTED.set([])
    CALLS = Tracker.count = _count_on_itself.calls = 0
    seen, window, slotted, meter = set(), collections.deque([0], maxlen=1), Slotted(), Meter()
    watched, by_name = Meter(), {name: [] for name in range(2000)}
    return {
        "set": lambda: seen.add(len(seen)) or len(seen),
        "deque": lambda: window.append(window[0] + 1) or window[0],
        "counter": functools.partial(_add, collections.Counter(), "a"),
        "user dict": functools.partial(_add, collections.UserDict(a=0), "a"),
        "large array": functools.partial(_add, np.zeros(1 << 18), -1),
        "bytes": functools.partial(_add, bytearray(1), 0),
        "in a large dict": lambda: _append_to(by_name[1999]),
        "slots": lambda: _step(slotted),
        "method": meter.update,
        "proxy": functools.partial(
            lambda _, proxy: proxy.update(), watched, weakref.proxy(watched)
        ),
        "class attribute": lambda: Tracker.note(),
        "global list": _through_a_helper,
        "global number": _count_globally,
        "function attribute": _count_on_itself,
        "context variable": lambda: _append_to(COLLECTED.get()),
        "decorated": torch.no_grad()(Meter().update),
    }


class Counting(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * self.count()).sin()


@pytest.mark.parametrize("holder", ["module", "closure", "hook", "argument", "segment"])
@pytest.mark.parametrize("kind", counters())
def test_state_moves_once_and_is_replayed_as_it_was(kind, holder):
    def step(run):
        count, y = counters()[kind], batch()
        model = Counting(8, 8) if holder == "module" else nn.Linear(8, 8)
        function, arguments = model, ()
        if holder == "module":
            model.count = count
        elif holder == "hook":
            model.register_forward_hook(lambda _, __, y: (y * count()).sin())
        elif holder == "argument":
            function, arguments = lambda x, count: (model(x) * count()).sin(), (count,)
        else:
            function = lambda x: (model(x) * count()).sin()  # noqa: E731
        if holder == "segment" and run is tightfit.checkpoint:
            y = tightfit.checkpoint_sequential([function] * 3, input=y, blocks_per_segment=2)
        else:
            for _ in range(3):
                y = run(function, y, *arguments)
        return finish(y, model), count()

    assert_exact(step, tightfit.checkpoint)


def test_a_hook_that_is_a_method_of_the_model(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.features, self.total = mlp(), {}, 0.0
            self.block[0].register_forward_hook(self.collect)

        def collect(self, module, _, output):
            self.features.setdefault("first", []).append(output.detach())
            self.total += float(output.detach().sum())

    def step(run):
        model = Model()
        return finish(run(model.block, batch()), model), model.features["first"], model.total

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.parametrize("why", ["a full list is cleared", "the hook is new"])
def test_what_only_the_replay_changes_is_put_back(why):
    model, features = mlp(), [None]

    def collect(*call):
        if not features:
            features.append(call[-1])

    if why == "a full list is cleared":
        model[0].register_forward_hook(collect)
    y = tightfit.checkpoint(model, batch())
    if why == "the hook is new":
        model[0].register_forward_hook(collect)
    features.clear()
    y.sum().backward()
    assert not features


def test_code_that_asks_for_the_pass_keeps_what_it_means_and_repeats_nothing():
    passes, stash, losses, counts = [], [], [], collections.Counter()

    def block(x):
        passes.append(tightfit.is_recomputing())
        counts["again" if tightfit.is_recomputing() else "first"] += 1
        counts["calls"] += 1
        if tightfit.is_recomputing():
            noise = stash.pop()
        else:
            stash.append(noise := torch.rand(8))
        losses.append(x.detach().sum())
        return (x * noise).sin()

    tightfit.checkpoint(block, batch()).sum().backward()
    assert (passes, stash, len(losses)) == ([False, True], [], 1)
    assert counts == {"first": 1, "again": 1, "calls": 1}


def test_a_list_that_guards_a_set_up_is_not_rewound():
    model, handles = mlp(), []

    def block(x):
        if not handles:
            handles.append(model[0].register_forward_hook(lambda *call: call[-1] * 2))
        return model(x)

    tightfit.checkpoint(block, batch()).sum().backward()
    assert len(handles) == len(model[0]._forward_hooks) == 1


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("backward", [False, True])
def test_containers_that_hold_a_graph_keep_no_step_alive(backward, reentrant):
    class Layer(nn.Linear):
        def forward(self, x):
            self.losses.append(x.sin().mean())
            self.latest["loss"] = x.cos().mean()
            return super().forward(x)

    model, x = Layer(8, 8), batch(4096, 8)
    model.latest = {}

    def steps():
        for _ in range(6):
            model.losses = []
            y = checkpointer(reentrant)(model, x * 2)
            if backward:
                torch.autograd.grad(y.sum(), model.bias)

    assert held_after(steps) < 2 * x.nbytes
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # starts its thread
        assert held_after(steps) < 2 * x.nbytes


class Scripted(nn.Module):
    history: list[int]

    def __init__(self):
        super().__init__()
        self.linear, self.last = nn.Linear(8, 8), nn.RReLU()
        self.calls, self.history, self.total = 0, [], torch.ones(8)
        self.register_buffer("mean", torch.ones(8))

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.total.add_(1)
        self.mean = self.mean * 0.5
        return self.last(self.linear(x * self.calls * len(self.history) + self.total + self.mean))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_modules_attributes_move_once(reentrant):
    def step(run):
        model = torch.jit.script(Scripted())
        with torch.jit.optimized_execution(False):
            results = finish(run(model, run(model, batch())), model)
        return results, model.calls, model.history, model.total

    assert_exact(step, checkpointer(reentrant), up_to_order=reentrant)


def test_distant_code_appends_once_and_does_not_set_itself_up_again():
    for each in LOG, REGISTERED, REGISTRATIONS:
        each.clear()
    y = batch()
    for step in range(3):
        y = tightfit.checkpoint(lambda x, step: _distant_append(step) or x.sin(), y, step)
    y.sum().backward()
    assert LOG == [0, 1, 2]
    assert len(REGISTRATIONS) == 1


class Guarded:
    def __init__(self):
        self.lock, self.total, self.rows = threading.Lock(), 0, []

    def add(self):
        self.total += 1

    def note(self):
        self.rows.append(None)

    def fill_once(self):
        self.rows = self.rows or [None]


def _advancing(iterator):
    return lambda: next(iterator)


def _counting_in_c():
    number = ctypes.c_int()
    return lambda: setattr(number, "value", number.value + 1)


SEALED = {
    "list_iterator": lambda: _advancing(iter([0] * 9)),
    "cycle": lambda: _advancing(itertools.cycle([0, 0, 0])),
    "map": lambda: _advancing(map(abs, [0] * 9)),
    "generator": lambda: _advancing(zero for zero in [0] * 9),
    "DataLoaderIter": lambda: _advancing(iter(torch.utils.data.DataLoader([0] * 9))),
    "c_int": _counting_in_c,
    "which holds a lock": lambda: Guarded().add,
    "Guarded": lambda: Guarded().note,
}


@pytest.mark.parametrize("name", SEALED)
def test_a_second_change_that_cannot_be_undone_is_an_error(name, reentrant):
    change = SEALED[name]()
    y = checkpointer(reentrant)(lambda x: (change(), x.sin())[1], batch())
    with pytest.raises(tightfit.CheckpointError, match=f"{name}.*cannot be undone.*is_recomputing"):
        y.sum().backward()


def test_one_change_that_cannot_be_undone_is_no_error():
    cache, steps = Guarded(), itertools.count()
    y = tightfit.checkpoint(lambda x: cache.fill_once() or x.sin(), batch())
    y = tightfit.checkpoint(lambda x: (tightfit.is_recomputing() or next(steps), x.sin())[1], y)
    y = tightfit.checkpoint(lambda x: (x.sin(), next(steps))[0], y)  # the replay stops before it
    y.sum().backward()
    assert (cache.rows, next(steps)) == ([None], 2)


def test_a_trial_that_advances_an_iterator_is_an_error():
    model, steps, x = mlp(), itertools.count(), batch()
    hook = model.register_forward_hook(lambda *_: (next(steps), None)[1])
    with pytest.raises(RuntimeError, match=r"changed the count 'steps'.*is_trial"):
        tightfit.verify(model, lambda: model(x).sum())
    hook.remove()
    model.register_forward_hook(lambda *_: (tightfit.is_trial() or next(steps), None)[1])
    assert tightfit.verify(model, lambda: model(x).sum())


@pytest.fixture
def filled_by_a_thread():
    """A list, and a function that waits while the thread appends the next number."""
    items, requests = [], queue.Queue()

    def produce():
        while requests.get():
            items.append(len(items))
            requests.task_done()

    thread = threading.Thread(target=produce)
    thread.start()
    yield items, lambda: (requests.put(True), requests.join())
    requests.put(False)
    thread.join()


@pytest.mark.parametrize("passes", [[True, False], [False, True], [True, True]])
def test_a_list_that_another_thread_fills_loses_nothing(passes, filled_by_a_thread):
    (items, produce), fills = filled_by_a_thread, Unseen(passes)

    def block(x):
        if next(fills):
            produce()
        return (x + items[0]).sin()

    produce()
    y = tightfit.checkpoint(block, batch())
    if all(passes):  # the region might have appended them itself
        with pytest.raises(tightfit.CheckpointError, match="'items', which another thread uses"):
            y.sum().backward()
    else:
        y.sum().backward()
    assert items == list(range(1 + sum(passes)))


def test_a_trial_leaves_nothing_in_a_hooks_list():
    model, features, x = mlp(), [], batch()
    model[0].register_forward_hook(lambda *call: features.append(call[-1]))
    assert tightfit.verify(model, lambda: model(x).sum())
    assert not features
