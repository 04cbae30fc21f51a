"""Finds which folders of an image set are for training and for validation.

Only the usual names are known. Any other layout is an error that asks for `data.train`.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from tightfit.lab.errors import UsageError, as_override

_TRAIN = ("train", "training", "train_set", "training_set")
_VALIDATION = ("val", "valid", "validation", "dev", "test", "testing", "test_set")  # the first wins
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")
_DEEPEST_SPLIT = 4  # folders below the root, as in archive/data/seg_train/seg_train
_MOST_NAMES = 4  # in a message


def visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]


def folders_in(folder: Path) -> list[Path]:
    return [entry for entry in visible(folder) if entry.is_dir()]


def find_splits(root: Path, train: str | None, validation: str | None) -> tuple[Path, Path | None]:
    """The folder that holds the training classes, and that of the validation classes.

    `train` and `validation` are the user's word, as paths below `root`. With no validation folder
    a share of each class is held out, which an empty `validation` asks for.
    """
    training = _training_folder(root) if train is None else _named(root, "data.train", train)
    if validation is None:
        return training, _validation_folder(root, training)
    if validation == "":
        return training, None
    held = _named(root, "data.validation", validation)
    if train is None and held.parent == training:
        raise UsageError("data.validation would also be read as a class; set data.train too")
    return training, held


def folders_with_classes(
    root: Path, classes: Collection[str], depth: int = _DEEPEST_SPLIT
) -> Iterator[Path]:
    """Those at or below `root` that have a folder for any of the classes."""
    folders = folders_in(root)
    if any(class_name(folder) in classes for folder in folders):
        yield root
    if depth:
        for folder in folders:
            yield from folders_with_classes(folder, classes, depth - 1)


def class_name(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS spells accents in two parts


def _named(root: Path, key: str, name: str) -> Path:
    if not (folder := root / name).is_dir():
        raise UsageError(f"{key}: {folder} is not a folder")
    return folder


def _first_of(names: tuple[str, ...], folder: Path) -> Path | None:
    by_name = {inner.name.lower(): inner for inner in folders_in(folder)}
    return next((by_name[name] for name in names if name in by_name), None)


def _training_folder(root: Path) -> Path:
    training = _first_of(_TRAIN, root)
    if training is None or not folders_in(training):  # "train" may be a class, beside "bus"
        training = root

    classes = folders_in(training)
    if any(map(_holds_several_folders, classes)):
        doubt = "some hold several folders"
    elif classes and all(map(_is_named_like_a_split, classes)):
        doubt = "they are named like splits"
    else:
        return training
    raise UsageError(
        f"{_names(classes, root)} would be read as the classes, but {doubt}; name the folder that "
        "holds the classes with data.train=, or if these are the classes, set "
        + as_override("data.train", training.relative_to(root))
    )


def _holds_several_folders(folder: Path) -> bool:
    """Also within a single one, as an archive leaves it."""
    for _ in range(_DEEPEST_SPLIT):
        if len(inner := folders_in(folder)) != 1:
            break
        folder = inner[0]
    return len(inner) > 1


def _is_named_like_a_split(folder: Path) -> bool:
    return any(name in folder.name.lower() for name in (*_TRAIN, *_VALIDATION))


def _validation_folder(root: Path, training: Path) -> Path | None:
    if training == root:
        return None
    held = _first_of(_VALIDATION, training.parent)
    if held not in (None, training):
        return held
    classes = set(map(class_name, folders_in(training)))
    others = folders_with_classes(root, classes)
    if unused := [x for x in others if x != root and not x.is_relative_to(training)]:
        raise UsageError(
            f"the classes of {training} are also in {_names(unused, root)}; to validate there, "
            "name it with data.validation=, and to hold out a share, set \"data.validation=''\""
        )
    return None


def _names(folders: list[Path], root: Path) -> str:
    names = ", ".join(str(folder.relative_to(root)) for folder in folders[:_MOST_NAMES])
    return f"{names}, ..." if len(folders) > _MOST_NAMES else names
