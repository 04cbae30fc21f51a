"""Applies `resume=`: finds the config that a run had, and refuses changes to it."""

from __future__ import annotations

from pathlib import Path

from omegaconf import OmegaConf

from tightfit.lab.config import read_settings, resolved
from tightfit.lab.errors import UsageError, as_override, say_once
from tightfit.lab.files import user_path
from tightfit.lab.models import pretrained
from tightfit.lab.runs.folder import CONFIG, ORIGIN, SNAPSHOT, RunFolder
from tightfit.lab.runs.origin import WITHOUT_EFFECT, Config, RunOrigin, is_same_setting, settings_in
from tightfit.lab.targets import look_for_modules_in

# Other data is caught by the snapshot's checksum, and another device gets a warning.
_MAY_CHANGE = (*WITHOUT_EFFECT, "device", "parallel.devices", "data.path", "data.encoding")


def reopen(command: Config, asked: RunOrigin) -> tuple[Config, Path, RunOrigin]:
    """The run that `resume` names, with the other keys of the command line applied to it."""
    path = user_path(str(command["resume"])).absolute()
    path = path.parent if path.name == SNAPSHOT and path.is_file() else path
    stored, origin = _stored_in(path)
    for group in filter(asked.choices.__contains__, asked.overridden):
        _check_same(group, origin.choices.get(group), asked.choices[group])
    config = with_keys_of(command, asked, stored)
    read_settings(config)  # so that an unknown key is named as such
    check_same_run(resolved(OmegaConf.create(stored)), config)
    find_files_from(origin, config)
    return config, path, origin


def with_keys_of(command: Config, asked: RunOrigin, stored: Config) -> Config:
    """A stored config, in which the keys on the command line have their values from there."""
    changed = OmegaConf.create(stored)
    for key in asked.overridden:
        if key not in asked.choices and key != "resume":
            value = OmegaConf.select(OmegaConf.create(command), key)
            OmegaConf.update(changed, key, value, force_add=True)
    return resolved(changed)


def check_same_run(before: Config, now: Config) -> None:
    earlier, later = settings_in(before), settings_in(now)
    for key in earlier | later:
        if key not in _MAY_CHANGE:
            # A key that a config lacks is null. But for a model, null is an argument too.
            absent = "(unset)" if key.startswith("model.") else None
            _check_same(key, earlier.get(key, absent), later.get(key, absent))


def repair(folder: RunFolder, origin: RunOrigin) -> None:
    """Writes the config and the origin again if they are lost or damaged, as by a power cut."""
    try:
        read_settings(config := folder.read_config())
    except UsageError as error:
        if (snapshot := folder.read_snapshot()) is None:
            return
        say_once(f"warning: restoring {folder.path / CONFIG} from the snapshot ({error})")
        folder.write_config(config := snapshot["config"])
    if not folder.read(ORIGIN):
        folder.write_origin(origin, config)


def _check_same(key: str, before: object, now: object) -> None:
    if not is_same_setting(key, before, now):
        raise UsageError(
            f"a resumed run goes on as it began, with {key}={before}, not {now}; "
            "start a new run for that"
        )


def _stored_in(path: Path) -> tuple[Config, RunOrigin]:
    folder, hydra = RunFolder(path), path / ".hydra"
    try:
        origin = RunOrigin.of_job(OmegaConf.load(hydra / "hydra.yaml").hydra)
    except Exception:  # Hydra's record is only a fallback, and may be damaged too
        origin = RunOrigin()
    repair(folder, origin)
    if (path / CONFIG).exists():
        return folder.read_config(), folder.read_origin()
    if origin.choices:  # the run ended while it was still loading
        return RunFolder(hydra).read_config(), origin
    if (path / "multirun.yaml").exists():
        raise UsageError(
            f"{path} holds a sweep; resume one of its jobs, or run its command again with "
            f"{as_override('hydra.sweep.dir', path)}"
        )
    why = f"it has no {CONFIG}" if path.is_dir() else "there is no such folder"
    raise UsageError(f"cannot resume {path}: {why}")


def find_files_from(origin: RunOrigin, config: Config) -> None:
    """Looks for the user's data, pretrained model and modules also where the run began."""
    directory, paths = Path(origin.directory), [("data", "path"), ("data", "root")]
    if config["model"].get("_target_") == pretrained.TARGET:
        paths.append(("model", "name"))
    for group, key in paths:
        if (relative := config[group].get(key)) is not None:
            here, there = user_path(str(relative)), directory / str(relative)
            if not here.exists() and there.exists():
                config[group][key] = str(there)
    look_for_modules_in(Path.cwd(), *map(Path, origin.config_folders), directory)
