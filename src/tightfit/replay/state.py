"""Everything a forward reads besides its arguments, recorded so that it can run again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.objects import Location, Walk
from tightfit.core.restoring import Restoring, Undos
from tightfit.core.torch_private.graph import next_node_number
from tightfit.core.torch_private.hooks import next_hook_number
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import exact_copy
from tightfit.replay import watch
from tightfit.replay.generators import GENERATOR_TYPES
from tightfit.replay.graph import is_made_since, made_since
from tightfit.replay.inner_backward import ReachedLeaves
from tightfit.replay.modules import Modules
from tightfit.replay.own_draws import is_global
from tightfit.replay.python_state import SCRIPT_TYPES, PythonState, Snapshot
from tightfit.replay.random_state import RandomState
from tightfit.replay.settings import Settings
from tightfit.replay.turns import turn
from tightfit.replay.writes import Writes, storage_key


class ReplayState(watch.Observer):
    """Random generators, settings, modules, tensors that change in place, and Python's objects.

    Run the forward within `recording`, and again, any number of times, after `enter_replay`. What
    cannot be rewound is not noticed here: the caller compares the values that come out.
    """

    def __init__(self, is_a_trial: bool = False):
        """A trial may run again after the recording, and what those runs change is rewound too."""
        self._is_a_trial, self._is_recorded = is_a_trial, False
        self.random = RandomState()
        self.settings = Settings()
        self.writes = Writes()
        self.python = PythonState(is_a_trial)
        self._modules = Modules(self.writes)
        self.inputs_before_write: dict[int, Tensor] = {}
        """Copies of the inputs that the forward changed in place, by their position."""
        self.added_hooks = self.has_lazy_module = self.changed_older_result = False
        self.assigned_data = self.drew_within_cudnn = False
        self.unchecked_writes = 0
        """Counts the writes that may get past autograd's check, as one through `.data` does."""
        self.wrote_only_small_buffers = True
        """Whether all of those were to buffers that it copied at the start, as a batch norm's."""
        self.has_deferred_write = False
        """Whether memory may be written at a moment that the watcher does not see."""
        self.start, self._first_hook = next_node_number(), next_hook_number()
        self._inner_backward: ReachedLeaves | None = None  # unless the forward runs a backward
        self._copied_results: set[int] = set()  # by storage
        self._inputs: dict[int, dict[int, Tensor]] = {}  # while recording; by storage and position
        self._written_storages: set[int] = set()

    @property
    def can_be_rewound(self) -> bool:
        return not (self.has_lazy_module or self.changed_older_result or self.drew_within_cudnn)

    def modules(self) -> list[nn.Module]:
        return list(self._modules.by_id.values())

    def may_have_written(self, tensor: Tensor) -> bool:
        """Whether an unchecked or deferred write may have reached this tensor."""
        return self.has_deferred_write or tensor in self.writes

    # Recording

    @contextmanager
    def recording(
        self, inputs: list[Tensor], reachable: Iterable[object], module: nn.Module | None = None
    ) -> Iterator[None]:
        """`reachable` holds the function and its arguments; `module` is one that will run."""
        try:
            with no_function_modes():
                for position, input in enumerate(inputs):
                    self._inputs.setdefault(storage_key(input), {})[position] = input
                if module is not None:
                    self.before_module(module)
                values = [value for value in reachable if not isinstance(value, Tensor)]
                if self._is_a_trial:  # the function is the user's step, whose state is the user's
                    found = [value for _, value in Walk().from_values(values)]
                else:
                    found = self.python.add_values(values)
                self._note(found, is_named_directly=True)
            with watch.watching(self):
                yield
            with no_function_modes():
                self._finish()
        finally:
            self._inputs = {}
            if not self._is_a_trial:
                self.python.let_go()

    def before_module(self, module: nn.Module) -> None:
        if id(module) not in self._modules.called:
            with no_function_modes(), no_dispatch_modes():
                family = self._modules.add_called(module)
                self.has_lazy_module = self._modules.has_lazy_module
                self._note(self.python.add_modules(family), is_named_directly=False)

    def _note(self, found: list[Any], is_named_directly: bool) -> None:
        """Takes what the watcher cannot see: NumPy's generators, scripts, and uncalled modules.

        A module that `is_named_directly` by the function may run with no hook, by its `forward`.
        """
        modules, has_script = [], False
        for value in found:
            if issubclass(type(value), nn.Module):
                modules.append(value)
            elif issubclass(type(value), SCRIPT_TYPES):
                has_script = True
            elif issubclass(type(value), GENERATOR_TYPES) and not is_global(value):
                self.random.add(value)
        if modules:
            self._modules.add(modules, may_have_run=is_named_directly)
        if has_script or self._modules.has_script:
            # The watcher sees neither the writes nor the draws of TorchScript.
            self.has_deferred_write = self.random.may_have_hidden_draws = True
        self.writes.copy_new_buffers()

    def before_default_draw(self, device: torch.device) -> None:
        self.random.devices_drawn_on.add(device.type)

    def before_draw(self, generator: torch.Generator) -> None:
        self.random.add(generator)

    def before_draw_within_cudnn(self) -> None:
        self.drew_within_cudnn = True

    def before_write(self, tensor: Tensor) -> None:
        if self.has_lazy_module:
            return
        storage = storage_key(tensor)
        if storage in self._inputs:
            self._copy_inputs(storage)
        history = base_of(tensor).grad_fn
        if history is None:  # a buffer, a weight, or an alias such as `.data`: back up its bytes
            self.unchecked_writes += 1
            self._written_storages.add(storage)
            self.wrote_only_small_buffers &= self.writes.is_copied_buffer(tensor)
            # A subclass may have further storages, or may get new ones by this write.
            if type(tensor) is not Tensor or not self.writes.has_storage(storage):
                with no_dispatch_modes():
                    self.writes.add(tensor, self._modules.own_memory_of)
        elif not is_made_since(self.start, history) and storage not in self._inputs:
            self._before_write_to_older_result(storage)

    def _before_write_to_older_result(self, storage: int) -> None:
        """A replay makes its own results anew. An older one is rewound if a module holds it."""
        if storage not in self._copied_results:
            self._copied_results.add(storage)
            with no_dispatch_modes():
                self.changed_older_result |= not self._modules.copy_results(storage)

    def _copy_inputs(self, storage: int) -> None:
        for position, input in self._inputs[storage].items():
            if position not in self.inputs_before_write:
                with no_dispatch_modes():
                    self.inputs_before_write[position] = exact_copy(input)

    def before_new_data(self, tensor: Tensor) -> None:
        if self.has_lazy_module:
            return
        self.unchecked_writes += 1
        self.assigned_data, self.wrote_only_small_buffers = True, False
        # The replay makes its own results anew, and holding one would keep its graph for ever.
        if not made_since(self.start, [tensor]):
            self._written_storages.add(storage_key(tensor))
            self.writes.add_new_data(tensor)

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        if self._inner_backward is None:
            self._inner_backward = ReachedLeaves()
        if keywords is not None:
            self._inner_backward.add_those_behind(roots)

    def before_hook(self) -> None:
        self.added_hooks = True

    def before_raw_access(self, tensor: Tensor) -> None:
        self.unchecked_writes += 1
        self.wrote_only_small_buffers = False

    def before_deferred_write(self) -> None:
        self.has_deferred_write = True

    def _was_written(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._written_storages

    def _finish(self) -> None:
        self.added_hooks |= next_hook_number() != self._first_hook
        self.writes.forget_freed()
        self.random.forget_unused(was_seeded=self.python.may_seed_a_generator)
        self.random.may_have_hidden_draws |= self.settings.has_modes  # whose calls pass the watcher
        self._modules.guard_what_has_no_copy(bool(self._written_storages))
        self._modules.note_changes(self._was_written)
        if not self._is_a_trial:
            self.python.note_changes(self._modules.any_gained_layers_or_hooks)
            self._modules.finish()
            self._is_recorded = True

    # Rewinding

    def check_unchanged(self) -> None:
        """Raises if a weight, or a buffer too large to have been copied, has changed since."""
        self._modules.check_unchanged()

    def rewind(self) -> None:
        """Goes back to the start of the recording, for good."""
        with no_function_modes(), no_dispatch_modes():
            self._rewind([], for_a_replay=False)
            if self._is_a_trial:
                self.python.restore(where=self._is_outside_a_changed_module)

    def _is_outside_a_changed_module(self, location: Location) -> bool:
        module = self._modules.by_id.get(location.root_key())
        return module is None or not self._modules.gained_layers_or_hooks(module)

    def _rewind(self, undos: Undos, for_a_replay: bool) -> None:
        if not self._is_recorded:
            self._modules.note_changes(self._was_written)
            if not self._is_a_trial:
                self.python.note_changes(self._modules.any_gained_layers_or_hooks)
        self.random.rewind(undos, for_a_replay)
        self.writes.rewind(undos)
        self._modules.rewind(undos)

    def enter_replay(self, until: Restoring) -> Snapshot:
        """Goes back to the start of the recording, and when `until` closes, to the present."""
        # A backward within the replay may wait for a device's thread, which may want a turn.
        takes_turn = self._inner_backward is None and turn.take(until)
        observers: list[watch.Observer] = []

        # First what all threads share: generators, tensors, modules, objects and kernel switches.
        undos: Undos = []
        until.defer(_undo_all, undos)
        with no_function_modes(), no_dispatch_modes():
            self._rewind(undos, for_a_replay=True)
            if self._inner_backward is not None and self._inner_backward.has_leaves:
                self._inner_backward.protect_gradients(undos)
                observers.append(self._inner_backward)
        present = Snapshot()
        until.defer(self._return_to, present)
        self.python.rewind(present)
        self.settings.switch_kernels(undos)
        moved_globals = self.random.moved_globals()
        if takes_turn and not (undos or moved_globals or self.python.has_changed):
            turn.give_up()  # none of that has changed, so other threads need not wait

        # Then what is this thread's own. Listening for draws is slow, and so starts last.
        self.settings.enter(until)
        watch.enter_replay_modes(until, self.settings.modes, observers)
        if moved_globals:
            self.random.rewind_globals_when_used(moved_globals, until)
        return present

    def _return_to(self, present: Snapshot) -> None:
        if present.may_have_changed():
            with Restoring() as restoring:
                if self._inner_backward is None:  # or it could undo another thread's rewinding
                    turn.take(restoring)
                self.python.return_to(present)


def _undo_all(undos: Undos) -> None:
    if undos:
        with no_function_modes(), no_dispatch_modes():
            for undo in reversed(undos):
                undo()
