"""Turns a text file into one token for each character, without ever holding the whole text."""

from __future__ import annotations

import codecs
import io
import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tightfit.lab.errors import UsageError

_CHUNK_BYTES = 2**20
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
    file = file if file.seekable() else io.BytesIO(file.read())
    is_present, count = np.zeros(sys.maxunicode + 1, bool), 0
    for points in _code_points(source, file, encoding):
        is_present[points] = True
        count += len(points)
        if is_present[0]:
            raise UsageError(
                f"{source} has null characters when read as {encoding}; if it is a text, "
                "set data.encoding, such as utf-16-le or utf-32"
            )
    characters = list(map(chr, is_present.nonzero()[0]))
    if not "".join(characters).strip():
        raise UsageError(f"{source} is empty")

    token_of = (is_present.cumsum() - 1).astype(np.min_scalar_type(len(characters) - 1))
    tokens, start = np.empty(count, token_of.dtype), 0
    for points in _code_points(source, file, encoding):
        tokens[start : start + len(points)] = token_of[points]
        start += len(points)
    return Text(source, characters, tokens)


def _code_points(source: str, file: BinaryIO, encoding: str) -> Iterator[np.ndarray]:
    """Chunk by chunk, without byte order marks, and with uniform line ends and accents."""
    encoding = _with_byte_order(encoding, file)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    rest, line, is_last = "", 1, False
    while not is_last:
        is_last = not (chunk := file.read(_CHUNK_BYTES))
        try:
            text = newlines.decode(decoder.decode(chunk, is_last).replace("\ufeff", ""), is_last)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise UsageError(
                f"{source} is not {encoding} (line {line} has the byte "
                f"{error.object[error.start]:#04x}); set data.encoding, such as cp1252 or utf-16-le"
            ) from None
        line += text.count("\n")
        text = unicodedata.normalize("NFC", rest + text)
        # The last letter waits for the next chunk, which may begin with its accent.
        letters = (at for at in reversed(range(len(text))) if not unicodedata.combining(text[at]))
        end = len(text) if is_last else next(letters, 0)
        rest = text[end:]
        yield np.frombuffer(text[:end].encode("utf-32-le"), "<u4")


def _with_byte_order(encoding: str, file: BinaryIO) -> str:
    """The encoding to read with, given the byte order mark. Leaves the file at its start."""
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    if encoding == "utf-8" and start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        " ".encode(encoding)  # also refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise UsageError(f"data.encoding: unknown text encoding {encoding!r}") from None
    if (name := codecs.lookup(encoding).name) in ("utf-16", "utf-32"):
        is_big_endian = start.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        return f"{name}-{'be' if is_big_endian else 'le'}"
    return encoding
