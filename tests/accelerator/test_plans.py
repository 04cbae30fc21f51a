import pytest
import simulated_device
import torch
import torch.nn.functional as F
from plans import assert_fits_exactly, gradients_of, least_budget, step_of, whimsical_tape
from steps import allocators_peak, counts_of, resnet20, torchs_checkpoint
from torch import nn
from twin import batch, mlp

import tightfit
from tightfit.budget.probe import costs


def test_the_readmes_plan(device):
    model = nn.Sequential(*[nn.TransformerEncoderLayer(64, 4, 256) for _ in range(6)]).to(device)
    x, y = torch.randn(2, 64, 16, 64, device=device)

    def forward():
        return F.mse_loss(model(x), y)

    plan = assert_fits_exactly(model, forward, "40%")
    peaks = [allocators_peak(step_of(forward, each), device) for each in (plan, None)]
    assert peaks[0] <= 0.4 * peaks[1]


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("ahead", ["this thread", "the device's"])
def test_a_gradient_penalty_keeps_its_budget(device, ahead):
    """Each thread numbers its own nodes, and either count may be the higher."""
    model, x = nn.Sequential(*[mlp(64) for _ in range(8)]), batch(512, 64)
    older = x * 2

    def make_nodes(_=None):
        with torch.enable_grad():
            for _ in range(50_000 if ahead == "this thread" else 200_000):
                x.view_as(x)

    if ahead == "this thread":
        make_nodes()
    else:
        y = x.sum()
        y.register_hook(make_nodes)
        y.backward()

    def forward():
        (gradient,) = torch.autograd.grad(model[:3](x).sum(), x, create_graph=True)
        return model(older.detach() + gradient).square().mean() + gradient.square().mean()

    plan = assert_fits_exactly(model, forward, "75%")
    assert allocators_peak(step_of(forward, plan), device) <= plan.budget_bytes


@pytest.mark.simulated
@pytest.mark.parametrize("budget", ["50%", "least", "lossy"])
def test_few_launches_one_wait_and_nothing_pinned(device, budget):
    model, forward = resnet20(device)
    with simulated_device.counting() as planning:
        if budget == "lossy":
            plan = tightfit.plan(forward, "40%", "int8")
        else:
            plan = assert_fits_exactly(model, forward, "50%")
        if budget == "least":
            plan = assert_fits_exactly(model, forward, plan.frontier[0].peak_bytes)
    assert planning.pinned_allocations == 0
    ours = counts_of(step_of(forward, plan))
    assert (
        ours.launches <= 1.5 * counts_of(step_of(resnet20(device, torchs_checkpoint)[1])).launches
    )
    assert ours.waits.total() <= 1


@pytest.mark.usefixtures("by_default")
def test_the_least_budget_repeats_and_a_lossy_plan_is_close():
    model, x = nn.Sequential(*[mlp(64) for _ in range(8)]), batch(1024, 64)

    def forward():
        return model(x).square().mean()

    expected, least = gradients_of(model, forward), least_budget(forward)
    assert assert_fits_exactly(model, forward, least).frontier[0].peak_bytes == least
    with whimsical_tape(3, "int8"):
        loss = forward()
    model.zero_grad()
    loss.backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.usefixtures("by_default")
def test_a_rebuild_that_differs_is_an_error():
    model = mlp(64)
    with whimsical_tape(None):
        loss = model(batch(512, 64)).sum()
    model[0].weight.data.mul_(2)
    with pytest.raises(tightfit.CheckpointError, match=r"other values.*discard its gradients"):
        loss.backward()


_UNORDERED = {
    "index_add": lambda x, at: x.index_add(0, at, x),
    "index_add_": lambda x, at: x.clone().index_add_(0, at, x),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None].expand_as(x), x),
    "scatter_reduce": lambda x, at: x.scatter_reduce(0, at[:, None].expand_as(x), x, "sum"),
    "index_put": lambda x, at: x.index_put((at,), x, accumulate=True),
    "cumsum": lambda x, at: x.cumsum(0),
    "convolution": lambda x, at: F.conv_transpose1d(x, x[:, None, :3]),
    "exp": lambda x, at: x.exp(),  # which a plan does run again
}


@pytest.mark.simulated
@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("name", _UNORDERED)
def test_an_operator_with_atomics_is_never_recomputed(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    x, places = batch(256, 16), torch.randint(8, (256,))
    with whimsical_tape(None):
        loss = _UNORDERED[name](x * 2, places).sin().sum()
    sine = loss.grad_fn.next_functions[0][0]
    with simulated_device.counting() as counts:
        sine._saved_self  # noqa: B018
    assert (counts.launches > 0) == (name == "exp")


@pytest.mark.simulated
def test_the_overheads_are_timed_on_the_device(device, monkeypatch):
    """A clock that each launch moves on by a second stands in for a device with slow launches."""
    library, synchronised = simulated_device.install(), set()

    def clock(devices):
        synchronised.update(devices)
        return library.sim_counter(0)

    monkeypatch.setattr(costs, "clock", clock)
    found = costs.measured_costs.__wrapped__(device)
    assert (found.latency, found.per_operator, synchronised) == (1, 1, {device})
    assert 1 < found.per_call < 4


@pytest.mark.usefixtures("by_default")
def test_planning_waits_for_the_device_of_the_step(device, monkeypatch):
    synchronised, synchronize = set(), torch.accelerator.synchronize
    monkeypatch.setattr(
        torch.accelerator, "synchronize", lambda d: synchronised.add(d) or synchronize(d)
    )
    model, x = mlp(), batch()
    costs.measured_costs(device)
    synchronised.clear()
    tightfit.plan(lambda: model(x).sum(), "1GiB")
    assert synchronised == {device}


@pytest.mark.usefixtures("by_default")
def test_planning_runs_no_callback_on_the_devices_thread():
    calls, model, x = [], mlp(), batch()
    options = tightfit.CheckpointOptions(after_backward=calls.append)
    tightfit.checkpoint_modules(model, "0", options)
    tightfit.plan(lambda: tightfit.checkpoint(model, x, use_reentrant=True).sum(), "1GiB")
    assert calls == []


def test_works_with_cudnn_benchmark(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, forward = resnet20(device, rows=4)
    assert_fits_exactly(model, forward, "40%")


@pytest.mark.usefixtures("by_default")
def test_smaller_batches_that_are_padded_otherwise_keep_the_budget(device):
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def loss_on(*lengths):
        x = torch.randn(len(lengths), max(lengths), 32)
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        mask = padding if min(lengths) < max(lengths) else None
        return lambda: model(x, src_key_padding_mask=mask).square().mean()

    plan = assert_fits_exactly(model, loss_on(64, 64, 40), "40%")
    for lengths in ((64, 64, 64), (64, 9, 30), (57, 57), (64,)):
        assert allocators_peak(step_of(loss_on(*lengths), plan), device) <= plan.budget_bytes


@pytest.mark.usefixtures("by_default")
def test_gates_that_share_a_storage_are_recomputed():
    class Gated(nn.Linear):
        def forward(self, x):
            first, second = super().forward(x).unsafe_chunk(2, 1)
            return first.sigmoid_() * second.tanh_()

    model, x = nn.Sequential(*[Gated(32, 64) for _ in range(12)]), batch(512, 32)
    assert_fits_exactly(model, lambda: model(x).sum(), "45%")
