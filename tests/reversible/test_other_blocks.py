"""Blocks with an inverse of their own, float couplings, and blocks with no inverse."""

import math

import pytest
import torch
from bits import same_bits
from hazards import finish
from torch import nn
from twin import Log, Unseen, assert_exact, batch, call, mlp

import tightfit
from tightfit import CheckpointError, Coupling, ReversibleSequential


def loop_or_stack(run, blocks, *hidden, **kwargs):
    if run is not call:
        return ReversibleSequential(*blocks)(*hidden, **kwargs)
    for block in blocks:
        hidden = block(*hidden, **kwargs)
        hidden = hidden if isinstance(hidden, tuple) else (hidden,)
    return hidden if len(hidden) > 1 else hidden[0]


def noisy():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), mlp())


class Affine(nn.Module):
    """A flow's coupling on one tensor, with a running log-determinant and a condition."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = noisy(), noisy()

    def forward(self, x, volume, condition):
        a, b = x.chunk(2, 1)
        scale = self.scale(a + condition).tanh()
        b = b * scale.exp()
        return torch.cat([b, a + self.shift(b)], 1), volume + scale.sum(1)

    def inverse(self, y, volume, condition):
        b, a = y.chunk(2, 1)
        a = a - self.shift(b)
        scale = self.scale(a + condition).tanh()
        return torch.cat([a, b / scale.exp()], 1), volume - scale.sum(1)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_inverse_gets_each_parts_own_random_numbers_and_buffers(by_keyword):
    calls = Log()

    def step(run):
        blocks = nn.ModuleList(Affine() for _ in range(4)).double()
        x, condition = batch(6, 16), batch(6, 8)
        hidden = x.double(), torch.zeros(6).double()
        blocks[2].scale.register_forward_hook(lambda *_: calls.append(run))
        if by_keyword or run is call:
            y, volume = loop_or_stack(run, blocks, *hidden, condition=condition)
        else:
            y, volume = loop_or_stack(run, blocks, *hidden, condition)
        return finish(y + volume[:, None], blocks, x, condition)

    assert_exact(step, "stack", up_to_order=True)
    assert calls == [call] + ["stack"] * 3  # forward, inverse, and forward again


class Shuffle(nn.Module):
    def forward(self, x1, x2):
        return x2.roll(1, 1), x1

    def inverse(self, y1, y2):
        return y2, y1.roll(-1, 1)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.rand(8) + 0.7)

    def forward(self, *hidden):
        return tuple(x * self.factor for x in hidden)

    def inverse(self, *hidden):
        return tuple(y / self.factor for y in hidden)


class Down(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), noisy())

    def forward(self, x1, x2):
        return x1[:3].sin(), self.layers(x2)[:3]


class Joined(Coupling):
    def forward(self, x1, x2):
        return super().forward(x2, x1)

    def inverse(self, y1, y2):
        return super().inverse(y1, y2)[::-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "middle",
    [
        Shuffle,
        Scale,
        Down,
        lambda: Joined(noisy(), noisy()),
        lambda: ReversibleSequential(Coupling(noisy(), noisy()), Shuffle()),
    ],
)
def test_exact_couplings_stay_exact_around_any_block(middle):
    def step(run):
        blocks = nn.ModuleList([Coupling(noisy(), noisy())])
        for _ in range(2):
            blocks.extend([middle(), Coupling(noisy(), noisy())])
        x = batch(6, 8)
        return finish(sum(loop_or_stack(run, blocks, x, x)), blocks, x)

    assert_exact(step, "stack")


def test_exact_couplings_before_float_ones_get_their_true_hidden_states():
    blocks = [Coupling(noisy(), noisy(), exact=index < 2) for index in range(12)]
    errors = list(ReversibleSequential(*blocks).drift(batch(), batch()).by_block.values())
    assert errors[:2] == [(0, 0), (0, 0)]
    assert errors[2].relative > 0


class Split(nn.Module):
    def forward(self, x):
        return x.chunk(2, 1)

    def inverse(self, x1, x2):
        return torch.cat([x1, x2], 1)


class Merge(nn.Module):
    forward, inverse = Split.inverse, Split.forward


@pytest.mark.filterwarnings("error")
def test_the_number_of_hidden_states_may_change_and_the_stack_inverts_it_all():
    blocks = [Merge(), Split(), *(Coupling(mlp(), mlp()) for _ in range(64)), Merge()]
    stack, x = ReversibleSequential(*blocks), torch.randint(-999, 999, (2, 4, 8)) / 256
    y = stack(*x)
    assert y.shape == (4, 16)
    assert same_bits(torch.stack(stack.inverse(y)), x)
    assert tightfit.verify(stack, lambda: stack(*x).square().sum())


def test_an_inverse_that_cannot_be_exact_is_an_error():
    x = torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="call eval"):
        ReversibleSequential(Coupling(noisy(), noisy())).inverse(x, x)
    with pytest.raises(ValueError, match="exact range of ±1024"):
        ReversibleSequential(Coupling(mlp(), mlp())).inverse(x * 1e4, x)


@pytest.mark.parametrize(
    ("inverse", "message"),
    [
        (lambda y: y * 1.1, r"inverse of block 1 \(Scale\) does not undo"),
        (lambda y: y[:2], r"must return its inputs, of shapes \[\(4, 8\)\]"),
    ],
)
def test_a_wrong_inverse_is_an_error(inverse, message):
    stack = ReversibleSequential(Scale(), Scale())
    stack[1].inverse = inverse
    with pytest.raises(CheckpointError, match=message):
        finish(*stack(batch()))


@pytest.mark.filterwarnings("error")
def test_float_couplings_are_close_to_their_loop():
    def step(run):
        blocks = nn.ModuleList(Coupling(noisy(), noisy(), exact=False) for _ in range(4)).double()
        x = batch()
        return finish(sum(loop_or_stack(run, blocks, x.double(), x.double())), blocks, x)

    assert_exact(step, "stack", up_to_order=True)


def test_a_float_coupling_that_does_not_repeat_is_an_error():
    signs = Unseen([1, -1])
    stack = ReversibleSequential(Coupling(mlp(), lambda x: x.sin() * next(signs), exact=False))
    with pytest.raises(CheckpointError, match=r"branch [fg] of block 0 .* very different"):
        finish(sum(stack(batch(), batch())))


SCHEDULE = 1.0


class Scheduled(nn.Module):
    def __init__(self, is_scheduled):
        super().__init__()
        self.f, self.is_scheduled = mlp(), is_scheduled

    def branch(self, x):
        return self.f(x) * (SCHEDULE if self.is_scheduled else 1)

    def forward(self, a, b):
        return b + self.branch(a), a

    def inverse(self, y, a):
        return a, y - self.branch(a)


@pytest.mark.parametrize("place", [0, 3, 7])
@pytest.mark.parametrize(("own_inverse", "later"), [(True, 0.999), (False, 0.95)])
def test_a_global_that_changes_before_the_backward_is_an_error(
    own_inverse, later, place, monkeypatch
):
    blocks = [Scheduled(index == place) for index in range(8)]
    if not own_inverse:
        blocks = [Coupling(block.branch, torch.sin, exact=False) for block in blocks]
    loss = sum(ReversibleSequential(*blocks)(batch(), batch())).square().sum()
    monkeypatch.setitem(globals(), "SCHEDULE", later)
    cause = f"block {place} .*" if own_inverse else "the float 'SCHEDULE', which"
    with pytest.raises(CheckpointError, match=f"{cause} has changed since"):
        loss.backward()


class Contracting(nn.Module):
    """An affine coupling, whose inverse doubles any error."""

    def __init__(self, activation):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), activation(), nn.Linear(32, 16))

    def forward(self, a, b):
        scale, shift = self.net(a).chunk(2, -1)
        return b * scale.sigmoid() + shift, a

    def inverse(self, y, a):
        scale, shift = self.net(a).chunk(2, -1)
        return a, (y - shift) / scale.sigmoid()


def gradients_by_block(run, blocks, *hidden):
    loss = sum(loop_or_stack(run, blocks, *hidden)).float().square().mean()
    gradients = iter(torch.autograd.grad(loss, [p for b in blocks for p in b.parameters()]))
    return [torch.cat([next(gradients).flatten() for _ in b.parameters()]) for b in blocks]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("depth", [40, pytest.param(128, marks=pytest.mark.slow)])
def test_an_inverse_that_drifts_still_gives_the_plain_gradients(depth, activation, autocast):
    blocks, hidden = [Contracting(activation) for _ in range(depth)], torch.randn(2, 64, 8)
    with torch.autocast("cpu", enabled=autocast):
        plain, found = (gradients_by_block(run, blocks, *hidden) for run in (call, "stack"))
    for expected, gradient in zip(plain, found, strict=True):
        assert (gradient - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("kinked", [torch.relu, torch.abs, lambda x: (x + 1).clamp(max=1)])
def test_a_drift_of_one_rounding_that_crosses_a_kink_is_seen(kinked):
    class Adding(nn.Module):
        def __init__(self, function, factor):
            super().__init__()
            self.function, self.factor = function, nn.Parameter(torch.full((8,), factor))

        def forward(self, a, b):
            return b + self.function(a * self.factor), a

        def inverse(self, y, a):
            return a, y - self.function(a * self.factor)

    # The last block adds about 4 to the first one's `a`, which loses that element.
    blocks, a, b = [Adding(kinked, 1.0), Adding(lambda x: 4 + 0 * x, 1.0)], batch(), batch()
    a.data[0, 0] = 2e-7
    plain, found = (
        torch.autograd.grad(sum(loop_or_stack(run, blocks, a, b)).sum(), a)[0]
        for run in (call, "stack")
    )
    torch.testing.assert_close(found, plain)


def test_if_every_inverse_fails_memory_and_time_grow_with_the_logarithm():
    class Forgetful(nn.Module):
        def forward(self, x):
            calls.append(None)
            return x.sin() + 1

        def inverse(self, y):
            return y * torch.nan

    def peak(depth):
        stack = ReversibleSequential(*(Forgetful() for _ in range(depth)))
        calls.clear()
        return tightfit.measure(lambda: torch.autograd.grad(stack(x).sum(), x)).peak_bytes

    calls, x = Log(), batch(256, 256)
    assert peak(64) - peak(16) < 2.5 * x.nbytes
    assert len(calls) <= 16 * (2 + math.log2(16))


def test_the_drift_report_is_the_error_of_the_inverse():
    stack = ReversibleSequential(*(Coupling(mlp(), mlp(), exact=False) for _ in range(40)))
    x = torch.randn(2, 4, 8)
    miss = torch.stack(stack.inverse(*stack(*x))).detach() - x
    drift = stack.drift(*x)
    assert len(drift.by_block) == 40
    assert drift.by_block["block 0 (Coupling)"] == pytest.approx(
        (miss.abs().max().item(), (miss.norm() / x.norm()).item())
    )
    assert 0 < drift.relative < 1e-4
    assert f"{miss.abs().max():.1e}" in str(drift).splitlines()[1]


def test_the_drift_report_leaves_no_trace():
    def step(run):
        stack, x = ReversibleSequential(*(Coupling(noisy(), noisy()) for _ in range(3))), batch()
        if run is not call:
            assert str(stack.drift(x, x)).startswith("no drift: the inputs of 3 blocks")
        return stack

    assert_exact(step, "with a report")


def _with_factor(x):
    x = x * 1
    x.factor = 0.5
    return x


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (_with_factor, lambda x: x * getattr(x, "factor", 1)),
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
        (lambda x: torch.complex(x, x.cos()).conj(), torch.angle),
    ],
    ids=["attribute", "sparse", "complex"],
)
def test_a_hidden_state_may_be_more_than_its_real_values(make, read):
    class Adding(nn.Module):
        def forward(self, x, y):
            return x, y + read(x).sin() * 0.5

        def inverse(self, x, y):
            return x, y - read(x).sin() * 0.5

    def step(run):
        x, y = batch(), batch()
        loop_or_stack(run, [Adding(), Adding()], make(x), y)[1].square().sum().backward()
        return x, y

    assert_exact(step, None, up_to_order=True)


def test_a_wrong_inverse_of_complex_values_is_an_error():
    class Turning(nn.Module):
        def forward(self, x):
            return (x * 1j).exp()

        inverse = staticmethod(torch.log)

    output = ReversibleSequential(Turning())(torch.randn(8, dtype=torch.cfloat, requires_grad=True))
    with pytest.raises(CheckpointError, match="does not undo its forward"):
        output.abs().sum().backward()


def test_a_coupling_refuses_sparse_tensors():
    with pytest.raises(TypeError, match="two dense tensors"):
        Coupling(torch.sin, torch.cos)(torch.eye(2).to_sparse(), torch.eye(2))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.scale, self.scales, self.calls = 1.0, {"all": [1.0]}, 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh() * SCHEDULE * self.scale * self.scales["all"][0]


@pytest.mark.parametrize("name", ["SCHEDULE", "scale", "all"])
def test_the_least_change_to_what_a_float_coupling_reads_is_an_error(name, monkeypatch):
    stack, x = ReversibleSequential(Coupling(Scaled(), branch := Scaled(), exact=False)), batch()
    sum(stack(*stack(x, x))).sum().backward()  # a count of calls is rewound, and so is no change
    loss = sum(stack(x, x)).sum()
    owner = {"SCHEDULE": globals(), "scale": vars(branch), "all": branch.scales}[name]
    monkeypatch.setitem(owner, name, [1.00001] if name == "all" else 1.00001)
    with pytest.raises(tightfit.CheckpointError, match=f"the float '{name}', which has changed"):
        loss.backward()
