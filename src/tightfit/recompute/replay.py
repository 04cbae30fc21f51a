"""Everything a forward reads besides its arguments, recorded so that it can run again."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.memory.saved import ChangeGuard, changed_in_place
from tightfit.memory.views import exact_copy, is_plain, storage_id
from tightfit.recompute import watch
from tightfit.recompute.module_state import ModuleState
from tightfit.recompute.nested import leaves
from tightfit.recompute.randomness import GENERATOR_TYPES, RandomState, accelerator_type
from tightfit.recompute.writes import SMALL, Writes
from tightfit.torch_private import module_tables, no_dispatch_modes, no_function_modes


class ReplayState:
    """Random generators, autocast, function modes, and the modes and tensors of modules.

    Run the forward within `recording`, and again, any number of times, within `rewound`. What
    cannot be rewound is not noticed here: the caller compares the values that come out.
    """

    def __init__(self) -> None:
        self.random = RandomState()
        self.writes = Writes()
        self.inputs_before_write: dict[int, Tensor] = {}
        """Copies of the inputs that the forward changed in place, by their position."""
        devices = filter(None, ("cpu", accelerator_type()))
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
        ]
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._modes = watch.unwatched_modes()
        self._modules: dict[int, ModuleState] = {}
        self._with_children: set[int] = set()
        self._called: set[int] = set()
        self._guards: list[tuple[nn.Module, str, ChangeGuard]] = []
        # These three serve the recording alone.
        self._inputs: list[Tensor] = []
        self._module_storages: set[int] = set()
        self._written_storages: set[int] = set()

    @contextmanager
    def recording(
        self, inputs: list[Tensor], reachable: Iterable[object], module: nn.Module | None = None
    ) -> Iterator[None]:
        """`reachable` may hold functions, modules and generators; `module` is one that will run."""
        self._inputs = inputs
        try:
            with no_function_modes():
                if module is not None:
                    self.before_module(module)
                for value in reachable:
                    self._discover(value)
            with watch.watching(self):
                yield
        finally:
            self._inputs = []
        with no_function_modes():
            self._finish()

    def _discover(self, value: object, depth: int = 3) -> None:
        """Finds what the watcher cannot: NumPy's generators, and a module whose method runs."""
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, GENERATOR_TYPES):
            self.random.add(value)
        elif depth and callable(value):
            for used in _used_by(value):
                self._discover(used, depth - 1)

    def _add_module(self, module: nn.Module) -> None:
        if id(module) in self._modules:
            return
        state = self._modules[id(module)] = ModuleState(module)
        for generator in state.generators():
            self.random.add(generator)
        self._module_storages.update(storage_id(tensor) for _, tensor in state.parameters())
        for _, buffer in state.buffers():
            self._module_storages.add(storage_id(buffer))
            # Some kernels change a buffer unseen, so small ones are copied on suspicion.
            small = is_plain(buffer) and buffer.untyped_storage().nbytes() <= SMALL
            if small and not buffer.requires_grad:
                self.writes.add(buffer, copy_if_large=False)

    def before_module(self, module: nn.Module) -> None:
        self._called.add(id(module))
        # Children too, for compiled code and direct calls of `forward` fire no hook.
        pending = [module]
        while pending:
            module = pending.pop()
            if module is not None and id(module) not in self._with_children:
                self._with_children.add(id(module))
                self._add_module(module)
                pending.extend(module_tables(module)[2].values())

    def before_draw(self, generator: torch.Generator) -> None:
        self.random.add(generator)

    def before_write(self, tensor: Tensor) -> None:
        storage = storage_id(tensor)
        for position, input in enumerate(self._inputs):
            if storage_id(input) == storage and position not in self.inputs_before_write:
                with no_dispatch_modes():
                    self.inputs_before_write[position] = exact_copy(input)
        of_module = storage in self._module_storages
        if of_module or tensor.grad_fn is None:
            self._written_storages.add(storage)
            self.writes.add(tensor, copy_if_large=of_module)

    def before_new_data(self, tensor: Tensor) -> None:
        self._written_storages.add(storage_id(tensor))
        self.writes.add_new_data(tensor)

    def _finish(self) -> None:
        self.writes.forget_freed()
        self.random.forget_unused()
        for key, state in self._modules.items():
            state.finish(lambda tensor: storage_id(tensor) in self._written_storages)
            if key in self._called:
                self._guards += [
                    (state.module, name, ChangeGuard(tensor))
                    for name, tensor in (*state.parameters(), *state.buffers())
                    if tensor not in self.writes
                ]
        self._module_storages, self._written_storages = set(), set()

    def path_of(self, module: nn.Module) -> str:
        """A module's name within the outermost module that holds it, for messages."""
        paths = [
            f"{type(state.module).__name__}.{name}"
            for state in self._modules.values()
            for name, child in state.module.named_modules()
            if name and child is module
        ]
        kind = type(module).__name__
        return f"{max(paths, key=lambda path: path.count('.'))} ({kind})" if paths else kind

    def check_unchanged(self) -> None:
        """Raises if a weight, or a buffer too large to have been copied, has changed since."""
        for module, name, guard in self._guards:
            if guard.changed() is not None:
                raise changed_in_place(f"The tensor {name!r} of {self.path_of(module)}")

    def rewind(self) -> list[Callable[[], None]]:
        """Goes back for good, but for the modules whose returned functions are called."""
        with no_dispatch_modes():
            self.random.rewind()
            self.writes.rewind()
        return [state.rewind() for state in self._modules.values()]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Goes back to the start of the recording, and afterwards to the present."""
        with ExitStack() as stack:
            stack.enter_context(watch.unwatched([]))
            stack.enter_context(self.random.preserved())
            stack.enter_context(self.writes.preserved())
            undos = self.rewind()
            stack.callback(lambda: [undo() for undo in undos])
            for device, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(device, dtype, enabled, self._autocast_cache))
            stack.enter_context(watch.unwatched(self._modes))
            yield


def _used_by(function: Any) -> Iterator[object]:
    """What a function holds or names directly."""
    if isinstance(function, functools.partial):
        yield from leaves((function.func, function.args, function.keywords))
    elif isinstance(function, types.FunctionType):
        yield from function.__defaults__ or ()
        yield from map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
    elif not isinstance(function, type):
        yield getattr(function, "__self__", None)
        yield getattr(function, "__func__", None)
