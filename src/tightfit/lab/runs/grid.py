"""Fits each job of a sweep's grid to its own options.

`-m ckpt=none,auto ckpt.budget=30%,50%` is three jobs, since `ckpt=none` has no budget. A key that
no job can use stays where it is, and is refused as in a single run.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import OmegaConf

from tightfit.lab.keys import config_folder
from tightfit.lab.runs.job_list import write_jobs
from tightfit.lab.runs.origin import EMULATING_KEYS, Config

_REFINEMENTS = (
    *("rounding", "overflow", "roles", "products_only", "six_operands", "attention", "residuals"),
    *("hadamard", "history", "keep_fp32", "diagnostics"),
)
_NEED_ROUNDING = (*(f"precision.{key}" for key in _REFINEMENTS), "train.diagnose_every")
Job = list[str]


@contextmanager
def fitting_each_job() -> Iterator[None]:
    """Hydra takes a sweeper only from a plugin package, so this changes its basic one."""
    sweepers = Plugins.instance().discover(Sweeper)
    basic: Any = next(each for each in sweepers if each.__name__ == "BasicSweeper")
    sweep = basic.sweep

    def fitted_sweep(self: Any, arguments: list[str]) -> Any:
        def split(overrides: list[Override], batch_size: int | None) -> list[list[Job]]:
            (jobs,) = basic.split_arguments(overrides, None)
            jobs = _fitted(jobs, self.hydra_context.config_loader, self.config.hydra)
            return list(basic.split_overrides_to_chunks(jobs, batch_size))

        def validate(batch: list[Job]) -> None:
            basic.validate_batch_is_legal(self, batch)
            # Only now, so that a mistyped command does not replace the list of a sweep's jobs.
            write_jobs(Path(self.config.hydra.sweep.dir), itertools.chain(*self.overrides))

        self.split_arguments, self.validate_batch_is_legal = split, validate
        return sweep(self, arguments)

    basic.sweep = fitted_sweep
    try:
        yield
    finally:
        basic.sweep = sweep


def left_to_the_jobs(word: str, varied: Collection[str]) -> str:
    """Makes a key of a swept group into a sweep of one value.

    Hydra would first set it on the group's default option, which may not have it.
    """
    key, _, value = word.partition("=")
    group, _, name = key.partition(".")
    may_change = group in varied or bool({"model", "experiment"} & {*varied})  # they set others
    is_of_an_option = name and "/" not in group and (config_folder() / group).is_dir()
    is_single = value and key not in varied
    return f"{key}=choice({value})" if may_change and is_of_an_option and is_single else word


def _fitted(jobs: Sequence[Job], loader: Any, hydra: Any) -> list[Job]:
    parse = functools.cache(OverridesParser.create(loader).parse_override)
    is_group = functools.cache(loader.repository.group_exists)

    @functools.cache
    def config_of(choices: tuple[str, ...]) -> Any:
        config = loader.load_configuration(hydra.job.config_name, list(choices), RunMode.RUN)
        return OmegaConf.to_container(config)

    words = {word for job in jobs for word in job}
    values_of_key = Counter(parse(word).key_or_group for word in words)
    swept = {key for key, count in values_of_key.items() if count > 1}

    def idle_in(job: Job) -> set[str]:
        choices = tuple(word for word in job if is_group(parse(word).key_or_group))
        keys = [parse(word) for word in job if word not in choices]
        return _idle_keys(keys, swept, config_of(choices))

    idle = [idle_in(job) for job in jobs]
    of_no_use = set.intersection(*idle)
    return _without_repeats(jobs, [keys - of_no_use for keys in idle], parse)


def _idle_keys(overrides: Sequence[Override], swept: set[str], config: Config) -> set[str]:
    """The keys that can make no difference to a job. `config` has only its options applied."""
    values = {each.key_or_group: each.value() for each in overrides}
    changed = {each.key_or_group for each in overrides if each.type is OverrideType.CHANGE}
    # A key that is added with one value repeats no job, and is left to the job to take or refuse.
    added = {x.key_or_group for x in overrides if x.is_add() or x.is_force_add()} & swept

    idle = set()
    for key in changed | added:
        group, _, name = key.partition(".")
        of_option = config.get(group) or ()
        is_an_argument = key in added and "_target_" in of_option
        is_known = is_an_argument or name.partition(".")[0] in of_option
        if name and group != "hydra" and not is_known:
            idle.add(key)
    if any(values.get(key, config.get(key)) for key in ("evaluate", "init")):
        return idle  # the earlier run has the precision and the adapters

    precision = dict(config.get("precision") or {})
    for name, definition in (precision.pop("formats", None) or {}).items():
        precision[f"formats.{name}"] = definition
    for key, value in values.items():
        if key.startswith("precision."):
            precision[key.removeprefix("precision.")] = value
    idle |= (changed | added) & _idle_refinements(precision)
    idle |= _keys_of_unused_formats(values, swept, precision)
    if values.get("lora.rank", (config.get("lora") or {}).get("rank")) is None:
        idle |= {key for key in changed | added if key.startswith("lora.")} - {"lora.rank"}
    return idle


def _idle_refinements(precision: Config) -> set[str]:
    """Keys such as `precision.rounding`, if the job rounds nothing."""
    for key, value in precision.items():
        if key.partition(".")[0] in EMULATING_KEYS and value not in (None, {}):
            return set()
    if precision.get("state_format") or not precision.get("master_weights"):
        return set(_NEED_ROUNDING) - {"precision.rounding"}  # which the update follows
    return set(_NEED_ROUNDING)


def _keys_of_unused_formats(keys: Collection[str], swept: set[str], precision: Config) -> set[str]:
    """Those that define a format which the sweep varies, and which this job never names."""
    definitions = {key: key.split(".")[2] for key in keys if key.startswith("precision.formats.")}
    unused = set()
    for name in {definitions[key] for key in swept & definitions.keys()}:
        own = f"formats.{name}."
        others = [value for key, value in precision.items() if not f"{key}.".startswith(own)]
        # A suffix may follow, as in mine_g16. Another format may be `like` this one.
        if not re.search(rf"\b{re.escape(name)}(\b|_)", str(others), re.IGNORECASE):
            unused.add(name)
    return {key for key, name in definitions.items() if name in unused}


def _without_repeats(
    jobs: Sequence[Job], idle: Sequence[set[str]], parse: Callable[[str], Override]
) -> list[Job]:
    kept, first_with = [], dict[tuple[str, ...], Job]()
    for job, keys in zip(jobs, idle, strict=True):
        used = tuple(word for word in job if parse(word).key_or_group not in keys)
        # A job that the user has listed twice still runs twice.
        if first_with.setdefault(used, job) == job:
            # A false value does no harm, and stored sweeps know their jobs by it.
            harmless = (x for x in job if parse(x).key_or_group in _NEED_ROUNDING)
            words = {*used, *(word for word in harmless if not parse(word).value())}
            kept.append([word for word in job if word in words])
    return kept
