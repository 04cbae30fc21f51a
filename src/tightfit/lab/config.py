"""Turns Hydra's config into typed, checked settings.

Each group's class stands beside the code that it builds. The defaults that users get are in
`conf/`. A new key also needs a default in its class, because older stored configs lack it.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import pickle
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

from hydra import compose, initialize_config_dir
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from tightfit.lab import ckpt, data
from tightfit.lab.allowed import names_in
from tightfit.lab.ckpt.auto import Total
from tightfit.lab.ckpt.strategy import Strategy
from tightfit.lab.data.batches import Data
from tightfit.lab.errors import UsageError, first_line
from tightfit.lab.keys import config_folder, unknown_key
from tightfit.lab.metrics import VALIDATION_LOSS, Goal, check_is_the_labs
from tightfit.lab.models.lora import LoraSettings
from tightfit.lab.own_code import Definition, definitions_behind
from tightfit.lab.own_formats import functions_in, register_formats
from tightfit.lab.parallel.choices import InStages, Parallel, Sharded
from tightfit.lab.parts.losses import Loss
from tightfit.lab.parts.optimizers import Optim
from tightfit.lab.parts.recipes import PrecisionSettings
from tightfit.lab.parts.schedules import ScheduleSettings
from tightfit.lab.runs.origin import Config, RunOrigin, settings_in
from tightfit.lab.runs.tracking import WandbSettings
from tightfit.lab.schema import Bounds, Choice, NotNegative, OneOf, Positive, check_limits, keys_of
from tightfit.lab.targets import look_for_modules_in, targets_in

# A class becomes an option when it is defined, so a new module here needs no registering.
for _package in ckpt, data:
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)

_MOST_EPOCHS = 10**9


@dataclass
class TrainSettings:
    epochs: Positive[int]
    max_steps: NotNegative[int | None]
    batch_size: Positive[int]
    accumulate: Positive[int]
    log_every: Positive[int]
    snapshot_every: Positive[int | None] = None
    snapshot_minutes: Positive[float | None] = None
    snapshot_best: bool = False
    validate_every: Positive[int | None] = None
    diagnose_every: Positive[int | None] = None
    metric: Any = None
    maximize: Any = None

    @property
    def goals(self) -> list[Goal]:
        """A search may have several. The first decides which weights are the best."""
        keys = self.metric if isinstance(self.metric, list) else [self.metric or VALIDATION_LOSS]
        ways = self.maximize if isinstance(self.maximize, list) else [self.maximize] * len(keys)
        if not keys or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"train.metric must be a metric or a list of them, not {self.metric}")
        if len(ways) != len(keys) or not all(isinstance(way, bool | None) for way in ways):
            raise UsageError("train.maximize must be true or false, or one of them for each metric")
        return list(map(Goal.of, keys, ways))

    def steps(self, per_epoch: int) -> int:
        steps = self.epochs * per_epoch
        return steps if self.max_steps is None else min(steps, self.max_steps)

    def __post_init__(self) -> None:
        if self.steps(per_epoch=1) > _MOST_EPOCHS:
            raise UsageError(
                f"train.epochs must be at most {_MOST_EPOCHS:,} unless train.max_steps is, "
                f"not {self.epochs}"
            )


@dataclass
class RunSettings:
    seed: Annotated[int, Bounds(with_zero=True, below=2**63)]
    device: str
    model: dict[str, Any]
    data: Data
    ckpt: Strategy
    precision: PrecisionSettings
    optim: Optim
    parallel: Parallel
    train: TrainSettings
    wandb: WandbSettings
    resume: str | None = None
    evaluate: str | None = None
    init: str | None = None
    deterministic: bool | None = None
    loss: Loss | None = None
    schedule: ScheduleSettings | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    allow: Any = None
    lora: LoraSettings = field(default_factory=LoraSettings)

    @property
    def only_scores(self) -> bool:
        return self.evaluate is not None or self.train.max_steps == 0

    @property
    def diagnoses(self) -> bool:
        return self.precision.diagnostics or self.train.diagnose_every is not None

    def own_code(self, with_data: bool = True) -> list[Definition]:
        """What the run uses of the user's modules, which this imports."""
        groups = [self.model, self.callbacks, self.optim, self.loss, self.schedule]
        if with_data:
            groups.append(self.data)
        configs = [vars(group) if isinstance(group, Choice) else group for group in groups]
        look_for_modules_in(Path.cwd())
        return definitions_behind([*targets_in(configs), *functions_in(self.precision.formats)])

    def __post_init__(self) -> None:
        """Refuses choices that do not work together."""
        names_in(self.allow)
        for goal in self.train.goals:
            if not self.callbacks:  # whose metrics are known only once they have run
                check_is_the_labs(goal.key)
        if reason := self.parallel.why_not(type(self.ckpt)):
            options = Strategy.options().items()
            fitting = sorted(name for name, each in options if not self.parallel.why_not(each))
            raise UsageError(
                f"ckpt={self.ckpt.name} does not work under parallel={self.parallel.name}: "
                f"{reason}; use ckpt={', '.join(fitting)}, or parallel=ddp"
            )
        if (
            isinstance(self.parallel, Sharded)
            and isinstance(self.ckpt, Total)
            and self.ckpt.offload
        ):
            raise UsageError(
                "ckpt.offload cannot page weights that parallel=fsdp has sharded; leave it out, "
                "or use parallel=ddp"
            )
        if isinstance(self.parallel, InStages) and self.diagnoses:
            raise UsageError("diagnostics see one rank's layers; use another parallel=")


