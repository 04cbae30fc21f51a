"""`fit` under FSDP2, in two processes. The meter is torch's profiler."""

import gc

import pytest
import torch
import torch.distributed as dist
import two_ranks
from bits import assert_same_bits
from fits import Network, inside
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules._functions import SyncBatchNorm

import tightfit

LENGTHS = [(96, 128, 16, 128), (128, 16, 80, 48)]  # the ranks recompute unlike amounts


class Summed(nn.Module):
    """Its collective writes to a tensor that the tape could compute again."""

    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return x - mean


class Synchronised(nn.BatchNorm1d):
    """`nn.SyncBatchNorm` refuses a CPU, but this is the Function that it runs."""

    def forward(self, x):
        held = self.weight, self.bias, self.running_mean, self.running_var
        options = self.eps, self.momentum, dist.group.WORLD, dist.get_world_size()
        return SyncBatchNorm.apply(x.flatten(0, 1), *held, *options).view_as(x)


def cpu_kernels_for_sync_batch_norm():
    """For inputs of two dimensions. Torch has these kernels for cards only."""

    def stats(x, eps):
        return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()

    def gather(_, means, inverses, running_mean, running_var, momentum, eps, counts):
        shares = counts[:, None] / counts.sum()
        mean = (shares * means).sum(0)
        variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance, momentum)
        return mean, (variance + eps).rsqrt()

    def normalise(x, weight, bias, mean, inverse, _):
        return (x - mean) * inverse * weight + bias

    def sums(dy, x, mean, inverse, *_):
        moment = (dy * (x - mean)).sum(0)
        return dy.sum(0), moment, moment * inverse, dy.sum(0)

    def gradient(dy, x, mean, inverse, weight, total, moment, counts):
        return (dy - (total + (x - mean) * inverse**2 * moment) / counts.sum()) * inverse * weight

    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm_stats", stats, "CPU")
    library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
    library.impl("batch_norm_elemt", normalise, "CPU")
    library.impl("batch_norm_backward_reduce", sums, "CPU")
    library.impl("batch_norm_backward_elemt", gradient, "CPU")
    return library


def sharded(budget, is_first, **options):
    torch.manual_seed(0)
    model = Network(depth=8)
    model.blocks[3].insert(1, Summed())
    if not options:  # in float32
        model.blocks[5][3] = Synchronised(32)
    if is_first:
        fit = budget and tightfit.fit(model, budget)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    if not is_first:
        fit = budget and tightfit.fit(model, budget)
    return model, torch.optim.AdamW(model.parameters()), fit


def trained(budget, is_first=False, **options):
    """The weights, and this rank's peak."""

    def train():
        model, optimizer, _ = sharded(budget, is_first, **options)
        torch.manual_seed(dist.get_rank())
        for length in LENGTHS[dist.get_rank()]:
            inside(model, torch.randint(10, (8, length)), []).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        weights.extend(weight.detach().to_local() for weight in model.parameters())
        weights.extend(model.buffers())

    weights = []
    gc.collect()
    return weights, tightfit.measure(train).peak_bytes


def on_each_rank(folder):
    _kernels = cpu_kernels_for_sync_batch_norm()
    for is_first, options in [
        (False, {}),
        (True, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
    ]:
        expected, plain = trained(None, **options)
        found, peak = trained(plain // 2, is_first, **options)
        assert_same_bits(found, expected)
        assert peak <= plain // 2

    model, *_ = sharded("20KiB" if dist.get_rank() else "1GiB", is_first=False)
    with pytest.raises(
        tightfit.BudgetError, match=r"on rank 1, a budget of 20\.0 KiB is too small"
    ):
        inside(model, torch.randint(10, (8, 64)), []).backward()
    assert all(weight.grad is None for weight in model.parameters())

    model, optimizer, _ = sharded("8MiB", is_first=False)
    inside(model, torch.randint(10, (2, 8)), []).backward()
    torch.empty(2**22 * dist.get_rank())
    with pytest.raises(tightfit.BudgetError, match="on rank 1"):
        optimizer.step()
    assert not optimizer.state
    with pytest.raises(ValueError, match="CPUOffloadPolicy"):
        tightfit.fit(model, offload=folder)


@pytest.mark.slow
@two_ranks.needs_linux
def test_ranks_with_unlike_batches_keep_their_bits_at_half_the_peak(tmp_path):
    two_ranks.assert_passes(__file__, tmp_path)


@pytest.mark.parametrize(("mark", "name"), [("ds_id", "ZeRO-3"), ("_fsdp_flattened", "FSDP1")])
def test_other_sharding_is_refused_by_name_before_the_first_step(mark, name):
    model = nn.Linear(4, 4)
    tightfit.fit(model, "1MiB")
    setattr(model.weight, mark, 1)  # as each does when a trainer sets it up
    with pytest.raises(ValueError, match=name):
        model(torch.ones(4))


if __name__ == "__main__":
    two_ranks.start(on_each_rank)
