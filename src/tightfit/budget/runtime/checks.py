"""Holds a rebuild to the forward's bits.

A write through `.data`, NumPy or a pointer raises no version, and may change a single element. So
each dropped tensor is read whole, as it goes and as it comes back. That finds any such write to
what it was made from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tightfit.formats.layout import fills_its_storage
from tightfit.recompute.escapes import expect_equal
from tightfit.replay.fingerprint import checksum_of_storage, fingerprint
from tightfit.replay.operators import Operator, outputs_of


def check_rebuilt(expected: int | Tensor, rebuilt: Tensor, maker: Operator | None) -> None:
    found = checksum_of_storage(rebuilt.untyped_storage())
    expect_equal(expected, found, lambda: _other_values(maker))


def checksum_of_input(tensor: Tensor) -> int | Tensor:
    """Of just what a call reads, which may be one batch of a data set that is being filled."""
    if fills_its_storage(tensor):
        return checksum_of_storage(tensor.untyped_storage())
    checksum = fingerprint(tensor, whole=True)
    return 0 if checksum is None else checksum


def check_input(expected: int | Tensor, tensor: Tensor) -> None:
    """For a rebuild from lossy copies, whose result cannot be compared with the forward's."""
    shape = tuple(tensor.shape)
    expect_equal(expected, checksum_of_input(tensor), lambda: _changed_input(shape))


def checking_its_first_output(
    function: Callable[..., Any], maker: Operator, output: Tensor
) -> Callable[..., Any]:
    """For an operator that is not known to repeat itself, or whose other outputs have gaps."""
    if not fills_its_storage(output):  # the rest may be unwritten
        return function
    expected = checksum_of_storage(output.untyped_storage())

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        check_rebuilt(expected, outputs_of(result)[0], maker)
        return result

    return checked


def written_once_saved() -> str:
    return (
        "A tensor that the forward had saved was then changed through `.data`, NumPy or a pointer. "
        "The plan does not keep it, and so the backward would not see that. Change a clone, or "
        "make the change within the `with`, and while planning too."
    )


def _changed_input(shape: tuple[int, ...]) -> str:
    return (
        f"A weight or an input of shape {shape}, which the plan recomputes from, was changed "
        "through `.data` or NumPy. Make that change after the backward, or change a clone."
    )


def _other_values(maker: Operator | None) -> str:
    return (
        f"tightfit recomputed the output of {maker} and got other values than the forward. "
        "Something changed it or its inputs unseen: a write through `.data` or NumPy before the "
        "backward, a custom kernel that did not run in the first step, or another setting of "
        "torch's. Make that change after the backward, or in the first step too. A library's "
        "operator must give the same result for the same inputs. If another thread, such as a "
        "loader's, draws from torch's random generator, give it a generator of its own."
    )
