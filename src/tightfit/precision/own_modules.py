"""The instances of formats that are modules: one for each tensor that is rounded to one.

Each is a submodule of its layer, so its parameters and buffers are the model's. All are made
before training. One that was made in a later forward would be unknown to the optimiser and to DDP.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from tightfit.core.torch_private.modules import module_tables
from tightfit.formats.computed import Rounding
from tightfit.formats.format import ComputedFormat
from tightfit.formats.names import parse_format
from tightfit.formats.rounder import Quantizer
from tightfit.wrapping import wrapper_of

QUANTIZERS = "tightfit_quantizers"
Value = TypeVar("Value")


class QuantizerPlace(NamedTuple):
    layer: nn.Module
    format: str
    tensor: str  # such as "input", "output gradient" or "weight_hh_l0 input"
    has_gradient: bool

    @property
    def key(self) -> str:
        """Its name among the layer's quantisers."""
        words = self.tensor.replace(",", "").replace("'", "").split()
        return "_".join([self.format, *words])


class _Search(threading.local):
    places: dict[QuantizerPlace, None] | None = None


_search = _Search()


def is_module(quantizer: Quantizer | None) -> bool:
    return getattr(quantizer and parse_format(quantizer.format), "module", None) is not None


@contextmanager
def finding_places() -> Iterator[dict[QuantizerPlace, None]]:
    """Within it, each place that is reached is noted, and rounds nothing."""
    try:
        _search.places = {}
        yield _search.places
    finally:
        _search.places = None


def instance_at(place: QuantizerPlace) -> Rounding:
    if _search.places is not None:
        _search.places[place] = None
        return Tensor.clone
    held = _held_by(place.layer)
    if place.key not in held:
        raise ValueError(
            f"emulate made no {place.format!r} for the {place.tensor} of {_name(place.layer)}, "
            "since it did not foresee that rounding. Give it example=lambda: model(batch), with a "
            "batch that reaches this layer, or leave the layer out with overrides="
        )
    return held[place.key]


def _held_by(layer: nn.Module) -> Mapping[str, nn.Module]:
    holder = module_tables(layer)[2].get(QUANTIZERS)
    return {} if holder is None else module_tables(holder)[2]


def _name(layer: nn.Module) -> str:
    return getattr(wrapper_of(layer, "emulate"), "name", "") or type(layer).__name__


Instances = dict[tuple[nn.Module, str], nn.Module]
"""By layer and key."""


def instances_for(places: Mapping[QuantizerPlace, None], earlier: Instances) -> Instances:
    """An `earlier` one stays, with what it has learned."""
    keyed = {(place.layer, place.key): place for place in places}
    return {key: earlier[key] if key in earlier else _made(place) for key, place in keyed.items()}


def _made(place: QuantizerPlace) -> nn.Module:
    format = parse_format(place.format)
    assert isinstance(format, ComputedFormat)
    assert format.module is not None
    instance, layer = format.module(), place.layer
    if not isinstance(instance, nn.Module):
        found = type(instance).__name__
        raise TypeError(f"module= of the format {place.format!r} must make a Module, not {found}")
    if not place.has_gradient and any(weight.requires_grad for weight in instance.parameters()):
        raise ValueError(
            f"the format {place.format!r} has parameters to train, but no gradient reaches the "
            f"rounding of the {place.tensor} of {_name(layer)}; use it for weights and activations"
        )
    if isinstance(layer, nn.Sequential | nn.ModuleList):
        raise ValueError(
            f"{_name(layer)} would take a {place.format!r} for one of its own items; move its "
            "weights into a module of their own"
        )
    if tensors := [*layer.parameters(), *layer.buffers()]:
        instance.to(tensors[0].device)
    return instance.train(layer.training)


def put_in(instances: Instances) -> None:
    for (layer, key), instance in instances.items():
        if not hasattr(layer, QUANTIZERS):
            layer.add_module(QUANTIZERS, nn.ModuleDict().train(layer.training))
        layer.get_submodule(QUANTIZERS).add_module(key, instance)


def take_out(model: nn.Module, recurse: bool = True) -> Instances:
    instances: Instances = {}
    for layer in model.modules() if recurse else [model]:
        instances |= {(layer, key): instance for key, instance in _held_by(layer).items()}
        module_tables(layer)[2].pop(QUANTIZERS, None)
    return instances


def is_of_a_quantizer(name: str) -> bool:
    """`name` is a path within the model, as in its `state_dict`."""
    return QUANTIZERS in name.split(".")


def without_quantizers(state: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in state.items() if not is_of_a_quantizer(name)}
