"""How the search's functions are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tightfit.formats.kernels.cpu import compiler


def compiled(function: Callable[..., Any]) -> Any:
    """The function may allocate no array.

    Numba then counts no references. It would do so atomically, for each array in each call, which
    takes twice as long as the search itself.
    """
    return compiler.compiled(function, _nrt=False)
