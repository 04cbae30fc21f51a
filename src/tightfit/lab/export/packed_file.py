"""The file of `tightfit-export --packed`. docs/lab.md describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tightfit.formats.packed import Packed
from tightfit.lab.export.rounded import WeightView

NAME, _VERSION = "packed.safetensors", 1


def save_packed(
    weights: Mapping[str, Tensor],
    codes: Mapping[str, Mapping[WeightView, Any]],
    adapters: Mapping[str, Mapping[str, Any]],
    folder: Path,
) -> None:
    """A weight that has `codes` is written as those, and any other as it is.

    LoRA's `adapters` stay apart, since their sum with a rounded weight has no codes.
    """
    tensors: dict[str, Tensor] = {}
    layouts: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    for name, weight in weights.items():
        if (first := first_names.setdefault(id(weight), name)) != name:
            layouts[name] = {"same_as": first}
        elif name not in codes:
            tensors[name] = weight
        else:
            parts = []
            for number, (view, packed) in enumerate(codes[name].items()):
                own = _tensors_of(packed, prefix=f"{name}:{number}")
                tensors |= own
                how = {"format": packed.format, "blocks": [*map(int, vars(packed)["_blocks"])]}
                parts.append(view._asdict() | how | {"tensors": list(own)})
            layouts[name] = {
                "shape": weight.shape,
                "strides": weight.stride(),
                "dtype": str(weight.dtype).removeprefix("torch."),
                "parts": parts,
            }
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    header = json.dumps({"version": _VERSION, "weights": layouts, "adapters": adapters})
    save_file(tensors, folder / NAME, {"tightfit": header})


def _tensors_of(packed: Packed, prefix: str) -> dict[str, Tensor]:
    codes, *scales = vars(packed)["_tensors"]
    named_scales = {f"{prefix}:scales_{level}": x for level, x in enumerate(scales)}
    return {f"{prefix}:codes": codes, **named_scales}


def load_packed(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Unpacks what `tightfit-export --packed` wrote, into a `state_dict` of the plain model.

    Pass it to `load_state_dict` with `assign=True`, which parts tied weights that are rounded
    differently. LoRA's adapters are added to their weights. A format of your own must be
    registered first.

    Args:
        folder: The export's folder.
    """
    with safe_open(Path(folder, NAME), "pt") as file:
        header = json.loads(file.metadata()["tightfit"])
        state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118, not a dict
    if header["version"] > _VERSION:
        raise ValueError(f"{folder} has version {header['version']}; upgrade tightfit to open it")
    for name, layout in header["weights"].items():
        if "same_as" in layout:
            state[name] = state[layout["same_as"]]
            continue
        dtype = getattr(torch, layout["dtype"])
        state[name] = torch.empty_strided(layout["shape"], layout["strides"], dtype=dtype)
        for part in layout["parts"]:
            view = WeightView(torch.Size(part["shape"]), tuple(part["strides"]), part["offset"])
            tensors = tuple(map(state.pop, part["tensors"]))
            shape, blocks = torch.Size(view.shape), part["blocks"]
            packed = Packed(part["format"], shape, dtype, view.strides, blocks, tensors)
            view.of(state[name]).copy_(packed.unpack())
    for layer, adapter in header["adapters"].items():
        _merge(state, layer, adapter)
    return state


def _merge(state: dict[str, Tensor], layer: str, adapter: Mapping[str, Any]) -> None:
    """Gives the layer's tensors their names in the plain model, and adds the adapter."""
    for name in [name for name in state if name.startswith(f"{layer}.base_layer.")]:
        state[name.replace(".base_layer.", ".")] = state.pop(name)
    down, up = state.pop(adapter["down"]), state.pop(adapter["up"])
    change = up.flatten(1) @ down.flatten(1) * adapter["scale"]
    if adapter["transposed"]:
        change = change.T
    weight = state[f"{layer}.weight"]
    state[f"{layer}.weight"] = weight + change.reshape(weight.shape)
