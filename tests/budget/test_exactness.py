"""The tape is exact whatever the plan says, so these run under plans drawn at random."""

import copy
import ctypes
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hazards import HAZARDS, Lambda, finish, through
from plans import (
    REFUSED_BY_THE_PLANNER,
    assert_fits_exactly,
    assert_hazard_under_whims,
    least_budget,
    under_a_guard,
    under_whims,
    whimsical_tape,
)
from torch import nn
from twin import assert_exact, batch, held_after, mlp

import tightfit


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in HAZARDS if name != REFUSED_BY_THE_PLANNER])
def test_each_hazard_is_exact_or_names_the_cause(name):
    assert_hazard_under_whims(name)


def test_new_data_for_a_saved_input_is_refused_and_for_a_saved_output_is_exact():
    def planned(function, x):
        tightfit.plan(lambda: function(x).sum(), "1GiB")

    with pytest.raises(ValueError, match=r"new `\.data` after it was saved"):
        HAZARDS[REFUSED_BY_THE_PLANNER].step(planned)

    def binarise(self, y):
        y = y.tanh()
        y.data = y.data.sign()
        return self.linear(y)

    planned(Lambda(binarise), batch())
    assert_exact(lambda run: through(run, Lambda(binarise)), under_whims(None))


def test_a_model_with_rrelu_is_planned():
    model, x = (
        nn.Sequential(*[nn.Sequential(mlp(64), nn.RReLU()) for _ in range(4)]),
        batch(256, 64),
    )
    assert_fits_exactly(model, lambda: model(x).sum(), "90%")


def quick_then_slow(quick, all_):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(all_)]


class RandomGraph(nn.Module):
    """Layers that each read earlier results: in place, through views, with several outputs."""

    def __init__(self, seed, layers=14):
        super().__init__()
        self.choices, self.layers = random.Random(seed), nn.ModuleList()
        for _ in range(layers):
            parts = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Linear(12, 12)
            self.layers.append(nn.ModuleList(parts).requires_grad_(self.choices.random() < 0.85))
        self.first, self.seed = nn.Conv2d(8, 8, 1), seed

    def forward(self, x):
        choices, results = random.Random(self.seed), [self.first(x)]
        for conv, norm, linear in self.layers:
            y, other = results[-1], choices.choice(results[-4:])
            results.append(choices.choice(self.kinds(conv, norm, linear))(y, other).tanh())
        return results[-1].square().mean()

    def kinds(self, conv, norm, linear):
        def slices(y, other):
            y = conv(y)
            y[:, ::2] *= 2
            y[:, 1] = other[:, 0]
            return y

        def pooled(y, _):
            return F.interpolate(F.max_pool2d(conv(y).relu(), 2), scale_factor=2)

        def attend(y, other):
            return F.scaled_dot_product_attention(linear(y), other, y, dropout_p=self.seed % 2 / 5)

        return [
            lambda y, other: norm(conv(y)).add_(other).relu_(),
            lambda y, other: F.dropout(F.gelu(linear(y)), 0.3) + other,
            lambda y, other: F.silu(self.first(y), inplace=True) * other.transpose(2, 3),
            lambda y, other: torch.cat(conv(y).chunk(2, 1)[::-1], 1).sort(-1)[0] * other,
            lambda y, other: torch.where(y > other, linear(y), other.exp()),
            lambda y, _: norm(y.contiguous(memory_format=torch.channels_last)).relu(),
            lambda y, other: F.layer_norm(linear(y), (12,)).softmax(-1) @ other,
            lambda y, _: F.avg_pool2d(conv(y), 3, 1, 1) * torch.randn_like(y),
            slices,
            pooled,
            attend,
        ]


@pytest.mark.parametrize("seed", quick_then_slow(12, 40))
def test_random_graphs_under_random_plans(seed):
    def step(run):
        model = RandomGraph(seed)
        with torch.autocast("cpu", enabled=seed % 4 == 3):
            loss = run(model, batch(2, 8, 12, 12))
        if seed % 5 == 0:
            loss.backward(retain_graph=True)
        return finish(loss, model)

    assert_exact(step, under_whims(seed))
    assert_exact(step, under_a_guard(drops=True))


@pytest.mark.parametrize("seed", quick_then_slow(2, 8))
def test_random_graphs_within_half_their_peak(seed):
    model, x = RandomGraph(seed, layers=20), torch.randn(16, 8, 12, 12)
    assert_fits_exactly(model, lambda: model(x), "50%")


def test_a_saved_tensor_changed_in_place_is_an_error_even_once_it_is_gone():
    with whimsical_tape(None):
        loss = mlp()(batch()).exp().mul_(2).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("last", [torch.exp, torch.relu])
