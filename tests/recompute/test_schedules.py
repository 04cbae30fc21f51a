import collections
import functools
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models.vgg import make_layers
from twin import Log, assert_exact, batch, call, checkpointer, held_after, mlp

import tightfit
from tightfit import CheckpointOptions


def revolve_steps(n, s):
    """Griewank and Walther's closed form for the forward steps that record nothing."""
    r = next(r for r in range(n + 1) if math.comb(s + r, s) >= n)
    return r * n - math.comb(s + r, s + 1)


class Tracker:
    """Blocks that count their calls, and how many of their inputs are alive at once."""

    def __init__(self):
        self.inputs, self._alive = weakref.WeakSet(), Log()

    def block(self, x):
        self.inputs.add(x.untyped_storage())
        self._alive.append(len(self.inputs))
        return x.sin()

    @property
    def calls(self):
        return len(self._alive)

    @property
    def most_alive(self):
        return max(self._alive)


def test_the_closed_form_gives_the_published_figures():
    cases = [(10, 3), (50, 5), (100, 10), (1000, 10), (1000, 50)]
    assert [revolve_steps(*case) for case in cases] == [15, 122, 222, 3636, 1948]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    ("n", "s"),
    [
        *((n, s) for n in (1, 2, 3, 4, 7, 10, 11, 21) for s in (1, 2, 3, 30)),
        (50, 5),
        pytest.param(1000, 10, marks=pytest.mark.slow),
    ],
)
def test_binomial_makes_the_fewest_calls_within_its_snapshots(n, s, reentrant):
    tracker, x = Tracker(), batch()
    options = CheckpointOptions(reentrant=reentrant)
    y = tightfit.checkpoint_binomial([tracker.block] * n, s, x, checkpoint_options=options)
    y.sum().backward()
    assert tracker.calls == revolve_steps(n, s) + n
    assert tracker.most_alive <= s + 1  # beside the snapshots, the running block's own input
    plain = functools.reduce(lambda x, _: x.sin(), range(n), x)
    assert torch.equal(x.grad, torch.autograd.grad(plain.sum(), x)[0])


@pytest.mark.parametrize("snapshots", [1, 4])
def test_binomial_memory_does_not_grow_with_depth(snapshots):
    x = batch(256, 256)

    def peak(n):
        return tightfit.measure(
            lambda: tightfit.checkpoint_binomial([torch.sin] * n, snapshots, x).sum().backward()
        ).peak_bytes

    peak(1)
    assert peak(40) // x.nbytes == peak(20) // x.nbytes <= snapshots + 4


@pytest.mark.parametrize(
    ("how", "recomputed"),
    [
        ({"segments": 1}, 0),
        ({"segments": 2}, 5),
        ({"segments": 10}, 9),
        ({}, 7),
        ({"blocks_per_segment": 4}, 8),
        ({"blocks_per_segment": [1, 2, 7]}, 3),
    ],
)
def test_the_last_segment_is_not_recomputed(how, recomputed, reentrant):
    tracker = Tracker()
    tightfit.checkpoint_sequential(
        [tracker.block] * 10, input=batch(), use_reentrant=reentrant, **how
    ).sum().backward()
    assert tracker.calls == 10 + recomputed


def test_sequential_holds_segment_inputs_and_the_last_segment(reentrant):
    x = batch(256, 256)
    held = held_after(
        lambda: tightfit.checkpoint_sequential([torch.sin] * 16, 4, x, reentrant).sum()
    )
    assert held // x.nbytes == 2 + 4


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"segments": 0}, "from 1 to 3"),
        ({"segments": 4}, "from 1 to 3"),
        ({"blocks_per_segment": 0}, "from 1 to 3"),
        ({"blocks_per_segment": [1, 1]}, "add up to 3"),
        ({"segments": 1, "blocks_per_segment": 1}, "not both"),
    ],
)
def test_bad_cuts_are_explained(how, message):
    with pytest.raises(ValueError, match=message):
        tightfit.checkpoint_sequential(mlp(), input=batch(), **how)


def test_a_count_of_segments_is_a_whole_number():
    with pytest.raises(TypeError, match=r"whole number, not 1\.5"):
        tightfit.checkpoint_sequential(mlp(), 1.5, batch())


def test_no_snapshots_is_an_error():
    with pytest.raises(ValueError, match="1 or more"):
        tightfit.checkpoint_binomial(mlp(), 0, batch())


