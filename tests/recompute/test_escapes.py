"""A saved tensor that is written to behind autograd's back, after its region has returned."""

import weakref
from unittest import mock

import pytest
import torch
from hazards import finish
from torch import nn
from twin import assert_exact, batch, checkpointer, held_after, mlp

import tightfit
from tightfit import CheckpointError
from tightfit.core.torch_private.tensors import users_of
from tightfit.recompute import escapes

WRITES = {
    "data": lambda y: y.data.clamp_(0.4, 0.6),
    "one element": lambda y: y.data[-3, 2:3].zero_(),
    "numpy": lambda y: y.detach().numpy().fill(0.5),
}


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("rows", [4, 9000])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_saved_output_is_an_error(write, rows, is_kept, reentrant):
    y = checkpointer(reentrant)(nn.Sequential(mlp(), nn.Sigmoid()), batch(rows, 8))
    WRITES[write](y)
    loss = (y * 2).sum()
    if not is_kept:
        del y
    with pytest.raises(CheckpointError, match=r"through \.data.*change a clone"):
        loss.backward()


def test_so_is_one_to_an_activation_that_a_hook_has_collected(reentrant):
    model, features = nn.Sequential(mlp(), mlp()), []
    model[0][1].register_forward_hook(lambda *call: features.append(call[-1].detach()))
    y = checkpointer(reentrant)(model, batch())
    WRITES["numpy"](features[0])
    with pytest.raises(CheckpointError, match=r"through \.data"):
        y.sum().backward()


def test_so_is_one_through_an_alias_that_outlives_the_output(reentrant):
    y = checkpointer(reentrant)(torch.sigmoid, batch())
    loss = (y * 2).sum()
    alias = y.data
    del y
    alias.clamp_(0.4, 0.6)
    del alias
    with pytest.raises(CheckpointError, match=r"through \.data"):
        loss.backward()


def test_so_is_one_to_a_collected_activation_that_is_then_dropped(reentrant):
    model, features = nn.Sequential(mlp(), mlp()), []
    model[0][1].register_forward_hook(lambda *call: features.append(call[-1].data))
    y = checkpointer(reentrant)(model, batch())
    features.pop().zero_()
    with pytest.raises(CheckpointError, match=r"through \.data"):
        y.sum().backward()


@pytest.mark.usefixtures("no_collector")
def test_memory_whose_last_alias_is_gone_is_freed_by_the_next_region():
    y = tightfit.checkpoint(torch.sigmoid, batch())
    loss, alias, storage = y.sum(), y.data, weakref.ref(y.untyped_storage())
    del y, alias
    loss = loss + tightfit.checkpoint(torch.sigmoid, batch()).sum()
    assert storage() is None


@pytest.mark.usefixtures("no_collector")
def test_an_output_is_held_by_the_next_region_alone():
    """Otherwise a budget could not evict it."""
    y = tightfit.checkpoint(torch.sigmoid, batch())
    loss, storage = tightfit.checkpoint(lambda y: (y + 1).sin(), y).sum(), y.untyped_storage()
    del y
    assert users_of(storage) == 1
    loss.backward()


def test_so_is_one_to_a_mask_that_the_region_returns(reentrant):
    y, mask = checkpointer(reentrant)(lambda x: (x * (mask := torch.ones(4, 8)), mask), batch())
    WRITES["data"](mask)
    with pytest.raises(CheckpointError, match=r"through \.data"):
        y.sum().backward()


def test_so_is_one_to_an_output_that_has_passed_a_callback(reentrant):
    y = checkpointer(reentrant, after_backward=id)(torch.sigmoid, batch())
    WRITES["data"](y)
    loss = (y * 2).sum()
    del y
    with pytest.raises(CheckpointError, match=r"through \.data"):
        loss.backward()


