"""A model with its data and precision: all that scoring its weights needs."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from hydra.utils import get_class
from torch import Tensor, nn

import tightfit
from tightfit.core.nested import map_leaves
from tightfit.lab.allowed import RULES_VERSION, Allowed, names_in
from tightfit.lab.config import Settings
from tightfit.lab.data.batches import WHOLE, Batch, Downloadable
from tightfit.lab.data.text_batches import TextBatches
from tightfit.lab.errors import UsageError
from tightfit.lab.models.lora import ADAPTERS
from tightfit.lab.parallel.choices import Parallel
from tightfit.lab.parallel.engine import Engine, pieces_of
from tightfit.lab.parallel.ranks import Ranks
from tightfit.lab.runs.folder import Snapshot
from tightfit.lab.train.building import build_model, check_fit, check_loss, outline_of
from tightfit.lab.train.memory import bytes_in
from tightfit.lab.train.objective import Objective
from tightfit.lab.train.own_changes import shared_in
from tightfit.lab.train.own_restore import StateRestorer
from tightfit.lab.train.own_state import StateStorer
from tightfit.lab.train.precision import RECIPES_VERSION, Precision
from tightfit.lab.train.recipes import PrecisionSettings, phases_of
from tightfit.lab.train.weights import add_adapters, encoding_for, load_loss, load_weights
from tightfit.replay.trial import leaving_no_trace
from tightfit.wrapping import wrapper_of

_TRIAL_SAMPLES = 8
_SHARED = "the same on every rank"


class Evaluator:
    """Under torchrun each rank has one, and all must call the same methods in the same order."""

    def __init__(
        self, settings: Settings, ranks: Ranks, stored: Snapshot | None, takes_weights: bool
    ):
        """Builds the plain model. `spread` makes it ready to run.

        `stored` is the snapshot of this run, or with `takes_weights` that of the run to start from.
        """
        data, parallel, train = settings.data, settings.parallel, settings.train
        self.settings, self.ranks, self.device = settings, ranks, ranks.device
        pieces = 1 if settings.only_scores else train.accumulate
        parallel.check_batch(train.batch_size, pieces, ranks.count)
        self.precision = Precision(
            _sparing_adapters(settings),
            self.device,
            _recipes_version(settings, stored, takes_weights),
        )

        self.allowed = Allowed(
            names_in(settings.allow), _rules_version(settings, stored, takes_weights)
        )
        settings.own_code()  # imports it now, so that no import draws from the run's seed

        if "raw_records" not in self.allowed.names:  # the answer takes a pass over the file
            self.allowed.check("raw_records", data.raw_records())
        with ranks.in_turn() if isinstance(data, Downloadable) and data.download else nullcontext():
            encoding = encoding_for(settings, stored)
            self.batches = data.load(train.batch_size, settings.seed, self.device, encoding)
        self.allowed.check("unshifted_targets", self.batches.unshifted_targets())
        self._share = ranks.share_of(train.batch_size) if parallel.splits_batches else WHOLE
        self._home = torch.device("cpu") if parallel.spreads_weights else self.device
        few, _ = self._samples()

        # Otherwise two runs on a GPU differ, whatever their checkpointing.
        torch.backends.cudnn.deterministic = True
        seed = functools.partial(seed_everything, settings.seed)
        self.model = build_model(settings.model, self.batches.model_arguments, seed).to(self._home)
        self.base_weights = add_adapters(self.model, settings, stored, self.batches.is_text)
        own_loss = None if settings.loss is None else settings.loss.build(self.model)
        watches_loss = self.allowed.rules_version > 1
        self.objective = Objective(self.model, self.precision, own_loss, watches_loss)
        self.objective.to(self._home).train()
        classes = self.batches.classes
        if own_loss is None and classes is None:
            raise UsageError(
                "data: the targets are floats, so they need a loss, such as "
                "loss=custom loss._target_=torch.nn.MSELoss"
            )
        for mode in self.evaluating(), leaving_no_trace(self.model):
            with mode:  # the first also gives lazy modules their shapes
                check_fit(self.model, few, classes, needs_logits=own_loss is None)
        if own_loss is not None:
            with self.keeping_the_loss(), leaving_no_trace(self.objective):
                check_loss(lambda: self.objective(*few))
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self.outline = outline_of(self.model)
        if stored is not None and takes_weights:
            self.precision.take_quantizers_from(stored["model"])
            load_weights(self.model, self.batches, stored, is_whole=settings.evaluate is not None)
            load_loss(self.objective, settings, stored)

    def apply_precision(self, step: int) -> None:
        """`step` is the last one that the weights have taken."""
        inputs = self._samples()[0][0]
        self.precision.apply_to(self.model, lambda: self.objective.logits(inputs), step)
        is_plain = not (wrapper_of(self.model, "emulate") or self.settings.precision.switch_to)
        if self.settings.train.diagnose_every and is_plain and self.settings.evaluate is None:
            raise UsageError("train.diagnose_every has no rounding to see; set precision= too")

    def spread(self, parallel: Parallel) -> None:
        """Puts the model's parts where they run. Its savings must have been applied."""
        ranks, train, seed = self.ranks, self.settings.train, self.settings.seed
        if parallel.spreads_weights and self.objective.weights_of_loss():
            raise UsageError(
                f"parallel={parallel.name} cannot train a loss's own weights; use parallel=ddp"
            )
        self.engine: Engine = get_class(f"tightfit.lab.parallel.{parallel.engine}")(
            parallel, self.objective, ranks, train.batch_size, train.accumulate
        )
        self.engine.spread(self._samples()[1])
        self._random_streams = tightfit.RandomStreams()
        self._random_streams.add(_SHARED, derived_seed(seed, ranks.count))

    def _samples(self) -> tuple[Batch, Batch]:
        """A few samples, and what one forward gets."""
        inputs, targets = (tensor.to(self._home) for tensor in self.batches.first())
        few = inputs[:_TRIAL_SAMPLES].clone(), targets[:_TRIAL_SAMPLES]
        own = inputs[self._share], targets[self._share]
        return few, pieces_of(own, self.settings.train.accumulate)[0]

    def validate(self) -> dict[str, float]:
        with self.evaluating():
            scores = self.engine.scores(self.batches.validation()).tolist()
        own_loss, weight, loss, correct, count = scores
        figures = {"val/loss": own_loss / weight} if weight else {}
        if count or not figures:
            loss, correct = (x / count if count else float("nan") for x in (loss, correct))
            figures |= {"val/cross_entropy" if figures else "val/loss": loss}
            figures["val/accuracy"] = correct
            if self.batches.is_text:
                # With torch, because `math.exp` raises where a large loss should give infinity.
                figures["val/perplexity"] = torch.tensor(loss, dtype=torch.float64).exp().item()
        return figures

    def sample(self) -> dict[str, str]:
        """Text that the model writes, if it is a language model."""
        if not isinstance(self.batches, TextBatches):
            return {}
        with self.evaluating(), self.drawing_alike():
            return {"sample": self.batches.write_sample(self.engine.logits)}

    def weight_bytes(self) -> int:
        """With the buffers, on this rank."""
        return bytes_in(self.model.state_dict(keep_vars=True), self.engine.local)

    def drawing_alike(self) -> AbstractContextManager[None]:
        """Within it, all ranks draw the same random numbers."""
        return self._random_streams.fork(_SHARED) if self.ranks.count > 1 else nullcontext()

    def state_of_loss(self) -> Any:
        if self.objective.own_loss is None:
            return None
        state = StateStorer(shared_in(self.model)).of_part(self.objective.own_loss, "loss")
        return map_leaves(state, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)

    def restore_loss(self, state: Any) -> None:
        if state is not None:
            restorer = StateRestorer(shared_in(self.model))
            restorer.restored(state, self.objective.own_loss, "loss", self.device)

    @contextmanager
    def keeping_the_loss(self) -> Iterator[None]:
        """Wraps trials. They rewind modules, but the user's loss may be any object."""
        state = self.state_of_loss()
        yield
        self.restore_loss(state)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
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


