"""Fits each job of a sweep's grid to its own options.

`-m ckpt=none,auto ckpt.budget=30%,50%` is three jobs, since `ckpt=none` has no budget. A key that
no job can use stays where it is, and is refused as in a single run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import OmegaConf

from tightfit.lab.keys import config_folder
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

        self.split_arguments = split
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

    def idle_in(job: Job) -> set[str]:
        choices = tuple(word for word in job if is_group(parse(word).key_or_group))
        keys = [parse(word) for word in job if word not in choices]
        return _idle_keys(keys, config_of(choices))

    idle = [idle_in(job) for job in jobs]
    of_no_use = set.intersection(*idle)
    return _without_repeats(jobs, [keys - of_no_use for keys in idle], parse)


def _idle_keys(overrides: Sequence[Override], config: Config) -> set[str]:
    """Those that the job's options lack, or that refine a rounding or adapters that it has not."""
    values = {each.key_or_group: each.value() for each in overrides}
    changed = [each.key_or_group for each in overrides if each.type is OverrideType.CHANGE]
    idle = set()
    for key in changed:
        group, _, name = key.partition(".")
        if name and group != "hydra" and name.partition(".")[0] not in (config.get(group) or ()):
            idle.add(key)

    precision = dict(config.get("precision") or {})
    precision |= {key.split(".")[1]: x for key, x in values.items() if key.startswith("precision.")}
    # Under evaluate= or init=, the earlier run has the precision.
    has_earlier_run = any(values.get(key, config.get(key)) for key in ("evaluate", "init"))
    if not has_earlier_run and all(precision.get(key) in (None, {}) for key in EMULATING_KEYS):
        rounds_updates = precision.get("state_format") or not precision.get("master_weights")
        idle |= {*changed} & {*_NEED_ROUNDING} - {"precision.rounding" if rounds_updates else ""}
    if (
        not has_earlier_run
        and values.get("lora.rank", (config.get("lora") or {}).get("rank")) is None
    ):
        idle |= {key for key in changed if key.startswith("lora.")} - {"lora.rank"}
    return idle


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
