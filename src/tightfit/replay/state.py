"""Everything a forward reads besides its arguments, recorded so that it can run again."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Container, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tightfit.core.devices import accelerator_type
from tightfit.core.nested import tensors_in
from tightfit.core.objects import Place, Walk, cached_by_class, root_of
from tightfit.core.restoring import Restoring
from tightfit.core.torch_private import (
    base_of,
    consulting_subclasses,
    has_hooks_since,
    is_default_device_mode,
    module_tables,
    next_hook_number,
    next_node_number,
    no_dispatch_modes,
    no_function_modes,
    subclasses_are_consulted,
    version_of,
    versions_of,
)
from tightfit.core.views import exact_copy, storage_id
from tightfit.replay import watch
from tightfit.replay.containers import Containers
from tightfit.replay.graph import ancestry, is_made_since, made_since
from tightfit.replay.kernel_settings import current_settings, switch_to
from tightfit.replay.module_state import ModuleState
from tightfit.replay.own_draws import is_global
from tightfit.replay.python_state import Found, PythonState
from tightfit.replay.randomness import GENERATOR_TYPES, RandomState, Undos
from tightfit.replay.turns import turn
from tightfit.replay.writes import Writes
from tightfit.storage.saved import changed_in_place


class _Role(enum.Enum):
    MODULE = enum.auto()
    GENERATOR = enum.auto()
    SCRIPT = enum.auto()


@cached_by_class
def _role_of(kind: type) -> _Role | None:
    if issubclass(kind, nn.Module):
        return _Role.MODULE
    if issubclass(kind, GENERATOR_TYPES):
        return _Role.GENERATOR
    return _Role.SCRIPT if issubclass(kind, (torch.ScriptFunction, torch.ScriptMethod)) else None


def _is_uninitialised(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


class _AddingNothingTwice(watch.Observer):
    """Keeps a backward within a replay from the leaves that the first forward's has reached."""

    def __init__(self, reached: Container[int]):
        self._reached = reached

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        if keywords is not None:
            wanted = tensors_in(keywords.get("inputs")) or ancestry(tensors_in(roots)).leaves
            new = [tensor for tensor in wanted if id(tensor) not in self._reached]
            keywords["inputs"] = new or [torch.empty(0, device="cpu", requires_grad=True)]


