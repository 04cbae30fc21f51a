"""Composes the lab's configs quickly. Hydra takes a third of a second for each."""

import functools

from omegaconf import OmegaConf

from tightfit.lab import config as lab
from tightfit.lab.runs.origin import RunOrigin

GROUPS = {folder.name for folder in lab.config_folder().iterdir() if folder.is_dir()}
_of_choices = functools.cache(lab.composed)


def composed(*overrides):
    """Hydra picks the groups' options, once for each set of them, and OmegaConf sets the keys.

    Each override may hold several, with spaces between them. The last for a key wins.
    """
    words = (word.lstrip("+").partition("=") for word in " ".join(overrides).split())
    values = {key: value for key, _, value in words}
    choices = tuple(sorted(f"{key}={values[key]}" for key in GROUPS & values.keys()))
    config, origin = _of_choices(choices)
    keys = OmegaConf.from_dotlist(
        [f"{k}={value}" for k, value in values.items() if k not in GROUPS]
    )
    return _merged(config, OmegaConf.to_container(keys)), RunOrigin(origin.choices, list(values))


def _merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return {key: _merged(base.get(key), changes.get(key, base.get(key))) for key in base | changes}
