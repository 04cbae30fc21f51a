"""Reads the fixtures, which `make_fixtures.py` made with the releases themselves."""

import io
import json
import tarfile
from pathlib import Path

import torch
from release.programs import weights_of

ROOT = Path(__file__).parents[2]
ARCHIVE = Path(__file__).with_name("fixtures.tar.xz")

with tarfile.open(ARCHIVE) as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}


def load(name, weights_only=False):
    if name.endswith(".json"):
        return json.loads(FILES[name])
    return torch.load(io.BytesIO(FILES[name]), weights_only=weights_only)


def load_optimizer(folder, name, form, programs):
    """From its pickle, or else from its state, into a new one of that release's `programs`."""
    if form == "pickle":
        return load(f"{folder}/{name}.pt")
    weights, state = load(f"{folder}/{name}.state_dict.pt", weights_only=True)
    optimizer = programs.new_optimizer(name)
    for weight, values in zip(weights_of(optimizer), weights, strict=True):
        weight.detach().copy_(values)
    optimizer.load_state_dict(state)
    return optimizer


def extract(name, folder):
    """Writes the stored folder `name` below `folder`, and returns its path."""
    for file, content in FILES.items():
        if file.startswith(f"{name}/"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
    return folder / name
