"""What a run holds whatever its steps do: its weights and its optimisers' state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from tightfit.core.views import is_paged, is_plain, is_weight
from tightfit.fit.figures import RunFigures
from tightfit.fit.optimizers import Optimizers
from tightfit.fit.paging import check_room
from tightfit.fit.run_guard import RunGuard
from tightfit.fit.tensors import gradient_bytes, tensors_held_by
from tightfit.storage.gauge import allocated
from tightfit.storage.live_timeline import Peaks
from tightfit.storage.timeline import Fate, Role, storages_on

_SAMPLES = 32  # tensors of a weight's size, that trying an optimiser on three weights may take


class Residents:
    """Tells the guard of what its gauge cannot see: memory that is older, or is yet to come."""

    def __init__(self, guard: RunGuard, optimizers: Optimizers, figures: RunFigures):
        self._guard, self._optimizers, self._figures = guard, optimizers, figures
        self._timeline, self._device = guard.timeline, guard.gauge.device
        self._older_bytes = 0  # that count in this step only
        self._older_batches: set[int] = set()  # the identities of their storages

    def include_older_memory(self, model: nn.Module) -> None:
        """The weights, gradients and state count, though they were allocated before `fit`."""
        weights = [*tensors_held_by(model), *self._optimizers.weights()]
        gradients = [w.grad for w in weights if w.is_leaf and w.grad is not None]
        held = [*weights, *gradients, *self._optimizers.state_tensors()]
        storages = storages_on(self._device, held)
        if self._guard.pages is not None:
            storages |= self._guard.pages.memories()
        self._timeline.mark()
        self._guard.model_storages |= storages_on(self._device, weights)
        self._guard.gauge.include(storages)
        timeline = self._timeline
        timeline.hold(Role.WEIGHT, weights, self._device)
        self._figures.weights = timeline.bytes_of(Role.WEIGHT)
        self._figures.unpaged_weights = timeline.bytes_of(Role.WEIGHT, Fate.KEPT)
        sizes = (span.nbytes for span in timeline.held(Role.WEIGHT))
        self._figures.largest_weight = max(sizes, default=0)

    def hold_gradients(self, weights: Iterable[Tensor]) -> int:
        """Puts those that exist now on the timeline, and returns their bytes."""
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self._timeline.hold(Role.GRADIENT, gradients, self._device)
        return self._timeline.bytes_of(Role.GRADIENT)

    def begin_step(self, older_bucket_bytes: int) -> None:
        """DDP's first buckets may be older than the count, so that the gauge has missed them."""
        self._older_batches.clear()
        self._add_older(older_bucket_bytes - self._older_bytes)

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
            self._guard.try_to_make_room(max(nbytes, 0))
            self._timeline.mark()
            self._guard.gauge.add(nbytes)
            self._older_bytes += nbytes
            self._guard.make_room(0)

    def follow_the_optimizers(self, model: nn.Module, trained: int) -> bool:
        """Returns whether they have changed, or the number of `trained` weights has."""
        has_changed = self._optimizers.count_again(
            self._device, trained, self._make_room_for_samples
        )
        if has_changed:
            self.include_older_memory(model)
            self._note_state()
            self.check_room_to_page(model)
        return has_changed

    def _make_room_for_samples(self) -> None:
        """An optimiser's needs are found by running a copy of it on sample weights."""
        guard = self._guard
        if guard.pages is not None and not guard.gauge.sees_each_allocation:
            guard.try_to_make_room(_SAMPLES * self._figures.largest_weight)

    def leave_out_unused_weights(self) -> None:
        """Call it after a backward. Only the weights that have a gradient will get state."""
        if self._optimizers.may_gain_state:
            self._optimizers.count_state(self._device, after_a_backward=True)
            self._note_state()

    def _note_state(self) -> None:
        future, guard, timeline = self._optimizers.future_state, self._guard, self._timeline
        guard.future_state, guard.future_state_on_device = future.total, future.on_device
        timeline.hold(Role.STATE, self._optimizers.state_tensors(), self._device)
        self._figures.state = timeline.bytes_of(Role.STATE) + future.total
        self._figures.unpaged_state = timeline.bytes_of(Role.STATE, Fate.KEPT) + future.on_device

    def update_bytes(self) -> int:
        """What an update would now take, with all that is held."""
        return (
            self._guard.unpaged_bytes()
            + self._guard.future_state_on_device
            + self._optimizers.scratch
        )

    def plain_peak(self, peaks: Peaks) -> int:
        """Of the step that has just ended and its update, once all the state has been made."""
        guard = self._guard
        held = guard.timeline.plain_now()
        return max(peaks.plain, held + self._optimizers.needs.plain_scratch) + guard.future_state

    def note_what_is_paged(self) -> None:
        """For the report: the most bytes of each role that have had to leave the device."""
        if (pages := self._guard.pages) is not None:
            now = Counter[Role]()
            for page in pages.pages():
                if page.home is not None:
                    now[page.role] += page.nbytes
            self._figures.paged |= now

    def check_room_to_page(self, model: nn.Module) -> None:
        if (pages := self._guard.pages) is not None:
            trained = [w for w in model.parameters() if w.requires_grad and is_paged(w)]
            total = self._figures.weights + gradient_bytes(trained, self._device)
            check_room(pages.pager, total + self._figures.state - self._guard.limit(0))
