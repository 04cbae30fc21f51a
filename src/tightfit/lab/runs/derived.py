"""The config of an `evaluate=` or `init=` job: the earlier run's, with the command's changes."""

from __future__ import annotations

import dataclasses

from tightfit.lab.config_files import keys_set_in
from tightfit.lab.errors import UsageError
from tightfit.lab.parallel.choices import Distributed
from tightfit.lab.parallel.launch import find_launch
from tightfit.lab.runs.folder import RunFolder
from tightfit.lab.runs.origin import Config, RunOrigin, settings_in
from tightfit.lab.runs.resume import find_files_from, with_keys_of
from tightfit.lab.runs.source import read_source, source_file

_ONLY_FOR_TRAINING = (
    *("optim.", "schedule.", "ckpt.", "callbacks.", "init", "train.epochs", "train.max_steps"),
    *("train.accumulate", "train.validate_every", "train.log_every", "train.diagnose_every"),
)


def derived(command: Config, asked: RunOrigin) -> tuple[Config, RunOrigin]:
    """Any other job keeps its config, and so does an `init=` job that brings its own model."""
    key = "init" if command.get("evaluate") is None else "evaluate"
    is_complete = (
        bool(_recipes_in(asked)) or asked.config_name != "config" or key not in asked.overridden
    )
    if command.get(key) is None or (key == "init" and is_complete):
        return command, asked

    file = source_file(key, str(command[key]))
    stored = read_source(file, with_tensors=False)["config"]
    origin = RunFolder(file.parent).read_origin()
    # The run's own file is in its config already, beneath the keys of its command line.
    if asked.config_name != origin.config_name or key not in asked.overridden:
        keys = [*keys_set_in(asked.config_name, asked.config_folders), *asked.overridden]
        if key not in keys:
            raise UsageError(f"put {key}= on the command line, or in a file in --config-dir")
        asked = dataclasses.replace(asked, overridden=list(dict.fromkeys(keys)))
    for group in _recipes_in(asked):
        if origin.choices.get(group) != asked.choices[group]:
            raise UsageError(f"evaluate= takes the model from the run; leave out {group}=")

    groups = [group for group in asked.overridden if group in asked.choices]
    base = stored | {group: command.get(group) for group in groups if _is_one_group(group)}
    choices = origin.choices | {group: asked.choices[group] for group in groups}
    is_distributed = base["parallel"]["name"] in Distributed.options()
    if "parallel" not in groups and is_distributed and find_launch() is None:
        base["parallel"], choices["parallel"] = {"name": "none"}, "none"
    base["wandb"] = base["wandb"] | {x: command["wandb"][x] for x in ("name", "group", "tags")}
    config = with_keys_of(command, asked, base | {key: command[key]})
    if key == "evaluate":
        _refuse_what_has_no_effect(stored, config)
    find_files_from(origin, config)
    folders = [*asked.config_folders, *origin.config_folders, origin.directory]
    return config, dataclasses.replace(asked, choices=choices, config_folders=folders)


def _recipes_in(asked: RunOrigin) -> list[str]:
    """Such a choice may set any key, so there is no telling which ones are the user's."""
    return [x for x in asked.overridden if x in asked.choices and not _is_one_group(x)]


def _is_one_group(group: str) -> bool:
    return group in ("data", "optim", "schedule", "loss", "ckpt", "precision", "parallel")


def _refuse_what_has_no_effect(stored: Config, config: Config) -> None:
    before = settings_in(stored)
    for key, value in settings_in(config).items():
        if key.startswith(_ONLY_FOR_TRAINING) and value != before.get(key):
            name = key.removesuffix(".name")
            raise UsageError(f"evaluate= does not train, so it has no use for {name}={value}")
