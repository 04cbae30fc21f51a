"""`data=text`, `shakespeare` and `huggingface`: where the text comes from."""

from __future__ import annotations

import hashlib
import http.client
import io
import urllib.request
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated

import torch

from tightfit.lab.data.batches import (
    DOWNLOAD_TIMEOUT_SECONDS,
    FROM_THE_DATA,
    Batches,
    Data,
    Downloadable,
    Encoding,
)
from tightfit.lab.data.characters import Text, tokenize, tokenize_records
from tightfit.lab.data.records import (
    RecordReader,
    Splits,
    fields_in,
    is_compressed,
    kind_of,
    split_named,
    texts_in,
)
from tightfit.lab.data.text_batches import TextBatches
from tightfit.lab.data.vocabularies import in_known_characters
from tightfit.lab.errors import UsageError
from tightfit.lab.files import user_path, write_atomically
from tightfit.lab.schema import Bounds, Positive

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


@dataclass(kw_only=True)
class TextFile(Data):
    names = ("text",)
    path: str | None = None
    encoding: str = "utf-8"
    context: Positive[int] = 64
    holdout: Annotated[float, Bounds(below=1)] = 0.1
    field: str | None = None
    delimiter: str | None = None
    subset: str | None = None
    train: str | None = None
    validation: str | None = None

    def load(
        self, batch_size: int, seed: int, device: torch.device, encoding: Encoding = FROM_THE_DATA
    ) -> Batches:
        if encoding.processor is not None:
            raise UsageError("model: it reads images, but the data is text")
        text = self.read(encoding.text_encoding)
        if encoding.characters is not None:
            text = in_known_characters(text, encoding.characters)
        return TextBatches(
            text, self.context, self.holdout, batch_size, seed, device, encoding.tokenizer
        )

    def how_to_score_more(self) -> str | None:
        return None if self.validation else "raise it to score more"

    def raw_records(self) -> str | None:
        if self.path is None or self._has_records() or kind_of(user_path(self.path)) is None:
            return None
        fields = ""
        with suppress(UsageError), self._opening(self.path) as splits:
            fields = f"; {fields_in(*splits.values())}"
        return (
            f"{self.path} holds records, and would be read as one text with all their syntax; "
            f"set data.field to the one with the text{fields}"
        )

    def _has_records(self) -> bool:
        if self.path is None:
            return False
        path = user_path(self.path)
        is_binary = kind_of(path) == "parquet" or (kind_of(path) and is_compressed(path))
        return bool(self.field is not None or is_binary)

    def _opening(self, name: str) -> AbstractContextManager[Splits]:
        return RecordReader(self.encoding, self.delimiter, self.subset).opening(name)

    def _read_records(self, source: str) -> Text:
        with ExitStack() as opened:
            splits = opened.enter_context(self._opening(source))
            training = split_named(splits, self.train or "train", "data.train", source)
            usual = (
                name for name in ("validation", "test") if name in splits.keys() - {self.train}
            )
            held = next(usual, "") if self.validation is None else self.validation
            validation = None
            if held and user_path(source).is_file():
                other = opened.enter_context(self._opening(held))
                validation = texts_in(
                    split_named(other, "train", "data.validation", held), self.field, held
                )
            elif held:
                split = split_named(splits, held, "data.validation", source)
                validation = texts_in(split, self.field, f"the {held} split of {source}")
            return tokenize_records(source, texts_in(training, self.field, source), validation)

    def read(self, encoding: str | None = None) -> Text:
        if self._has_records():
            return self._read_records(str(self.path))
        for key in ("field", "delimiter", "subset", "train", "validation"):
            if getattr(self, key) is not None:
                raise UsageError(f"data.{key} is for records, and needs data.path and data.field")
        if self.path is None:
            source, content = self.default_text()
            return tokenize(source, io.BytesIO(content), "utf-8")
        path = user_path(self.path)
        try:
            with path.open("rb") as file:
                return tokenize(str(path), file, encoding or self.encoding)
        except OSError as error:
            advice = "; for a data set of records, set data.field" if path.is_dir() else ""
            raise UsageError(f"data.path: cannot read {path}: {error.strerror}{advice}") from None

    def default_text(self) -> tuple[str, bytes]:
        """Its name, and its content in UTF-8."""
        try:
            from pydoc_data.topics import topics  # type: ignore[import-not-found, unused-ignore]
        except ImportError:
            raise UsageError("this Python has no help topics to read; set data.path") from None
        return "Python's help topics", "\n".join(dict.fromkeys(topics.values())).encode()


@dataclass(kw_only=True)
class Shakespeare(TextFile, Downloadable):
    names = ("shakespeare",)

    def default_text(self) -> tuple[str, bytes]:
        path = user_path(self.root) / "tinyshakespeare.txt"
        if path.exists():
            content, origin = path.read_bytes(), str(path)
        elif self.download:
            content, origin = _download(SHAKESPEARE_URL), SHAKESPEARE_URL
        else:
            raise UsageError(f"{path} is missing; set data.path, or data.download=true")
        if hashlib.sha256(content).hexdigest() != SHAKESPEARE_SHA256:
            raise UsageError(f"{origin} has the wrong checksum; to use it anyway, set data.path")
        if not path.exists():
            write_atomically(path, content)
        return "Shakespeare", content


@dataclass(kw_only=True)
class HubData(TextFile):
    names = ("huggingface",)

    def _has_records(self) -> bool:
        if self.path is None:
            raise UsageError(
                "data.path must be a data set's name on Hugging Face's hub, or a folder"
            )
        return True

    def _opening(self, name: str) -> AbstractContextManager[Splits]:
        return RecordReader(self.encoding, self.delimiter, self.subset).opening(name, on_hub=True)


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise UsageError(f"cannot download {url}: {error} (set data.path to a copy)") from None