def test_a_write_through_data_reaches_the_backward_as_it_does_in_the_plain_step(last):
    def clip(_, y):
        y = last(y)
        y.data.sub_(0.3).clamp_(min=0)
        return y * 2

    assert_exact(lambda run: through(run, Lambda(clip)), under_whims(None))


def test_a_weight_changed_through_data_is_detected():
    model = mlp()
    with whimsical_tape(None):
        loss = model(batch()).sum()
    model[0].weight.data += 1
    with pytest.raises(tightfit.CheckpointError, match=r"output of aten::tanh.*other values"):
        loss.backward()


def test_statistics_that_are_read_and_then_moved_by_batch_norm():
    def step(run):
        norm, x = nn.BatchNorm1d(2000), batch(4, 2000)
        return finish(run(lambda: (x - norm.running_mean).sin() + norm(x)), x, norm)

    assert_exact(step, under_whims(None))


def test_a_function_that_saves_a_relus_output_gets_its_values():
    class SquaredReLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                y = x.detach().requires_grad_().relu()
            ctx.save_for_backward(y)
            return y * y

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    layer = Lambda(lambda _, y: SquaredReLU.apply(y))
    assert_exact(lambda run: through(run, copy.deepcopy(layer)), under_whims(None))


def _floats_at(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def _clip_with_numpy(x):
    y = x.clone()
    np.clip(y.numpy(), -2, 2, out=y.numpy())
    return y


def _clip_through_a_pointer(x):
    y = x.clone()
    _floats_at(y).clip(-2, 2, out=_floats_at(y))
    return y


def _fill_an_empty_tensor(x):
    y = torch.empty_like(x)
    ctypes.memmove(y.untyped_storage().data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return y


def _add_out_of_sight(x):
    y = torch.zeros_like(x)
    ctypes.memmove(y.untyped_storage().data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return y


@pytest.mark.parametrize(
    "kernel", [_clip_with_numpy, _clip_through_a_pointer, _fill_an_empty_tensor, _add_out_of_sight]
)
def test_what_a_custom_kernel_makes_is_kept(kernel):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, x: kernel(x.detach()))
        backward = staticmethod(lambda _, gradient: gradient)

    model = nn.Sequential(*[Lambda(lambda _, y: Kernel.apply(y).sin().cos()) for _ in range(8)])
    x = torch.randn(8192, 8) / 100

    def forward():
        return model(x).sum()

    plan = tightfit.plan(forward, least_budget(forward))
    assert plan.peak_bytes < 0.6 * plan.frontier[-1].peak_bytes
    x[1234] = 100  # now a clip changes something, which it did not during planning
    assert tightfit.verify(model, forward, plan)


@pytest.mark.usefixtures("no_collector")
def test_forwards_with_no_backward_leave_nothing():
    model, x = RandomGraph(1), torch.randn(2, 8, 12, 12)

    def forwards():
        for seed in range(6):
            with whimsical_tape(seed):
                model(x)

    forwards()
    assert held_after(forwards) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_emulation_within_a_plan(reentrant):
    def step(run):
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.ReLU()) for _ in range(4)]
        model = nn.Sequential(*blocks)
        tightfit.emulate(blocks[3], "bf8_stochastic")
        tightfit.checkpoint_modules(
            model, blocks[:2], tightfit.CheckpointOptions(reentrant=reentrant)
        )
        return through(run, model)

    for seed in (None, 0, 1):
        assert_exact(step, under_whims(seed))


class _ClipInPlace(torch.autograd.Function):
    """As `emulate`'s ReLU does, it reads what it wrote before autograd counts the change."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=0))
        ctx.save_for_backward(x > 0)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def _read_then_reshaped(y):
    return (y + 1).sin() + y.unsqueeze_(0).transpose_(1, 2).sum()


@pytest.mark.parametrize("layer", [_ClipInPlace.apply, _read_then_reshaped])
def test_a_new_version_of_a_held_tensor_is_no_error_if_nothing_was_written(layer):
    """The input is made before the tape starts, so a call that reads it has to hold it."""

    def step(run):
        x = batch(256, 8)
        y = x * 2
        return finish(run(lambda: layer(y).sum()), x)

    # The plan keeps what is written in place, and recomputes all else.
    def keeping_writes(forward):
        tape = whimsical_tape(None)
        recompute = tape.cursor.advance
        tape.cursor.advance = lambda operator, *rest: (
            recompute()._replace(treatments=()) if operator.written else recompute()
        )
        with tape:
            return forward()

    assert_exact(step, keeping_writes)

    y = batch(256, 8) * 2
    loss = keeping_writes(lambda: layer(y).sum())
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
