"""`fit` under DDP, in two processes."""

import pytest
import torch
import torch.distributed as dist
import two_ranks
from bits import assert_same_bits
from fits import Network, inside
from torch.nn.parallel import DistributedDataParallel

import tightfit

LENGTHS = [
    (32, 64, 16, 16, 64),
    (32, 16, 16, 64, 48),
]  # the ranks recompute unlike amounts


def train(rank, budget, width=32, **options):
    torch.manual_seed(0)
    replica = DistributedDataParallel(Network(depth=4, width=width))
    optimizer = torch.optim.AdamW(replica.parameters())
    fit = budget and tightfit.fit(replica, budget, **options)
    torch.manual_seed(rank)
    for length in LENGTHS[rank]:
        with replica.no_sync():
            inside(replica, torch.randint(10, (8, length)), []).backward()
        inside(replica, torch.randint(10, (8, length)), []).backward()
        optimizer.step()
        optimizer.zero_grad()
    return replica.state_dict(), fit


def on_each_rank(folder):
    rank = dist.get_rank()
    (expected, *_), (found, fit) = train(rank, None), train(rank, "60%")
    assert_same_bits(found, expected)
    assert fit.total_bytes <= 0.6 * fit.plain_bytes
    del fit
    expected = train(rank, None, width=128)[0]
    found, fit = train(rank, "min", width=128, offload=folder)
    assert_same_bits(found, expected)
    assert fit.written_bytes > 0


@pytest.mark.slow
@two_ranks.needs_linux
def test_ranks_with_unlike_batches_end_with_the_plain_bits(tmp_path):
    two_ranks.assert_passes(__file__, tmp_path)


if __name__ == "__main__":
    two_ranks.start(on_each_rank)
