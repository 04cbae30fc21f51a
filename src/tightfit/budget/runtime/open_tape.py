"""A tape with no plan. It keeps all that is saved, and records how each could be made again.

The guard then drops as much as the real count of bytes calls for, the cheapest first. So it needs
no earlier run of the step, and a batch of a new size costs nothing.

Recording an operator takes longer than a small kernel does, and most are never run again. So once
a step has shown which ones are, the tape may be told to record only those.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.budget.guard.guard import Guard
from tightfit.budget.guard.holdings import Held
from tightfit.budget.probe.costs import assumed_costs
from tightfit.budget.runtime.checks import checking_its_first_output
from tightfit.budget.runtime.findings import TapeFindings
from tightfit.budget.runtime.follower import Use
from tightfit.budget.runtime.lossy_saves import LossySaves
from tightfit.budget.runtime.rebuildable import Rebuildable
from tightfit.budget.runtime.recorder import SMALL, Recorder
from tightfit.budget.runtime.values import (
    NEVER,
    Call,
    Read,
    Value,
)
from tightfit.core.nested import tensors_in, tensors_of
from tightfit.core.torch_private.graph import (
    inside_a_custom_function,
    inside_torchs_checkpoint,
    next_node_number,
    node_number,
)
from tightfit.core.torch_private.hooks import has_call_hooks
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.tensors import base_of, storage_has_one_tensor, version_of
from tightfit.core.views import (
    View,
    byte_range,
    exact_copy,
    is_paged,
    is_plain,
    is_weight,
    storage_id,
)
from tightfit.formats.format import DTYPES
from tightfit.recompute.region import is_first_forward
from tightfit.replay.fingerprint import Fingerprint, checksum_of_memory, differing
from tightfit.replay.operators import Arguments, Keywords, Operator, outputs_of
from tightfit.replay.random_state import RandomState
from tightfit.storage.compact import Compact, as_bits
from tightfit.storage.paging.page import page_in
from tightfit.storage.saved import Store, Stored

_MOST_SPAN = 2  # times its own bytes, that the copy of an input may take with its gaps
_STATELESS = Tensor, int, float, str, type(None), torch.dtype, torch.device

OperatorsByModule = Mapping[str, Set[Operator]]


class OpenTape(Recorder):
    def __init__(
        self,
        guard: Guard,
        findings: TapeFindings,
        lossy: str | None,
        audits: bool,
        only: OperatorsByModule | None = None,
    ):
        """One that `audits` takes checksums of whole tensors, to find writes that it cannot see.

        If it is given `only` some operators to record, what the others make cannot be dropped.
        """
        super().__init__(lossy, guard, is_first_step=audits)
        self._guard, self._findings, self._audits = guard, findings, audits
        # What an audit finds must hold for later steps, and what is lossy must depend on no step.
        self._only = None if audits or lossy else only
        self._first_node = next_node_number()
        # Results of operators that were not recorded, which a recorded one reads.
        self._held_results: weakref.WeakSet[Value] = weakref.WeakSet()
        self.read_from_the_model: list[weakref.ref[Value]] = []  # its weights and buffers
        self._costs = assumed_costs(guard.gauge.device)
        self._checksums: weakref.WeakKeyDictionary[Value, Fingerprint] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Read]]
        self._copies = weakref.WeakKeyDictionary()
        self._lossy_saves = None if lossy is None else LossySaves(lossy, guard)

    def pause_in(self, module: nn.Module) -> bool:
        """Leaves a call to torch, if that has nothing to record and is sure to write nothing.

        If it returns True, call `resume` afterwards. An accelerator's operators stay with the tape,
        which tries them again when the device runs out.
        """
        if self._only is None or self._guard.module in self._only or self._is_paused:
            return False
        if not (self._guard.gauge.sees_each_allocation and self._has_no_write_to_see_in(module)):
            return False
        return not has_call_hooks(module) and self.pause()

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        self._before_running(operator, args)
        is_wanted = self._only is None or operator in self._only.get(self._guard.module, ())
        if not is_wanted and operator.is_torchs and not operator.written:
            return self._call(operator, args, kwargs)
        inputs = tensors_of((*args, *kwargs.values()) if kwargs else args)
        written = operator.written_tensors(args, kwargs) if operator.written else []
        if not operator.is_torchs and operator.name.startswith("c10d::"):
            written = tensors_in(args)  # the collectives declare none of their writes
        may_record = is_wanted and not (is_first_forward() or inside_torchs_checkpoint())
        if self._audits:
            for tensor in inputs:
                self._audit(tensor)
        call = None
        if may_record and self._is_worth_recording(operator, args, kwargs, inputs):
            call = self._new_call(operator, args, kwargs, inputs)
        if written:
            self._before_writes(written)
        if call is None or operator.is_torchs:
            result = self._call(operator, args, kwargs)
        else:
            result, has_effects = self._call_watching_for_effects(operator, args, kwargs, inputs)
            call = None if has_effects else call
        might_have_been_recorded = operator.is_a_librarys_function and not may_record
        if call is None and not (operator.is_torchs or might_have_been_recorded):
            self._findings.note_foreign(operator, self._guard.module)
        if call is not None:
            self._complete(call, operator, args, kwargs, result)
            self._note_outputs(call, operator, args, inputs, written or outputs_of(result))
        elif may_record and operator.makes_a_dropout_mask:
            self._note_mask(operator, written[0] if written else result)
        return result

    def _call(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        may_be_tried_again = not (operator.written or operator.is_random or operator.is_batch_norm)
        if self._guard.gauge.sees_each_allocation or not may_be_tried_again:
            return operator.call(*args, **kwargs)
        return self._guard.recovering(lambda: operator.call(*args, **kwargs))

    def _call_watching_for_effects(
        self, operator: Operator, args: Arguments, kwargs: Keywords, inputs: list[Tensor]
    ) -> tuple[Any, bool]:
        """Also returns whether it drew or wrote, which a library need not have declared."""
        only_reading, generators = self._findings.only_reading, RandomState()
        is_audited = self._audits or operator not in only_reading
        audited = [tensor for tensor in inputs if is_audited and not is_paged(tensor)]
        before = list(map(checksum_of_memory, audited))
        result = self._call(operator, args, kwargs)
        if changed := differing(before, list(map(checksum_of_memory, audited))):
            only_reading.discard(operator)
            for position in changed:
                self._unfollow(id(audited[position].untyped_storage()))
        else:
            only_reading.add(operator)
        return result, bool(changed or generators.advanced())

    def _is_worth_recording(
        self, operator: Operator, args: Arguments, kwargs: Keywords, inputs: list[Tensor]
    ) -> bool:
        # A CPU's generator is slow, and loaders' threads draw from it too.
        if operator.draws(args, kwargs) and self._guard.gauge.device.type == "cpu":
            return False
        if operator.written and self._value_of(args[0]) is None:
            return False  # its target would have to be copied
        if operator.reads_a_part and self._may_change(args[0]):
            return False  # all of it would have to be copied
        outside = [tensor for tensor in inputs if self._value_of(tensor) is None]
        if outside and any(map(self._is_too_dear_to_copy, outside)):
            return False
        is_a_clone = operator.short_name == "clone"
        if is_a_clone and args[0].grad_fn is None and not self._value_of(args[0]):
            return False  # a buffer is cloned because it is about to change
        is_opaque = self._guard.module in self._findings.opaque_modules
        if is_opaque and any(is_plain(x) and page_in(x.untyped_storage()) for x in inputs):
            return False  # a compiled block's weight, whose page could not leave while it is held
        overwritten = self._findings.overwritten
        if overwritten and (self._guard.module, operator) in overwritten:
            return False
        for tensor in outside:  # what is followed is plain
            if not (is_plain(tensor) or is_paged(tensor)):
                return False
        if operator.is_torchs:
            return operator.repeats_on_plain(args, inputs)
        if self._lossy:
            return False  # what is lossy must not depend on whether another thread has drawn
        if _has_state((*args, *kwargs.values())):
            return False
        return self._findings.may_repeat_foreign(operator, self._guard.module)

    def _is_a_result(self, tensor: Tensor) -> bool:
        """Whether autograd knows it to have been made since the tape was opened."""
        history = base_of(tensor).grad_fn
        return history is not None and node_number(history) >= self._first_node

    def _may_change(self, tensor: Tensor) -> bool:
        """Whether the loop is free to change it before the backward, as to load the next batch."""
        if not is_plain(tensor) or self._is_a_result(tensor) or is_weight(tensor):
            return False
        storage = tensor.untyped_storage()
        if storage in self._guard.model_storages or self._value_of(tensor) is not None:
            return False
        holding = self._guard.holding_of(storage)
        is_watched_by_autograd = holding is not None and holding.is_saved and storage.resizable()
        return not is_watched_by_autograd

    def _is_too_dear_to_copy(self, tensor: Tensor) -> bool:
        """An input that may change is copied. That is meant for a batch, which is small."""
        # A custom Function is often there to save memory, and reuses its scratch buffers.
        if inside_a_custom_function():
            return self._may_change(tensor)
        if tensor.layout is not torch.strided or tensor.is_contiguous():
            return False
        return self._may_change(tensor) and len(byte_range(tensor)) > _MOST_SPAN * tensor.nbytes

    def _read_from_outside(self, tensor: Tensor) -> Read:
        if not is_plain(tensor):
            return super()._read_from_outside(tensor)
        storage = tensor.untyped_storage()
        if is_weight(tensor):  # which FSDP may have gathered just now
            self._guard.model_storages.add(storage)
        if storage in self._guard.model_storages:
            read = super()._read_from_outside(tensor)
            self.read_from_the_model.append(weakref.ref(read.value))
            return read
        if not self._may_change(tensor):
            read = super()._read_from_outside(tensor)
            if self._is_a_result(tensor):
                self._held_results.add(read.value)
            return read
        copies = self._copies.setdefault(storage, {})
        key = View.of(tensor), version_of(tensor)
        if key not in copies or not storage.resizable():  # NumPy's writes raise no version
            with self._guard.timeline.own():
                copy = exact_copy(tensor)
                copies[key] = Read(Value(None, guard=self._guard).hold(copy), View.of(copy))
        return copies[key]

    def copy_what_the_model_has_freed(self, first: int) -> None:
        """Of what was `read_from_the_model` from that place on, such as a replaced buffer.

        The guard counts a copy as the tape's own, and can park it.
        """
        with no_function_modes():
            for reference in self.read_from_the_model[first:]:
                if (value := reference()) is not None and _is_its_last_user(value):
                    assert value.memory is not None
                    self._held.pop(storage_id(value.memory.tensor), None)  # that id will be reused
                    with self._guard.timeline.own():
                        value.hold_a_copy_of_its_memory()

    def copy_what_escapes(self) -> None:
        """As the call returns. The loop may change a result that autograd has not saved."""
        self._settle_the_last()
        for value in list(self._held_results):
            if value.memory is not None and _may_be_changed_freely(value.memory):
                with self._guard.timeline.own():
                    value.hold_a_copy_of_its_memory()

    def cut(self) -> None:
        """No rebuild reaches back past this point, as the weights before it may be gone by then."""
        self._settle_the_last()
        self._take_versions()
        self._cut_at = self._calls
        self._held.clear()

    def _finish(self) -> None:
        super()._finish()
        self._copies.clear()

    def _note_outputs(
        self,
        call: Call,
        operator: Operator,
        args: Arguments,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        if operator.is_batch_norm:  # a rebuild gives no statistics
            outputs = outputs[:1]
        is_unsure = operator.leaves_gaps or not operator.is_torchs
        if is_unsure and outputs:
            call.function = checking_its_first_output(call.function, operator, outputs[0])
        for position, output in enumerate(outputs):
            if (value := self._follow(output, call, NEVER)) is None:
                continue
            value.source, value.maker, value.module = call, operator, self._guard.module
            value.is_checked = not (operator.leaves_gaps and position)
            call.outputs.append((position, weakref.ref(value)))
            call.touched_bytes += output.nbytes
            if self._audits:
                self._checksums[value] = checksum_of_memory(output)
        if call.outputs:
            for tensor in inputs:
                if not is_weight(tensor):
                    call.touched_bytes += tensor.nbytes
            costs, products = self._costs, operator.multiplications(args, outputs[0])
            kernel = call.touched_bytes / costs.bytes_per_second
            kernel += products / costs.multiplications_per_second
            call.seconds = costs.together(kernel, costs.per_call)

    def _unfollow(self, key: int) -> Value | None:
        """A write through `.data` raises no version."""
        for storage in [each for each in self._copies if id(each) == key]:
            del self._copies[storage]
        return super()._unfollow(key)

    def _note_mask(self, operator: Operator, mask: Tensor) -> None:
        if mask.dtype in DTYPES and (value := self._follow(mask, None, NEVER)) is not None:
            value.source, value.maker, value.module = as_bits(mask), operator, self._guard.module
            assert isinstance(value.source, Compact)
            self._guard.timeline.stand_in(value.source, -value.source.nbytes)

    def _audit(self, tensor: Tensor) -> None:
        """Stops following a tensor that something unseen has written to since it was made."""
        if (value := self._value_of(tensor)) is None or value not in self._checksums:
            return
        if differing([self._checksums[value]], [checksum_of_memory(tensor)]):
            assert value.maker is not None
            self._findings.overwritten.add((value.module, value.maker))
            self._findings.opaque_modules.add(value.module)
            self._unfollow(id(tensor.untyped_storage()))

    def store(self, tensor: Tensor, use: Use, beneath: Store) -> Stored:
        if self._audits:
            self._audit(tensor)
        if (value := self._value_of(tensor)) is None:
            return beneath(tensor)
        if self._lossy_saves and (packed := self._lossy_saves.store(tensor, value, use, beneath)):
            return packed
        stored = beneath(tensor)
        if value.maker is not None and not (value.maker.is_torchs or tensor.requires_grad):
            return stored  # it may be a workspace, whose unused bytes no rebuild would repeat
        if type(stored) is Held and (holding := stored.holding) and holding.source is None:
            holding.source, value.holding = Rebuildable(value, holding), weakref.ref(holding)
            self._guard.evictions.add(holding)  # an accelerator's guard has priced it as it came
        return stored


def _has_state(argument: object) -> bool:
    """Such as a generator, or an object of the library's own class."""
    if isinstance(argument, (list, tuple)):
        return any(map(_has_state, argument))
    return not isinstance(argument, _STATELESS)


def _is_its_last_user(value: Value) -> bool:
    """Of memory that is intact, and that the guard does not follow."""
    held = value.memory
    if held is None or held.holding is not None or not storage_has_one_tensor(held.tensor):
        return False
    is_worth_a_copy = held.tensor.untyped_storage().nbytes() > SMALL
    return is_worth_a_copy and not held.has_changed()


def _may_be_changed_freely(held: Held) -> bool:
    if held.has_changed():
        return False  # too late, and a rebuild will say so
    if (holding := held.holding) is None:
        return True  # so small that a copy costs less than finding out
    is_saved = any(each.is_saved for each in holding.tensors())
    return not (is_saved or holding.is_away) and holding.is_in_use()
