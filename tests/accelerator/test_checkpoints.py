import functools

import pytest
import torch
import torch.nn.functional as F
from hazards import Lambda, finish, through
from plans import peak_of, step_of
from steps import allocators_peak, counts_of, resnet20, scratch_of, torchs_checkpoint
from torch import nn
from twin import Unseen, assert_exact, batch, call, checkpointer, mlp

import tightfit
from tightfit import CheckpointError
from tightfit.replay.fingerprint import differing, fingerprint


@pytest.mark.parametrize("checkpoint", [None, tightfit.checkpoint])
@pytest.mark.parametrize("recipe", [None, "bf8"])
def test_the_meter_agrees_with_the_allocator(device, checkpoint, recipe):
    model, forward = resnet20(device, checkpoint)
    if recipe:
        tightfit.emulate(model, recipe)

    def steps():
        forward().backward(inputs=[model.blocks[4].conv2.weight])  # leaves some slots filled
        forward().backward()

    steps()
    found = []
    assert allocators_peak(lambda: found.append(tightfit.measure(steps)), device) == (
        found[0].peak_bytes
    )
    assert found[0].device == device


@pytest.mark.simulated
def test_the_share_of_the_peak_is_the_cpus(device):
    def share(device):
        plain, ours = (peak_of(resnet20(device, c, 32)[1]) for c in (None, tightfit.checkpoint))
        return ours / plain

    # The CPU's share is higher by its convolutions' scratch, which depends on the machine.
    assert share(device) < 1.1 * share("cpu")
    ours, torchs = (
        peak_of(resnet20(device, c)[1]) for c in (tightfit.checkpoint, torchs_checkpoint)
    )
    assert ours < 1.02 * torchs


@pytest.mark.simulated
@pytest.mark.parametrize(("check", "most"), [("sample", 1.5), ("all", 2.4)])
def test_few_launches_and_one_wait(device, reentrant, check, most):
    ours, torchs = (
        counts_of(step_of(resnet20(device, checkpoint)[1]))
        for checkpoint in (checkpointer(reentrant, check=check), torchs_checkpoint)
    )
    assert ours.launches <= most * torchs.launches
    assert ours.waits.total() == 1


@pytest.mark.simulated
@pytest.mark.usefixtures("by_default")
def test_nested_regions_and_schedules_wait_once_too(reentrant):
    blocks, x, run = nn.Sequential(*[mlp() for _ in range(6)]), batch(), checkpointer(reentrant)
    options = tightfit.CheckpointOptions(reentrant=reentrant)
    for forward in (
        lambda: run(run, blocks[:3], run(run, blocks[3:], x)),
        lambda: tightfit.checkpoint_binomial(blocks, 2, x, checkpoint_options=options),
        lambda: tightfit.checkpoint_sequential(blocks, 3, x, checkpoint_options=options),
    ):
        assert counts_of(lambda f=forward: f().sum().backward()).waits.total() == 1
    unchecked = checkpointer(reentrant, check="shapes")
    assert not counts_of(lambda: unchecked(blocks, x).sum().backward()).waits


def _layouts(device, dtype, size):
    x = (torch.randn(size, 6, 51) * 50).to(dtype).to(device)
    yield from (x, x.permute(2, 0, 1), x.flatten()[1:], x[:, 1:5], x[:, :, 7], x[:, 0, 0])
    yield x[:, :1].expand(size, 6, 51)


@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.cfloat], ids=str
)
def test_a_checksum_sees_one_bit_a_sign_and_an_order(device, dtype, size):
    for x in _layouts(device, dtype, size):
        expected = fingerprint(x, whole=True)
        own = x[:, :1] if 0 in x.stride() else x
        values = own.clone()
        nudged = values.cpu().contiguous()
        nudged.view(-1).view(torch.uint8)[nudged.numel() // 3 * nudged.itemsize] ^= 1
        for other in (nudged, -values, values.flip(0), values.roll(1, -1), values):
            own.copy_(other)
            assert differing([expected], [fingerprint(x, True)]) == [0] * (other is not values)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :, :100]], ids=["dense", "gaps"])
def test_a_checksum_takes_little_scratch(device, view):
    x = view(torch.randn(64, 256, 256, device=device))
    assert scratch_of(lambda: fingerprint(x, whole=True), device) < x.nbytes / 20


