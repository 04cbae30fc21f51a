"""What a call of one of torch's functions does besides returning a result.

The watcher asks this about every call, so what follows from the function alone is worked out once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.replay.drawing import may_draw

ADDING_A_HOOK = frozenset({Tensor.register_hook, Tensor.retain_grad})
BACKWARDS = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})
SET_DATA = vars(Tensor.__base__)["data"].__set__
_SHARING_MEMORY = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})
RAW_ACCESS = _SHARING_MEMORY | {Tensor.data_ptr}
NORMS = frozenset({F.batch_norm, F.group_norm, F.instance_norm, F.layer_norm})
KEYWORDS_WITH_EFFECTS = frozenset({"inplace", "out", "generator", "max_norm"})

_FIRST_ARGUMENT = slice(1)
_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__"} | {f"__i{name}__" for name in _ARITHMETIC.split()}
# These update running statistics, though neither their name nor the version counter shows it.
_STATISTICS = {
    F.batch_norm: slice(1, 3),
    F.instance_norm: slice(1, 3),
    torch.batch_norm: slice(3, 5),
    torch.instance_norm: slice(3, 5),
    torch.native_batch_norm: slice(3, 5),
}
# Autograd saves their random slopes before the kernel draws them.
_RRELUS = frozenset({"rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_"})


class Effects(NamedTuple):
    written: slice | None = None  # of the positional arguments
    writes_later: bool = False  # at a moment that no call shows, as NumPy may
    may_draw: bool = False
    bypasses_the_graph: bool = False  # it is a hook, a backward, raw access, or new `.data`


NO_EFFECTS = Effects()


@functools.lru_cache(maxsize=4096)
def effects_of(function: Any) -> Effects:
    """Those of every call. One of the `KEYWORDS_WITH_EFFECTS` may add others."""
    name = getattr(function, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    written = _STATISTICS.get(function)
    if is_in_place or name in _IN_PLACE_OPERATORS:
        written = _FIRST_ARGUMENT
    effects = Effects(
        written=written,
        writes_later=function in _SHARING_MEMORY or name in _RRELUS,
        may_draw=may_draw(function),
        bypasses_the_graph=function in ADDING_A_HOOK | BACKWARDS | RAW_ACCESS | {SET_DATA},
    )
    return NO_EFFECTS if effects == NO_EFFECTS else effects


def written_by(
    function: Any, effects: Effects, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """The arguments that this call changes in place. Each is a tensor, a list of them, or None."""
    positions = _FIRST_ARGUMENT if kwargs.get("inplace") else effects.written
    written: Sequence[Any] = ()
    if positions is not None:
        written = args[positions] or [*kwargs.values()][:1]
    if "out" in kwargs:
        return [*written, kwargs["out"]]
    if function is F.instance_norm:
        return [*written, kwargs.get("running_mean"), kwargs.get("running_var")]
    if function in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
        return args[1:2]  # it renormalises its weight
    return written
