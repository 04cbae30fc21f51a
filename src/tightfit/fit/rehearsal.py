"""The function that `fit` hands to `plan`: the model's real call, amid a stand-in for the loop."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.core.nodes import attach
from tightfit.core.torch_private import after_this_backward, no_autocast, no_dispatch_modes
from tightfit.fit.calls import Call, Copies, tensors_within
from tightfit.fit.habits import Habits, OutputSizes, differentiable, guess, sizes_of
from tightfit.logits.deferred import Deferred
from tightfit.wrapping import Forward

_SPARE_TILES = 1 / 16  # of the logits


class Rehearsal:
    """The stand-in takes the loop's memory, but hides its operators from the plan.

    That is because the plan will be open around the model's call alone.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        call: Call,
        habits: Habits | None,
        device: torch.device,
    ):
        """Without `habits`, the first run guesses them."""
        self._forward, self._device = forward, device
        self._copies, self._autocast = Copies(call, model), call.autocast
        self._is_guessed, self.habits = habits is None, habits or Habits()
        self.sizes = OutputSizes([], 0, 0)  # as of the last run
        self._held: object = None

    def run(self) -> Tensor:
        self.end()
        with no_dispatch_modes():
            args, kwargs = self._copies.fresh()
            carried = self._blank(self.habits.carries * self.sizes.in_memory)
        with ExitStack() as casts:
            for device, dtype, is_cached in self._autocast:
                casts.enter_context(torch.autocast(device, dtype, cache_enabled=is_cached))
            output = self._forward(*args, **kwargs)
        del carried
        with no_dispatch_modes(), no_autocast():
            outputs = differentiable(output)
            self.sizes = sizes_of(output, tensors_within((args, kwargs)))
            if self._is_guessed:
                self.habits = guess(outputs)
            copy = self._blank(self.habits.copies * self.sizes.in_all)
            self._held = copy, output if self.habits.holds else None
            read = [x for n, x in enumerate(outputs) if n in self.habits.reads and x.numel() > 1]
            losses = [each for each in outputs if each.numel() == 1]
            del output, outputs, copy
            is_tiled = self.habits.is_tiled and [*map(type, read)] == [Deferred]
            if len(read) != 1 or not (is_tiled or self.habits.is_cross_entropy):
                return self._other_loss(losses, read)
            # A longer formula than the cross-entropy's has more tiles alive at once.
            spare = 0 if self.habits.is_cross_entropy else _SPARE_TILES * read[0].nbytes
            self._held = self._held, self._blank(spare)
            return self._other_loss([*losses, self._cross_entropy(read.pop())], [])

    def end(self) -> None:
        self._held = None

    def doubt(self) -> int:
        """How many more bytes the loop may take, if its habits were guessed wrong."""
        if not self._is_guessed:
            return 0
        if self.habits.is_cross_entropy:  # it may be another loss, which cannot run in tiles
            return self.habits.extra_bytes(self.sizes)
        return 0 if self.habits.holds else self.sizes.in_memory

    def _blank(self, nbytes: float) -> Tensor:
        return torch.empty(int(nbytes), dtype=torch.uint8, device=self._device)

    def _cross_entropy(self, logits: Tensor) -> Tensor:
        """Spelled with torch's own operator, for a plan can tile only from the model's head."""
        rows = logits.flatten(0, -2) if logits.dim() > 1 else logits[None]
        logp = torch.ops.aten.log_softmax(rows.float() if self.habits.upcasts else rows, 1)
        return F.nll_loss(logp, torch.zeros(len(rows), dtype=torch.long, device=rows.device))

    def _other_loss(self, losses: list[Tensor], read: list[Tensor]) -> Tensor:
        nbytes, habits = sum(each.numel() * each.itemsize for each in read), self.habits
        forms: list[dict[str, Any]] = [
            {"size": each.shape, "dtype": each.dtype, "device": each.device}
            for each in (*losses, *read)
        ]
        saved, device = [self._blank(habits.saved * nbytes)], self._device

        def backward(_: object) -> list[Tensor]:
            size = int(max(habits.scratch - 1, 0) * nbytes)
            saved.append(torch.empty(size, dtype=torch.uint8, device=device))
            gradients = [torch.ones(**form) for form in forms]
            saved.clear()
            after_this_backward(self.end)  # if the next run freed it, torch's profiler would warn
            return gradients

        # An output that needs no gradient gives a step with no backward, which is planned as well.
        inputs = [*losses, *read, torch.zeros((), device=device, requires_grad=True)]
        return attach(inputs, [torch.zeros((), device=device)], backward)[0]
