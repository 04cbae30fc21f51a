"""The modules that a forward runs or can reach, and how to rewind them all.

Nearly every module is *simple*: it holds no tensor but its weights and buffers, and its forward
assigns nothing. Those are copied and compared all at once, by loops that run in C. Only if that
finds a difference does each get a `ModuleState` of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tightfit.core.class_cache import cached_by_class
from tightfit.core.restoring import Undos
from tightfit.core.torch_private.hooks import has_hooks_since, next_hook_number
from tightfit.core.torch_private.modules import (
    buffer_table,
    child_table,
    module_tables,
    parameter_table,
)
from tightfit.core.torch_private.tensors import version_of, versions_of
from tightfit.core.versions import changed_in_place, describe
from tightfit.core.views import storage_id
from tightfit.replay.contents import hold_the_same, values_of
from tightfit.replay.module_state import ModuleState, Tables, have_set_attributes, holds_a_tensor
from tightfit.replay.writes import Writes

_mode_of, _is_trainable = attrgetter("training"), attrgetter("requires_grad")
_is_not_none = functools.partial(is_not, None)


def _is_uninitialised(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _is_of_fsdp(kind: type) -> bool:
    return kind.__module__.startswith("torch.distributed.fsdp")


@cached_by_class
def _is_ordinary(kind: type) -> bool:
    return not (issubclass(kind, (torch.jit.ScriptModule, LazyModuleMixin)) or _is_of_fsdp(kind))


def _tensors_among(tables: Iterable[dict[str, Any]]) -> list[Tensor]:
    return list(filter(_is_not_none, values_of(tables)))


def _are_simple(modules: list[nn.Module]) -> bool:
    if not all(map(_is_ordinary, map(type, modules))) or have_set_attributes(modules):
        return False
    if holds_a_tensor(values_of(map(vars, modules))):
        return False
    return all(buffer.grad_fn is None for buffer in _tensors_among(map(buffer_table, modules)))


def _put_back(tables: list[dict[str, Any]], copies: list[dict[str, Any]]) -> None:
    if not hold_the_same(tables, copies):
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)


class _SimpleModules:
    """Copies of the tables of some modules, in lists that run side by side."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.buffers: list[dict[str, Any]] = []
        self._parameters: list[dict[str, Any]] = []
        self._attributes: list[dict[str, Any]] = []  # these two are held until `finish`
        self._children: list[dict[str, Any]] = []
        self._modes: list[bool] = []

    def add(self, modules: list[nn.Module]) -> None:
        self.modules += modules
        self.buffers += map(dict.copy, map(buffer_table, modules))
        self._parameters += map(dict.copy, map(parameter_table, modules))
        self._attributes += map(dict.copy, map(vars, modules))
        self._children += map(dict.copy, map(child_table, modules))
        self._modes += map(_mode_of, modules)

    def _tensor_tables(self) -> list[dict[str, Any]]:
        return [*map(buffer_table, self.modules), *map(parameter_table, self.modules)]

    def are_as_they_were(self) -> bool:
        tables = [*self._tensor_tables(), *map(vars, self.modules), *map(child_table, self.modules)]
        copies = self.buffers + self._parameters + self._attributes + self._children
        return hold_the_same(tables, copies) and not have_set_attributes(self.modules)

    def finish(self) -> None:
        """Lets go of the other attributes, which are not rewound and may hold a graph."""
        self._attributes, self._children = [], []

    def need_no_rewinding(self) -> bool:
        return (
            all(map(is_, map(_mode_of, self.modules), self._modes))
            and hold_the_same(self._tensor_tables(), self.buffers + self._parameters)
            and not have_set_attributes(self.modules)
        )

    def states(self) -> list[ModuleState]:
        attributes = self._attributes or [{"training": mode} for mode in self._modes]
        children = self._children or [{} for _ in self.modules]
        tables = map(Tables, attributes, self._parameters, self.buffers, children)
        return list(map(ModuleState, self.modules, tables))


