"""`parallel=ddp`: every rank runs the whole model on its share of each batch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.engine import Engine, Scores


class DataParallel(Engine):
    def scores(self, batches: Iterable[Batch]) -> Scores:
        for buffer in self.model.buffers():  # the snapshot has rank 0's, so validate with those
            dist.broadcast(buffer, 0)
        return super().scores(batches)

    def _over_the_batch(self, sums: Tensor) -> Tensor:
        return self.ranks.sum(sums)

    def _score(self, inputs: Tensor, targets: Tensor) -> Scores:
        own = self.ranks.share_of(len(targets))
        if own.start < own.stop:
            return super()._score(inputs[own], targets[own])
        # With no sample of its own, a rank must still lend its shards to the others' forward.
        super()._score(inputs[:1], targets[:1])
        return Scores()


class Replicas(DataParallel):
    keeps_gradients = True  # as DDP's buckets

    def spread(self, sample: Batch) -> None:
        # DDP regroups gradients by their order of arrival, which would make the sums of three or
        # more ranks depend on `ckpt`. `find_unused_parameters` turns that off, but warns unless it
        # finds an unused weight. So it gets one.
        self.objective.unused = nn.Parameter(torch.zeros(1, device=self.ranks.device))
        self._loss = self._wrapped = DistributedDataParallel(
            self.objective, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        self.description = f"{self.ranks.count} replicas"
        self._frozen = {name: x for name, x in self.model.named_parameters() if not x.requires_grad}

    def backward(self, batch: Batch) -> Tensor:
        for name, weight in self._frozen.items():
            if weight.requires_grad:  # DDP would not average its gradients
                raise UsageError(
                    f"parallel=ddp cannot train {name}, which the model was built with frozen; "
                    "freeze it in a callback instead"
                )
        return super().backward(batch)

    def _backward(self, piece: Batch, share: float, is_last: bool) -> Tensor:
        with nullcontext() if is_last else self._wrapped.no_sync():
            return super()._backward(piece, share, is_last)