_GROUPS: dict[str, Any] = {
    name: kind
    for name, hint in get_type_hints(RunSettings).items()
    for kind in get_args(hint) or [hint]
    if dataclasses.is_dataclass(kind)
}


def read_settings(config: Mapping[str, Any]) -> RunSettings:
    """Gives each group the class of its chosen option, so that any other key is refused."""
    if isinstance(precision := config.get("precision"), Mapping):
        register_formats(precision.get("formats"))  # first, since other keys may name them
    try:
        groups = {
            name: _read_group(name, given)
            for name, given in config.items()
            if name in _GROUPS and isinstance(given, dict)
        }
        others = {key: value for key, value in config.items() if key not in groups}
        settings = RunSettings(**groups, **_read_others(others, but=groups))
    except OmegaConfBaseException as error:
        if isinstance(error, (KeyError, AttributeError)):
            raise unknown_key(str(error.full_key)) from None
        raise UsageError(f"{error.full_key}: {first_line(error)}") from None
    except OverflowError:
        raise UsageError("a number is too large: every number must be below 1e+38") from None
    check_limits(settings)
    return settings


def _read_group(name: str, given: dict[str, Any]) -> Any:
    kind = _GROUPS[name]
    if issubclass(kind, Choice):
        if "name" not in given:  # as after +loss._target_= alone
            raise UsageError(f"the keys under {name} need {name}=custom")
        OneOf(kind.options()).check(f"{name}.name", str(given["name"]))
        kind = kind.options()[given["name"]]
        given = kind.own_values(given)
    return copy.deepcopy(_as_dataclass(name, kind, pickle.dumps(given)))


@functools.lru_cache(maxsize=256)
def _as_dataclass(name: str, kind: Any, pickled_values: bytes) -> Any:
    """OmegaConf is slow, and the jobs of a sweep have most of their groups in common."""
    merged = OmegaConf.merge({name: kind}, {name: pickle.loads(pickled_values)})
    return OmegaConf.to_object(merged[name])  # type: ignore[index]


def _read_others(given: dict[str, Any], but: Collection[str]) -> dict[str, Any]:
    """The fields of `RunSettings` that are no groups, or that the config leaves unset."""
    merged = OmegaConf.unsafe_merge(OmegaConf.structured(RunSettings), given)
    values = {key: merged[key] for key in keys_of(RunSettings) if key not in but}  # type: ignore[index]
    return {
        key: OmegaConf.to_object(x) if OmegaConf.is_config(x) else x for key, x in values.items()
    }


def check_folder_names(config: Config) -> None:
    """A key that names a folder would take `true` for a name, and make a folder of that name."""
    settings = settings_in(config)
    for key in ("ckpt.offload", "ckpt.directory", "data.root"):
        is_argument = key == "data.root" and "data._target_" in settings
        if (value := settings.get(key)) is not None and not is_argument:
            word = str(value).lower()
            if word in ("true", "false", "yes", "no", "on", "off", "none", "0", "1"):
                kinds = "host, a folder" if key == "ckpt.offload" else "a folder"
                raise UsageError(
                    f"{key} takes {kinds} or null, not {word}; for a folder of that name, "
                    f"write ./{word}"
                )


def resolved(config: DictConfig) -> Config:
    """Hydra's config as plain data, which is the form that a run stores."""
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {first_line(error)}") from None
    return dict(plain)


def composed(overrides: Sequence[str]) -> tuple[Config, RunOrigin]:
    """The config and origin of a job that had these words on its command line."""
    with initialize_config_dir(str(config_folder()), version_base="1.3"):
        config = compose("config", list(overrides), return_hydra_config=True)
    origin = RunOrigin.of_job(config.hydra)
    with open_dict(config):
        del config["hydra"]
    return resolved(config), origin
