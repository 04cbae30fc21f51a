"""Finds which folders of an image set are for training and for validation, from their names."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from tightfit.lab.errors import UsageError, as_override

_TRAIN = ("train", "training")
_VALIDATION = (
    *("val", "valid", "validation", "dev", "eval", "evaluation"),
    *("holdout", "test", "testing"),
)
_PLAIN_VALIDATION = ("val", "valid", "validation", "test", "testing")
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")

Splits = tuple[Path, Path | None]  # with no validation folder, a share of each class is held out


def visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]


def _folders_in(folder: Path) -> list[Path]:
    return [entry for entry in visible(folder) if entry.is_dir()]


def plain_splits(root: Path) -> Splits:
    """Knows only names such as `train` and `val`. The first release's runs were read this way."""
    by_name = {folder.name.lower(): folder for folder in _folders_in(root)}
    train = next((by_name[name] for name in _TRAIN if name in by_name), None)
    if train is None or not _folders_in(train):
        return root, None  # "train" may be a class, beside "bus"
    return train, next((by_name[name] for name in _PLAIN_VALIDATION if name in by_name), None)


def find_splits(root: Path, train: str | None, validation: str | None) -> Splits:
    """`train` and `validation` are the user's word, as paths below `root`.

    An empty `validation` asks for a share of each class.
    """
    if train is None:
        training, held = splits_by_names(root, validation)
        _refuse_folders_of_folders(training, root)
    else:
        training, held = _unwrapped(_named(root, "data.train", train)), _held(root, validation)
    if validation == "":
        return training, None
    return training, held or _validation_beside(training, root)


def splits_by_names(root: Path, validation: str | None) -> Splits:
    return _by_names(_unwrapped(root), _held(root, validation))


def _held(root: Path, validation: str | None) -> Path | None:
    return _named(root, "data.validation", validation) if validation else None


def _validation_beside(training: Path, root: Path) -> Path | None:
    """A folder with the same classes, whose name says that it is for validation."""
    above = [folder for folder in training.parents if folder.is_relative_to(root)]
    beside = [x for folder in above for x in _folders_in(folder) if not training.is_relative_to(x)]
    alike = [folder for folder in beside if _classes_in(folder) & _classes_in(training)]
    others = [folder for folder in alike if folder not in _matching(alike, _TRAIN)]
    if (held := _unwrapped_first(_matching(others, _VALIDATION))) is None and others:
        raise UsageError(
            f"the classes of {training} are also in {_names(others)}; to validate there, "
            "name it with data.validation, and to hold out a share, set \"data.validation=''\""
        )
    return held


def _by_names(root: Path, held: Path | None) -> Splits:
    folders = [folder for folder in _folders_in(root) if folder != held]
    trains, helds = _matching(folders, _TRAIN), _matching(folders, _VALIDATION)
    helds = [folder for folder in helds if folder not in trains]
    if (plain := plain_splits(root))[0] != root:
        return _unwrapped(plain[0]), held or _unwrapped_first([plain[1], *helds])

    # Classes may have such names too, as `freight_train` has. Splits hold the same classes.
    nested = [folder for folder in trains if _classes_in(folder)]
    alike = [x for x in helds if any(_classes_in(x) & _classes_in(each) for each in nested)]
    are_all_splits = {*trains, *helds} == {*folders}
    if nested and (alike or held or are_all_splits):
        if len(nested) > 1:
            raise UsageError(
                f"{root} has several training folders: {_names(nested)}; choose one with data.train"
            )
        return _unwrapped(nested[0]), held or _unwrapped_first(alike or helds)
    if doubtful := [folder for folder in nested if len(_classes_in(folder)) > 1]:
        others = [folder for folder in folders if folder not in doubtful]
        raise UsageError(
            f"{doubtful[0]} looks like a training split, but {_names(others)} may be classes; "
            "if it is a split, name it with data.train, and if it is a class, set data.train=."
        )
    if trains and helds and are_all_splits:
        raise UsageError(
            f"{_names(folders)} in {root} look like splits, but hold no folder for each class; "
            "if they are the classes, set data.train=."
        )
    if held is not None and held.parent == root:
        raise UsageError("data.validation would also be read as a class; set data.train too")
    return root, held


def _named(root: Path, key: str, name: str) -> Path:
    if not (folder := root / name).is_dir():
        raise UsageError(f"{key}: {folder} is not a folder")
    return folder


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into a folder that holds only one folder of folders."""
    inner = _folders_in(folder)
    is_wrapper = len(inner) == 1 and len(_folders_in(inner[0])) > 1 and not inner[0].is_symlink()
    return inner[0] if is_wrapper else folder


def _unwrapped_first(folders: list[Path] | list[Path | None]) -> Path | None:
    return next((_unwrapped(folder) for folder in folders if folder is not None), None)


def _classes_in(folder: Path) -> set[str]:
    return {inner.name for inner in _folders_in(_unwrapped(folder))}


def _matching(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """The folders that have one of the words in their name, in the order of the words."""

    def has(folder: Path, word: str) -> bool:
        parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
        return any(re.fullmatch(rf"{word}(set|data|images)?", part.lower()) for part in parts)

    return list(dict.fromkeys(f for word in words for f in folders if has(f, word)))


def _refuse_folders_of_folders(training: Path, root: Path) -> None:
    """Such folders may be splits under any name, or groups of classes."""
    nested = [folder for folder in _folders_in(training) if len(_classes_in(folder)) > 1]
    share_names = any(_classes_in(a) & _classes_in(b) for a, b in itertools.pairwise(nested))
    are_all_nested = all(_folders_in(folder) for folder in _folders_in(training))
    if len(_folders_in(training)) > 1 and (share_names or (nested and are_all_nested)):
        raise UsageError(
            f"{_names(_folders_in(training))} would be read as the classes, but {nested[0]} holds "
            f"the folders {_names(_folders_in(_unwrapped(nested[0])))}; if those are the classes, "
            "name the splits with data.train and data.validation, and if not, set "
            + as_override("data.train", training.relative_to(root))
        )


def _names(folders: list[Path]) -> str:
    return ", ".join([folder.name for folder in folders[:4]] + ["..."] * (len(folders) > 4))
