"""A replay rewinds Python's and NumPy's global generators only if the region draws from them."""

import cProfile
import queue
import random
import threading
from random import random as pythons_alias

import numpy as np
import pytest
import torch
from numpy.random import rand as numpys_alias
from twin import Log, assert_exact, batch, checkpointer, mlp

import tightfit
from tightfit.replay.random_state import RandomState


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.rand, np.random.randn])
def test_every_draw_is_noticed_and_rewound(draw):
    """Every other normal number comes from a cache, and leaves the twister as it was."""
    for _ in range(4):
        state, number = RandomState(), draw()
        assert len(state.advanced()) == 1
        state.rewind()
        assert not state.advanced()
        assert draw() == number


@pytest.mark.filterwarnings("ignore:get_state and legacy")
def test_numpys_generator_may_be_of_another_kind():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        state, number = RandomState(), np.random.rand()
        state.rewind()
        assert np.random.rand() == number
    finally:
        np.random.set_bit_generator(usual)


@pytest.fixture
def loader():
    """A thread that calls each function that it is handed, while the caller waits."""
    requests = queue.Queue()

    def serve():
        while (request := requests.get()) is not None:
            request()
            requests.task_done()

    thread = threading.Thread(target=serve)
    thread.start()
    yield lambda request: (requests.put(request), requests.join())
    requests.put(None)
    thread.join()


def _imported_locally():
    import numpy.random

    return numpy.random.rand()


DRAWS = {
    "python": lambda: random.uniform(0, 1),
    "python's alias": lambda: pythons_alias(),
    "numpy": lambda: np.random.beta(2, 2),
    "numpy's alias": lambda: numpys_alias(),
    "local import": _imported_locally,
    "no effect on the values": lambda: 1 + (random.random() + np.random.rand() > 2),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_regions_own_draws_are_replayed_beside_an_idle_thread(name, loader, reentrant):
    def step(run):
        model, x = mlp(), batch()
        y = run(lambda x: run(model, x * DRAWS[name]()) * DRAWS[name](), x)
        y.sin().sum().backward()
        return y, model, x

    assert_exact(step, checkpointer(reentrant))


def test_draws_are_replayed_under_a_profiler():
    def step(run):
        x = batch()
        with cProfile.Profile():
            run(lambda x: (x * np.random.rand() * random.random()).sin(), x).sum().backward()
        return x

    assert_exact(step, checkpointer())


RUNS = {
    "checkpoint": lambda f, x: tightfit.checkpoint(f, x).backward(),
    "no rng state": lambda f, x: tightfit.checkpoint(f, x, preserve_rng_state=False).backward(),
    "binomial": lambda f, x: tightfit.checkpoint_binomial([f] * 4, 2, x).backward(),
    "plan": lambda f, x: tightfit.plan(lambda: f(x), "100%"),
    "verify": lambda f, x: tightfit.verify(torch.nn.Identity(), lambda: f(x)),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_loaders_draws_go_on_as_if_there_were_no_replay(name, loader):
    drawn = Log()

    def augment():
        drawn.append((random.random(), np.random.rand()))

    def block(x):
        loader(augment)
        return x.sin().sum()

    random.seed(0)
    np.random.seed(0)
    RUNS[name](block, batch())
    augment()
    python, numpy = random.Random(0), np.random.RandomState(0)
    assert drawn == [(python.random(), numpy.rand()) for _ in drawn]


def test_a_loader_keeps_the_generator_that_the_region_does_not_use(loader):
    drawn, x = Log(), batch()

    def augment():
        drawn.append(np.random.rand())

    def block(x):
        loader(augment)
        return (x * random.random()).sin().sum()

    tightfit.checkpoint(block, x).backward()
    assert len(set(drawn)) == len(drawn) == 2


def test_sharing_a_generator_with_a_thread_is_an_error_that_says_so(loader):
    def block(x):
        if not tightfit.is_recomputing():
            loader(lambda: torch.rand(1))
        return torch.nn.functional.dropout(x).sin().sum()

    with pytest.raises(tightfit.CheckpointError, match="another thread") as error:
        tightfit.checkpoint(block, batch(30, 30)).backward()
    assert "shapes" not in str(error.value)


def _forked_noise():
    with torch.random.fork_rng():
        return torch.rand(8)


def _unheard_noise():
    """As from an extension in C++."""
    with torch._C.DisableTorchFunction():
        return torch.rand(8)


@pytest.mark.parametrize("draw", [lambda: torch.rand(8), _forked_noise, _unheard_noise])
def test_torchs_draws_are_replayed_beside_an_idle_thread(draw, loader, reentrant):
    def step(run):
        model, x = mlp(), batch()
        y = run(lambda x: model(x * draw()), x)
        (y * torch.rand(8)).sum().backward()
        return y, model, x

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.parametrize("in_the_forward_too", [False, True])
def test_a_region_that_draws_nothing_leaves_torchs_generator_to_a_loader(
    in_the_forward_too, loader
):
    model, drawn = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), Log()

    def augment():
        drawn.append(torch.rand(()).item())

    def block(x):
        if in_the_forward_too or tightfit.is_recomputing():
            loader(augment)
        return model(x)

    x = batch()
    torch.manual_seed(0)
    y = tightfit.checkpoint(block, x)
    augment()
    y.sum().backward()
    augment()
    torch.manual_seed(0)
    assert drawn == [torch.rand(()).item() for _ in range(3 + in_the_forward_too)]


@pytest.mark.parametrize("where", ["within", "around"])
def test_stochastic_rounding_is_replayed_at_the_first_try_beside_a_thread(where, loader):
    model, calls = mlp(), Log()
    model[0].register_forward_pre_hook(lambda *_: calls.append(None))
    tightfit.checkpoint_modules(outer := torch.nn.Sequential(model), "0")
    recipe = tightfit.Recipe(activations=tightfit.Quantizer("e4m3", "stochastic"))
    tightfit.emulate(model if where == "within" else outer, recipe)
    outer(batch(64, 8)).sum().backward()
    assert len(calls) == 2


def test_hidden_code_that_draws_nothing_leaves_torchs_generator_to_a_loader(loader):
    """A function mode hides its calls, as compiled code does."""

    class Hiding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    drawn, x = Log(), batch()

    def block(x):
        if tightfit.is_recomputing():
            loader(lambda: drawn.append(torch.rand(()).item()))
        return x.sin()

    with Hiding():
        y = tightfit.checkpoint(block, x)
    loader(lambda: drawn.append(torch.rand(()).item()))
    y.sum().backward()
    assert len(set(drawn)) == len(drawn) == 2


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_dropout_within_cudnn_is_refused(kind, is_packed, monkeypatch):
    layer, x = kind(8, 8, num_layers=2, dropout=0.5), batch(3, 2, 8)
    x = torch.nn.utils.rnn.pack_padded_sequence(x, [3, 2]) if is_packed else x
    tightfit.checkpoint(layer, x)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    with pytest.raises(tightfit.CheckpointError, match=r"dropout in cuDNN.*nn\.Dropout"):
        tightfit.checkpoint(layer, x)
    tightfit.checkpoint(layer.eval(), x)
