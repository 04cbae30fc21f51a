"""A step that communicates is planned, though each rank needs another number of runs for that."""

import pytest
import torch
import torch.distributed as dist
import two_ranks
from plans import peak_of, step_of
from torch import nn

import tightfit
from tightfit.budget.search import search


class SharedMean(nn.Module):
    """Subtracts the mean over all ranks, as SyncBatchNorm does."""

    def forward(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return x - mean / dist.get_world_size()


def plan_on_each_rank(_):
    layers = [(nn.Linear(32, 32), SharedMean(), nn.GELU()) for _ in range(6)]
    model, x = nn.Sequential(*sum(layers, ())), torch.randn(256, 32)

    def forward():
        return model(x).square().sum()

    step_of(forward)()
    if dist.get_rank() == 0:  # as if its predictions fell short, so that it has to try again
        frontier = search.frontier
        search.frontier = lambda *given: [
            c._replace(peak=c.peak * 4 // 5) for c in frontier(*given)
        ]
    plan = tightfit.plan(forward, "70%")
    assert peak_of(forward, plan) <= plan.budget_bytes
    assert tightfit.verify(model, forward, plan)


@pytest.mark.slow
@two_ranks.needs_linux
def test_a_rank_that_needs_more_tries_stays_in_step(tmp_path):
    two_ranks.assert_passes(__file__, tmp_path)


if __name__ == "__main__":
    two_ranks.start(plan_on_each_rank)
