"""Looks up private names so that a torch which lacks one loses only the features that call it."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, NoReturn

import torch


def bind(path: str) -> Any:
    """What torch has at `path`, such as "_C._is_tracing"; or else a function that raises."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return functools.partial(_report_missing, path)


def _report_missing(path: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        f"This part of tightfit needs torch.{path}, which torch {torch.__version__} does not have. "
        "Upgrade tightfit, or install an earlier torch."
    )