@pytest.mark.parametrize("row", [0, 126, 127])
def test_a_checksum_finds_two_flipped_signs_in_any_row_of_a_slice(device, row):
    x = torch.randn(128, 192, device=device)
    expected = fingerprint(x[:, :64], whole=True)
    x[row, :2] *= -1
    assert differing([expected], [fingerprint(x[:, :64], whole=True)])


class _Masking(torch.autograd.Function):
    """It saves a mask, as dropout does, and a workspace that it never writes."""

    @staticmethod
    def forward(ctx, x, threshold):
        mask = x > threshold()
        ctx.save_for_backward(mask, torch.empty_like(x).fill_(next(_garbage)))
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


_garbage = Unseen(range(10**9))
_PLACES = {
    "before the last tensor": lambda masked, x: masked.sin(),
    "beside the last tensor": lambda masked, x: masked + x.sin(),
    "last": lambda masked, x: masked,
}


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize("place", _PLACES)
@pytest.mark.parametrize("rows", [4, 4096])
def test_a_workspace_may_differ_but_a_mask_may_not(place, rows, reentrant):
    def step(run, threshold=lambda: 0):
        x = batch(rows, 8)
        return finish(run(lambda x: _PLACES[place](_Masking.apply(x, threshold), x), x), x)

    assert_exact(step, checkpointer(reentrant))
    with pytest.raises(CheckpointError, match=r"other values.*discard its gradients"):
        step(checkpointer(reentrant), Unseen([0, 0.5]).__next__)


@pytest.mark.usefixtures("by_default")
def test_a_replay_stops_early_once_its_scratch_is_vouched_for():
    ends = []
    model = nn.Sequential(nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 8))
    model.register_forward_hook(lambda *_: ends.append(tightfit.is_recomputing()))
    tightfit.checkpoint(model, batch(4096, 8)).sum().backward()
    assert ends == [False]


@pytest.mark.usefixtures("by_default")
def test_noise_after_the_last_saved_tensor_is_no_error():
    """As when a region ends in an `index_add`. The backward reads nothing that it changes."""
    x = batch(512, 8)
    tightfit.checkpoint(lambda x: F.dropout(x.sin()) + next(_garbage), x).sum().backward()
    assert x.grad.any()


@pytest.mark.usefixtures("by_default")
def test_a_late_error_names_the_module_and_leaves_the_next_step_alone(reentrant):
    noise = Unseen([1, 2, 3, 3])
    model = nn.Sequential(mlp(), Lambda(lambda _, y: y + next(noise)), mlp())
    with pytest.raises(CheckpointError, match=r"in Sequential\.1 \(Lambda\).*deterministic"):
        through(checkpointer(reentrant), model)
    through(checkpointer(reentrant), model)


@pytest.mark.usefixtures("by_default")
def test_a_backward_within_the_first_forward_is_checked_too():
    def force(x):
        (gradient,) = torch.autograd.grad((x + next(_garbage)).sin().sum(), x)
        return gradient

    with pytest.raises(CheckpointError, match="other values"):
        tightfit.checkpoint(force, batch())


@pytest.mark.usefixtures("by_default")
def test_nodes_from_the_devices_thread_belong_to_the_region(reentrant):
    """Whatever numbers that thread gives them."""
    calls = []

    def step(run):
        model, x = mlp(), batch()
        for _ in range(20_000):  # puts this thread's numbers far ahead
            x.view_as(x)

        def force(x):
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return gradient.mul_(2)

        return finish(run(force, x), model, x)

    assert_exact(step, checkpointer(reentrant, after_backward=calls.append))
    assert len(calls) == 1


@pytest.mark.usefixtures("by_default")
def test_a_weight_that_is_freed_within_the_region_is_not_read(reentrant):
    """As FSDP frees it after a module's forward, and gathers it again for the backward."""

    def step(run):
        model, x = mlp(64), batch(4, 64)
        weight, values = model[2].weight, model[2].weight.detach().clone()

        def sharded(x):
            y = model(x).sin()
            if not tightfit.is_recomputing():
                weight.untyped_storage().resize_(0)
            return y

        y = run(sharded, x)
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
        return finish(y, model, x)

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.usefixtures("by_default")
def test_a_region_may_use_a_stream_of_its_own(device):
    side = torch.Stream(device)

    def step(run):
        def forked(x):
            main = torch.accelerator.current_stream()
            side.wait_stream(main)
            with side:
                x.record_stream(side)
                x.sin().cos()  # nothing waits for this
            return x.exp()

        x = batch()
        return finish(run(forked, x), x)

    assert_exact(step, tightfit.checkpoint)


