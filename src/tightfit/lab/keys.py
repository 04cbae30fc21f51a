"""The keys that the files of `conf/` have. Reading them there takes no import of torch."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from tightfit.core.names import suggestion
from tightfit.lab.errors import UsageError

_NOT_KEYS = ("defaults", "hydra", "experiment")


def config_folder() -> Path:
    """A wheel carries `conf` inside the package; a checkout has it at the top."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def known_keys() -> dict[str, list[str]]:
    """Every key, with the options that read it, such as `ckpt=block`, if only some do."""
    keys: dict[str, list[str]] = {}
    for name, value in _values_in(config_folder() / "config.yaml").items():
        if name not in _NOT_KEYS:
            keys[name] = []
            if isinstance(value, dict):
                keys |= {f"{name}.{key}": [] for key in value}
    for folder in sorted(config_folder().glob("*/")):
        if (group := folder.name) in _NOT_KEYS:
            continue
        keys[group] = []
        if group == "model":  # its keys are the arguments of its `_target_`
            continue
        options = {file.stem: _values_in(file) for file in sorted(folder.glob("*.yaml"))}
        for key in dict.fromkeys(key for values in options.values() for key in values):
            having = [f"{group}={name}" for name, values in options.items() if key in values]
            keys[f"{group}.{key}"] = having if len(having) < len(options) else []
    return keys


def _values_in(file: Path) -> dict[str, Any]:
    """With those of the files beside it that its `defaults` name."""
    values = yaml.safe_load(file.read_bytes())
    for base in values.pop("defaults", ()):
        if isinstance(base, str) and base != "_self_":
            values = _values_in(file.with_stem(base)) | values
    return dict(values)


def unknown_key(key: str, siblings: Collection[str] = ()) -> UsageError:
    """`siblings` are the keys that its group has in the config at hand."""
    keys, (group, _, name) = known_keys(), key.partition(".")
    if name and (group == "model" or "_target_" in siblings):
        return UsageError(
            f"this {group} has no key {name!r}{suggestion(name, siblings)}; "
            f"if its _target_ takes it, use +{key}="
        )
    if keys.get(key):
        return UsageError(f"{key} needs {' or '.join(sorted(keys[key]))}")
    if key.startswith(("precision.formats.", "precision.layers.", "precision.switch_to.")):
        return UsageError(f"{key} is not set yet; to add it, use ++{key}=")
    if group == "callbacks" and name:
        return UsageError(f"to add a callback or one of its arguments, use +{key}=")
    return UsageError(f"unknown key {key!r}{suggestion(key, [*keys, 'experiment'])}")
