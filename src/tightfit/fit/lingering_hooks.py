"""Guards what a method such as `training_step` saves between its calls of the model's parts.

Nothing tells when such a method ends. So after a part's call, the guard's saved-tensor hooks stay
on until the next call or backward, or until the graph is gone. They are put on only when there are
no others, so that no context of the user's can take them off in place of its own.
"""

from __future__ import annotations

import threading
import weakref

from torch import Tensor

from tightfit.budget.guard.guard import Guard
from tightfit.core.torch_private.graph import innermost_saved_tensor_hooks, pop_saved_tensor_hooks
from tightfit.storage.saved import Kept, Stored, push_store


class LingeringHooks:
    def __init__(self, guard: Guard):
        self._guard = guard
        self._thread: int | None = None

    def open(self) -> None:
        holding = next(iter(self._guard.live_holdings()), None)
        if holding is not None and innermost_saved_tensor_hooks() is None:
            # The oldest saved tensor lives longest, so its end is that of the graph.
            self._watch = weakref.ref(holding, lambda _: self.close())
            self._thread = threading.get_ident()
            push_store(self._store)

    def _store(self, tensor: Tensor) -> Stored:
        return self._guard.save(tensor, Kept)

    def close(self) -> None:
        hooks = innermost_saved_tensor_hooks() if self._thread == threading.get_ident() else None
        if hooks is not None and hooks[0] == self._store:
            pop_saved_tensor_hooks()
            self._thread = None
