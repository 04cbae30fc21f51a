"""A model with its data, loss and precision: all that scoring its weights needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from hydra.utils import get_class
from torch import Tensor, nn

import tightfit
from tightfit.core.nested import map_leaves
from tightfit.lab.allowed import Allowed, names_in
from tightfit.lab.config import RunSettings
from tightfit.lab.data.batches import WHOLE, Batch, Batches, Downloadable
from tightfit.lab.data.text_batches import TextBatches
from tightfit.lab.errors import UsageError
from tightfit.lab.models.lora import ADAPTERS
from tightfit.lab.parallel.choices import Parallel
from tightfit.lab.parallel.engine import Engine, pieces_of
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.parts.earlier_run import (
    add_adapters,
    encoding_for,
    load_loss,
    load_weights,
    versions_for,
)
from tightfit.lab.parts.model import build_model, check_loss, check_model, outline_of
from tightfit.lab.parts.objective import Objective
from tightfit.lab.parts.precision import Precision
from tightfit.lab.parts.recipes import PrecisionSettings, phases_of
from tightfit.lab.runs.folder import Snapshot
from tightfit.lab.runs.upgrade import Versions
from tightfit.lab.state.attributes import shared_in
from tightfit.lab.state.decoding import Decoder
from tightfit.lab.state.encoding import Encoder
from tightfit.replay.trial import leaving_no_trace
from tightfit.wrapping import wrapper_of

_FEW_SAMPLES = 8
_SHARED_STREAM = "the same on every rank"


class Evaluator:
    """Making it builds the plain model. `apply_precision` and then `spread` make it ready to run.

    Under torchrun each rank has one, and all must call the same methods in the same order.
    """

    def __init__(
        self,
        settings: RunSettings,
        ranks: Ranks,
        *,
        resumed: Snapshot | None = None,
        source: Snapshot | None = None,
    ):
        """At most one snapshot is given. Either one says how to read the data and build the model.

        `resumed` is this run's own, whose weights `load_snapshot` loads later. `source` is that of
        the run in `init=` or `evaluate=`, whose weights are loaded here.
        """
        self.settings, self.ranks, self.device = settings, ranks, ranks.device
        stored = resumed or source
        parallel, batch_size = settings.parallel, settings.train.batch_size
        pieces = 1 if settings.only_scores else settings.train.accumulate  # scoring cuts no batch
        parallel.check_batch(batch_size, pieces, ranks.count)
        self.versions = versions_for(settings, stored, takes_weights=source is not None)
        self.precision = Precision(
            _sparing_adapters(settings, self.versions), self.device, self.versions
        )
        self.allowed = Allowed(names_in(settings.allow), self.versions)
        settings.own_code()  # imports it now, so that no import draws from the run's seed

        # The data, and the part of each batch that this rank gets.
        self.batches = self._load_data(stored)
        self._share = ranks.share_of(batch_size) if parallel.splits_batches else WHOLE

        # The model and the loss. A model that is to be spread may not fit on one device.
        self._built_on = torch.device("cpu") if parallel.spreads_weights else self.device
        few = self._few_samples()
        torch.backends.cudnn.deterministic = True  # or two runs on a GPU would differ
        self.model = build_model(settings.model, self.batches.model_arguments, settings.seed)
        self.model.to(self._built_on)
        self.base_weights = add_adapters(self.model, settings, stored, self.batches.is_text)
        own_loss = None if settings.loss is None else settings.loss.build(self.model)
        # Each piece is weighted by what the loss divides by, except in the oldest stored runs.
        finds_denominator = not self.versions.assumes_unweighted_mean_loss
        self.objective = Objective(self.model, self.precision, own_loss, finds_denominator)
        self.objective.to(self._built_on).train()
        self._check_model_and_loss(few)
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self.outline = outline_of(self.model)

        if source is not None:
            self.precision.take_quantizers_from(source["model"])
            load_weights(self.model, self.batches, source, is_whole=settings.evaluate is not None)
            load_loss(self.objective, settings, source)

    def apply_precision(self, steps_done: int) -> None:
        """A run may switch its precision, so it matters how far the weights have come."""
        inputs, _ = self._few_samples()
        self.precision.apply_to(self.model, lambda: self.objective.logits(inputs), steps_done)
        ever_rounds = wrapper_of(self.model, "emulate") or self.settings.precision.switch_to
        if self.settings.train.diagnose_every and not ever_rounds and not self.settings.evaluate:
            raise UsageError("train.diagnose_every has no rounding to see; set precision= too")

    def spread(self, parallel: Parallel) -> None:
        """Makes the `engine`, which puts the model's parts on their devices and runs them there."""
        ranks, train = self.ranks, self.settings.train
        if parallel.spreads_weights and self.objective.weights_of_loss():
            raise UsageError(
                f"parallel={parallel.name} cannot train a loss's own weights; use parallel=ddp"
            )
        engine_class = get_class(f"tightfit.lab.parallel.{parallel.engine}")
        self.engine: Engine = engine_class(
            parallel, self.objective, ranks, train.batch_size, train.accumulate
        )
        self.engine.spread(self._first_piece())
        self._random_streams = tightfit.RandomStreams()
        self._random_streams.add(_SHARED_STREAM, derived_seed(self.settings.seed, ranks.count))

    def validate(self) -> dict[str, float]:
        """The `val/` metrics, over the whole validation set."""
        with self.evaluating():
            sums = self.engine.scores(self.batches.validation())
        class_targets = sums.class_targets or math.nan  # a mean over nothing
        cross_entropy = sums.cross_entropy / class_targets
        if sums.own_loss_denominator:  # the user's own loss has scored some targets
            figures = {"val/loss": sums.own_loss / sums.own_loss_denominator}
            if not sums.class_targets:
                return figures
            figures["val/cross_entropy"] = cross_entropy
        else:
            figures = {"val/loss": cross_entropy}
        figures["val/accuracy"] = sums.correct / class_targets
        if self.batches.is_text:
            # With torch, because `math.exp` raises where a large loss should give infinity.
            perplexity = torch.tensor(cross_entropy, dtype=torch.float64).exp()
            figures["val/perplexity"] = perplexity.item()
        return figures

    def sample(self) -> dict[str, str]:
        """Text that the model writes, if it is a language model."""
        if not isinstance(self.batches, TextBatches):
            return {}
        with self.evaluating(), self.drawing_alike():
            return {"sample": self.batches.write_sample(self.engine.logits)}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within it, the model and the loss are in evaluation mode, and take no gradients."""
        parts = [x for x in (self.model, self.objective.own_loss) if isinstance(x, nn.Module)]
        modes = {module: module.training for part in parts for module in part.modules()}
        for part in parts:
            part.eval()
        with torch.no_grad():
            yield
        for part in parts:
            part.train()
        for module, mode in modes.items():  # a callback may have put some in evaluation mode
            if module.training != mode:
                module.train(mode)

    def drawing_alike(self) -> AbstractContextManager[None]:
        """Within it, all ranks draw the same random numbers."""
        if self.ranks.count == 1:
            return nullcontext()
        return self._random_streams.fork(_SHARED_STREAM)

    @contextmanager
    def preserving_loss_state(self) -> Iterator[None]:
        """Puts back the state of the user's loss function. A trial does so only for a module."""
        state = self.state_of_loss()
        yield
        self.restore_loss(state)

    def state_of_loss(self) -> Any:
        """A copy of what the user's loss holds, such as a running mean."""
        if self.objective.own_loss is None:
            return None
        state = Encoder(shared_in(self.model)).encode_part(self.objective.own_loss, "loss")
        return map_leaves(state, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)

    def restore_loss(self, state: Any) -> None:
        if state is not None:
            decoder = Decoder(self.device, shared_in(self.model))
            decoder.decode(state, self.objective.own_loss, "loss")

    def _load_data(self, stored: Snapshot | None) -> Batches:
        settings, data = self.settings, self.settings.data
        if "raw_records" not in self.allowed.names:  # the answer takes a pass over the file
            self.allowed.raise_if(data.raw_records(), unless="raw_records")
        may_download = isinstance(data, Downloadable) and data.download
        with self.ranks.in_turn() if may_download else nullcontext():
            encoding = encoding_for(settings, stored)
            batches = data.load(settings.train.batch_size, settings.seed, self.device, encoding)
        self.allowed.raise_if(batches.unshifted_targets(), unless="unshifted_targets")
        return batches

    def _check_model_and_loss(self, few: Batch) -> None:
        classes, has_own_loss = self.batches.classes, self.objective.own_loss is not None
        if classes is None and not has_own_loss:
            raise UsageError(
                "data: the targets are floats, so they need a loss, such as "
                "loss=custom loss._target_=torch.nn.MSELoss"
            )
        with self.evaluating():  # this first forward also gives lazy modules their shapes
            check_model(self.model, few, classes, needs_logits=not has_own_loss)
        with leaving_no_trace(self.model):
            check_model(self.model, few, classes, needs_logits=not has_own_loss)
        if has_own_loss:
            with self.preserving_loss_state(), leaving_no_trace(self.objective):
                check_loss(lambda: self.objective(*few))

    def _few_samples(self) -> Batch:
        """Enough for a check, or to see which layers run."""
        inputs, targets = self._first_batch()
        return inputs[:_FEW_SAMPLES].clone(), targets[:_FEW_SAMPLES]

    def _first_piece(self) -> Batch:
        """What one forward gets: this rank's share of a batch, cut by `train.accumulate`."""
        inputs, targets = self._first_batch()
        share = inputs[self._share], targets[self._share]
        return pieces_of(share, self.settings.train.accumulate)[0]

    def _first_batch(self) -> Batch:
        inputs, targets = self.batches.first()
        return inputs.to(self._built_on), targets.to(self._built_on)


def _sparing_adapters(settings: RunSettings, versions: Versions) -> PrecisionSettings:
    """LoRA's adapters stay in float32. As in QLoRA, the format is that of the frozen model."""
    precision, lora = settings.precision, settings.lora
    if lora.rank is None or lora.rounded:
        return precision
    if not any(phase.emulates for phase in phases_of(precision, versions)):
        return precision
    return dataclasses.replace(precision, keep_fp32=[*precision.keep_fp32, ADAPTERS])


def derived_seed(seed: int, number: int) -> int:
    """Not `seed + number`, with which the ranks of neighbouring seeds would repeat one another."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
