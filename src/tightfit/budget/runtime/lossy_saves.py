"""Stores saved tensors in fewer bits, for a tape with no plan.

This changes the gradients, so it depends on nothing but the step's own operators.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from tightfit.budget.guard.guard import Guard
from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.values import Call, Value, unobserved
from tightfit.core.versions import WeaklyVersioned
from tightfit.core.views import View
from tightfit.formats.format import DTYPES
from tightfit.formats.layout import fills_its_storage
from tightfit.storage.compact import Compact, as_bits, as_lossy
from tightfit.storage.saved import Store, Stored


class LossySaves:
    def __init__(self, format: str, guard: Guard):
        self._format, self._guard = format, guard
        self._codes: weakref.WeakKeyDictionary[Value, Compact] = weakref.WeakKeyDictionary()

    def store(self, tensor: Tensor, value: Value, use: Use, beneath: Store) -> Stored | None:
        """None if the backward needs it exactly."""
        assert value.maker is not None
        if tensor.dtype not in DTYPES or not fills_its_storage(tensor):
            return None
        if use is Use.SIGN:
            codes = as_bits(tensor).stored_in(beneath)
        elif (
            use is not Use.LOSSY
            or not (tensor.requires_grad and value.maker.may_pack_lossily)
            or (value.maker.is_copy and _is_a_weights_copy(value))
        ):
            return None
        elif (found := self._codes.get(value)) is not None:
            return _Packed(tensor, found)
        else:
            codes = self._codes[value] = as_lossy(self._format, tensor).stored_in(beneath)
            # Once the tensor is freed, the plain step holds that much more than this one.
            storage, guard = tensor.untyped_storage(), self._guard
            weakref.finalize(storage, _stand_in, guard, weakref.ref(codes), storage.nbytes())
        self._guard.timeline.stand_in(codes, -codes.nbytes)
        return _Packed(tensor, codes)


def _stand_in(guard: Guard, reference: weakref.ref[Compact], nbytes: int) -> None:
    if (codes := reference()) is not None:
        guard.timeline.stand_in(codes, nbytes)


def _is_a_weights_copy(value: Value) -> bool:
    """Autocast's. Its source is no result of the step."""
    return isinstance(value.source, Call) and value.source.inputs[0].maker is None


class _Packed:
    def __init__(self, tensor: Tensor, codes: Compact):
        self._view, self._codes = View.of(tensor), codes
        self._change_guard = WeaklyVersioned(tensor)

    def load(self) -> Tensor:
        self._change_guard.check()
        return unobserved(lambda: self._view.over(self._codes.load()))
