"""Applies `lora.rank`: peft's adapters are trained, and the model's own weights are frozen."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from tightfit.lab.errors import UsageError, blaming, optional_module
from tightfit.lab.schema import Bounds, Positive
from tightfit.precision.overrides import is_product_layer

ADAPTERS = "*.lora_*"  # a glob on the names of their modules


@dataclass
class LoraSettings:
    rank: Annotated[int | None, Bounds(most=65_536)] = None
    alpha: Positive[float | None] = None
    dropout: Annotated[float | None, Bounds(with_zero=True, below=1)] = None
    layers: Any = None
    also_train: Any = None
    rounded: bool | None = None

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value is not None and self.rank is None:
                raise UsageError(f"lora.{key} needs lora.rank")

    def add_to(self, model: nn.Module, is_text: bool) -> None:
        """In place, so the model keeps its class. Each adapted layer becomes a `base_layer`."""
        if self.rank is None:
            return
        peft = optional_module("peft", "lora.rank")
        linears = [name for name, module in model.named_modules() if _is_linear(module)]
        # The head is the last. A classifier's is usually new, so adapting it would not do.
        if self.also_train is None:
            whole = [] if is_text else linears[-1:]
        else:
            whole = _matching(model, "also_train", self.also_train)
        if self.layers is None:
            layers = [name for name in linears[:-1] if name not in whole]
        else:
            layers = _matching(model, "layers", self.layers)
        if not layers:
            raise UsageError("lora: the model has no Linear beside its head; set lora.layers")
        trained = [weight for name in whole for weight in model.get_submodule(name).parameters()]
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout or 0.0,
            target_modules="|".join(map(re.escape, layers)),
            fan_in_fan_out=type(model.get_submodule(layers[0])).__name__ == "Conv1D",
        )
        with blaming("lora.layers"):
            peft.inject_adapter_in_model(config, model)
        for weight in trained:
            weight.requires_grad_()


def describe_adapters(model: nn.Module) -> dict[str, dict[str, Any]]:
    """By each adapted layer's name, how its adapter is added to its weight."""
    found = {}
    for name, layer in _adapted_layers(model).items():
        (scale,) = layer.scaling.values()
        weights = [key for key, _ in layer.named_parameters(prefix=name)]
        (down,) = (key for key in weights if re.search(r"\.lora_(embedding_)?A\.", key))
        (up,) = (key for key in weights if re.search(r"\.lora_(embedding_)?B\.", key))
        is_embedding = isinstance(layer.get_base_layer(), nn.Embedding)
        is_transposed = is_embedding or getattr(layer, "fan_in_fan_out", False)
        found[name] = {"down": down, "up": up, "scale": scale, "transposed": is_transposed}
    return found


def merge_adapters(model: nn.Module) -> None:
    """Adds each adapter to its layer's weight, and leaves the model with its own layers."""
    for name, layer in _adapted_layers(model).items():
        layer.merge(safe_merge=True)  # which refuses a sum that is not finite
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    adapted = optional_module("peft", "lora.rank").tuners.lora.LoraLayer
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, adapted)}


def _is_linear(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return is_product_layer(module) and isinstance(weight, Tensor) and weight.dim() == 2


def _matching(model: nn.Module, key: str, given: Any) -> list[str]:
    """The modules whose names end in one of the `given` words."""
    words = given if isinstance(given, list) else [given]
    found = []
    for word in map(str, words):
        matches = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{word}")]
        if not matches:
            layers = (name for name, module in model.named_modules() if is_product_layer(module))
            ends = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise UsageError(f"lora.{key}: the model has no {word!r}; it has {', '.join(ends)}")
        found += matches
    return found


class BaseWeights:
    """The frozen weights beneath adapters. The config builds them, so snapshots leave them out."""

    def __init__(self, model: nn.Module | None = None):
        self._checksums = {}
        if model is not None:
            weights = model.named_parameters(remove_duplicate=False)
            self._checksums = {name: _checksum(x) for name, x in weights if not x.requires_grad}

    def left_out_of(self, weights: Mapping[str, Any]) -> dict[str, int]:
        """The checksums of those that are still as they were built. A callback may train some."""
        return {name: x for name, x in self._checksums.items() if _checksum(weights[name]) == x}

    def put_back(self, stored: dict[str, Any], model: nn.Module) -> None:
        """Completes a snapshot's weights with those of the newly built `model`."""
        left_out, built = stored["base_weights"], model.state_dict()
        for name, checksum in left_out.items():
            if name not in self._checksums:
                raise UsageError(
                    f"the run's weights do not fit: this model has no frozen {name}; "
                    "give it the run's lora keys"
                )
            if self._checksums[name] != checksum:
                raise UsageError(
                    f"the snapshot holds only the adapters, and the model beneath them has "
                    f"changed: {name} is not the run's; put the run's model back"
                )
        stored["model"] = stored["model"] | {name: built[name] for name in left_out}


def _checksum(weight: Tensor) -> int:
    as_bytes = weight.detach().cpu().reshape(-1).view(torch.uint8)
    return zlib.crc32(as_bytes.numpy().data)
