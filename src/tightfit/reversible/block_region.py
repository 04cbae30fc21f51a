"""The region of a whole block: undone by the block's own `inverse`, or else checkpointed."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.nested import substitute, tensors_in
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.views import exact_copy, inner_tensors, storage_id
from tightfit.formats.layout import flat
from tightfit.recompute.entries import other_output
from tightfit.recompute.options import CheckpointError, CheckpointOptions
from tightfit.replay.fingerprint import Fingerprint, differing, fingerprint
from tightfit.replay.own_draws import Listening
from tightfit.replay.readings import read_later
from tightfit.reversible.arguments import Shared
from tightfit.reversible.draws import Draws
from tightfit.reversible.evidence import Sides, Sketch
from tightfit.reversible.recovery import Stop
from tightfit.reversible.region import ReversibleRegion, for_reversal
from tightfit.storage.saved import Kept, Stored

# How far rebuilt inputs may be from the true ones, for gradients within 1e-4 of the plain ones.
_INPUT_DRIFT = 2e-6
_OUTPUT_DRIFT = 1e-5  # of a replay on them
_GROSS_DRIFT = 1e-2  # beyond which it is worth asking whether the inverse is wrong
# An inverse is wrong, not merely inexact, if it misses by this share of the block's change...
_WRONG = 0.1
_ROUNDINGS = 8  # ...and by more than so many rounding errors.


def has_inverse(block: nn.Module) -> bool:
    return callable(getattr(block, "inverse", None))


def as_hidden(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, (tuple, list)) else (output,)


def trailing_arguments(opposite: Any, given: Sequence[Any], output: Any) -> tuple[Any, ...]:
    """The last of `given`, if they are shared arguments and not hidden states.

    That is so if fewer values came out than went in, and the `opposite` direction takes them all.
    """
    count = len(as_hidden(output))
    if opposite is None or count >= len(given):
        return ()
    try:
        inspect.signature(opposite).bind_partial(*given)
    except TypeError:
        return ()
    return tuple(given[count:])


def _is_values_alone(x: Any) -> bool:
    """Whether it is a dense tensor with no attributes, which is all that an inverse can rebuild."""
    return isinstance(x, Tensor) and x.layout is torch.strided and not (vars(x) or inner_tensors(x))


def same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(a is b or _have_same_bits(a, b) for a, b in zip(first, second, strict=True))


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not all(map(_is_values_alone, (a, b))):
        return False
    a, b = (flat(x.detach().resolve_conj().resolve_neg().contiguous()) for x in (a, b))
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


class BlockRegion(ReversibleRegion):
    def __init__(
        self, block: nn.Module, options: CheckpointOptions, name: str, must_be_exact: bool
    ):
        """With `must_be_exact` the inverse is tried at once, and not used unless it is exact."""
        self._checks_values = options.check in ("sample", "all")
        if has_inverse(block):
            options = for_reversal(options, may_drift=not must_be_exact)
        super().__init__(block, options, block, name)
        self._must_be_exact, self._draws = must_be_exact, Draws()
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._may_drift = has_inverse(block) and not must_be_exact
        self._input_sketches: list[Sketch] = []
        self._output_sketches: list[Sketch] = []
        self._input_bits: list[Fingerprint] | None = None  # if no drift at all will do
        self._sides: list[Sides] = []  # for each saved tensor
        self._first_sides: list[Fingerprint] = []
        self._replayed_sides: dict[int, list[list[Fingerprint]]] = {}  # by thread
        self.stop: Stop | None = None
        self._shared = Shared((), {})
        self._loaders: list[Callable[[], Tensor]] = []  # each stands for a tensor in `_shared`

    @interruptible
    def call(self, hidden: Sequence[Any], shared: Shared) -> Any:
        """Runs the block. `settle_with` must follow."""
        args = *hidden, *shared.args
        if not (has_inverse(self.owner) and self.options.preserve_rng_state):
            return self.run(args, shared.kwargs)
        with self._draws.recording():
            output = self.run(args, shared.kwargs)
        for generator in self._draws.listening.not_yet_used:
            self._state.random.forget(generator)
        return output

    def settle_with(self, hidden: Sequence[Any], shared: Shared, outputs: Sequence[Any]) -> None:
        """Decides whether the block is reversed or checkpointed."""
        can_rebuild = all(map(_is_values_alone, (*hidden, *outputs)))
        if not (has_inverse(self.owner) and can_rebuild and self.can_replay):
            self.settle(None)
            return
        self._forms = [(x.shape, x.dtype) for x in hidden]
        shared = shared.taken_by(self.owner.inverse, len(outputs))
        tensors = tensors_in(shared)
        self._loaders = [stored.load for stored in self.store(self.at_start(tensors))]
        self._shared = substitute(shared, tensors, self._loaders)
        if self._must_be_exact:
            self.exact = same_bits(self._invert(outputs), self.at_start(hidden))
            if not self.exact:
                self.settle(None)
                return
        else:
            self._input_sketches = list(map(Sketch, self.at_start(hidden)))
            self._output_sketches = list(map(Sketch, outputs))
            if self.rounds(hidden):
                self._input_bits = _checksums(self.at_start(hidden))
        self.settle({id(x): place for place, x in enumerate(hidden)})

    def follow(self, previous: Stop | None, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Notes where the true inputs can be had. Call this before the chain joins the region."""
        if not self.is_reversed or self.exact:
            return
        source: Stop | list[Stored] | None = previous
        if source is None:
            handed_on = set(map(storage_id, outputs))  # a later block may change those in place
            source = self.store(
                [exact_copy(x) if storage_id(x) in handed_on else x for x in inputs]
            )
        self.stop = Stop(copy.copy(self), source)

    def _drop(self, tensor: Tensor) -> Stored:
        if self._may_drift:
            self._sides.append(sides := Sides.for_saved(tensor))
            self._first_sides += sides.of(tensor)
        return super()._drop(tensor)

    def _hold(self, tensor: Tensor, is_intact: bool) -> Stored:
        if (found := self._replayed_sides.get(threading.get_ident())) is not None:
            found.append(self._sides[len(found)].of(tensor))
        return super()._hold(tensor, is_intact)

    @interruptible
    def _invert(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        self._state.check_unchanged()
        shared = substitute(self._shared, self._loaders, [load() for load in self._loaders])
        # A replay rewinds a global generator at its first draw, which would overrule `Draws`.
        # While someone else listens, it rewinds them at the start instead.
        listening = Listening(self._state.random.moved_globals(), lambda _: None)
        # With gradients on, because some layers take other kernels without them.
        with torch.enable_grad(), listening, Restoring() as restoring:
            self._enter_replay(lambda tensor, _: Kept(tensor), until=restoring)
            copies = [output.detach().clone() for output in outputs]  # `inverse` may write to them
            with self._draws.replaying():
                inputs = as_hidden(shared.call(self.owner.inverse, *copies))
        shapes = [tuple(shape) for shape, _ in self._forms]
        if [getattr(input, "shape", None) for input in inputs] != shapes:
            raise CheckpointError(
                f"The inverse of {self.name} must return its inputs, of shapes {shapes}"
            )
        return [x.detach().to(dtype) for x, (_, dtype) in zip(inputs, self._forms, strict=True)]

    def redo(self, inputs: list[Tensor], fill_slots: bool = False) -> list[Tensor]:
        outputs = self._outputs_for(inputs, fill_slots)
        if self._checks_values and self._output_drift(outputs) > _OUTPUT_DRIFT:
            raise self._refuse(other_output())
        return outputs

    def undo(self, outputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        if self.stop is None:
            inputs = self._invert(outputs)
            if fill_slots:
                self._outputs_for(inputs, fill_slots)
            return inputs
        if (true := self.stop.take_snapshot()) is None:
            inputs = self._invert(outputs)
            if self._replays_well(inputs, outputs, fill_slots):
                return inputs
            del inputs
            true = self.stop.true_inputs()
        self.redo(true, fill_slots)
        return true

    def _outputs_for(self, inputs: list[Tensor], fill_slots: bool) -> list[Tensor]:
        output = self.replay(self.inputs_with(inputs), fill_slots, whole=True)[1]
        return [x.detach() for x in as_hidden(output)]

    def _output_drift(self, outputs: list[Tensor]) -> float:
        return max(map(Sketch.distance_to, self._output_sketches, outputs), default=0)

    def _replays_well(self, inputs: list[Tensor], outputs: list[Tensor], fill_slots: bool) -> bool:
        """Whether these rebuilt inputs can stand for the true ones. If so, it has replayed."""
        drift = max(map(Sketch.distance_to, self._input_sketches, inputs), default=0)
        if drift > _INPUT_DRIFT:
            is_suspect = self._checks_values and drift > _GROSS_DRIFT
            if is_suspect and all(x.isfinite().all() for x in inputs):
                self._check_round_trip(inputs, outputs, self._outputs_for(inputs, False))
            return False
        if self._input_bits is not None and differing(self._input_bits, _checksums(inputs)):
            return False
        found = self._replayed_sides[threading.get_ident()] = []
        try:
            # A shape may depend on the values. If the cause is another, it will recur.
            with suppress(CheckpointError):
                is_near = self._output_drift(self._outputs_for(inputs, fill_slots)) <= _OUTPUT_DRIFT
                sides = [checksum for checksums in found for checksum in checksums]
                return is_near and not differing(self._first_sides, sides)
            return False
        finally:
            del self._replayed_sides[threading.get_ident()]

    @torch.no_grad()
    def _check_round_trip(
        self, inputs: list[Tensor], outputs: list[Tensor], again: Sequence[Tensor]
    ) -> None:
        for place, (output, found) in enumerate(zip(outputs, again, strict=True)):
            if not (output.is_floating_point() or output.is_complex()):
                continue
            size = change = _norm(output)
            if place < len(inputs) and inputs[place].shape == output.shape:
                change = torch.minimum(size, _norm(output - inputs[place]))
            miss = _norm(found - output)
            is_wrong = miss > _WRONG * change + _ROUNDINGS * torch.finfo(output.dtype).eps * size
            per_mille = (1000 * miss / size).nan_to_num().clamp(max=1e9).round()
            findings = torch.stack([is_wrong.long(), per_mille.long()])
            read_later([findings], functools.partial(_refuse_if_wrong, self.name, place))


def _checksums(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    with no_function_modes():
        return [fingerprint(x.detach().contiguous(), whole=True) for x in tensors]


def _norm(x: Tensor) -> Any:
    return (x if x.is_complex() else x.float()).norm()


def _refuse_if_wrong(name: str, place: int, findings: list[list[int]]) -> None:
    is_wrong, per_mille = findings[0]
    if is_wrong:
        raise CheckpointError(
            f"The inverse of {name} does not undo its forward: running both changes output "
            f"{place} by {per_mille / 1000:.1%}. Mend the inverse, draw random numbers within "
            "submodules, or remove the inverse to have the block checkpointed."
        )
