"""Runs a forward under a plan, and records the operators that the backward will run again.

The plan only advises. The tape itself follows which value each call reads, and what each saved
tensor is needed for. So the result is right even if the forward differs from the planned one.

Watching an operator takes longer than a small kernel does. So the tape *pauses* in each module call
in which it has nothing to record, and the search puts a price on the calls in which it cannot.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from tightfit.budget.guard.guard import Guard
from tightfit.budget.runtime.checks import checking_its_first_output, checksum_of_input
from tightfit.budget.runtime.cursor import Cursor
from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.instructions import Program, Treatment
from tightfit.budget.runtime.packing import exact_packer
from tightfit.budget.runtime.recorder import Recorder, is_copied
from tightfit.budget.runtime.values import WRITTEN_ONCE_SAVED, Blank, Call, Dropped, Read, Value
from tightfit.core.module_calls import listen
from tightfit.core.nested import tensors_of
from tightfit.core.torch_private.backward import Backward
from tightfit.core.torch_private.hooks import has_call_hooks
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.tensors import base_of
from tightfit.core.views import View, byte_range, is_plain
from tightfit.formats.format import DTYPES
from tightfit.formats.layout import fills_its_storage
from tightfit.recompute.escapes import let_go_of_unused_memory
from tightfit.replay.operators import Arguments, Keywords, Operator, outputs_of
from tightfit.storage.compact import as_bits, as_lossy
from tightfit.storage.saved import Store, Stored


def _is_recomputed(treatments: Sequence[Treatment]) -> bool:
    for treatment in treatments:  # noqa: SIM110, since a generator takes longer
        if treatment.builds and not treatment.is_packed:
            return True
    return False


class Tape(Recorder):
    def __init__(
        self,
        program: Program,
        lossy: str | None,
        may_pause: bool = False,
        guard: Guard | None = None,
    ):
        """If it `may_pause`, it stands aside during module calls in which all is kept."""
        super().__init__(lossy, guard, is_first_step=not may_pause)
        self.cursor = Cursor(program)
        self._has_calls, self._may_pause = len(program.calls) > 1, may_pause
        self._paused_in: nn.Module | None = None
        self._recursions = 0  # of that module, which may call itself
        self._to_mask: Value | None = None
        self._detached: list[Tensor] = []  # since the last operator

    def start(self) -> None:
        super().start()
        if self._has_calls:
            listen(self, until=self)
        if self.formulas.is_on:
            listen(self.formulas, until=self)

    def around_backward(self, backward: Backward) -> AbstractContextManager[object]:
        if not backward.creates_a_graph:
            self.cursor.note_a_backward()
        return super().around_backward(backward)

    def enter_module(self, module: nn.Module) -> None:
        if self._paused_in is not None:
            if module is self._paused_in:
                self._recursions += 1
            return
        call = self.cursor.enter(module)
        if call is not None and call.keeps_all and self._can_pause_in(module) and self.pause():
            self._paused_in = module
            self.cursor.pass_over(call)
            self._take_versions()
            let_go_of_unused_memory()  # as its first operator would, were that followed

    def _can_pause_in(self, module: nn.Module) -> bool:
        # A step that has had extra operators may have more, whose outputs must be dropped.
        if not self._may_pause or self.cursor.has_extras:
            return False
        if has_call_hooks(module):  # they may open a dispatch mode that outlasts the pause
            return False
        if self._has_no_write_to_see_in(module):
            return True
        self._settle_the_last()  # which may free some
        return not self._followed  # while one of those is alive, each write to it must be seen

    def leave_module(self, module: nn.Module) -> None:
        if self._paused_in is not None:
            if module is not self._paused_in:
                return
            if self._recursions:
                self._recursions -= 1
                return
            self._paused_in = None
            self.resume()
        self.cursor.leave(module)

    def _finish(self) -> None:
        with no_function_modes():
            self._keep_what_numpy_has()
            for value in list(self._followed.values()):
                value.watch_if_it_escapes()
        super()._finish()
        self.cursor.finish()
        self._to_mask = self._paused_in = None

    def _read_from_outside(self, tensor: Tensor) -> Read:
        read = super()._read_from_outside(tensor)
        if self._lossy is not None and not is_copied(tensor):
            read.checksum = checksum_of_input(tensor)
        return read

    def note_detached(self, tensor: Tensor) -> None:
        if self._followed and self._value_of(tensor) is not None:
            self._detached.append(tensor)

    def _keep_what_numpy_has(self) -> None:
        """NumPy may write to it at any time, and the plain backward would see that."""
        detached, self._detached = self._detached, []
        self._before_writes([each for each in detached if not each.untyped_storage().resizable()])

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if self._detached:
            self._keep_what_numpy_has()
        let_go_of_unused_memory()
        instruction = self.cursor.advance(operator, args, self._value_of)
        self._to_mask = None
        self._before_running(operator, args)
        if instruction.treatments:
            result = self._record(operator, args, kwargs, instruction.treatments)
        else:
            if operator.written:
                self._before_writes(operator.written_tensors(args, kwargs))
            result = operator.call(*args, **kwargs)
        self.cursor.check(instruction, result)
        return result

    def _record(
        self, operator: Operator, args: Arguments, kwargs: Keywords, treatments: Sequence[Treatment]
    ) -> Any:
        call = None
        if _is_recomputed(treatments):
            inputs = tensors_of((*args, *kwargs.values()) if kwargs else args)
            if operator.can_repeat(args, inputs):
                call = self._new_call(operator, args, kwargs, inputs)
        written, saved = [], []
        if operator.written:
            written = operator.written_tensors(args, kwargs)
            saved = self._before_writes(written)

        result = operator.call(*args, **kwargs)

        if call is not None:
            self._complete(call, operator, args, kwargs, result)
        outputs = written or outputs_of(result)
        if call is not None and operator.leaves_gaps and self._lossy is None:
            call.function = checking_its_first_output(call.function, operator, outputs[0])
        for treatment in treatments:
            if treatment.position < len(outputs):
                self._treat(outputs[treatment.position], treatment, call, operator, args)
        if saved and len(written) == 1:
            self._drop_again(saved, written[0])
        return result

    def _drop_again(self, saved: list[Dropped], written: Tensor) -> None:
        """Lets tensors that were saved before a write be rebuilt as they are after it."""
        value = self._value_of(written)
        if value is not None and value.can_give(may_be_lossy=False):
            for dropped in saved:
                dropped.source = value
                value.add_saved(dropped)

    def _treat(
        self, output: Tensor, how: Treatment, call: Call | None, operator: Operator, args: Arguments
    ) -> None:
        if (value := self._follow(output, call, how.builds)) is None:
            return
        is_a_later_output = how.position > 0
        is_a_statistic = operator.is_batch_norm and is_a_later_output  # a rebuild gives none
        if how.is_packed and fills_its_storage(output):
            if packer := exact_packer(operator, args, output):
                value.source = packer(output)
            elif self._lossy is not None and operator.may_pack_lossily and output.dtype in DTYPES:
                value.source, value.is_lossy = as_lossy(self._lossy, output), True
        elif how.builds and call is not None and not is_a_statistic:
            value.source = call
            if self._lossy is not None:
                value.is_lossy = any(input.is_lossy for input in call.inputs)
            call.outputs.append((how.position, weakref.ref(value)))
        value.maker = operator
        value.is_checked = not value.is_lossy and not (operator.leaves_gaps and is_a_later_output)
        if how.as_mask:
            self._to_mask = value

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        if use is Use.SHAPE and is_plain(tensor):
            part = byte_range(tensor)
            return Dropped(tensor, View.of(tensor, part.start), Blank(len(part), tensor.device))
        if not self._followed or (value := self._value_of(tensor)) is None:
            return beneath(tensor)
        source: Value | Stored = value
        wants_mask = use is Use.SIGN and (value is self._to_mask or value.is_lossy)
        if wants_mask and tensor.dtype in DTYPES and fills_its_storage(tensor):
            source = as_bits(tensor)
        elif not value.can_give(use is Use.LOSSY):
            return beneath(tensor)
        dropped = Dropped(tensor, View.of(tensor), source)
        if base_of(tensor) is tensor:
            dropped.saved_before = self._saved_before
        value.add_saved(dropped)
        if value.builds_left == WRITTEN_ONCE_SAVED:
            dropped.expect_writes()
        return dropped
