"""The file of `tightfit-export --packed`. docs/trained.md describes it."""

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
from tightfit.lab.export.rounded import Region

NAME, _VERSION = "packed.safetensors", 1


def save_packed(
    weights: Mapping[str, Tensor], codes: Mapping[str, Mapping[Region, Any]], folder: Path
) -> None:
    """A weight that has `codes` is written as those, and any other as it is."""
    tensors, layouts, first_names = {}, dict[str, Any](), dict[int, str]()
    for name, weight in weights.items():
        if (first := first_names.setdefault(id(weight), name)) != name:
            layouts[name] = {"same_as": first}
        elif name not in codes:
            tensors[name] = weight
        else:
            parts = []
            for number, (region, packed) in enumerate(codes[name].items()):
                stored, *scales = vars(packed)["_tensors"]
                own = {"codes": stored} | {f"scales_{at}": x for at, x in enumerate(scales)}
                own = {f"{name}:{number}:{key}": tensor for key, tensor in own.items()}
                tensors |= own
                how = {"format": packed.format, "blocks": [*map(int, vars(packed)["_blocks"])]}
                parts.append(region._asdict() | how | {"tensors": [*own]})
            dtype = str(weight.dtype).removeprefix("torch.")
            layouts[name] = {"shape": weight.shape, "strides": weight.stride(), "dtype": dtype}
            layouts[name]["parts"] = parts
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    header = json.dumps({"version": _VERSION, "weights": layouts})
    save_file(tensors, folder / NAME, {"tightfit": header})


def load_packed(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Unpacks what `tightfit-export --packed` wrote, into a `state_dict` of the run's model.

    Pass it to `load_state_dict` with `assign=True`, which parts tied weights that are rounded
    differently. A format of your own must be registered first.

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
            region = Region(torch.Size(part["shape"]), tuple(part["strides"]), part["offset"])
            tensors = tuple(map(state.pop, part["tensors"]))
            shape, blocks = torch.Size(region.shape), part["blocks"]
            packed = Packed(part["format"], shape, dtype, region.strides, blocks, tensors)
            region.of(state[name]).copy_(packed.unpack())
    return state