def _sparing_adapters(settings: Settings) -> PrecisionSettings:
    """As in QLoRA, the format is that of the frozen model."""
    precision, lora = settings.precision, settings.lora
    if lora.rank is None or lora.rounded:
        return precision
    if not any(phase.emulates for phase in phases_of(precision, RECIPES_VERSION)):
        return precision
    return dataclasses.replace(precision, keep_fp32=[*precision.keep_fp32, ADAPTERS])


def _recipes_version(settings: Settings, stored: Snapshot | None, takes_weights: bool) -> int:
    """A run goes on with the recipes that it began with, and is evaluated in them too."""
    if stored is None:
        return RECIPES_VERSION
    is_its_format = stored["config"]["precision"]["format"] == settings.precision.format
    is_the_run = not takes_weights or (settings.evaluate is not None and is_its_format)
    return int(stored.get("recipes_version", 1)) if is_the_run else RECIPES_VERSION


def _rules_version(settings: Settings, stored: Snapshot | None, takes_weights: bool) -> int:
    """Likewise for what the lab refuses, and for how it weights the pieces of a loss."""
    if stored is None or (takes_weights and settings.evaluate is None):
        return RULES_VERSION
    for group in ("data", "loss") if takes_weights else ():
        now, before = getattr(settings, group), stored["config"].get(group)
        is_same_option = now and before and now.name == before["name"]
        if (now or before) and not (is_same_option and now == type(now)(**now.own_values(before))):
            return RULES_VERSION
    return int(stored.get("rules_version", 1))


def derived_seed(seed: int, number: int) -> int:
    """Not `seed + number`, with which the ranks of neighbouring seeds would repeat one another."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
