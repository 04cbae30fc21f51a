"""Holds a rebuild to the forward's bits.

A write through `.data`, NumPy or a pointer raises no version, and may change a single element. So
each dropped tensor is read whole, as it goes and as it comes back. That finds any such write to
what it was made from, and costs less than reading those inputs, among which are the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tightfit.recompute.options import CheckpointError
from tightfit.replay.fingerprint import checksum_of_storage
from tightfit.replay.operators import Operator, outputs_of
from tightfit.replay.readings import DISCARD_GRADIENTS, read_later


def compare(expected: int | Tensor, memory: Tensor, maker: Operator | None) -> None:
    """With no `maker`, it was held. On an accelerator, the error comes as the backward ends."""
    found = checksum_of_storage(memory.untyped_storage())
    if not (isinstance(expected, int) or isinstance(found, int)):
        read_later([expected, found], functools.partial(_compare_late, maker))
    elif found != expected:
        raise CheckpointError(_other_values(maker))


def checking_its_first_output(
    function: Callable[..., Any], maker: Operator, output: Tensor
) -> Callable[..., Any]:
    """For an operator that is not known to repeat itself, or whose other outputs have gaps."""
    expected = checksum_of_storage(output.untyped_storage())

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        compare(expected, outputs_of(result)[0], maker)
        return result

    return checked


def written_after_the_forward() -> CheckpointError:
    return CheckpointError(
        "A tensor that the forward saved was changed in place, through `.data` or NumPy, after the "
        "plan's `with` had ended. The plan recomputes it, and would not see that. Make the change "
        "within the `with`, or change a clone."
    )


def _compare_late(maker: Operator | None, checksums: list[list[int]]) -> None:
    if checksums[0] != checksums[1]:
        raise CheckpointError(f"{_other_values(maker)} {DISCARD_GRADIENTS}")


def _other_values(maker: Operator | None) -> str:
    if maker is None:
        return (
            "A weight or an input that the plan recomputes from was changed through `.data` or "
            "NumPy before the backward. Make that change after the backward, or change a clone."
        )
    return (
        f"tightfit recomputed the output of {maker} and got other values than the forward. "
        "Something changed it or its inputs unseen: a write through `.data` or NumPy before the "
        "backward, a custom kernel that did not run in the first step, or another setting of "
        "torch's. Make that change after the backward, or in the first step too. A library's "
        "operator must give the same result for the same inputs. If another thread, such as a "
        "loader's, draws from torch's random generator, give it a generator of its own."
    )
