import functools

import pytest
import simulated_device
import torch
from hazards import finish
from steps import allocators_peak, counts_of
from torch import nn
from twin import assert_exact, batch, checkpointer, mlp

import tightfit
from tightfit.storage import host, pinned

pytestmark = pytest.mark.usefixtures("by_default")


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    """So that tensors span several, and each test starts with an empty pool."""
    monkeypatch.setattr(pinned, "_SLAB_BYTES", 1 << 16)
    host._route_of.cache_clear()
    yield
    host._route_of.cache_clear()


def through_blocks(run, depth=9, rows=700):
    blocks, x = nn.ModuleList([mlp(64) for _ in range(depth)]), batch(rows, 64)

    def forward():
        streams = x * 2, x * 3
        for block in blocks:
            streams = run(lambda a, b, block=block: (b.sin(), a + block(b)), *streams)
        return sum(streams).sum()

    return forward, blocks, x


@pytest.mark.parametrize("limit", ["8", "0.001", "0"])
@pytest.mark.filterwarnings("ignore:offload='host' has filled")
def test_is_exact_also_in_overlapping_steps_and_a_second_backward(reentrant, limit, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_PINNED_GIB", limit)

    def step(run):
        forward, blocks, x = through_blocks(run)
        first, second = forward(), forward()
        first.backward(retain_graph=True)
        return finish(second + forward() + first, blocks, x)

    assert_exact(step, checkpointer(reentrant, offload="host"), up_to_order=reentrant)


def test_the_peak_does_not_grow_with_the_depth(device, reentrant):
    def peak(depth):
        forward, *_ = through_blocks(checkpointer(reentrant, offload="host"), depth)
        forward().backward()
        return allocators_peak(lambda: forward().backward(), device)

    checksums = 4 * 512  # of each region, in the allocator's least blocks
    assert peak(24) <= peak(6) + (24 - 6) * checksums


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["dropped", "backward", "part of a backward"])
def test_nothing_stays_on_the_device(device, ending):
    forward, blocks, x = through_blocks(checkpointer(offload="host"))
    forward().backward()
    allocated = torch.get_device_module(device).memory_allocated
    before, loss = allocated(), forward()
    assert allocated() - before < 2.1 * x.nbytes  # the last region's inputs
    if ending == "dropped":
        del loss
    else:
        loss.backward(inputs=None if ending == "backward" else [blocks[5][0].weight])
    assert allocated() - before < x.nbytes / 10


@pytest.mark.simulated
def test_no_copy_stalls_and_the_pinned_memory_is_used_again(reentrant):
    forward, _, x = through_blocks(checkpointer(reentrant, offload="host", check="shapes"))
    with simulated_device.counting() as first:
        forward().backward()
    assert 18 * x.nbytes <= first.pinned_bytes < 18 * x.nbytes + 2 * pinned._SLAB_BYTES
    later = counts_of(lambda: forward().backward())
    assert (later.stalls, later.waits.total(), later.pinned_allocations) == (0, 0, 0)


@pytest.mark.simulated
def test_the_pinned_memory_is_bounded(monkeypatch):
    monkeypatch.setenv("TIGHTFIT_PINNED_GIB", str(2**-10))
    forward, *_ = through_blocks(checkpointer(offload="host"))
    with simulated_device.counting() as counts, pytest.warns(UserWarning, match="PINNED_GIB"):
        forward().backward()
    assert 0 < counts.pinned_bytes <= 2**20


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "inf", ""])
def test_a_bad_limit_is_refused(monkeypatch, limit):
    monkeypatch.setenv("TIGHTFIT_PINNED_GIB", limit)
    with pytest.raises(ValueError, match="TIGHTFIT_PINNED_GIB must be a number"):
        checkpointer(offload="host")(mlp(), batch())


@pytest.mark.simulated
def test_a_write_that_may_overtake_the_copy_is_an_error():
    run, x = checkpointer(offload="host"), batch() * 2
    y = run(mlp(), x)
    with simulated_device.counting(are_races_expected=True):
        x.detach().add_(1)
    del x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(mlp(), y).sum().backward()


@pytest.mark.parametrize("target", ["host", "files"])
def test_schedules_and_reversal(target, tmp_path):
    options = tightfit.CheckpointOptions(offload="host" if target == "host" else tmp_path)
    blocks, x = nn.Sequential(*[mlp(64) for _ in range(7)]), batch(300, 64)
    couplings = [tightfit.Coupling(block, block) for block in blocks]
    stack = tightfit.ReversibleSequential(*couplings, checkpoint_options=options)
    for run in (
        functools.partial(tightfit.checkpoint_binomial, blocks, 3, checkpoint_options=options),
        functools.partial(tightfit.checkpoint_sequential, blocks, 3, checkpoint_options=options),
        lambda x: sum(stack(x, x)),
    ):
        verdict = tightfit.verify(blocks, lambda run=run: run(x).square().sum())
        assert str(verdict).startswith("exact")


def test_slices_of_one_tensor_each_come_back_as_themselves():
    """The last one's copy has not left the device when the backward asks for it."""

    def step(run):
        model = mlp(64)
        return finish(sum(run(model, rows).sum() for rows in batch(12, 4, 64).detach()), model)

    assert_exact(step, checkpointer(offload="host"))


@pytest.mark.simulated
def test_an_input_that_is_freed_on_another_stream_is_read_after_its_own(device, tmp_path):
    side, main, x = torch.Stream(device), torch.accelerator.current_stream(), batch(256, 64)
    side.wait_stream(main)
    with side:
        hidden = x + 1
        y = checkpointer(offload=tmp_path)(torch.sin, hidden)
        hidden.data.add_(0)
    with simulated_device.counting() as counts:
        del hidden
    assert counts.launches
    assert not counts.races
    del y
