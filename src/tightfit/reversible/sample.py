"""Notices gross differences where rounding errors rule out a comparison of bits."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.core.views import inner_tensors, parts_of
from tightfit.replay.readings import read_later

_ELEMENTS = 256
_GROSS = 0.5
# In full precision, an input that is this near does not move most of the output by that much.
_NEAR_INPUT, _FAR_OUTPUT = 1e-5, 1e-3


def _thinned(tensor: Tensor) -> Tensor:
    tensor = parts_of(tensor)[0] if inner_tensors(tensor) else tensor  # such as a DTensor's shard
    spacing = tensor.numel() // _ELEMENTS | 1  # odd, so as not to fall in step with the rows
    places = torch.arange(0, tensor.numel(), spacing, device=tensor.device)[:_ELEMENTS]
    values = tensor.detach().take(places)
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Sample:
    """A few elements of a float branch's input and output, from the first forward."""

    def __init__(self, input: Tensor, output: Tensor, rounds: bool):
        """A branch that `rounds` to fewer bits may turn the least drift into a large difference."""
        self._input, self._output, self._rounds = _thinned(input), _thinned(output), rounds

    def compare(self, input: Tensor, output: Tensor, error: Callable[[], Exception]) -> None:
        """Raises `error` if drift cannot explain the difference, or has spoilt the gradients."""
        miss, size = (_thinned(output) - self._output).abs(), self._output.norm()
        is_wrong = miss.norm() > _GROSS * size
        if not self._rounds:
            is_near = (_thinned(input) - self._input).norm() <= _NEAR_INPUT * self._input.norm()
            moved = miss > _FAR_OUTPUT * self._output.abs().mean()
            is_wrong |= is_near & (2 * moved.sum() > len(moved))
        read_later([(is_wrong & (size > 0)).long().view(1)], functools.partial(_raise_if, error))


def _raise_if(error: Callable[[], Exception], is_wrong: list[list[int]]) -> None:
    if is_wrong[0][0]:
        raise error()
