"""Reads the user's own config file, for what Hydra does not tell about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.lab.errors import UsageError
from tightfit.lab.keys import config_folder


def _files_of(
    name: str, folders: Sequence[str], parents: tuple[str, ...] = ()
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The user's file of that name and those that its `defaults` name, each with its content."""
    name = name.removesuffix(".yaml").lstrip("/")
    files = (Path(folder, f"{name}.yaml") for folder in folders)
    if name in ("config", *parents) or (file := next(filter(Path.is_file, files), None)) is None:
        return
    values: Any = None
    with suppress(OmegaConfBaseException):  # Hydra reports it
        values = OmegaConf.to_container(OmegaConf.load(file))
    if isinstance(values, dict):
        for entry in _defaults_in(values):
            if isinstance(entry, str):
                yield from _files_of(entry, folders, (*parents, name))
        yield file, values


def _defaults_in(values: dict[str, Any]) -> list[Any]:
    return defaults if isinstance(defaults := values.get("defaults"), list) else []


def keys_set_in(name: str, folders: Sequence[str]) -> list[str]:
    """The groups and keys that the file sets, as a command line would name them."""
    keys = []
    for _, values in _files_of(name, folders):
        groups = (group for x in _defaults_in(values) if isinstance(x, dict) for group in x)
        keys += [group.split()[-1].lstrip("/") for group in groups] + _dotted(values)
    return [key for key in keys if not key.startswith(("defaults", "hydra"))]


def _dotted(values: dict[str, Any], prefix: str = "") -> list[str]:
    keys = []
    for key, value in values.items():
        if isinstance(value, dict):
            keys += _dotted(value, f"{prefix}{key}.")
        else:
            keys.append(f"{prefix}{key}")
    return keys


def check_config_file(name: str, folders: Sequence[str]) -> None:
    """Names the two slips that would otherwise show only as a missing or mistyped key."""
    groups = [folder.name for folder in config_folder().iterdir() if folder.is_dir()]
    files = list(_files_of(name, folders))
    for file, values in files:
        for group in groups:
            if isinstance(option := values.get(group), str) and not option.startswith("${"):
                raise UsageError(
                    f"{file}: {group} is a group; to choose its option, write "
                    f"`- override /{group}: {option}` in the defaults, after `- config`"
                )
    if files:
        file, values = files[-1]  # the one that the command names
        # A copy of a run's config.yaml is whole without any.
        if "defaults" not in values and not {"seed", "model", "data", "ckpt"} <= values.keys():
            raise UsageError(f"{file} lacks the lab's own keys; add `defaults: [config, _self_]`")


@contextmanager
def naming_the_undecodable(folders: Sequence[str]) -> Iterator[None]:
    """The error has only the bytes that were being read, so this finds the file that holds them."""
    try:
        yield
    except UnicodeDecodeError as error:
        for file in (file for folder in folders for file in Path(folder).rglob("*.yaml")):
            with suppress(OSError):
                if error.object in file.read_bytes():
                    raise UsageError(f"{file} is not UTF-8; save it as that") from error
        raise
