"""Loads the user's images: a folder for each class, with or without `train` and `val` above."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset

from tightfit.lab.data.batches import FROM_THE_DATA, Batches, Encoding
from tightfit.lab.data.dataset_batches import DatasetBatches
from tightfit.lab.data.images import ImageData, Images, Split, processed
from tightfit.lab.data.splits import (
    class_name,
    find_splits,
    folders_in,
    folders_with_classes,
    visible,
)
from tightfit.lab.errors import UsageError, blaming
from tightfit.lab.files import user_path
from tightfit.lab.limits import LARGEST_IMAGE, check_memory
from tightfit.lab.schema import Bounds

_MOST_WORKERS = 4
_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif jfif jpeg jpg pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)

_Files = dict[str, list[Path]]  # by class


@dataclass(kw_only=True)
class ImageFolder(Images):
    names = ("image_folder",)
    path: str | None = None
    size: Annotated[int, Bounds(most=LARGEST_IMAGE)] = 32
    holdout: Annotated[float, Bounds(below=1)] = 0.1
    train: str | None = None
    validation: str | None = None

    def load(
        self, batch_size: int, seed: int, device: torch.device, encoding: Encoding = FROM_THE_DATA
    ) -> Batches:
        if encoding.checksum is not None and encoding.labels is not None:
            # A stored run must get the splits that it had, even if they would now be refused.
            for option in self._ways_to_split(encoding.labels):
                with suppress(UsageError):
                    batches = option._load(batch_size, seed, device, encoding)
                    if batches.checksum == encoding.checksum:
                        return batches
        return self._load(batch_size, seed, device, encoding)

    def _ways_to_split(self, labels: list[str]) -> Iterator[ImageFolder]:
        """Today's, and then each that gives these classes."""
        yield self
        found = list(folders_with_classes(self._root().absolute(), labels))
        whole = [x for x in found if set(map(class_name, folders_in(x))) == set(labels)]
        for train, held in itertools.product(whole, [*found, ""]):
            if train != held:
                yield dataclasses.replace(self, train=str(train), validation=str(held))

    def _load(
        self, batch_size: int, seed: int, device: torch.device, encoding: Encoding
    ) -> Batches:
        if encoding.processor is None:
            return super().load(batch_size, seed, device, encoding)
        # At a pretrained model's resolution the images might not fit in memory.
        files, held_files = self._find_images()
        labels, workers = list(files), min(os.cpu_count() or 1, _MOST_WORKERS)
        sets = (
            _Processed(files, labels, encoding.processor, augmenting=self),
            _Processed(held_files, labels, encoding.processor, augmenting=Images()),
        )
        batches = DatasetBatches(*sets, batch_size, seed, device, workers, len(labels))
        batches.labels = labels
        return batches

    def read(self) -> ImageData:
        train, held = self._find_images()
        count, labels = sum(map(len, [*train.values(), *held.values()])), list(train)
        with blaming("data.size"):
            check_memory(f"{count:,} images of {self.size} pixels a side", count * 3 * self.size**2)
        training, validation = (_load(files, labels, self.size) for files in (train, held))
        return ImageData(training, validation, len(labels), labels)

    def how_to_score_more(self) -> str | None:
        held = find_splits(self._root(), self.train, self.validation)[1]
        return None if held else "for a whole folder of classes, add data.train=. data.validation=."

    def _root(self) -> Path:
        if self.path is None:
            raise UsageError("data=image_folder needs data.path, with a folder for each class")
        if not (root := user_path(self.path)).is_dir():
            raise UsageError(f"data.path: {root} is not a folder")
        return root

    def _find_images(self) -> tuple[_Files, _Files]:
        return _find_images(*find_splits(self._root(), self.train, self.validation), self.holdout)


class _Processed(Dataset[tuple[Tensor, int]]):
    """Reads an image when it is needed, as a pretrained model's own processor has it."""

    def __init__(self, files: _Files, labels: list[str], processor: Any, augmenting: Images):
        self._samples = [(path, labels.index(name)) for name in files for path in files[name]]
        self._processor, self._augment = processor, augmenting.augment
        self._random = np.random.default_rng()  # the reader seeds it for each batch

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self._samples[index]
        image = torch.from_numpy(_pixels(path, None)).permute(2, 0, 1)
        return self._augment(processed(self._processor, [image]), self._random)[0], label


def _find_images(
    train_folder: Path, held_folder: Path | None, holdout: float
) -> tuple[_Files, _Files]:
    """The files for training, and those for validation."""
    train = _files_by_class(train_folder)
    if len(train) < 2:
        raise UsageError(
            f"{train_folder} needs a folder of images for each of two or more classes; if those "
            "are further down, name their folder with data.train="
        )
    if empty := [name for name, files in train.items() if not files]:
        raise UsageError(f"{train_folder / empty[0]} holds no images")
    held = _hold_out(train, holdout) if held_folder is None else _files_by_class(held_folder)
    if held_folder is not None and (unknown := sorted(held.keys() - train.keys())):
        raise UsageError(f"{held_folder / unknown[0]} is not a class of {train_folder}")
    if not any(held.values()):
        raise UsageError(
            f"{train_folder} has too few images to hold some out for validation"
            if held_folder is None
            else f"{held_folder} holds no images in class folders; to hold some out, "
            "set data.validation=''"
        )
    return train, held


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) not in parents:  # a link may lead back up
        for entry in visible(folder):
            if entry.is_dir():
                yield from _walk(entry, (*parents, real))
            else:
                yield entry


def _files_by_class(folder: Path) -> _Files:
    entries = visible(folder)
    found = {entry: list(_walk(entry)) for entry in entries if entry.is_dir()}
    skipped = [entry for entry in entries if entry not in found]
    skipped += [f for files in found.values() for f in files if f.suffix.lower() not in _SUFFIXES]
    if skipped:
        print(f"skipping {len(skipped):,} files that are not images of a class, as {skipped[0]}")
    by_class = {
        class_name(entry): [file for file in files if file.suffix.lower() in _SUFFIXES]
        for entry, files in found.items()
    }
    return dict(sorted(by_class.items()))


def _hold_out(train: _Files, share: float) -> _Files:
    """Moves a share of each class out of `train`. Every seed gets the same files."""
    held = {}
    for name, files in train.items():
        count = min(max(1, round(share * len(files))), len(files) - 1)
        order = np.random.default_rng(0).permutation(len(files))
        held[name], train[name] = ([files[i] for i in sorted(p)] for p in np.split(order, [count]))
    return held


def _load(files: _Files, labels: list[str], size: int) -> Split:
    paths = [path for members in files.values() for path in members]
    images = torch.empty(len(paths), 3, size, size, dtype=torch.uint8)

    def load_into(index: int) -> None:
        images[index] = torch.from_numpy(_pixels(paths[index], size)).permute(2, 0, 1)

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        list(pool.map(load_into, range(len(paths))))
    finally:
        pool.shutdown(cancel_futures=True)
    classes = [labels.index(name) for name, members in files.items() for _ in members]
    return Split(images, torch.tensor(classes))


def _pixels(path: Path, size: int | None) -> np.ndarray:
    """Upright, in colour, on white where it is transparent, and scaled to any `size`."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # which `convert` would clip, not scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        if size is not None:
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return np.array(image)
    except Exception as error:  # Pillow has no one type for damaged files
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or not an image" if unknown else " ".join(str(error).split())
        raise UsageError(f"cannot read the image {path}: {cause}") from None
