"""Errors that the user can fix, and how any error is shown in one line."""

from __future__ import annotations

import functools
import importlib
import logging
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from yaml import MarkedYAMLError, YAMLError


class UsageError(Exception):
    """Something the user can fix. It is shown as one line, with no traceback."""


EXPECTED = (UsageError, HydraException, OSError, YAMLError)
"""The errors that need no traceback."""


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Reports a ValueError as the fault of a config key."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{key}: {error}") from None


@contextmanager
def exiting_in_one_line(with_traceback: bool = False, on_ctrl_c: str = "") -> Iterator[None]:
    """Wraps a command, so that an expected error or Ctrl-C ends it with one line."""
    try:
        yield
    except EXPECTED as error:
        if with_traceback:
            raise
        sys.exit(f"error: {one_line(error)}")
    except KeyboardInterrupt:
        print(on_ctrl_c or "interrupted", file=sys.stderr)
        sys.exit(130)


def optional_module(name: str, purpose: str) -> Any:
    """Imports a library that only some of the lab needs."""
    for client in ("httpx", "httpx2"):  # Hydra would print each request to Hugging Face's hub
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"{purpose} needs {name} ({error}): pip install {name}") from None


def one_line(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark) is not None:
        is_tab = repr("\t") in str(error.problem)
        problem = "YAML allows no tab here; use spaces" if is_tab else error.problem
        return f"{mark.name}, line {mark.line + 1}: {problem}"
    if isinstance(error, HydraException):
        cause = error.__cause__
        is_news = cause is not None and str(cause) not in str(error)
        return first_line(error) + (f": {first_line(cause)}" if cause and is_news else "")
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def say_once(line: str) -> None:
    """Prints to stderr, and stays silent when a later job of a sweep has the same to say."""
    print(line, file=sys.stderr, flush=True)


def as_override(key: str, value: Path | str) -> str:
    """`key=value`, quoted so that it passes both the shell and Hydra's grammar."""
    text = str(value)
    if not re.fullmatch(r"[\w./-]+", text, re.ASCII):
        text = QuotedString(text, Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")