class ReplayState(watch.Observer):
    """Random generators, autocast, kernel settings, function modes, modules and containers.

    Run the forward within `recording`, and again, any number of times, within `rewound`. What
    cannot be rewound is not noticed here: the caller compares the values that come out.
    """

    def __init__(self, goes_on: bool = False):
        """If it `goes_on`, modules may change after the recording, and that is rewound too."""
        self._goes_on, self._is_recorded = goes_on, False
        self.random = RandomState()
        self.writes = Writes()
        self.python = PythonState()
        self.inputs_before_write: dict[int, Tensor] = {}
        """Copies of the inputs that the forward changed in place, by their position."""
        self.added_hooks = self.has_lazy_module = self.changed_older_result = False
        self.assigned_data = False
        self.quiet_writes = 0
        """Counts the writes that may get past autograd's check, as one through `.data` does."""
        self.has_deferred_write = False
        """Whether memory may be written at a moment that the watcher does not see."""
        self.start, self._first_hook = next_node_number(), next_hook_number()
        self._ran_backward = False
        self._reached: MutableMapping[int, Tensor] = {}  # the leaves that such a backward added to
        devices = filter(None, ("cpu", accelerator_type()))
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
        ]
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._kernel_settings = current_settings()
        self._modes, self._consults_subclasses = watch.unwatched_modes(), subclasses_are_consulted()
        self._modules: dict[int, ModuleState] = {}
        self._with_children: set[int] = set()  # of `_modules`, those within one that was called
        self._named: set[int] = set()  # and those that may have run without a call
        self._weights: list[Tensor] = []
        self._trainable: list[bool] = []
        self._uncopied: list[tuple[Tensor, int, int]] = []  # buffers, versions and modules' ids
        self._guarded: list[Tensor] = []  # has no copy, and so must not change
        self._versions: list[int] = []
        self._inputs: dict[int, dict[int, Tensor]] = {}  # while recording; by storage and position
        self._written_storages: set[int] = set()

    @contextmanager
    def recording(
        self, inputs: list[Tensor], reachable: Iterable[object], module: nn.Module | None = None
    ) -> Iterator[None]:
        """`reachable` holds the function and its arguments; `module` is one that will run."""
        try:
            with no_function_modes():
                for position, input in enumerate(inputs):
                    self._inputs.setdefault(storage_id(input), {})[position] = input
                if module is not None:
                    self.before_module(module)
                values = [value for value in reachable if not isinstance(value, Tensor)]
                # A trial's function is the user's step, whose own state is left to the user.
                search = Walk().from_values if self._goes_on else self.python.add_values
                self._note(search(values), is_named_directly=True)
                self.writes.copy_new_buffers()
            with watch.watching(self):
                yield
            with no_function_modes():
                self._finish()
        finally:
            self._inputs = {}
            if not self._goes_on:
                self.python.let_go()

    def _note(self, found: Found, is_named_directly: bool = False) -> None:
        """Takes what the watcher cannot see: NumPy's generators, scripts, and uncalled modules.

        A module that `is_named_directly` by the function may run with no hook, by its `forward`.
        """
        for _, value in found:
            if (role := _role_of(type(value))) is _Role.MODULE:
                self._add_module(value, guards_buffers=is_named_directly)
            elif role is _Role.GENERATOR:
                if not is_global(value):
                    self.random.add(value)
            elif role is _Role.SCRIPT:
                self._note_script()

    def _note_script(self) -> None:
        """The watcher sees neither the writes nor the draws of TorchScript."""
        self.has_deferred_write = self.random.may_draw_unheard = True

    def _add_module(self, module: nn.Module, guards_buffers: bool) -> None:
        if id(module) in self._modules or _is_uninitialised(module):
            return
        state = self._modules[id(module)] = ModuleState(module)
        if type(module).__module__.startswith("torch.distributed.fsdp"):
            # It gathers weights into fresh memory, whose earlier contents must not come back.
            self.writes.copies_only_state = True
        if state.is_scripted:
            self._note_script()
        if guards_buffers:
            self._named.add(id(module))
        for weight in state.parameters():
            self._weights.append(weight)
            self._trainable.append(weight.requires_grad)
        for buffer in state.buffers():
            if not self.writes.add_buffer(buffer):
                self._uncopied.append((buffer, version_of(buffer), id(module)))

    def before_module(self, module: nn.Module) -> None:
        if id(module) in self._with_children:
            return
        # Children too, for compiled code and direct calls of `forward` fire no hook.
        pending, added = [module], []
        with no_function_modes(), no_dispatch_modes():
            while pending:
                module = pending.pop()
                if module is not None and id(module) not in self._with_children:
                    self._with_children.add(id(module))
                    self._add_module(module, guards_buffers=True)
                    self.has_lazy_module |= id(module) not in self._modules
                    added.append(module)
                    pending.extend(module_tables(module)[2].values())
            self._note(self.python.add_modules(added))
            self.writes.copy_new_buffers()

    def before_default_draw(self, device: torch.device) -> None:
        self.random.heard_on.add(device.type)

    def before_draw(self, generator: torch.Generator) -> None:
        self.random.add(generator)

    def before_write(self, tensor: Tensor) -> None:
        if self.has_lazy_module:
            return
        storage = storage_id(tensor)
        for position, input in self._inputs.get(storage, {}).items():
            if position not in self.inputs_before_write:
                with no_dispatch_modes():
                    self.inputs_before_write[position] = exact_copy(input)
        history = base_of(tensor).grad_fn
        if history is None:
            self.quiet_writes += 1
            self._written_storages.add(storage)
            if type(tensor) is not Tensor or tensor not in self.writes:
                with no_dispatch_modes():
                    self.writes.add(tensor, self._is_of_a_module)
        elif not is_made_since(self.start, history) and storage not in self._inputs:
            # The replay makes its own results anew, but not this one.
            with no_dispatch_modes():
                copied = [state.copy_result(storage) for state in self._modules.values()]
            self.changed_older_result |= not any(copied)

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        self._ran_backward = True
        if keywords is not None:
            self._reached = self._reached or weakref.WeakValueDictionary()
            self._reached.update({id(leaf): leaf for leaf in ancestry(tensors_in(roots)).leaves})

    def before_hook(self) -> None:
        self.added_hooks = True

    def before_raw_access(self, tensor: Tensor) -> None:
        self.quiet_writes += 1

    def before_deferred_write(self) -> None:
        self.has_deferred_write = True

    def may_have_written(self, tensor: Tensor) -> bool:
        """Whether a quiet or deferred write may have reached this tensor."""
        return self.has_deferred_write or tensor in self.writes

    def _is_of_a_module(self, tensor: Tensor) -> bool:
        buffers = (buffer for state in self._modules.values() for buffer in state.buffers())
        return storage_id(tensor) in map(storage_id, (*self._weights, *buffers))

    def before_new_data(self, tensor: Tensor) -> None:
        if self.has_lazy_module:
            return
        self.quiet_writes += 1
        self.assigned_data = True
        # The replay makes its own results anew, and holding one would keep its graph for ever.
        if not made_since(self.start, [tensor]):
            self._written_storages.add(storage_id(tensor))
            self.writes.add_new_data(tensor)

    def _finish(self) -> None:
        self.added_hooks |= next_hook_number() != self._first_hook
        self.writes.forget_freed()
        self.random.forget_unused(was_seeded=self.python.may_seed_a_generator)
        self.random.may_draw_unheard |= self.has_modes  # their calls do not reach the watcher
        for buffer, version, _ in self._uncopied:
            if buffer not in self.writes and version_of(buffer) != version:
                self.writes.add_changed(buffer)
        self._note_changes()
        self._is_recorded = not self._goes_on
        for key, state in self._modules.items():
            if key in self._with_children:
                self._guarded += state.parameters()
            if self._is_recorded:
                state.finish()
        if self._written_storages:
            self._guarded = [tensor for tensor in self._guarded if tensor not in self.writes]
        for buffer, _, key in self._uncopied:
            if (key in self._with_children or key in self._named) and buffer not in self.writes:
                self._guarded.append(buffer)
        self._versions = versions_of(self._guarded)

    def _note_changes(self) -> None:
        def was_written(tensor: Tensor) -> bool:
            return storage_id(tensor) in self._written_storages

        for state in self._modules.values():
            state.note_changes(was_written, self.was_set_up)
        if not self._goes_on:
            self.python.note_changes(self._anything_was_set_up)

    def _anything_was_set_up(self) -> bool:
        if next_hook_number() == self._first_hook:
            return any(map(ModuleState.has_other_parts, self._modules.values()))
        return any(map(self.was_set_up, self.modules()))

    def was_set_up(self, module: nn.Module) -> bool:
        """Whether it has got new layers or hooks, which are not rewound."""
        parts = filter(None, map(self._modules.get, map(id, module.modules())))
        has_other_parts = any(map(ModuleState.has_other_parts, parts))
        return has_other_parts or has_hooks_since(self._first_hook, module)

    @property
    def has_modes(self) -> bool:
        """Whether the forward ran under a function mode that may call functions of its own."""
        return not all(map(is_default_device_mode, self._modes))

    def modules(self) -> list[nn.Module]:
        return [state.module for state in self._modules.values()]

    def check_unchanged(self) -> None:
        """Raises if a weight, or a buffer too large to have been copied, has changed since."""
        versions = versions_of(self._guarded)
        if versions == self._versions:
            return
        for tensor, then, now in zip(self._guarded, self._versions, versions, strict=True):
            for state in self._modules.values() if then != now else ():
                if (name := state.name_of(tensor)) is not None:
                    path = path_of(state.module, self.modules())
                    raise changed_in_place(f"The tensor {name!r} of {path}")

    def rewind(self, undos: Undos | None = None) -> None:
        """Goes back to the start of the recording: for good, or until `undos` are run."""
        is_for_good, undos = undos is None, [] if undos is None else undos
        with no_function_modes(), no_dispatch_modes():
            if not self._is_recorded:
                self._note_changes()
            self.random.rewind(undos, for_a_replay=not is_for_good)
            self.writes.rewind(undos)
            for leaf in self._reached.values():  # the replay may call `zero_grad`
                undos.append(functools.partial(setattr, leaf, "grad", leaf.grad))
                leaf.grad = leaf.grad if is_for_good or leaf.grad is None else leaf.grad.clone()
            for state in self._modules.values():
                state.rewind(undos)
            for weight, trainable in zip(self._weights, self._trainable, strict=True):
                if weight.requires_grad != trainable:
                    undos.append(functools.partial(weight.requires_grad_, not trainable))
                    weight.requires_grad_(trainable)
            if self._goes_on:
                self.python.restore(where=self._is_outside_a_set_up)

    def _is_outside_a_set_up(self, place: Place) -> bool:
        state = self._modules.get(root_of(place))
        return state is None or not self.was_set_up(state.module)

    def _return_to(self, present: Containers) -> None:
        if present:
            with Restoring() as restoring:
                if not self._ran_backward:  # or it could undo another thread's rewinding
                    turn.take(restoring)
                self.python.return_to(present)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Goes back to the start of the recording, and afterwards to the present."""
        with Restoring() as restoring:
            # A backward within the replay may wait for a device's thread, which may want a turn.
            takes_turn = not self._ran_backward and turn.take(restoring)
            undos: Undos = []
            restoring.defer(_undo_all, undos)
            self.rewind(undos)
            containers = Containers()
            restoring.defer(self._return_to, containers)
            self.python.rewind(containers)
            if (present := current_settings()) != self._kernel_settings:
                undos.append(functools.partial(switch_to, present))
                switch_to(self._kernel_settings)
            moved = self.random.moved_globals()
            if takes_turn and not (undos or moved or self.python.has_changed):
                turn.give_up()
            contexts = ExitStack()
            restoring.defer(contexts.close)
            if subclasses_are_consulted() != self._consults_subclasses:
                contexts.enter_context(consulting_subclasses(self._consults_subclasses))
            for device, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(device):
                    cast = torch.autocast(device, dtype, enabled, self._autocast_cache)
                    contexts.enter_context(cast)
            observers = [_AddingNothingTwice(self._reached)] if self._reached else []
            rewinding = self.random.rewinding_globals(moved) if moved else nullcontext()
            with watch.unwatched(self._modes, observers), rewinding:
                yield


def _undo_all(undos: Undos) -> None:
    if undos:
        with no_function_modes(), no_dispatch_modes():
            for undo in reversed(undos):
                undo()


def path_of(module: nn.Module, among: list[nn.Module]) -> str:
    """A module's name within the outermost module that holds it, for messages."""
    paths = [
        f"{type(holder).__name__}.{name}"
        for holder in among
        for name, child in holder.named_modules()
        if name and child is module
    ]
    kind = type(module).__name__
    return f"{max(paths, key=lambda path: path.count('.'))} ({kind})" if paths else kind
