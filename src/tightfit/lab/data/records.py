"""Reads records through the `datasets` library: JSONL, CSV, Parquet and Hugging Face data sets."""

from __future__ import annotations

import collections
import csv
import glob
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightfit.core.names import suggestion
from tightfit.lab.data.json_records import JsonRecords, open_lines
from tightfit.lab.errors import UsageError, first_line, optional_module
from tightfit.lab.files import user_path

_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_SAVED_TO_DISK = ("dataset_dict.json", "state.json")
_ONLY_SPLIT = "train"
_CSV_RULES = (
    "the first row must name the fields, a text with a delimiter needs quotes, and a delimiter "
    "other than the comma needs data.delimiter"
)
_LONGEST_CELL = 2**31 - 1  # characters
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")  # of UTF-16's surrogates, which JSON can spell
Splits = Mapping[str, Any]  # each is a `datasets.Dataset`, or `JsonRecords`


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSED


def _suffix_of(path: Path) -> str:
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def kind_of(path: Path) -> str | None:
    """The kind of records that a file holds, by its name."""
    return _KINDS.get(_suffix_of(path))


@dataclass
class RecordReader:
    encoding: str = "utf-8"
    delimiter: str | None = None
    subset: str | None = None

    @contextmanager
    def opening(self, name: str, on_hub: bool = False) -> Iterator[Splits]:
        """`name` is a file or a folder, or if `on_hub` may also be the name of a data set."""
        datasets = optional_module("datasets", f"reading the records of {name}")
        # A cache of its own, since the library's would keep a copy of every version of a file.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            with self._naming_the_cause(name), _quiet(datasets):
                path = user_path(name)
                if path.is_dir():
                    splits = self._folder(datasets, path, cache)
                elif on_hub and not path.exists():
                    splits = datasets.load_dataset(name, self.subset)
                elif not path.stat().st_size:
                    raise UsageError(f"{name} is empty")
                else:
                    splits = {_ONLY_SPLIT: self._files(datasets, [path], cache)}
            yield splits

    def _folder(self, datasets: Any, folder: Path, cache: str) -> Splits:
        if any((folder / name).exists() for name in _SAVED_TO_DISK):
            saved = datasets.load_from_disk(str(folder))
            return saved if isinstance(saved, dict) else {_ONLY_SPLIT: saved}
        where = {"path": str(folder.absolute()), "name": self.subset, "cache_dir": cache}
        builder = datasets.load_dataset_builder(**where)
        if builder.name not in ("csv", "json"):
            splits: Splits = datasets.load_dataset(**where)
            return splits
        return {
            str(split): self._files(datasets, [*map(Path, files)], cache)
            for split, files in builder.config.data_files.items()
        }

    def _files(self, datasets: Any, files: Sequence[Path], cache: str) -> Any:
        patterns = [glob.escape(str(file.absolute())) for file in files]
        if (kind := kind_of(files[0])) is None:
            raise UsageError(
                f"{files[0]} is not known to hold records, as a name that ends in "
                f"{', '.join(_KINDS)} is; for a plain text, use data=text without data.field"
            )
        if kind == "parquet":
            return datasets.Dataset.from_parquet(patterns, cache_dir=cache)
        if kind == "json":
            return JsonRecords(files, self.encoding)
        options: dict[str, Any] = {"cache_dir": cache, "encoding": self.encoding}
        usual = "\t" if _suffix_of(files[0]) == ".tsv" else ","
        options |= {"sep": (self.delimiter or usual).replace("\\t", "\t"), "na_filter": False}
        options["index_col"] = False  # or a row with one cell too many would lose its first
        for file in files:
            _check_quotes(file, options["sep"], self.encoding)
        # Every cell is text. Pandas would make 007 a number, and NA a missing value.
        names = datasets.Dataset.from_csv(patterns[:1], nrows=1, **options).column_names
        features = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
        return datasets.Dataset.from_csv(patterns, features=features, **options)

    @contextmanager
    def _naming_the_cause(self, name: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Length of header")  # pandas would drop cells
                yield
        except UsageError:
            raise
        except Exception as wrapped:  # the library, pandas and Arrow each have many types
            error: BaseException = wrapped
            while type(error).__name__ == "DatasetGenerationError" and error.__cause__:
                error = error.__cause__
            cause = getattr(error, "strerror", None) or first_line(error)
            if isinstance(error, UnicodeError):
                cause = f"it is not {self.encoding}; set data.encoding, such as cp1252 or utf-16"
            elif "corresponds to no data" in cause:
                cause = "it has no records"
            elif type(error).__name__ == "ParserWarning":
                cause = f"a row has more cells than the first; {_CSV_RULES}"
            elif type(error).__name__ == "ParserError":
                cause = f"{cause.rpartition('error: ')[2]}; {_CSV_RULES}"
            raise UsageError(f"data.path: cannot read {name}: {cause}") from wrapped


def _check_quotes(file: Path, delimiter: str, encoding: str) -> None:
    """Pandas would drop quotes that do not enclose a whole cell, or join the rows between them."""
    if len(delimiter) != 1:
        return
    longest = csv.field_size_limit(_LONGEST_CELL)
    with open_lines(file, encoding) as lines:
        rows = csv.reader(lines, delimiter=delimiter, strict=True)
        try:
            collections.deque(rows, maxlen=0)
        except csv.Error:
            raise UsageError(
                f"data.path: at or before line {rows.line_num:,} of {file}, a cell starts with a "
                "quote but does not end with it. Put quotes around such a cell and double those "
                "within it, or save the records as JSONL"
            ) from None
        finally:
            csv.field_size_limit(longest)


@contextmanager
def _quiet(datasets: Any) -> Iterator[None]:
    """The library logs each error that it then raises, and draws a bar for each file."""
    level, has_bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)
        if has_bars:
            datasets.enable_progress_bars()


def split_named(splits: Splits, name: str, key: str, source: str) -> Any:
    if name not in splits:
        raise UsageError(f"{key}: {source} has no split {name!r}; it has {', '.join(splits)}")
    return splits[name]


def fields_in(records: Any) -> str:
    """A clause for a message."""
    fields = records.column_names
    others = [sign for sign in ";\t|," if any(sign in field for field in fields)]
    advice = f" (if {others[0]!r} separates them, set data.delimiter)" if others else ""
    return f"its fields are {', '.join(map(repr, fields))}{advice}"


def _values_of(records: Any, field: str) -> Iterator[Any]:
    if isinstance(records, JsonRecords):
        return (record.get(field) for record in records)
    batches = records.with_format(None).select_columns(field).iter(batch_size=1000)
    return (value for batch in batches for value in batch[field])


def texts_in(records: Any, field: str | None, source: str) -> Iterator[str]:
    if field is None:
        raise UsageError(f"data.field must name the text in {source}; {fields_in(records)}")
    if field not in (fields := records.column_names):
        near = suggestion(field, fields)
        raise UsageError(f"data.field: {source} has no {field!r}{near}; {fields_in(records)}")
    for number, text in enumerate(_values_of(records, field), start=1):
        if not isinstance(text, str):
            found = f"no {field!r}" if text is None else f"a {type(text).__name__} as {field!r}"
            raise UsageError(
                f"data.field: record {number:,} of {source} has {found}, where a text is needed; "
                + fields_in(records)
            )
        if half := _HALF_A_PAIR.search(text):
            raise UsageError(
                f"data.field: record {number:,} of {source} has {half[0]!r}, which is only half "
                "of a character; the text was probably cut there"
            )
        yield text
