"""Runs a step to learn its operators, values and times, holding none of what it saves.

Saved tensors wait in host memory or in files, so the backward is the real one, and yet the step
takes no more memory than its best plan would.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from tightfit.budget.probe.packings import Packings
from tightfit.budget.probe.records import (
    CallRecord,
    OperatorRecord,
    SaveRecord,
    StorageRecord,
    ValueRecord,
    Work,
    kind_of,
)
from tightfit.budget.progress import Advance, unseen
from tightfit.budget.runtime.batch_norm import batch_norm_again, moved_statistics
from tightfit.budget.runtime.follower import Follower, Use
from tightfit.budget.runtime.instructions import elements_of, instruction_name, only_reads
from tightfit.budget.runtime.recorder import is_copied
from tightfit.core.devices import clock
from tightfit.core.module_calls import listen
from tightfit.core.nested import tensors_of
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.versions import describe
from tightfit.core.views import byte_range, is_plain, is_weight
from tightfit.formats.layout import fills_its_storage
from tightfit.replay import watch
from tightfit.replay.fingerprint import checksum_of_memory, differing
from tightfit.replay.generators import get_state
from tightfit.replay.operators import (
    Arguments,
    Keywords,
    Operator,
    makes_a_node,
    operator_of,
    outputs_of,
)
from tightfit.storage.meter import name_modules
from tightfit.storage.offload import UNPINNED, offload
from tightfit.storage.saved import Kept, Store, Stored, is_saved_as_output
from tightfit.storage.timeline import Role
from tightfit.storage.traced_timeline import TracedTimeline

_T = TypeVar("_T")
OUTSIDE_MODULES = "(outside modules)"
_USUAL_MARKS = 2000  # a first probe cannot know how long the step is, and here shows half done


class Probe(Follower, watch.Observer):
    """Its lists of records are in the order of the forward."""

    def __init__(self, lossy: str | None, advance: Advance = unseen, expected_marks: int = 0):
        super().__init__(lossy)
        self._advance, self._expected_marks = advance, expected_marks
        self.timeline = TracedTimeline()
        self.operators: list[OperatorRecord] = []
        self.saves: list[SaveRecord] = []
        self.calls: list[CallRecord] = []
        self._running: list[tuple[nn.Module, CallRecord]] = []
        self.packings = Packings(lossy)
        self.forward_end: int | None = None
        self.forward_seconds = self.backward_seconds = 0.0
        self._values: dict[int, ValueRecord] = {}  # by the identity of a storage
        self._watches: list[weakref.ref[torch.UntypedStorage]] = []
        self._names: dict[nn.Module, str] = {}
        self._saved_inputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._devices: set[torch.device] = set()  # all that the step has used so far

    @property
    def storages(self) -> list[StorageRecord]:
        return cast("list[StorageRecord]", self.timeline.spans)

    def start(self) -> None:
        self.defer(self._end_the_forward)
        self.enter(watch.watching(self))
        super().start()
        listen(self, until=self)
        listen(self.formulas, until=self)

    def enter_module(self, module: nn.Module) -> None:
        self._settle_the_last()
        call = CallRecord(
            kind=type(module).__name__,
            only_reads=only_reads(module),
            # Each range gets its end when the call does.
            operators=range(len(self.operators), 0),
            saves=range(len(self.saves), 0),
            calls=range(len(self.calls), 0),
        )
        self.calls.append(call)
        self._running.append((module, call))

    def leave_module(self, module: nn.Module) -> None:
        self._settle_the_last()
        while any(each is module for each, _ in self._running):
            if self._end_a_call() is module:
                break

    def _end_a_call(self) -> nn.Module:
        module, call = self._running.pop()
        call.operators = range(call.operators.start, len(self.operators))
        call.saves = range(call.saves.start, len(self.saves))
        call.calls = range(call.calls.start, len(self.calls))
        return module

    def _end_the_forward(self) -> None:
        while self._running:
            self._end_a_call()
        self._watches.clear()
        self.forward_end = self.timeline.mark()
        self.backward_seconds -= self._now()

    def follow(self, step: Callable[[], None]) -> None:
        """Runs `step`: a forward within this context, and then its backward."""
        try:
            step()
            self.backward_seconds += self._now()
            self.timeline.mark()
        finally:
            self.timeline.is_closed = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._running and operator_of(func).is_ignored:
            self._running[-1][1].views += 1
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        self._devices.update(tensor.device for tensor in tensors_of((*args, *kwargs.values())))
        if (device := kwargs.get("device")) is not None:
            self._devices.add(torch.device(device))
        written = list(filter(is_plain, operator.written_tensors(args, kwargs)))
        with self.timeline.own():
            record = self._before(operator, args, kwargs, written)
        kind = operator.name, kind_of(args), kind_of(list(kwargs.values()))
        run = functools.partial(operator.call, *args, **kwargs)
        result, record.work = self._timed(kind, self.timeline.mark(), run)
        self.forward_seconds += record.work.seconds
        record.start, record.elements = record.work.mark, elements_of(result)
        with self.timeline.own() as record.end:
            self._after(record, args, result, written)
        for reader in record.inputs:
            reader.readers.append(record)
        self.operators.append(record)
        self._show_progress()
        return result

    def _show_progress(self) -> None:
        marks = self.timeline.now
        self._advance(marks / (self._expected_marks or marks + _USUAL_MARKS))

    def _running_name(self) -> str | None:
        return self._names.get(self._running[-1][0]) if self._running else None

    def _now(self) -> float:
        return clock(self._devices)

    def _timed(self, kind: Hashable, mark: int, run: Callable[[], _T]) -> tuple[_T, Work]:
        start = self._now()
        return run(), Work(kind, self._now() - start, mark)

    def _timed_aside(self, kind: Hashable, run: Callable[[], _T]) -> tuple[_T, Work]:
        """Times work that a plan may add, and that is no part of the plain step."""
        with self.timeline.own() as mark:
            return self._timed(kind, mark, run)

    def _before(
        self, operator: Operator, args: Arguments, kwargs: Keywords, written: list[Tensor]
    ) -> OperatorRecord:
        tensors = tensors_of((*args, *kwargs.values()))
        is_repeatable, read = operator.can_repeat(args, tensors), list(filter(is_plain, tensors))
        overwrites = operator.overwrites and bool(written) and fills_its_storage(written[0])
        inputs = [self._checked(tensor) for tensor in (read[1:] if overwrites else read)]
        is_in_place = is_repeatable and bool(written) and not overwrites
        statistics = moved_statistics(args) if operator.is_batch_norm else []
        record = OperatorRecord(
            operator=operator,
            name=instruction_name(operator, args),
            inputs=inputs,
            written=inputs[0] if is_in_place else None,
            module=self._running_name(),
            is_repeatable=is_repeatable,
            is_smooth=operator.is_smooth(args),
            has_gradient=makes_a_node(args),
            extra_bytes=sum(t.untyped_storage().nbytes() for t in read if is_copied(t)),
            touched_bytes=sum(tensor.nbytes for tensor in read),
            writes=[self._value_of(t).storage for t in written + statistics if is_plain(t)],
        )
        if operator.draws(args, kwargs) and is_repeatable and all(tensor.is_cpu for tensor in read):
            record.extra_bytes += get_state(operator.generator(args, kwargs, read)).nbytes
        return record

    def _after(
        self, record: OperatorRecord, args: Arguments, result: Any, written: list[Tensor]
    ) -> None:
        operator = record.operator
        for position, output in enumerate(written or outputs_of(result)):
            if not is_plain(output):
                continue
            if written:
                value = self._written_value(output, record, position)
            elif id(output.untyped_storage()) in self._values:  # a view that the schema hides
                continue
            else:
                value = ValueRecord(self._new_storage(output, Role.ACTIVATION), record, position)
            self._values[id(output.untyped_storage())] = value
            record.outputs.append(value)
            record.touched_bytes += output.nbytes
            if position == 0:
                record.multiplications = operator.multiplications(args, output)
            if value.storage.is_outside:
                continue
            value.checksum = checksum_of_memory(output)
            is_whole = fills_its_storage(output)
            is_statistic = operator.is_batch_norm and position > 0
            is_made_whole = is_whole or bool(written)
            value.is_repeatable = record.is_repeatable and is_made_whole and not is_statistic
            if is_whole and len(written) <= 1 and not value.is_saved:
                self.packings.try_on(value, output, operator, args, self._timed_aside)
        if operator.is_batch_norm and record.is_repeatable:
            self._time_batch_norm_again(record, args, result)

    def _written_value(self, tensor: Tensor, writer: OperatorRecord, position: int) -> ValueRecord:
        """The value that a write has left in the tensor's storage."""
        earlier, nbytes = self._value_of(tensor), tensor.untyped_storage().nbytes()
        earlier.is_overwritten, storage = True, earlier.storage
        is_resized = storage.nbytes != nbytes
        storage.must_stay |= is_resized or (earlier.is_saved and writer.written is None)
        storage.nbytes = nbytes
        value = ValueRecord(storage, writer, position)
        if earlier.is_saved:
            _save_instead(earlier, value)
        return value

    def _time_batch_norm_again(self, record: OperatorRecord, args: Arguments, result: Any) -> None:
        """A rebuild runs another function, which may read the batch's statistics."""
        function, again = batch_norm_again(record.operator, args, result)
        results = {id(tensor) for tensor in outputs_of(result)}
        record.inputs += [self._value_of(t) for t in tensors_of(again) if id(t) in results]
        _, record.work = self._timed_aside(("again", record.work.kind), lambda: function(*again))

    def _new_storage(self, tensor: Tensor, role: Role) -> StorageRecord:
        storage = tensor.untyped_storage()
        record = StorageRecord(
            role=role,
            nbytes=storage.nbytes(),
            made=self.timeline.now,
            module=self._running_name() or OUTSIDE_MODULES,
            device=tensor.device,
        )
        self.timeline.spans.append(record)
        self._watch(storage, record)
        return record

    def _watch(self, storage: torch.UntypedStorage, record: StorageRecord | None) -> None:
        on_free = functools.partial(self._freed, id(storage), record)
        self._watches.append(weakref.ref(storage, on_free))

    def _freed(self, key: int, record: StorageRecord | None, _: object) -> None:
        self._values.pop(key, None)
        if record is not None:
            record.freed = self.timeline.now

    def _value_of(self, tensor: Tensor) -> ValueRecord:
        key = id(tensor.untyped_storage())
        if key not in self._values:
            role = Role.WEIGHT if is_weight(tensor) else Role.INPUT
            self._values[key] = ValueRecord(self._new_storage(tensor, role))
        return self._values[key]

    def _checked(self, tensor: Tensor) -> ValueRecord:
        """The value of a tensor that is being read. It is distrusted if its bytes have changed."""
        value = self._value_of(tensor)
        value.needs_gradient |= tensor.requires_grad
        if value.checksum is not None and differing([value.checksum], [checksum_of_memory(tensor)]):
            _distrust(value)
        return value

    def _save(self, tensor: Tensor, beneath: Store) -> Stored:
        with no_function_modes():
            if type(tensor) is not nn.Parameter and not is_saved_as_output(tensor):
                self._saved_inputs[id(tensor)] = tensor
        return super()._save(tensor, beneath)

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        if not is_plain(tensor):
            return beneath(tensor)
        with self.timeline.own():
            value = self._checked(tensor)
            value.is_saved = True
            save = SaveRecord(value, use, len(byte_range(tensor)), self._running_name())
            value.storage.readers.append(save)
            self.saves.append(save)
            if value.storage.is_outside:
                return _Observed(beneath(tensor), save, self)
            return _Observed(offload(UNPINNED, tensor, Kept), save, self)

    def load(self, stored: Stored, save: SaveRecord) -> Tensor:
        start = self._now()
        self._show_progress()
        with no_function_modes(), no_dispatch_modes(), self.timeline.own() as mark:
            tensor = stored.load()
            if self.forward_end is None:  # a backward within the forward, as in a gradient penalty
                save.value.storage.must_stay = True
                if id(storage := tensor.untyped_storage()) not in self._values:
                    self._values[id(storage)] = ValueRecord(save.value.storage)
                    self._watch(storage, None)
            elif save.loaded is None:
                save.loaded = mark
        if self.forward_end is not None:
            self.backward_seconds -= self._now() - start
        return tensor

    def release(self, save: SaveRecord) -> None:
        if self.forward_end is None:  # a branch that never reaches the loss has saved it
            save.released, save.value.storage.must_stay = self.timeline.now, True
        else:
            save.released = self.timeline.mark()

    # As an observer of the forward.

    def before_module(self, module: nn.Module) -> None:
        name_modules(module, self._names, self._running_name())

    def before_backward(self, roots: Any, keywords: dict[str, Any] | None) -> None:
        if keywords is not None:  # unlike `autograd.grad`, it would add to `.grad`
            raise ValueError(
                "plan runs the backward itself, so the function may not call backward(). Return "
                "the loss, with any local losses added to it, or use torch.autograd.grad"
            )

    def before_raw_access(self, tensor: Tensor) -> None:
        if is_plain(tensor) and (value := self._values.get(id(tensor.untyped_storage()))):
            _distrust(value)

    def before_new_data(self, tensor: Tensor) -> None:
        # The plain backward would read the new data, but a tape does not see the assignment.
        if id(tensor) in self._saved_inputs:
            raise ValueError(
                f"{describe(tensor)} gets new `.data` after it was saved for the backward, which "
                "a plan cannot follow. Assign to a clone's `.data`, or use tightfit.checkpoint"
            )


def _save_instead(earlier: ValueRecord, value: ValueRecord) -> None:
    """A saved tensor's storage has been written. The backward reads what it now holds."""
    earlier.is_saved, earlier.was_saved, value.is_saved = False, True, True
    for save in value.storage.readers:
        if save.use is not Use.SHAPE:
            save.value, save.use = value, Use.EXACT


def _distrust(value: ValueRecord) -> None:
    """Makes a plan keep this value, because code that the tape cannot see may write to it."""
    value.is_repeatable, value.packing, value.mask, value.checksum = False, None, None, None
    for reader in value.readers:
        reader.is_repeatable = False


class _Observed:
    """Tells the probe when autograd loads a saved tensor, and when it lets go of it."""

    def __init__(self, stored: Stored, save: SaveRecord, probe: Probe):
        self._stored, self._save, self._probe = stored, save, probe

    def load(self) -> Tensor:
        return self._probe.load(self._stored, self._save)

    def __del__(self) -> None:
        self._probe.release(self._save)
