"""Reads JSON and JSONL records with Python's own parser.

The `datasets` library reads them through Arrow, which takes a text such as "2024-01-02" for a time,
and cannot give its spelling back.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem


@contextmanager
def open_lines(file: Path, encoding: str) -> Iterator[Iterator[str]]:
    """It unpacks a compressed file, and leaves the line ends as they are."""

    def checked(lines: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(lines, start=1):
            if "\0" in line:  # as UTF-16 without a byte order mark has, if read as UTF-8
                raise ValueError(
                    f"line {number:,} has null characters when read as {encoding}; remove them, "
                    "or set data.encoding, such as utf-16-le"
                )
            yield line.removeprefix("\ufeff")

    with OpenFile(LocalFileSystem(), str(file), "rt", "infer", encoding, newline="") as text:
        yield checked(text)


class JsonRecords:
    """Making it reads the files once, so that damage raises a ValueError at once."""

    def __init__(self, files: Sequence[Path], encoding: str):
        self._files, self._encoding = files, encoding
        self.column_names = list(dict.fromkeys(key for record in self for key in record))
        if not self.column_names:
            raise ValueError("it has no records")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for file in self._files:
            with open_lines(file, self._encoding) as lines:
                is_json = ".json" in map(str.lower, file.suffixes[-2:])  # and not .jsonl
                values = _whole(list(lines)) if is_json else _line_by_line(lines)
                for number, value in enumerate(values, start=1):
                    if not isinstance(value, dict):
                        raise ValueError(f"record {number:,} is not an object with fields")
                    yield value


def _whole(lines: list[str]) -> Iterable[Any]:
    try:
        value = json.loads("".join(lines))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # many a .json file has a record on each line
            return _line_by_line(lines)
        raise ValueError(f"line {error.lineno:,} is not JSON: {error.msg}") from None
    return value if isinstance(value, list) else [value]


def _line_by_line(lines: Iterable[str]) -> Iterator[Any]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number:,} is not JSON: {error.msg}") from None
