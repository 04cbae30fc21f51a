"""A tiny layer, whose rounded factors take longer to allocate and to launch than to compute.

It rounds them all with one call, into scratch that the thread's next tiny layer writes over. So no
code of the user's may run while the scratch is in use, and none of it may be saved or returned.
It saves what `points.py` would, which can therefore run any backward that this cannot.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tightfit.core.views import CACHE_LINE
from tightfit.formats.kernels.cpu.sequences import Argument, LoopSequence, run_sequence
from tightfit.precision.small.points import CallPoint, Load, PreparedPoint, forms_of

if TYPE_CHECKING:
    from tightfit.precision.small.layers import SmallLayer

TINY_BYTES = 2**16  # in any tensor of the call
FIRST, SECOND, THIRD = Argument


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Python's memory, so it is no part of any step's peak.
        self.scratch = [bytearray(TINY_BYTES + CACHE_LINE) for _ in range(3)]


_this_thread = _PerThread()


def _tensor_in(scratch: bytearray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Aligned as torch's own tensors are, or a kernel might round differently."""
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(scratch)) % CACHE_LINE
    return torch.frombuffer(scratch, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)


def _rounding_in_place(*points: CallPoint) -> LoopSequence:
    """Of one argument for each point."""
    return LoopSequence(
        point.loops.rounding(argument, argument)
        for point, argument in zip(points, Argument, strict=False)
        if isinstance(point, PreparedPoint)
    )


def is_tiny(call: SmallLayer) -> bool:
    """Whether its factors are all rounded, and each rounding is one loop that needs no seed."""
    forward, backward = call.prepared_forward, call.prepared_backward
    if not (isinstance(forward.input, PreparedPoint) and forward.input.packs):
        return False
    if max(shape.numel() for shape in call.shapes) * call.dtype.itemsize > TINY_BYTES:
        return False
    factors = forward.input, forward.weight, backward.output
    results = forward.output, backward.input, backward.weight
    points = [*factors, *(each for each in results if each.point is not None)]
    return all(isinstance(each, PreparedPoint) and not each.loops.has_scales for each in points)


def loads_of_tiny(call: SmallLayer) -> tuple[Load, Load]:
    """How `points.py` reads the input and the weight that a `TinyLayer` has saved."""
    points: Any = call.prepared_forward
    return points.input.unpack, points.weight.round_again


class TinyLayer:
    """One thread's way to run a call that `is_tiny`, on bare tensors with the call's layouts."""

    def __init__(self, call: SmallLayer):
        forward, backward = call.prepared_forward, call.prepared_backward
        of_input, of_weight, of_gradient = (
            point.loops  # type: ignore[attr-defined]
            for point in (forward.input, forward.weight, backward.output)
        )
        with torch.inference_mode(False), torch.no_grad():
            x, weight, incoming = (
                _tensor_in(scratch, shape, call.dtype)
                for scratch, shape in zip(_this_thread.scratch, call.shapes, strict=True)
            )
            self._gradients = call.gradients_from(incoming, x, weight)
        self._input, self._weight, self._output = x, weight, call.output
        self._like_codes = _tensor_in(_this_thread.scratch[0], (x.numel(),), of_input.code_dtype)
        self._forms_in_backward = forms_of((incoming, weight, self._like_codes))
        self._of_bias, self._of_bias_gradient = forward.bias, backward.bias

        rounding_weight = of_weight.rounding(SECOND, weight.data_ptr())
        self._before_output = LoopSequence(
            [
                of_input.rounding(FIRST, x.data_ptr()),
                of_input.encoding(FIRST, THIRD),
                rounding_weight,
            ]
        )
        self._before_gradients = LoopSequence(
            [
                of_input.decoding(FIRST, x.data_ptr()),
                rounding_weight,
                of_gradient.rounding(THIRD, incoming.data_ptr()),
            ]
        )
        self._after_output = _rounding_in_place(forward.output)
        self._after_gradients = _rounding_in_place(backward.input, backward.weight)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the input's codes."""
        if bias is not None:
            bias = self._of_bias.values(bias)
        codes = torch.empty_like(self._like_codes)
        run_sequence(self._before_output.address, x.data_ptr(), weight.data_ptr(), codes.data_ptr())
        output = self._output(self._input, self._weight, bias)
        run_sequence(self._after_output.address, output.data_ptr(), 0, 0)
        return output, codes

    def backward(
        self, incoming: Tensor, weight: Tensor, codes: Tensor, needs_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The three gradients, or None if a tensor is not as it was prepared for."""
        if forms_of((incoming, weight, codes)) != self._forms_in_backward:
            return None
        before, after = self._before_gradients.address, self._after_gradients.address
        run_sequence(before, codes.data_ptr(), weight.data_ptr(), incoming.data_ptr())
        for_input, for_weight, for_bias = self._gradients(needs_bias)
        run_sequence(after, for_input.data_ptr(), for_weight.data_ptr(), 0)
        if needs_bias:
            for_bias = self._of_bias_gradient.gradient(for_bias, True)
        return for_input, for_weight, for_bias
