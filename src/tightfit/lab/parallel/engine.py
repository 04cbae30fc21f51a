"""Runs a step on one device. The other engines override the parts that they spread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.data.batches import IGNORED, Batch
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.losses import are_classes
from tightfit.lab.parts.objective import Objective

Gathered = dict[str, dict[str, Any]]
"""By name: a `whole` tensor, and the dimension that it is `split_along`, or None for replicas."""


def pieces_of(batch: Batch, count: int) -> list[Batch]:
    """The largest pieces come first. Views would share a version counter, so it copies."""
    if count == 1:
        return [batch]
    inputs, targets = (tensor.tensor_split(count) for tensor in batch)
    return [(x.clone(), y) for x, y in zip(inputs, targets, strict=True)]


class Scores(NamedTuple):
    """Sums over the validation set."""

    own_loss: float = 0  # of the user's own loss, which is a mean
    own_loss_denominator: float = 0  # what it divides by
    cross_entropy: float = 0  # this and the next two are of targets that are classes
    correct: float = 0
    class_targets: float = 0  # how many there are, without the ignored ones


class Engine:
    shares_out_optimizer: ClassVar[bool] = False
    """Whether each rank's optimiser holds a different part of the state."""
    keeps_gradients: ClassVar[bool] = False
    """Whether their memory stays after `zero_grad`."""

    def __init__(
        self, settings: Any, objective: Objective, ranks: Ranks, batch_size: int, accumulate: int
    ):
        """`settings` is the option of `parallel=` that names this engine."""
        self.settings, self.objective, self.ranks = settings, objective, ranks
        self.model, self.precision = objective.model, objective.precision
        self.batch_size, self._accumulate = batch_size, accumulate
        self.devices = [ranks.device]
        self.description: str | None = None
        self.balance: list[int] | None = None  # the layers in each stage, if there are stages
        self._loss: Callable[[Tensor, Tensor], Tensor] = objective
        self._splits_the_loss = accumulate > 1 or ranks.count > 1
        self._targets: Tensor | None = None  # of the batch, if its pieces are weighted by them
        self._counted: Tensor | None = None  # the loss's denominator for the whole batch

    def spread(self, sample: Batch) -> None:
        """Puts the model's parts where they run. `sample` is what one forward gets."""

    def weights(self) -> list[nn.Parameter]:
        """The weights that this rank updates."""
        return list(self.model.parameters())

    def backward(self, batch: Batch) -> Tensor:
        """Adds the gradient of the whole batch's mean loss, and returns that loss."""
        pieces, targets = pieces_of(batch, self._accumulate), batch[1]
        may_ignore = not targets.is_floating_point()
        is_weighted = may_ignore and self._splits_the_loss
        self._targets = targets if is_weighted else None
        self._counted = None
        # Pieces may differ in size, so each is weighted by its share of the samples.
        losses = []
        for piece in pieces:
            share = len(piece[1]) / self.batch_size
            losses.append(self._backward(piece, share, is_last=piece is pieces[-1]))
        loss = self.ranks.sum(torch.stack(losses).sum())
        if may_ignore and not is_weighted:  # torch's mean over no target is NaN, with no gradient
            return loss.where(self.objective.denominator.of(targets).to(loss.device) > 0, 0)
        return loss

    def _over_the_batch(self, sums: Tensor) -> Tensor:
        """Turns sums over this rank's share of a batch into those over the whole batch."""
        return sums

    def _by_targets(self, mean_loss: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
        """A piece's loss, times its share of the denominator over its share of the samples.

        That factor is exactly 1 if all targets count alike. Nothing here waits for the device.
        """
        if self._targets is None:
            return mean_loss(targets)
        denominator = self.objective.denominator
        loss = mean_loss(denominator.with_one_that_counts(targets))
        if self._counted is None:  # only now, since the call has shown what the loss divides by
            counted = self._over_the_batch(denominator.of(self._targets))
            self._counted = counted.where(counted > 0, 1)
        factor = (denominator.of(targets) * self.batch_size) / (self._counted * len(targets))
        return loss * factor.to(loss.device)

    def _backward(self, piece: Batch, share: float, is_last: bool) -> Tensor:
        """Returns the piece's part of the batch's loss."""
        loss = self._by_targets(functools.partial(self._loss, piece[0]), piece[1])
        weight = share * self.ranks.count  # the ranks' gradients are averaged
        self.precision.scaler.scale(loss if weight == 1 else loss * weight).backward()
        return loss.detach() * share

    def finish_gradients(self, optimizer: torch.optim.Optimizer, unscale: bool) -> None:
        """Call it between `backward` and `update`. Whoever reads the gradients needs `unscale`."""
        if unscale:
            self.precision.scaler.unscale_(optimizer)

    def update(self, optimizer: torch.optim.Optimizer, clip: float | None) -> None:
        if clip is not None:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            nn.utils.clip_grads_with_norm_(weights, clip, self.gradient_norm(optimizer))
        self.precision.update(optimizer)

    def gradient_norm(self, optimizer: torch.optim.Optimizer) -> Tensor:
        """Over all ranks."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return self._gradient_norm([x.coalesce().values() if x.is_sparse else x for x in gradients])

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def logits(self, inputs: Tensor) -> Tensor:
        """For evaluation."""
        return self.objective.logits(inputs)

    def scores(self, batches: Iterable[Batch]) -> Scores:
        sums = torch.zeros(len(Scores._fields), dtype=torch.float64)
        for inputs, targets in batches:
            sums += torch.tensor(self._score(inputs, targets), dtype=torch.float64)
        return Scores(*self._over_the_batch(sums).tolist())

    def _score(self, inputs: Tensor, targets: Tensor) -> Scores:
        logits, scores = self.logits(inputs), Scores()
        count: float = targets.numel()
        if are_classes(logits, targets):
            rows, classes = logits.flatten(0, -2), targets.flatten().to(logits.device)
            count = int((classes != IGNORED).sum())
            scores = Scores(
                cross_entropy=F.cross_entropy(rows, classes, reduction="sum").item(),
                correct=(rows.argmax(1) == classes).sum().item(),
                class_targets=count,
            )
        if self.objective.own_loss is not None and count:
            # A copy, because a tensor that the loss keeps is later restored in place.
            loss = self.objective.mean_loss(logits, targets.clone()).item()
            if not targets.is_floating_point():
                count = self.objective.denominator.of(targets).item()
            if count:
                scores = scores._replace(own_loss=loss * count, own_loss_denominator=count)
        return scores

    def state_dict(self) -> dict[str, Tensor]:
        """The state of the whole plain model. Only the first rank needs to get it."""
        return self.model.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank gets the state of the whole plain model, and loads its own part."""
        self.model.load_state_dict(state)

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a tensor that this rank holds."""
        return tensor

    def gather_state(self, tensors: Mapping[str, Tensor]) -> Gathered:
        """Makes the optimiser's sharded tensors whole. Only the first rank gets them."""
        return {}

    def shard_state(self, gathered: Gathered) -> dict[str, Tensor]:
        """Undoes `gather_state`. Every rank passes all that was gathered."""
        return {}