@pytest.mark.usefixtures("by_default")
def test_a_write_through_data_to_a_saved_output_is_an_error(reentrant):
    y = checkpointer(reentrant)(nn.Sequential(mlp(), nn.Sigmoid()), batch(4096, 8))
    y.data[1234, 5] = 0
    with pytest.raises(tightfit.CheckpointError, match=r"through \.data"):
        y.sum().backward()


def test_works_with_cudnn_benchmark(device, reentrant, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def step(run):
        model, forward = resnet20(device, None if run is call else run, rows=2)
        return forward(), model

    # The twin's backward runs its convolutions on autograd's thread, and so may round otherwise.
    assert_exact(step, checkpointer(reentrant), up_to_order=True)
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.usefixtures("by_default")
def test_named_streams_and_autocast_are_replayed(device, reentrant):
    def step(run):
        streams, model, x = tightfit.RandomStreams(), mlp(), batch()
        streams.add("rank", seed=7)

        def block(x):
            with streams.fork("rank"):
                x = F.dropout(model(x))
            return F.dropout(x)

        with torch.autocast(device.type, torch.bfloat16):
            y = run(block, run(block, x))
        assert y.dtype is torch.bfloat16
        return finish(y, model, x), torch.rand(3)

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(
    "what", ["checkpoint", "reversible", "plan", "planning", "stochastic", "step"]
)
def test_graph_capture_is_refused(device, monkeypatch, what):
    model, x = nn.Sequential(*[mlp(64) for _ in range(8)]), batch(256, 64)
    planning = functools.partial(tightfit.plan, lambda: model(x).sum(), "80%")
    run = {
        "checkpoint": lambda: tightfit.checkpoint(model, x),
        "reversible": lambda: tightfit.ReversibleSequential(tightfit.Coupling(model, model))(x, x),
        "plan": planning().__enter__ if what == "plan" else None,
        "planning": planning,
        "step": tightfit.AdamW(model.parameters()).step,
        "stochastic": lambda: tightfit.quantize(x, "e5m2", "stochastic"),
    }[what]
    monkeypatch.setattr(
        torch.get_device_module(device), "is_current_stream_capturing", lambda: True
    )
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        run()


def test_two_flipped_signs_do_not_cancel_in_a_checksum(device):
    x = torch.randn(1000, device=device)
    expected = fingerprint(x, whole=True)
    for distance in range(1, 200):
        flipped = x.clone()
        flipped[[3, 3 + distance]] *= -1
        assert differing([expected], [fingerprint(flipped, whole=True)]) == [0], distance


def test_one_other_token_in_a_side_branch_is_an_error(by_default):
    tokens, body, ids = nn.Embedding(50, 8), mlp(), [torch.randint(49, (8, 64))]
    y = tightfit.checkpoint(lambda x: tokens(ids[0]) + body(x), batch(8, 64, 8))
    ids[0] = ids[0].clone()
    ids[0][0, 1] += 1
    with pytest.raises(CheckpointError, match="other values"):
        y.sum().backward()


def test_one_other_element_in_a_small_side_branch_is_an_error(by_default):
    bumps = Unseen([0.0, 1e-3])

    def block(x):
        bump = torch.zeros(32, 32).index_fill(0, torch.tensor([3]), next(bumps)) * torch.eye(32)
        return (x + bump).sin(), x.cos().cos()

    side, main = tightfit.checkpoint(block, batch(32, 32))
    with pytest.raises(CheckpointError, match="other values"):
        (side + main).sum().backward()


@pytest.mark.parametrize("differs", [False, True])
def test_a_replay_that_stops_before_its_tail_is_exact_or_an_error(device, differs):
    factors = Unseen([1.0, 1.001 if differs else 1.0])
    bump = torch.ones(8, 4, 32, 32, device=device)

    def block(body, x):
        if tightfit.is_first_forward() or tightfit.is_recomputing():
            x = x * bump.index_fill(0, torch.tensor([5], device=device), next(factors))
        return (body(x) + x).relu()

    def step(run):
        body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).to(device)
        x = torch.randn(bump.shape).to(device).requires_grad_()
        run(torch.sin, run(block, body, x)).sum().backward()
        return body, x

    if differs:
        with pytest.raises(CheckpointError, match="other values"):
            step(tightfit.checkpoint)
    else:
        assert_exact(step, tightfit.checkpoint)
