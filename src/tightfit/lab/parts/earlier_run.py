"""What a job takes from a `stored` snapshot as it builds its parts.

That is the job's own snapshot if it is resumed, or that of the run in `init=` or `evaluate=`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tightfit.lab.config import RunSettings
from tightfit.lab.data.batches import FROM_THE_DATA, Batches, Encoding
from tightfit.lab.data.text import TextFile
from tightfit.lab.errors import UsageError
from tightfit.lab.files import user_path
from tightfit.lab.models import pretrained
from tightfit.lab.models.lora import BaseWeights
from tightfit.lab.parts.losses import CustomLoss
from tightfit.lab.parts.objective import Objective
from tightfit.lab.runs.folder import Snapshot
from tightfit.lab.runs.upgrade import Versions
from tightfit.lab.schema import Choice
from tightfit.lab.state.decoding import Decoder
from tightfit.lab.targets import building
from tightfit.precision.own_modules import without_quantizers

_TEXTS = ("text", "shakespeare", "huggingface")


def versions_for(settings: RunSettings, stored: Snapshot | None, takes_weights: bool) -> Versions:
    """A run goes on as it began, and is evaluated so too, in all that the command leaves alone."""
    versions = Versions()
    if stored is None or (takes_weights and settings.evaluate is None):
        return versions
    is_resumed, config = not takes_weights, stored["config"]
    if is_resumed or config["precision"]["format"] == settings.precision.format:
        versions = versions._replace(recipes=stored["recipes_version"])
    has_same_data = _is_same_choice(settings.data, config["data"])
    if is_resumed or (has_same_data and _is_same_choice(settings.loss, config.get("loss"))):
        versions = versions._replace(rules=stored["rules_version"])
    return versions


def _is_same_choice(now: Choice | None, before: dict[str, Any] | None) -> bool:
    if now is None or before is None:
        return now is None and before is None
    return now.name == before["name"] and now == type(now)(**now.own_values(before))


def encoding_for(settings: RunSettings, stored: Snapshot | None) -> Encoding:
    """How the data must be read for a model that has been trained already."""
    encoding = FROM_THE_DATA
    if settings.model.get("_target_") == pretrained.TARGET:
        with building("model"):
            encoding = pretrained.encoding_of(settings.model)
    if stored is None:
        return encoding
    if stored["config"]["data"]["name"] in _TEXTS and (settings.init or settings.evaluate):
        encoding = encoding._replace(characters=stored["labels"])
    if settings.evaluate and stored["normalization"] is not None:
        encoding = encoding._replace(normalization=tuple(stored["normalization"]))
    before = stored["config"]["data"]
    is_resumed = settings.evaluate is None and stored["config"]["init"] == settings.init
    is_same_path = before.get("path") == getattr(settings.data, "path", None)
    splits = ("train", "validation")
    has_same_splits = all(before.get(key) == getattr(settings.data, key, None) for key in splits)
    if (is_resumed or is_same_path) and has_same_splits:
        encoding = encoding._replace(checksum=stored["data_checksum"], labels=stored["labels"])
    data, goes_on = settings.data, is_resumed or (is_same_path and settings.evaluate)
    if goes_on and isinstance(data, TextFile) and data.path is not None:
        versions = Versions(rules=stored["rules_version"])
        as_read = versions.encoding_of(user_path(data.path), named=data.encoding)
        encoding = encoding._replace(text_encoding=as_read)
    return encoding


def add_adapters(
    model: nn.Module, settings: RunSettings, stored: Snapshot | None, is_text: bool
) -> BaseWeights:
    """Applies `lora`, and makes the `stored` weights a whole state of the adapted model."""
    plain = model.state_dict(keep_vars=True)
    settings.lora.add_to(model, is_text)
    base = BaseWeights(model if settings.lora.rank else None)
    if stored is None:
        return base
    base.put_back(stored, model)
    if settings.lora.rank and not stored["config"]["lora"]["rank"]:
        adapted = model.state_dict()  # the run had no adapters, so they start anew
        names = {name.replace(".base_layer.", "."): name for name in adapted}
        weights = {names.get(name, name): weight for name, weight in stored["model"].items()}
        stored["model"] = {names[x]: adapted[names[x]] for x in names.keys() - plain} | weights
    return base


def load_weights(model: nn.Module, batches: Batches, stored: Snapshot, is_whole: bool) -> None:
    """Unless `is_whole`, a head for another number of classes keeps its new weights."""
    weights, own = without_quantizers(stored["model"]), model.state_dict()
    if is_whole and stored["labels"] and batches.labels:
        for theirs, ours in zip(stored["labels"], batches.labels, strict=False):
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
def load_loss(objective: Objective, settings: RunSettings, stored: Snapshot) -> None:
    """Gives the user's loss the weights that the run's had, if it is of the same kind and size.

    Its buffers may follow from its keys, so they are loaded only if those are unchanged.
    """
    if not isinstance(loss := objective.own_loss, nn.Module):
        return
    given, rank = stored["config"].get("loss"), stored["ranks"][0]
    before = CustomLoss(**CustomLoss.own_values(given)) if given else None
    now = settings.loss
    theirs: Any = {}
    if before and isinstance(now, CustomLoss) and before._target_ == now._target_:
        state = rank["loss"] if "loss" in rank else rank["validation"]["loss"]  # as in a best.pt
        theirs = Decoder(torch.device("cpu")).decode(state.get("state", {}), None, "loss")

    of_model = {*objective.model.parameters(), *objective.model.buffers()}
    named: list[tuple[str, torch.Tensor]] = list(loss.named_parameters())
    if before == now:
        named += loss.named_buffers()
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
