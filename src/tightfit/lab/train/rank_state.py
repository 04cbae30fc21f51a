"""What one rank carries from step to step beside its weights, as tensors and plain data."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.nested import map_leaves
from tightfit.lab.train.evaluator import Evaluator
from tightfit.lab.train.own_changes import attributes_of, restore_attributes
from tightfit.lab.train.own_restore import StateRestorer, load_in_place
from tightfit.lab.train.own_state import StateStorer
from tightfit.lab.train.trainer import Trainer
from tightfit.precision.own_modules import without_quantizers
from tightfit.precision.sites import HISTORY
from tightfit.replay.generators import GENERATOR_TYPES, default_generator_of, get_state, set_state


def capture(trainer: Trainer) -> dict[str, Any]:
    state = _buffers_of(trainer) | trainer.own_changes.capture()
    state["parts"].pop("loss", None)  # it has a key of its own, which an evaluation reads too
    state |= {
        "random": _random_states(trainer),
        "loss_scale": trainer.precision.scaler.state_dict(),
        "skipped_updates": trainer.precision.skipped_updates,
        "frozen": [name for name, x in trainer.model.named_parameters() if not x.requires_grad],
        "scratch": vars(trainer.scratch),
        "loss": trainer.state_of_loss(),
    }
    if not trainer.batches.is_repeatable:
        state["unstored"].append("data (it gives other samples each time, even when seeded)")
    with trainer.drawing_alike():
        state["shared_random"] = _random_states(trainer)
    if trainer.ranks.is_first or trainer.engine.shares_out_optimizer:
        local = map_leaves(
            trainer.optimizer.state_dict(),
            lambda leaf: trainer.engine.local(leaf).cpu() if isinstance(leaf, Tensor) else leaf,
        )
        state["optimizer"] = StateStorer().stored(local, "optim")
    return state


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """A snapshot of the first release lacks the keys that are read with `get`."""
    restore_model(trainer.model, state, trainer.device)
    if "frozen" in state:  # a callback may have changed which weights are trained
        frozen = set(state["frozen"])
        for name, weight in trainer.model.named_parameters():
            weight.requires_grad_(name not in frozen)
    trainer.precision.scaler.load_state_dict(state["loss_scale"])
    trainer.precision.skipped_updates = state.get("skipped_updates")
    vars(trainer.scratch).update(state.get("scratch", {}))
    trainer.restore_loss(state.get("loss"))
    trainer.own_changes.restore(state, trainer.device)
    groups = {"param_groups": trainer.optimizer.state_dict()["param_groups"]}  # for any function
    stored = StateRestorer().restored(state["optimizer"], groups, "optim", trainer.device)
    _restore_optimizer(trainer, stored)

    with trainer.drawing_alike():
        _set_random_states(trainer, state["shared_random"])
    _set_random_states(trainer, state["random"])


def capture_model(trainer: Trainer) -> dict[str, Any]:
    """What an evaluation needs beside the weights."""
    changes = trainer.own_changes.capture()
    return _buffers_of(trainer) | {key: changes[key] for key in ("attributes", "unstored")}


def _buffers_of(trainer: Trainer) -> dict[str, Any]:
    """The weights' `state_dict` lacks the scale histories, and the other ranks' statistics."""
    return {"buffers": dict(trainer.model.named_buffers())}


@torch.no_grad()
def restore_model(
    model: nn.Module, state: dict[str, Any], device: torch.device, with_histories: bool = True
) -> None:
    """Scale histories and quantisers belong to the precision that the run had."""
    if not with_histories:
        state = {part: without_quantizers(state[part]) for part in ("buffers", "attributes")}
    for key, value in state["buffers"].items():
        if with_histories or HISTORY not in key.split("."):
            _restore_buffer(model, key, value, device)
    restore_attributes(model, state["attributes"], device)


def capture_for_validation(evaluator: Evaluator) -> dict[str, Any]:
    """What a validation may read and change: stochastic rounding draws, and a loss may count."""
    return {"random": _random_states(evaluator), "loss": evaluator.state_of_loss()}


def restore_for_validation(evaluator: Evaluator, state: dict[str, Any]) -> None:
    _set_random_states(evaluator, state["random"])
    evaluator.restore_loss(state.get("loss"))


def _restore_optimizer(trainer: Trainer, stored: dict[str, Any]) -> None:
    optimizer = trainer.optimizer
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    of_weights = {
        index: {name: trainer.engine.from_local(x, weights[index]) for name, x in held.items()}
        for index, held in stored.get("state", {}).items()
        if isinstance(index, int) and isinstance(held, dict)
    }
    load_in_place(
        optimizer, stored | {"state": stored["state"] | of_weights} if of_weights else stored
    )

    # Torch's load casts every tensor to its weight's dtype, which would spoil state in few bits.
    kind = type(optimizer)
    if kind.load_state_dict is Optimizer.load_state_dict and not kind.__module__.startswith(
        "torch."
    ):
        for index, held in of_weights.items():
            loaded = optimizer.state[weight := weights[index]]
            for name, value in held.items():
                loaded[name] = _moved(value, getattr(loaded[name], "device", weight.device))


def _moved(value: Any, device: torch.device) -> Any:
    return map_leaves(value, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)


def _restore_buffer(model: nn.Module, key: str, value: Tensor, device: torch.device) -> None:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    if not isinstance(held := getattr(module, name, None), Tensor):
        setattr(module, name, value.to(device, copy=True))
    elif (held.shape, held.dtype) == (value.shape, value.dtype) and held.is_contiguous():
        held.copy_(value)  # in place, since modules may share it
    else:
        setattr(module, name, value.to(held.device, copy=True))


def _generators(trainer: Evaluator) -> dict[str, Any]:
    generators = {"python": random, "numpy": np.random, "cpu": torch.default_generator}
    for number, device in enumerate(dict.fromkeys(trainer.engine.devices)):
        if device.type != "cpu":
            generators[f"{device.type}:{number}"] = default_generator_of(device)
    attributes = ((key, place.get()) for key, place in attributes_of(trainer.model))
    return generators | {f"model.{k}": x for k, x in attributes if isinstance(x, GENERATOR_TYPES)}


def _random_states(trainer: Evaluator) -> Any:
    states = {name: get_state(generator) for name, generator in _generators(trainer).items()}
    return map_leaves(
        states, lambda leaf: leaf.tolist() if isinstance(leaf, (np.ndarray, np.generic)) else leaf
    )


def _set_random_states(trainer: Evaluator, states: dict[str, Any]) -> None:
    for name, generator in _generators(trainer).items():
        if name in states:  # the run may have moved to another device
            set_state(generator, states[name])
