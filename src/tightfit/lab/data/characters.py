"""Turns a text file into one token for each character, without ever holding the whole text."""

from __future__ import annotations

import io
import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TextIO

import numpy as np

from tightfit.lab.errors import UsageError

_CHUNK_CHARACTERS = 2**20
_BYTES_SHOWN = 12
_SET_THE_ENCODING = "save it as UTF-8, or set data.encoding, such as cp1252, utf-16 or utf-16-le"
RECORD_END = "\n\n"


class Text(NamedTuple):
    source: str  # for messages
    characters: list[str]  # by token, in the order of their code points
    tokens: np.ndarray  # of the narrowest unsigned type that holds them
    ends: Sequence[int] = ()  # where each record ends, if the text is made of records
    training_records: int | None = None  # set if the later records are the validation split


def tokenize_records(
    source: str, training: Iterable[str], validation: Iterable[str] | None
) -> Text:
    """Each record is followed by `RECORD_END`. Blank ones are left out."""
    ends: list[int] = []
    with tempfile.TemporaryFile() as file:

        def write(records: Iterable[str]) -> int:
            for record in records:
                # As `tokenize` will, so that the lengths are those of the tokens.
                record = re.sub("\r\n?", "\n", record.replace("\ufeff", ""))
                if (record := unicodedata.normalize("NFC", record)).strip():
                    file.write((record + RECORD_END).encode())
                    ends.append((ends[-1] if ends else 0) + len(record + RECORD_END))
            return len(ends)

        if not (count := write(training)):
            raise UsageError(f"data.field: every record of {source} is blank there")
        if validation is not None and write(validation) == count:
            raise UsageError(f"the validation split of {source} is empty")
        text = tokenize(source, file, "utf-8")
    return text._replace(ends=ends, training_records=None if validation is None else count)


def tokenize(source: str, file: BinaryIO, encoding: str) -> Text:
    """Reads the file twice: first to find its characters, and then to fill in their tokens."""
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read())
    try:
        with io.TextIOWrapper(file, encoding) as text:
            return _tokenize(source, text)
    except LookupError:
        raise UsageError(f"data.encoding: unknown text encoding {encoding!r}") from None
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):  # its own position is within a chunk
            cause = f"it has the bytes {error.object[error.start :][:_BYTES_SHOWN]!r}"
        raise UsageError(f"{source} is not {encoding} ({cause}); {_SET_THE_ENCODING}") from None


def _tokenize(source: str, text: TextIO) -> Text:
    is_present, count = np.zeros(sys.maxunicode + 1, bool), 0
    for points in _code_points(text):
        is_present[points] = True
        count += len(points)
        if is_present[0]:
            raise UsageError(
                f"{source} has null characters when read as {text.encoding}; if it is a text, "
                + _SET_THE_ENCODING
            )
    characters = list(map(chr, is_present.nonzero()[0]))
    if not "".join(characters).strip():
        raise UsageError(f"{source} is empty")

    token_of = (is_present.cumsum() - 1).astype(np.min_scalar_type(len(characters) - 1))
    tokens, start = np.empty(count, token_of.dtype), 0
    for points in _code_points(text):
        tokens[start : start + len(points)] = token_of[points]
        start += len(points)
    return Text(source, characters, tokens)


def _code_points(text: TextIO) -> Iterator[np.ndarray]:
    """From the start, chunk by chunk, without byte order marks and with accents in one spelling."""
    text.seek(0)
    rest = ""
    while chunk := text.read(_CHUNK_CHARACTERS):
        chunk = unicodedata.normalize("NFC", rest + chunk.replace("\ufeff", ""))
        # The last letter waits for the next chunk, which may begin with its accent.
        letters = (at for at in reversed(range(len(chunk))) if not unicodedata.combining(chunk[at]))
        last_letter = next(letters, 0)
        rest = chunk[last_letter:]
        yield _as_array(chunk[:last_letter])
    yield _as_array(rest)


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
