"""docs/config.md names every key and every option."""

import re
from pathlib import Path

from tightfit.lab.config import _GROUPS, RunSettings
from tightfit.lab.keys import config_folder, known_keys
from tightfit.lab.schema import Choice, keys_of

PAGE = (Path(__file__).parents[2] / "docs" / "config.md").read_text()


def test_it_has_every_key_and_no_other():
    keys = {key for key in known_keys() if not key.endswith(".name") or key == "wandb.name"}
    named = set(re.findall(r"`([a-z_.0-9]+)`", PAGE))
    assert keys - {"train", "wandb", "lora"} <= named
    groups = tuple(f"{key}." for key in keys)
    assert {name for name in named if name.startswith(groups)} <= keys


def test_it_has_every_option():
    for path in config_folder().glob("*/*.yaml"):
        (row,) = re.findall(rf"^\| `{path.parent.name}` \|.*", PAGE, re.MULTILINE)
        assert f"`{path.stem}`" in row


def test_the_files_have_the_keys_that_the_settings_read():
    keys = set(keys_of(RunSettings))
    for group, base in _GROUPS.items():
        for option in base.options().values() if issubclass(base, Choice) else [base]:
            keys |= {f"{group}.{key}" for key in keys_of(option) if key != "arguments"}
    assert keys == set(known_keys())
