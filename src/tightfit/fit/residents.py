"""What a run holds whatever its steps do: weights, optimiser state, and where that state waits."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from tightfit.budget.guard.guard import Peaks
from tightfit.core.views import is_plain, is_weight
from tightfit.fit.limits import RunGuard
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.timeline import Timeline, storages_on, tensors_held_by
from tightfit.optim.needs import bytes_on
from tightfit.storage.gauge import allocated


class Residents:
    """Tells the guard of what its gauge cannot see: memory that is older, or is yet to come."""

    def __init__(self, guard: RunGuard, optimizers: Optimizers, timeline: Timeline):
        self._guard, self._optimizers, self._timeline = guard, optimizers, timeline
        self._device = guard.gauge.device
        self._away = guard.stand_in(self, 0)
        self._older_bytes = 0  # that count in this step only
        self._older_batches: set[int] = set()  # the identities of their storages

    @property
    def away_state(self) -> int:
        return self._away.nbytes

    def include_older_memory(self, model: nn.Module) -> None:
        weights = [*tensors_held_by(model), *self._optimizers.weights()]
        gradients = [w.grad for w in weights if w.is_leaf and w.grad is not None]
        held = [*weights, *gradients, *self._optimizers.resident_state(self._device)]
        self._guard.observe()
        self._guard.model_storages |= storages_on(self._device, weights)
        self._guard.gauge.include(storages_on(self._device, held))
        self._timeline.weights = bytes_on(self._device, weights)

    def begin_step(self, older_buckets: int) -> None:
        """`older_buckets` is the bytes of those of DDP's that the gauge has missed."""
        self._older_batches.clear()
        self._add_older(older_buckets - self._older_bytes)

    def count_batch(self, tensors: Sequence[Tensor]) -> None:
        """Of a slice of a data set that was there before, only the slice counts."""
        for tensor in tensors:
            if not is_plain(tensor) or tensor.device != self._device or is_weight(tensor):
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self._older_batches and self._guard.gauge.has_missed(storage):
                self._older_batches.add(id(storage))
                self._add_older(allocated(min(tensor.nbytes, storage.nbytes()), self._device))

    def _add_older(self, nbytes: int) -> None:
        if nbytes:
            self._guard.observe()
            self._guard.gauge.add(nbytes)
            self._older_bytes += nbytes
            self._guard.make_room(0)

    def follow_the_optimizers(self, model: nn.Module, trained: int) -> bool:
        """Returns whether they have changed, or the number of `trained` weights has."""
        has_changed = self._optimizers.count_again(self._device, trained)
        if has_changed:
            self.include_older_memory(model)
            self._note_state()
        return has_changed

    def leave_out_unused_weights(self) -> None:
        """Call it after a backward. Only the weights that have a gradient will get state."""
        if self._optimizers.may_gain_state:
            self._optimizers.count_state(self._device, after_a_backward=True)
            self._note_state()

    def _note_state(self) -> None:
        state, guard = self._optimizers.state, self._guard
        guard.unmade_state, guard.unallocated = state.unmade, state.unallocated
        guard.observe()
        guard.stood_in.change(self._away, state.away)
        self._timeline.state = state.resident + state.away + state.unmade
        self._timeline.resident_state = state.resident + state.unallocated

    def update_bytes(self) -> int:
        """What an update would now take, with all that is held."""
        return self._guard.gauge.live() + self._guard.unallocated + self._optimizers.scratch

    def plain_peak(self, peaks: Peaks) -> int:
        """Of the step that has just ended and its update, once all the state has been made."""
        guard = self._guard
        held = guard.plain_now()
        return max(peaks.plain, held + self._optimizers.needs.plain_scratch) + guard.unmade_state

    def send_state_away(self) -> bool:
        """Returns whether there was any to send."""
        if self._optimizers.is_away or not self._optimizers.can_send_state_away:
            return False
        self._keep_state_away(True)
        return True

    def choose_the_states_place(self, peaks: Peaks) -> None:
        """Moving a byte of state costs about what recomputing one does, but all of it has to go."""
        guard, optimizers = self._guard, self._optimizers
        if not optimizers.can_send_state_away:
            return
        needs, budget = optimizers.needs, guard.budget_bytes(self.plain_peak(peaks))
        to_bring_home = self._timeline.state - optimizers.state.resident
        update = guard.gauge.live() + to_bring_home + needs.scratch
        shortfall = peaks.all_kept + to_bring_home - budget
        is_quicker_to_recompute = 2 * shortfall <= min(needs.state, guard.saved.total())
        must_go = update > budget or not is_quicker_to_recompute
        if must_go or self._timeline.steps == 0:  # later it stays away, so as not to go to and fro
            self._keep_state_away(must_go)

    def _keep_state_away(self, is_away: bool) -> None:
        if is_away != self._optimizers.is_away:
            with self._guard.own_work():
                self._optimizers.keep_state_away(is_away)
                self._optimizers.count_state(self._device)
                self._note_state()
