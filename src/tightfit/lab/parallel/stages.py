"""`parallel=stages`: each rank runs one stage of the model, by torch.distributed.pipelining."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError, blaming
from tightfit.lab.parallel.choices import InStages
from tightfit.lab.parallel.engine import Engine
from tightfit.lab.parallel.layers import as_layers
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.model import logits_in
from tightfit.lab.parts.precision import Precision
from tightfit.pipeline.module import choose_balance, layers_of
from tightfit.pipeline.stage import Stage, cut_into_stages
from tightfit.replay.trial import leaving_no_trace


class _StageModule(nn.Module):
    """A stage as torch's schedules call it, with plain tensors in and out."""

    def __init__(self, layers: nn.Module, precision: Precision, is_last: bool):
        super().__init__()
        self.layers, self._precision, self._is_last = layers, precision, is_last

    def forward(self, *inputs: Tensor) -> Any:
        inputs = tuple(x.clone() for x in inputs)  # a layer may not change a leaf in place
        with self._precision.autocast():
            output = self.layers(inputs if len(inputs) > 1 else inputs[0])
        if self._is_last:
            return logits_in(output).float()
        return tuple(x.contiguous() for x in _as_tuple(output))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


class _Tied(NamedTuple):
    """A weight that several stages use. The first of them updates it."""

    weight: nn.Parameter
    owner: int
    group: Any


class Stages(Engine):
    settings: InStages
    shares_out_optimizer = True

    def spread(self, sample: Batch) -> None:
        settings, ranks = self.settings, self.ranks
        stages = self._cut(sample[0])
        self._tied = _find_tied(stages, ranks, timedelta(seconds=settings.timeout))
        self._is_last = ranks.index == ranks.count - 1
        self._part = _StageModule(stages[ranks.index].layers, self.precision, self._is_last)
        own = set(map(id, self._part.parameters()))
        for weight in self.model.parameters():
            if id(weight) not in own:
                weight.data = weight.new_empty(0)
        self._part.to(ranks.device)

        self._losses: list[Tensor] = []
        self._splits_the_loss = True
        self._schedule = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}[settings.schedule](
            PipelineStage(self._part, ranks.index, ranks.count, ranks.device),
            settings.chunks,
            loss_fn=self._scaled_loss,
            scale_grads=False,
        )
        # A scaler sets itself up on its first loss, and only the last rank ever gets one.
        self.precision.scaler.scale(torch.zeros((), device=ranks.device))

    def _cut(self, inputs: Tensor) -> list[Stage]:
        settings, ranks = self.settings, self.ranks
        layers, devices = layers_of(as_layers(self.model, inputs[:2])), [ranks.device] * ranks.count
        with blaming("parallel"), self.precision.autocast():
            balance = choose_balance(layers, settings.balance, devices, inputs)
            balance = ranks.from_rank(0, balance)  # timings differ between ranks
            stages = cut_into_stages(layers, balance, devices)
        self.balance = balance
        self.description = f"stages with balance={balance}, chunks={settings.chunks}"

        value, earlier = inputs[:2].clone(), set[int]()
        for index, stage in enumerate(stages):
            weights = {id(weight) for weight in stage.parameters() if weight.requires_grad}
            if weights <= earlier:
                raise UsageError(f"stage {index} has no weight to train; set parallel.balance")
            if stage.leaving or not all(isinstance(x, Tensor) for x in _as_tuple(value)):
                raise UsageError(
                    f"stage {index} would send a skip, or be sent more than a tuple of tensors; "
                    "set parallel.balance, or use parallel=pipeline"
                )
            earlier |= weights
            with leaving_no_trace(self.model), torch.no_grad():
                value = stage.layers(value)
        return stages

    def weights(self) -> list[nn.Parameter]:
        lent = {id(tied.weight) for tied in self._tied if tied.owner != self.ranks.index}
        return [weight for weight in self._part.parameters() if id(weight) not in lent]

    def _scaled_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = self._by_targets(functools.partial(self.objective.mean_loss, logits), targets)
        loss = loss * (len(targets) / self.batch_size)
        self._losses.append(loss.detach())
        return self.precision.scaler.scale(loss)

    def backward(self, batch: Batch) -> Tensor:
        self._lend_tied_weights()
        return super().backward(batch)

    def _backward(self, piece: Batch, share: float, is_last: bool) -> Tensor:
        inputs, targets = piece
        self._losses = [torch.zeros((), device=self.ranks.device)]
        arguments = [inputs] if self.ranks.is_first else []
        self._schedule.step(
            *arguments,
            target=targets if self._is_last else None,
            return_outputs=False,
        )
        # The first step computes one more loss before the others, to learn the shapes.
        return torch.stack(self._losses[-self.settings.chunks :]).sum()

    def finish_gradients(self, optimizer: torch.optim.Optimizer, unscale: bool) -> None:
        for weight, owner, group in self._tied:
            if weight.requires_grad:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                dist.reduce(weight.grad, owner, group=group)
        if self.precision.scaler.is_enabled():
            self._share_overflow()
        super().finish_gradients(optimizer, unscale)

    def _share_overflow(self) -> None:
        """Each rank's scaler sees its own gradients alone, and all must skip the same steps."""
        gradients = [weight.grad for weight in self.weights() if weight.grad is not None]
        overflows = self.ranks.sum(torch.stack([~g.isfinite().all() for g in gradients]).sum())
        gradients[0].masked_fill_(overflows > 0, torch.inf)

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return self.ranks.sum(super()._gradient_norm(gradients).square()).sqrt()

    def _lend_tied_weights(self) -> None:
        for weight, owner, group in self._tied:
            dist.broadcast(weight.detach(), owner, group=group)

    def logits(self, inputs: Tensor) -> Tensor:
        """Runs the stages in turn, because a schedule takes batches of only one shape."""
        self._lend_tied_weights()
        values: Any = (inputs,)
        for index in range(self.ranks.count):
            if index == self.ranks.index:
                output = self._part(*(x.to(self.ranks.device) for x in values))
                values = [x.cpu() for x in _as_tuple(output)]
            values = self.ranks.from_rank(index, values)
        logits: Tensor = values[0]
        return logits

    def state_dict(self) -> dict[str, Tensor]:
        own = set(map(id, itertools.chain(self.weights(), self._part.buffers())))
        named = self.model.state_dict(keep_vars=True)
        held = {name: tensor.detach().cpu() for name, tensor in named.items() if id(tensor) in own}
        parts = self.ranks.gather_on_first(held)
        whole = {name: tensor for part in parts for name, tensor in part.items()}
        return {name: whole[name] for name in named} if self.ranks.is_first else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The other stages' weights are empty here, and stay so.
        own = self.model.state_dict()
        empty = {name: x for name, x in own.items() if isinstance(x, Tensor) and not x.numel()}
        self.model.load_state_dict({**state, **empty})


def _find_tied(stages: list[Stage], ranks: Ranks, timeout: timedelta) -> list[_Tied]:
    """This rank's tied weights. Every rank must call it, to take part in making each group."""
    users: dict[nn.Parameter, list[int]] = {}
    for index, stage in enumerate(stages):
        for weight in stage.parameters():
            users.setdefault(weight, []).append(index)
    shared = {weight: tuple(indices) for weight, indices in users.items() if len(indices) > 1}
    groups = {key: dist.new_group(list(key), timeout) for key in sorted(set(shared.values()))}
    return [_Tied(w, key[0], groups[key]) for w, key in shared.items() if ranks.index in key]