def test_new_data_is_an_error_for_a_saved_operand_and_exact_for_a_saved_result(reentrant):
    def step(run, last):
        x = batch()
        hidden, y = run(lambda x: (hidden := x.tanh(), last(hidden)), x)
        hidden.data = hidden.data.sign()
        return finish(y + hidden, x)

    assert_exact(lambda run: step(run, torch.neg), checkpointer(reentrant))
    with pytest.raises(CheckpointError, match=r"through \.data"):
        step(checkpointer(reentrant), torch.sin)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_an_output_that_was_not_saved_is_exact(write, reentrant):
    def step(run):
        model = mlp()
        WRITES[write](y := run(model, batch()))
        return finish(y, model)

    assert_exact(step, checkpointer(reentrant))


@pytest.mark.usefixtures("no_collector")
def test_watching_an_output_does_not_keep_it(reentrant):
    x = batch(4096, 8)
    assert held_after(lambda: checkpointer(reentrant)(torch.sigmoid, x).sum()) < x.nbytes


def in_halves(run, x):
    return run(lambda a, b: torch.cat([a * b, a.sin()]), *x.chunk(2))


def half_by_half(run, x):
    return torch.cat([run(torch.sin, half) for half in x.chunk(2)])


def as_a_view(run, x):
    return run(torch.sigmoid, x.view(x.shape))


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("block", [in_halves, half_by_half, as_a_view])
def test_offloaded_views_leave_memory(block, tmp_path):
    run, x, storages = checkpointer(offload=tmp_path), batch() + 1, []
    for _ in range(4):
        storages.append(weakref.ref(x.untyped_storage()))
        x = block(run, x)
    assert [storage() for storage in storages[:-1]] == [None] * 3


@pytest.mark.parametrize("axis", [0, 1])
def test_the_other_half_of_an_offloaded_double_buffer_may_be_filled(axis, tmp_path):
    def step(run):
        model, halves = mlp(), torch.randn(8, 8 + 8 * axis).chunk(2, axis)
        y = run(model, halves[0])
        halves[1].numpy().fill(1)
        return finish(y, model)

    assert_exact(step, checkpointer(offload=tmp_path))


def test_a_write_to_an_offloaded_input_that_was_saved_detached_is_an_error(tmp_path, reentrant):
    model, x = mlp(), batch() + 1
    y = checkpointer(reentrant, offload=tmp_path)(lambda x: model(x.detach()) + x, x)
    WRITES["data"](x)
    with pytest.raises(CheckpointError, match=r"through \.data"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_write_is_found_though_the_checksum_failed_as_the_tensor_died():
    y = tightfit.checkpoint(torch.sigmoid, batch())
    WRITES["data"](y)
    loss = (y * 2).sum()
    with mock.patch.object(escapes, "checksum_of_storage", side_effect=MemoryError):
        del y
    with pytest.raises(CheckpointError, match=r"through \.data"):
        loss.backward()


def test_an_open_change_to_one_alias_does_not_hide_a_write_to_another(tmp_path):
    run, x = checkpointer(offload=tmp_path), batch()
    alias = (hidden := x * 2).data
    unused, y = run(torch.mul, x, alias), run(torch.sin, hidden)
    alias.add_(1)
    with pytest.raises(CheckpointError, match=r"through \.data"):
        y.sum().backward()
    del unused


def test_the_base_of_an_offloaded_view_may_get_new_data(tmp_path):
    def step(run):
        hidden = (x := batch()) * 2
        y = run(torch.sin, view := hidden[:, :4])
        hidden.data = torch.empty(1)
        del view
        return finish(y, x)

    assert_exact(step, checkpointer(offload=tmp_path))


def filled_by_numpy():
    buffer = torch.zeros(2, 4, 8)
    for number in range(2):
        buffer.numpy()[number] = number + 2
        yield buffer[number]


def filled_as_unsafe_chunks():
    for number, half in enumerate(torch.zeros(8, 8).unsafe_chunk(2)):
        yield half.fill_(number + 2)


@pytest.mark.parametrize("halves", [filled_by_numpy, filled_as_unsafe_chunks])
def test_a_half_that_is_filled_later_is_offloaded_anew(halves, tmp_path):
    def step(run):
        y = x = batch()
        for half in halves():
            y = run(torch.mul, y, half)
        return finish(y, x)

    assert_exact(step, checkpointer(offload=tmp_path))
