"""Gives a model the weights of an earlier run, and has its data encoded as those expect."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tightfit.lab.config import Settings
from tightfit.lab.data.batches import FROM_THE_DATA, Batches, Encoding
from tightfit.lab.errors import UsageError
from tightfit.lab.models import pretrained
from tightfit.lab.models.lora import BaseWeights
from tightfit.lab.runs.folder import Snapshot
from tightfit.lab.targets import building
from tightfit.lab.train.losses import CustomLoss
from tightfit.lab.train.objective import Objective
from tightfit.lab.train.own_restore import StateRestorer
from tightfit.precision.own_modules import without_quantizers

_TEXTS = ("text", "shakespeare", "huggingface")


def encoding_for(settings: Settings, stored: Snapshot | None) -> Encoding:
    encoding = FROM_THE_DATA
    if settings.model.get("_target_") == pretrained.TARGET:
        with building("model"):
            encoding = pretrained.encoding_of(settings.model)
    if stored is None:
        return encoding
    if stored["config"]["data"]["name"] in _TEXTS and (settings.init or settings.evaluate):
        encoding = encoding._replace(characters=stored["labels"])
    if settings.evaluate and (normalization := stored.get("normalization")) is not None:
        encoding = encoding._replace(normalization=tuple(normalization))
    is_same_data = stored["config"]["data"].get("path") == getattr(settings.data, "path", None)
    is_resumed = settings.evaluate is None and stored["config"].get("init") == settings.init
    if is_same_data or is_resumed:
        encoding = encoding._replace(checksum=stored["data_checksum"])
    return encoding


def add_adapters(
    model: nn.Module, settings: Settings, stored: Snapshot | None, is_text: bool
) -> BaseWeights:
    """Applies `lora`, and makes the `stored` weights a whole state of the adapted model."""
    plain = model.state_dict(keep_vars=True)
    settings.lora.add_to(model, is_text)
    base = BaseWeights(model if settings.lora.rank else None)
    if stored is None:
        return base
    base.put_back(stored, model)
    if settings.lora.rank and not (stored["config"].get("lora") or {}).get("rank"):
        adapted = model.state_dict()  # the run had no adapters, so they start anew
        names = {name.replace(".base_layer.", "."): name for name in adapted}
        weights = {names.get(name, name): weight for name, weight in stored["model"].items()}
        stored["model"] = {names[x]: adapted[names[x]] for x in names.keys() - plain} | weights
    return base


def load_weights(model: nn.Module, batches: Batches, stored: Snapshot, is_whole: bool) -> None:
    """Unless `is_whole`, a head for another number of classes keeps its new weights."""
    weights, own = without_quantizers(stored["model"]), model.state_dict()
    if is_whole and None not in (labels := stored["labels"], batches.labels):
        for theirs, ours in zip(labels, batches.labels or (), strict=False):
            if theirs != ours:
                raise UsageError(f"the run's class {theirs!r} is {ours!r} in this data")
    if absent := sorted(weights.keys() ^ own.keys()):
        where = "this model" if absent[0] in weights else "the run's model"
        raise UsageError(f"the run's weights do not fit: {where} has no {absent[0]}")

    shapes = {
        name: (tuple(weights[name].shape), tuple(own[name].shape))
        for name in own
        if getattr(weights[name], "shape", None) != getattr(own[name], "shape", None)
    }
    for name, (before, now) in shapes.items():
        is_head = now[:1] == (batches.classes,) and before[1:] == now[1:] and not batches.is_text
        if is_whole or not is_head:
            raise UsageError(f"the run's weights do not fit: {name} was {before}, and is now {now}")
        weights[name] = own[name]
    if shapes:
        print(f"init: {', '.join(shapes)} start anew, for {batches.classes} classes")
    model.load_state_dict(weights)


@torch.no_grad()
def load_loss(objective: Objective, settings: Settings, stored: Snapshot) -> None:
    """Gives the user's loss the weights that the run's had, if it is of the same kind and size.

    Its buffers may follow from its keys, so they are loaded only if those are unchanged.
    """
    if not isinstance(loss := objective.own_loss, nn.Module):
        return
    given, rank = stored["config"].get("loss"), stored["ranks"][0]
    before, now = given and CustomLoss(**CustomLoss.own_values(given)), settings.loss
    theirs: Any = {}
    if before and isinstance(now, CustomLoss) and before._target_ == now._target_:
        state = (rank if "loss" in rank else rank["validation"])["loss"]  # best.pt has the latter
        theirs = StateRestorer().restored(state.get("state", {}), None, "loss", torch.device("cpu"))

    of_model = {*objective.model.parameters(), *objective.model.buffers()}
    named = [*loss.named_parameters(), *(loss.named_buffers() if before == now else ())]
    anew = []
    for name, tensor in named:
        if tensor in of_model:
            continue
        if isinstance(theirs, dict) and getattr(theirs.get(name), "shape", None) == tensor.shape:
            tensor.copy_(theirs[name])
        elif isinstance(tensor, nn.Parameter):
            anew.append(name)
    if anew:
        print(f"loss: {', '.join(anew)} start anew, since the run's loss has no such weights")
