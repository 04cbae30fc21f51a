"""Builds `model=` for the data at hand, and checks that the two fit."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tightfit.lab.data.batches import Batch
from tightfit.lab.errors import UsageError
from tightfit.lab.targets import building, find_target, offering, parameters_of, with_its_place

# A model that requires one of these arguments reads that kind of data.
_MISMATCHES = dict.fromkeys(
    ("input_shape", "classes", "num_classes", "in_channels", "in_chans"),
    "it reads images, but the data is text; use a model such as gpt",
) | dict.fromkeys(
    ("context", "vocabulary", "vocab_size"),
    "it reads text, but the data is images; use data=text or data=shakespeare",
)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build_model(config: dict[str, Any], of_data: dict[str, Any], seed: int) -> nn.Module:
    """The model gets those arguments `of_data` that it names, unless `config` sets them."""
    seed_everything(seed)
    make = offering(find_target("model", config), of_data)
    with building("model"):
        for name, parameter in sorted(parameters_of(make).items()):
            if name in _MISMATCHES and parameter.default is inspect.Parameter.empty:
                raise ValueError(_MISMATCHES[name])
        seed_everything(seed)  # again, because importing the model's module may have drawn numbers
        model = make()
    if not isinstance(model, nn.Module):
        raise UsageError("model: its _target_ must make an nn.Module")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UsageError("model: it has no parameters to train")
    return model


def logits_in(output: Any) -> Tensor:
    """A model may return its logits alone, under the name `logits`, or first in a tuple."""
    if isinstance(output, dict):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    if isinstance(output, (tuple, list)) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"it returns a {type(output).__name__} with no logits")
    return output


def check_model(model: nn.Module, batch: Batch, classes: int | None, needs_logits: bool) -> None:
    """The user's own loss may take other outputs than a row of logits for each target."""
    inputs, targets = batch
    try:
        logits = logits_in(model(inputs))
    except Exception as error:
        raise UsageError(
            f"model: on a batch of shape {tuple(inputs.shape)}: {with_its_place(error)}"
        ) from error
    if classes is None:
        return
    has_a_row_for_each_target = logits.shape[:-1] == targets.shape
    fits = logits.shape[-1] >= classes if has_a_row_for_each_target else not needs_logits
    if not fits:
        raise UsageError(
            f"model: its logits have shape {tuple(logits.shape)}, "
            f"but the data needs {(*targets.shape, classes)}"
        )


def check_loss(loss_of_a_batch: Callable[[], object]) -> None:
    with building("loss"):
        loss = loss_of_a_batch()
    if not (isinstance(loss, Tensor) and loss.dim() == 0):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(
            f"loss: it must return the batch's mean as a tensor of no shape, not {found}"
        )
    if not loss.requires_grad:
        raise UsageError("loss: it has no gradient")


def outline_of(model: nn.Module) -> dict[str, str]:
    """Each module's class and each weight's type and shape. A resumed run compares these."""
    outline = {name or "the model": type(part).__name__ for name, part in model.named_modules()}
    for name, value in model.state_dict().items():
        is_tensor = isinstance(value, Tensor)
        outline[name] = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else "a state"
    return outline