def schedules(blocks, reentrant):
    options = {"checkpoint_options": CheckpointOptions(reentrant=reentrant)}
    for count in range(1, blocks + 1):
        yield functools.partial(tightfit.checkpoint_sequential, segments=count, **options)
        yield functools.partial(tightfit.checkpoint_sequential, blocks_per_segment=count, **options)
        yield functools.partial(tightfit.checkpoint_binomial, snapshots=count, **options)


def test_a_vgg_is_exact_at_every_cut(reentrant):
    def step(run):
        model = nn.Sequential(
            *make_layers([4, "M", 4], batch_norm=True),
            nn.Flatten(),
            nn.Dropout(inplace=False),
            nn.Linear(64, 3),
            nn.Identity(),
            nn.ReLU(inplace=True),
        )
        x = batch(2, 3, 8, 8)
        y = model(x) if run is call else run(model, input=x)
        y.square().sum().backward()
        return y, model, x

    for schedule in schedules(12, reentrant):
        assert_exact(step, schedule)


@pytest.mark.parametrize("spread", [True, False])
def test_blocks_carry_tuples_and_share_arguments(spread, reentrant):
    class Spread(nn.Linear):
        def forward(self, x, y, condition, *, mask):
            return y, (x + super().forward(y * condition)).masked_fill(mask, 0).tanh()

    class Whole(Spread):
        def forward(self, pair, condition, *, mask):
            return super().forward(*pair, condition, mask=mask)

    def step(run):
        blocks = nn.ModuleList((Spread if spread else Whole)(8, 8) for _ in range(4))
        pair, condition, mask = (batch(), batch()), batch(), torch.rand(4, 8) > 0.8
        if run is call:
            out = pair
            for block in blocks:
                out = Spread.forward(block, *out, condition, mask=mask)
        else:
            out = run(blocks, input=pair, args=(condition,), kwargs={"mask": mask})
        (out[0] * out[1]).sum().backward()
        return out, blocks, pair, condition

    for schedule in schedules(4, reentrant):
        assert_exact(step, schedule, up_to_order=reentrant)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "layer norm": lambda: nn.LayerNorm(8),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "dropout": lambda: nn.Dropout(0.2),
    "rrelu": nn.RReLU,
    "identity": nn.Identity,
    "flatten": nn.Flatten,
    "residual": lambda: Residual(mlp(), nn.Dropout(0.2)),
    "in place": lambda: nn.SiLU(inplace=True),
}


@pytest.mark.filterwarnings("ignore:emulate does not")
@given(
    names=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=8),
    data=st.data(),
    input_needs_gradient=st.booleans(),
    precision=st.sampled_from([None, "autocast", "bf8", "e4m3_stochastic"]),
    backwards=st.integers(1, 2),
)
@pytest.mark.parametrize("form", ["default", "reentrant"])
@pytest.mark.parametrize("technique", ["schedule", "nested", "marked"])
@pytest.mark.slow
def test_random_models_are_exact(
    form, technique, names, data, input_needs_gradient, precision, backwards
):
    reentrant, count = form == "reentrant", len(names) + 1
    schedule = data.draw(st.sampled_from(list(schedules(count, reentrant))))
    step_size = data.draw(st.integers(1, count))
    keep = data.draw(st.sampled_from([(), ["addmm"]]))

    def step(run):
        # The first Linear gives in-place layers a tensor that they may change.
        model = nn.Sequential(nn.Linear(8, 8), *(LAYERS[name]() for name in names))
        if precision not in (None, "autocast"):
            tightfit.emulate(model, precision)
        x = torch.randn(4, 8, requires_grad=input_needs_gradient)
        with torch.autocast("cpu", enabled=precision == "autocast"):
            y = run(model, x)
        for _ in range(backwards):
            y.float().square().sum().backward(retain_graph=True)
        return y, model, x

    def run(model, x):
        if technique == "schedule":
            return schedule(model, input=x)
        if technique == "nested":
            return checkpointer(reentrant, keep=keep)(schedule, model, input=x)
        model.grad_checkpointing, model.grad_checkpointing_step = True, step_size
        return tightfit.checkpoint_modules(
            model, None, CheckpointOptions(reentrant=reentrant, keep=keep)
        )(x)

    assert_exact(step, run)


def test_callbacks_name_each_segment_once():
    blocks, seen = [mlp() for _ in range(6)], collections.Counter()
    options = CheckpointOptions(after_backward=lambda segment: seen.update([segment]))
    y = batch()
    for _ in range(2):
        y = tightfit.checkpoint_sequential(blocks, 3, y, checkpoint_options=options)
    y.sum().backward()
    assert seen == {tuple(blocks[:2]): 1, tuple(blocks[2:4]): 1}
