"""What one rank carries from step to step beside its weights."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.nested import map_leaves, tensors_in
from tightfit.formats.shards import is_dtensor
from tightfit.lab.parallel.engine import Gathered
from tightfit.lab.state.attributes import attributes_of, restore_attributes, restore_buffers
from tightfit.lab.state.decoding import Decoder, load_in_place
from tightfit.lab.state.encoding import Encoder
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.trainer import Trainer
from tightfit.precision.own_modules import without_quantizers
from tightfit.precision.sites import HISTORY
from tightfit.replay.generators import (
    GENERATOR_TYPES,
    default_generator_of,
    get_state,
    set_state,
)

RankState = dict[str, Any]


def capture(trainer: Trainer) -> tuple[RankState, Gathered]:
    """Under FSDP, the second holds the tensors of the optimiser that the ranks share out."""
    state = trainer.changes.capture()
    state |= {
        # The weights' `state_dict` lacks the scale histories, and the other ranks' statistics.
        "buffers": dict(trainer.model.named_buffers()),
        "frozen": [name for name, x in trainer.model.named_parameters() if not x.requires_grad],
        "random": _random_states(trainer),
        "loss": trainer.state_of_loss(),
        "loss_scale": trainer.precision.scaler.state_dict(),
        "skipped_updates": trainer.precision.skipped_updates(),
        "scratch": vars(trainer.scratch),
    }
    state["parts"].pop("loss", None)  # it has a key of its own, which an evaluation reads too
    if not trainer.batches.is_repeatable:
        state["unstored"].append("data (it gives other samples each time, even when seeded)")
    with trainer.drawing_alike():
        state["shared_random"] = _random_states(trainer)
    gathered: Gathered = {}
    if trainer.ranks.is_first or trainer.engine.shares_out_optimizer:
        state["optimizer"], gathered = _optimizer_state(trainer)
    return state, gathered


def restore(trainer: Trainer, state: RankState, gathered: Gathered) -> None:
    restore_model(trainer.model, state, trainer.device)
    if state["frozen"] is not None:  # a callback may have changed which weights are trained
        frozen = set(state["frozen"])
        for name, weight in trainer.model.named_parameters():
            weight.requires_grad_(name not in frozen)
    trainer.precision.scaler.load_state_dict(state["loss_scale"])
    trainer.precision.restore_skipped_updates(state["skipped_updates"])
    vars(trainer.scratch).update(state["scratch"])
    trainer.restore_loss(state["loss"])
    trainer.changes.restore(state, trainer.device)
    _restore_optimizer(trainer, state["optimizer"], gathered)
    with trainer.drawing_alike():
        _set_random_states(trainer, state["shared_random"])
    _set_random_states(trainer, state["random"])


def capture_model(trainer: Trainer) -> RankState:
    """What an evaluation needs beside the weights."""
    changes = trainer.changes.capture()
    return {
        "buffers": dict(trainer.model.named_buffers()),
        "attributes": changes["attributes"],
        "unstored": changes["unstored"],
    }


@torch.no_grad()
def restore_model(
    model: nn.Module, state: RankState, device: torch.device, with_precision: bool = True
) -> None:
    """Scale histories and quantisers belong to the run's precision, and go only with that."""
    buffers, attributes = state["buffers"], state["attributes"]
    if not with_precision:
        attributes = without_quantizers(attributes)
        buffers = without_quantizers(buffers)
        buffers = {key: x for key, x in buffers.items() if HISTORY not in key.split(".")}
    restore_buffers(model, buffers, device)
    restore_attributes(model, attributes, device)


def capture_for_forward(evaluator: Evaluator) -> RankState:
    """What any forward may read and change: stochastic rounding draws, and a loss may count."""
    return {"random": _random_states(evaluator), "loss": evaluator.state_of_loss()}


def restore_for_forward(evaluator: Evaluator, state: RankState) -> None:
    _set_random_states(evaluator, state["random"])
    evaluator.restore_loss(state["loss"])


def _optimizer_state(trainer: Trainer) -> tuple[Any, Gathered]:
    """Its `state_dict`, with a name in place of each sharded tensor; and those tensors, whole."""
    state = trainer.optimizer.state_dict()
    found = {id(x): x for x in tensors_in(state) if is_dtensor(x) and x.dim()}
    sharded = {str(number): x for number, x in enumerate(found.values())}

    def on_cpu(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in found:
            return trainer.engine.local(leaf).cpu()
        return leaf

    encoded = Encoder(shared=sharded).encode(map_leaves(state, on_cpu), "optim")
    return encoded, trainer.engine.gather_state(sharded)


def _restore_optimizer(trainer: Trainer, stored: Any, gathered: Gathered) -> None:
    optimizer = trainer.optimizer
    live = {"param_groups": optimizer.state_dict()["param_groups"]}  # which may hold functions
    sharded = trainer.engine.shard_state(gathered)
    state = Decoder(trainer.device, shared=sharded).decode(stored, live, "optim")

    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    by_weight = {}
    for index, entries in state.get("state", {}).items():
        if isinstance(index, int) and isinstance(entries, dict):  # the user's may hold more
            by_weight[weights[index]] = dict(entries)
    load_in_place(optimizer, state)

    # Torch's load casts every tensor to its weight's dtype, which would spoil state in few bits.
    is_torchs = type(optimizer).__module__.startswith("torch.")
    if type(optimizer).load_state_dict is Optimizer.load_state_dict and not is_torchs:
        for weight, entries in by_weight.items():
            loaded = optimizer.state[weight]
            for name, value in entries.items():
                loaded[name] = _moved(value, getattr(loaded[name], "device", weight.device))


def _moved(value: Any, device: torch.device) -> Any:
    return map_leaves(value, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)


def _generators(evaluator: Evaluator) -> dict[str, Any]:
    """The global ones, and the model's own."""
    generators = {"python": random, "numpy": np.random, "cpu": torch.default_generator}
    for number, device in enumerate(dict.fromkeys(evaluator.engine.devices)):
        if device.type != "cpu":
            generators[f"{device.type}:{number}"] = default_generator_of(device)
    for key, attribute in attributes_of(evaluator.model):
        if isinstance(attribute.get(), GENERATOR_TYPES):
            generators[f"model.{key}"] = attribute.get()
    return generators


def _random_states(evaluator: Evaluator) -> Any:
    states = {name: get_state(generator) for name, generator in _generators(evaluator).items()}
    return Encoder().encode(states, "random")


def _set_random_states(evaluator: Evaluator, stored: Any) -> None:
    states = Decoder(evaluator.device).decode(stored, None, "random")
    for name, generator in _generators(evaluator).items():
        if name in states:  # the run may have moved to another device
            set_state(generator, states[name])
