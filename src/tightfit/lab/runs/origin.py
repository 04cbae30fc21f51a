"""How a run was started, and whether two configs ask for the same run."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Config = dict[str, Any]
"""A resolved config as plain data, which is how a run stores it."""

_NAMING_GROUPS = ("model", "data", "ckpt", "precision")
ROLES = ("weights", "activations", "activation_gradients", "weight_gradients")
EMULATING_KEYS = (
    *("format", "exponent_bits", "mantissa_bits", *ROLES),
    *("accumulator", "layers", "switch_to"),
)
_ROUNDING_KEYS = ("autocast", *EMULATING_KEYS, "state_format")
_BOOKKEEPING = ("resume", "allow", "wandb.", "train.snapshot_")
WITHOUT_EFFECT = (
    "data.root",
    "data.download",
    "ckpt.directory",
    "parallel.timeout",
    "train.log_every",
    "train.diagnose_every",
    "train.metric",
    "train.maximize",
    "data.workers",
    "data.checked_samples",
)
"""Keys that change no weight. A user may have to set them to get a stopped run going again."""
_MAY_BE_ARGUMENTS = ("data.root", "data.download")  # of the user's function, under data=custom


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _new_wandb_id() -> str:
    return os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)


@dataclass(frozen=True)
class RunOrigin:
    choices: dict[str, str | None] = field(default_factory=dict)  # the option of each config group
    overridden: list[str] = field(default_factory=list)  # the groups and keys on the command line
    directory: str = field(default_factory=lambda: str(Path.cwd()))
    wandb_id: str = field(default_factory=_new_wandb_id)
    config_name: str = "config"
    config_folders: list[str] = field(default_factory=list)  # the user's, which may hold modules
    sweep: str = ""  # the folder of the job's sweep, if it has one
    job: str = ""  # its number there, and its values of the keys that the sweep varies

    @classmethod
    def of_job(cls, hydra: Any) -> RunOrigin:
        """From the `hydra` node of a job's config."""
        choices = {k: v for k, v in hydra.runtime.choices.items() if not k.startswith("hydra/")}
        keys = list(dict.fromkeys(map(_key_of, hydra.overrides.task)))
        folders = [x.path for x in hydra.runtime.config_sources if x.provider == "command-line"]
        name = hydra.job.config_name.removesuffix(".yaml")
        return cls(choices, keys, hydra.runtime.cwd, config_name=name, config_folders=folders)

    def in_sweep(self, hydra: Any, varied: Collection[str], config: Config) -> RunOrigin:
        """`varied` are the keys that the command line sweeps. Its config may sweep more."""
        keys = {*varied, *map(_key_of, hydra.sweeper.get("params") or ())}
        values = [word.lstrip("+") for word in hydra.overrides.task if _key_of(word) in keys]
        if "precision=fp32" in values:
            values[values.index("precision=fp32")] = (
                f"precision={self.options(config)['precision']}"
            )
        job = f"{hydra.job.num}: {' '.join(values) or self.name(config)}"
        return replace(self, sweep=str(hydra.sweep.dir).removeprefix("outputs/"), job=job)

    def options(self, config: Config) -> dict[str, str | None]:
        """The `choices`, except that `precision=fp32` is `custom` once a key makes it round."""
        precision = config.get("precision", {})
        rounds = any(precision.get(key) not in (None, "fp32", {}) for key in _ROUNDING_KEYS)
        is_misnamed = rounds and self.choices.get("precision") == "fp32"
        return self.choices | ({"precision": "custom"} if is_misnamed else {})

    def name(self, config: Config) -> str:
        """The chosen options, and the formats that the command has put in place of theirs."""
        options, settings = self.options(config), settings_in(config)
        groups = list(_NAMING_GROUPS)
        if options.get("parallel", "none") != "none":
            groups.append("parallel")
        words = [f"{group}={options[group]}" for group in groups if group in options]
        for key in (f"precision.{name}" for name in _ROUNDING_KEYS):
            if key in self.overridden and settings.get(key) is not None:
                words.append(f"{key}={settings[key]}")
        return " ".join(words) or "run"


def settings_in(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The config by dotted keys, without those that only say how a run is recorded."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat |= settings_in(value, f"{prefix}{name}.")
        elif not f"{prefix}{name}".startswith(_BOOKKEEPING):
            flat[f"{prefix}{name}"] = value
    return flat


def is_same_setting(key: str, before: object, now: object) -> bool:
    """A pretrained model's relative folder becomes absolute when its run is opened elsewhere."""
    if key != "model.name" or before == now:
        return before == now
    short, long = sorted((Path(str(before)), Path(str(now))), key=Path.is_absolute)
    return long.is_absolute() and long.parts[-len(short.parts) :] == short.parts


def fingerprint_of(config: Mapping[str, Any]) -> str:
    """Tells one run's config from another's, so that a sweep can find its jobs again.

    A null counts only among the model's keys. So a later release can add a key that defaults to
    null, and stored runs keep their fingerprints.
    """
    ignored = set(WITHOUT_EFFECT)
    if "data._target_" in settings_in(config):
        ignored -= set(_MAY_BE_ARGUMENTS)
    settings = {
        key: value
        for key, value in settings_in(config).items()
        if key not in ignored and (value is not None or key.startswith("model."))
    }
    text = json.dumps(settings, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def only_scores(config: Config) -> bool:
    """Whether the run trains nothing, and so has no snapshot."""
    return config.get("evaluate") is not None or config["train"].get("max_steps") == 0
