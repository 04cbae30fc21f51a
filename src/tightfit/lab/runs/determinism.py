"""Applies `deterministic=`, for the length of one job."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tightfit.lab.errors import UsageError, say_once

_WORKSPACE, _FIXED_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
_REFUSAL = re.compile(r"(.+?) does not have a deterministic implementation")


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Enter it before CUDA starts. The next job of a sweep finds torch's settings as they were."""
    # cuBLAS allocates its workspace once, so the variable must not change while CUDA runs.
    sets_workspace = _WORKSPACE not in os.environ and not torch.cuda.is_initialized()
    if sets_workspace:
        os.environ[_WORKSPACE] = _FIXED_WORKSPACE
    elif _WORKSPACE not in os.environ:
        say_once(
            "warning: CUDA started before this job, so its last bits may differ from those of a "
            f"run on its own; export {_WORKSPACE}={_FIXED_WORKSPACE} for the whole sweep"
        )
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except Exception as error:
        original: BaseException = error
        while original.__cause__ is not None:  # the lab may have wrapped torch's error
            original = original.__cause__
        if (refusal := _REFUSAL.match(str(original))) is None:
            raise
        raise UsageError(
            f"deterministic=true, but torch has no deterministic kernel for {refusal[1]}; "
            "change the model, or start a run without that key"
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = benchmark
        if sets_workspace and not torch.cuda.is_initialized():
            os.environ.pop(_WORKSPACE, None)
