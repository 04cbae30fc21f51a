"""Formats on DTensors, in two processes."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import two_ranks
from bits import assert_same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tightfit


def build(mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1))  # uneven and empty shards
    return model if mesh is None else fully_shard(model, mesh=mesh)


def train(model, optimizer):
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    return [w.full_tensor() if isinstance(w, DTensor) else w.clone() for w in model.parameters()]


def shards_step_as_the_whole_does(mesh):
    for options in ({}, {"weight_format": "bf16", "state_format": "fp32", "update": "kahan"}):
        for optimizer in (tightfit.AdamW, lambda *a, **k: tightfit.SGD(*a, momentum=0.9, **k)):
            ends = [
                train(model, optimizer(model.parameters(), 0.05, **options))
                for model in (build(mesh), build())
            ]
            assert_same_bits(*ends)


def a_change_of_format_keeps_the_state(mesh):
    ends = []
    for model in (build(mesh), build()):
        # The noise of stochastic rounding would depend on the place in a shard.
        optimizer = tightfit.AdamW(model.parameters(), 0.05, update="truncate")
        for format in (None, "e8m14", None):
            optimizer.param_groups[0]["state_format"] = format
            weights = train(model, optimizer)
        ends.append([weights, [len(state) for state in optimizer.state.values()]])
    assert_same_bits(*ends)


def a_distributed_checkpoint_continues(mesh, folder):
    for state_format in (None, "e5m6_g32"):
        models = build(mesh), build(mesh)
        first, second = (
            tightfit.AdamW(model.parameters(), 0.05, state_format=state_format, update="stochastic")
            for model in models
        )
        train(models[0], first)
        path = folder / str(state_format)
        dcp.save(get_optimizer_state_dict(models[0], first), checkpoint_id=path)
        dcp.load(loaded := get_optimizer_state_dict(models[1], second), checkpoint_id=path)
        set_optimizer_state_dict(models[1], second, loaded)
        models[1].load_state_dict(models[0].state_dict())
        assert_same_bits(train(models[1], second), train(models[0], first))

    states = [None, None]
    dist.all_gather_object(states, copy.deepcopy(first.state_dict()))
    with pytest.raises(ValueError, match="cannot move to another shard"):
        second.load_state_dict(states[1 - dist.get_rank()])


def replicas_stay_equal_under_different_seeds(mesh):
    torch.manual_seed(dist.get_rank())
    weight = nn.Parameter(distribute_tensor(torch.ones(4000), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.full((4000,), 0.15), mesh, [Partial()])
    tightfit.SGD([weight], 1, weight_format="bf8", update="stochastic").step()
    for replicated in (weight, tightfit.quantize(weight * 0 + 0.7, "bf8", "stochastic")):
        both = DTensor.from_local(replicated.to_local()[None], mesh, [Shard(0)]).full_tensor()
        assert_same_bits(*both.detach())
        assert both.mean().item() == pytest.approx(0.7, abs=0.005)


def plain_replicas_stay_equal_too(mesh):
    """As under DDP."""
    torch.manual_seed(dist.get_rank())
    weight = nn.Parameter(torch.ones(4000))
    weight.grad = torch.full((4000,), 0.1)
    optimizer = tightfit.SGD([weight], 1, weight_format="bf8", update="stochastic")
    for _ in range(3):
        optimizer.step()
    both = DTensor.from_local(weight.detach()[None], mesh, [Shard(0)]).full_tensor()
    assert_same_bits(*both)
    assert both.mean().item() == pytest.approx(0.7, abs=0.005)


def quantize_gives_what_it_gives_for_the_whole(mesh):
    torch.manual_seed(0)
    x = torch.randn(5, 50) * torch.logspace(-3, 3, 50)
    kinds = [distribute_tensor(x, mesh, [each]) for each in (Shard(0), Shard(1), Replicate())]
    for spread in (*kinds, DTensor.from_local(x / 2, mesh, [Partial()])):
        for format in ("e4m3", "mxfp4", "e4m3_scaled"):
            found = tightfit.quantize(spread.requires_grad_(), format)
            assert_same_bits(found.full_tensor().detach(), tightfit.quantize(x, format))
        assert found.placements == spread.placements or spread.placements[0].is_partial()
        assert torch.autograd.grad(found.full_tensor().sum(), spread)[0].full_tensor().eq(1).all()
    with pytest.raises(TypeError, match="cannot take a DTensor"):
        tightfit.pack(kinds[0], "e4m3")


def on_each_rank(folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    shards_step_as_the_whole_does(mesh)
    a_change_of_format_keeps_the_state(mesh)
    a_distributed_checkpoint_continues(mesh, folder)
    replicas_stay_equal_under_different_seeds(mesh)
    plain_replicas_stay_equal_too(mesh)
    quantize_gives_what_it_gives_for_the_whole(mesh)


@pytest.mark.slow
@two_ranks.needs_linux
def test_formats_work_on_sharded_and_replicated_tensors(tmp_path):
    two_ranks.assert_passes(__file__, tmp_path)


if __name__ == "__main__":
    two_ranks.start(on_each_rank)