class Modules:
    def __init__(self, writes: Writes):
        """`writes` gets the modules' buffers."""
        self._writes, self._first_hook = writes, next_hook_number()
        self.by_id: dict[int, nn.Module] = {}
        self.called: set[int] = set()
        """Those that were called, or lie within one that was."""
        self.has_lazy_module = self.has_script = False
        self._named: set[int] = set()  # those that may have run without a call
        self._simple = _SimpleModules()
        self._states: dict[int, ModuleState] = {}  # of all the others
        self._weights: list[Tensor] = []
        self._trainable: list[bool] = []
        self._uncopied: list[tuple[Tensor, int, int]] = []  # buffers, versions and modules' ids
        self._guarded: list[Tensor] = []  # has no copy, and so must not change
        self._versions: list[int] | None = None

    def add_called(self, module: nn.Module) -> list[nn.Module]:
        """Adds its parts too, for compiled code and calls of `forward` fire no hook.

        Returns those that had not been called before.
        """
        family, called = [module], self.called
        called.add(id(module))
        for parent in family:
            for child in child_table(parent).values():
                if child is not None and id(child) not in called:
                    called.add(id(child))
                    family.append(child)
        self.add(family, may_have_run=True)
        # `add` leaves out the lazy modules that are not initialised yet.
        self.has_lazy_module |= not all(map(self.by_id.__contains__, map(id, family)))
        weights = [weight for module in family for weight in parameter_table(module).values()]
        self._guarded += filter(_is_not_none, weights)
        return family

    def add(self, modules: list[nn.Module], may_have_run: bool) -> None:
        new = [module for module in modules if id(module) not in self.by_id]
        if not new:
            return
        if _are_simple(new):
            self._add_simple(new)
        else:
            for module in new:
                if _are_simple([module]):
                    self._add_simple([module])
                elif not _is_uninitialised(module):
                    self._add_with_state(module)
        if may_have_run:
            self._named.update(map(id, new))

    def _add_simple(self, modules: list[nn.Module]) -> None:
        self.by_id.update(zip(map(id, modules), modules, strict=True))
        self._simple.add(modules)
        self._add_weights(_tensors_among(map(parameter_table, modules)))
        for module in filter(buffer_table, modules):
            self._add_buffers(module, filter(_is_not_none, buffer_table(module).values()))

    def _add_with_state(self, module: nn.Module) -> None:
        self.by_id[id(module)] = module
        tables = Tables(*(table.copy() for table in (vars(module), *module_tables(module))))
        state = self._states[id(module)] = ModuleState(module, tables)
        if _is_of_fsdp(type(module)):
            # It gathers weights into fresh memory, whose earlier contents must not come back.
            self._writes.copies_only_module_tensors = True
        self.has_script |= state.is_scripted
        self._add_weights(state.parameters())
        self._add_buffers(module, state.buffers())

    def _add_weights(self, weights: list[Tensor]) -> None:
        self._weights += weights
        self._trainable += map(_is_trainable, weights)

    def _add_buffers(self, module: nn.Module, buffers: Iterable[Tensor]) -> None:
        for buffer in buffers:
            if not self._writes.add_buffer(buffer):
                self._uncopied.append((buffer, version_of(buffer), id(module)))

    def _all_states(self) -> dict[int, ModuleState]:
        if (simple := self._simple).modules:
            self._states = self._states | {id(state.module): state for state in simple.states()}
            self._simple = _SimpleModules()
        return self._states

    def own_memory_of(self, tensor: Tensor) -> bool:
        """Whether it shares its memory with a weight or a buffer."""
        buffers = _tensors_among(self._simple.buffers)
        buffers += [buffer for state in self._states.values() for buffer in state.buffers()]
        return storage_id(tensor) in map(storage_id, (*self._weights, *buffers))

    def copy_results(self, storage: int) -> bool:
        """Copies held results that are about to change in place. Returns whether there are any."""
        copied = [state.copy_result(storage) for state in self._states.values()]
        return any(copied)

    def note_changes(self, was_written: Callable[[Tensor], bool]) -> None:
        states = self._states if self._simple.are_as_they_were() else self._all_states()
        for state in states.values():
            state.note_changes(was_written, self.gained_layers_or_hooks)

    def gained_layers_or_hooks(self, module: nn.Module) -> bool:
        """Those are not rewound. Call `note_changes` first."""
        parts = filter(None, map(self._states.get, map(id, module.modules())))
        has_other_parts = any(map(ModuleState.has_other_parts, parts))
        return has_other_parts or has_hooks_since(self._first_hook, module)

    def any_gained_layers_or_hooks(self) -> bool:
        if next_hook_number() == self._first_hook:
            return any(map(ModuleState.has_other_parts, self._states.values()))
        return any(map(self.gained_layers_or_hooks, self.by_id.values()))

    def guard_what_has_no_copy(self, may_have_written_weights: bool) -> None:
        """Called when the forward ends."""
        writes = self._writes
        for buffer, version, _ in self._uncopied:
            if buffer not in writes and version_of(buffer) != version:
                writes.add_changed(buffer)
        if may_have_written_weights:
            self._guarded = [tensor for tensor in self._guarded if tensor not in writes]
        for buffer, _, key in self._uncopied:
            if (key in self.called or key in self._named) and buffer not in writes:
                self._guarded.append(buffer)
        self._versions = versions_of(self._guarded)

    def finish(self) -> None:
        """Lets go of what only `note_changes` needs."""
        self._simple.finish()
        for state in self._states.values():
            state.finish()

    def check_unchanged(self) -> None:
        """Raises if a weight, or a buffer too large to have been copied, has changed since."""
        if self._versions is None:  # the forward is still running
            return
        if (versions := versions_of(self._guarded)) == self._versions:
            return
        for tensor, then, now in zip(self._guarded, self._versions, versions, strict=True):
            if then == now:
                continue
            for state in self._all_states().values():
                if (name := state.name_of(tensor)) is not None:
                    path = path_of(state.module, list(self.by_id.values()))
                    raise changed_in_place(f"The tensor {name!r} of {path}")
            raise changed_in_place(describe(tensor))

    def rewind(self, undos: Undos) -> None:
        """First appends to `undos` what will undo this, and whatever a replay changes meanwhile."""
        simple = self._simple
        if not simple.need_no_rewinding():
            self._all_states()
        elif any(simple.buffers):
            tables = list(map(buffer_table, simple.modules))
            undos.append(functools.partial(_put_back, tables, simple.buffers))
        for state in self._states.values():
            state.rewind(undos)
        if list(map(_is_trainable, self._weights)) != self._trainable:
            for weight, trainable in zip(self._weights, self._trainable, strict=True):
                if weight.requires_grad != trainable:
                    undos.append(functools.partial(weight.requires_grad_, not trainable))
                    weight.requires_grad_(trainable)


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
