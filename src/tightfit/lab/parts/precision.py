"""Applies `precision=` to a model and its updates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import tightfit
from tightfit.lab.errors import UsageError, blaming
from tightfit.lab.parts.recipes import (
    AUTOCAST_DTYPES,
    Phase,
    PrecisionSettings,
    phases_of,
)
from tightfit.lab.runs.upgrade import Versions
from tightfit.optim.moments import packing_of
from tightfit.precision import own_modules
from tightfit.precision.diagnostics import layers_with_products
from tightfit.precision.emulate import assign_recipes, round_only_usual_layers
from tightfit.precision.overrides import Assignment, is_product_layer
from tightfit.precision.recipe import NOTHING
from tightfit.precision.sites import recipe_of
from tightfit.replay.trial import leaving_no_trace

# With torch's 2,000, a short run would keep the low scale that its first, large gradients force.
_STEPS_BEFORE_SCALE_DOUBLES = 200
_NEED_A_RECIPE = (
    *("overflow", "roles", "history", "products_only", "six_operands", "attention", "residuals"),
    *("hadamard", "layers", "keep_fp32", "diagnostics"),
)


class Precision:
    """A run has one *phase*, or two if it switches to another precision on its way."""

    def __init__(self, settings: PrecisionSettings, device: torch.device, versions: Versions):
        self._settings, self._device, self._versions = settings, device, versions
        self._phases = phases_of(settings, versions)
        self.phase = 0
        self._recipes: list[dict[nn.Module, tightfit.Recipe]] = []  # in each phase
        self._quantizers: own_modules.Instances = {}  # of all phases, for the optimiser's sake
        self._stored: dict[str, Any] = {}
        self._remarks = ["" for _ in self._phases]
        self.optimizer_formats = self._optimizer_formats()
        self.scaler = torch.amp.GradScaler(
            device.type,
            init_scale=settings.loss_scale or 1,
            growth_interval=_STEPS_BEFORE_SCALE_DOUBLES,
            enabled=settings.loss_scale is not None,
        )
        self.emulates = any(phase.emulates for phase in self._phases)
        self.changes_the_step = self.emulates or settings.autocast is not None
        # These stay on the device, so that counting makes no step wait for it.
        self._skipped_updates: Tensor | None = torch.zeros((), dtype=torch.int64, device=device)
        self._has_just_skipped = torch.tensor(False, device=device)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Steps the optimiser, unless a gradient has overflowed. Call `update_scale` next."""
        if isinstance(optimizer, (tightfit.SGD, tightfit.AdamW)):
            optimizer._ranks_draw_alike = True  # the update runs on a stream that all ranks share
            with blaming("precision"):
                for group in optimizer.param_groups:
                    packing_of(group)  # refuses a state_format as the step would
        self.scaler.step(optimizer)

    def update_scale(self) -> None:
        """Halves the loss scale if the update was skipped, and counts that."""
        if not self.scaler.is_enabled():
            return
        one = torch.ones((), device=self._device)
        before = self.scaler.scale(one)
        self.scaler.update()
        self._has_just_skipped.copy_(self.scaler.scale(one) < before)
        if self._skipped_updates is not None:
            self._skipped_updates.add_(self._has_just_skipped)

    def skipped_updates(self) -> Tensor | None:
        """A copy of their count. It is None if the run's snapshot had none."""
        return None if self._skipped_updates is None else self._skipped_updates.clone()

    def restore_skipped_updates(self, count: Tensor | None) -> None:
        self._skipped_updates = None if count is None else count.to(self._device, copy=True)

    def has_just_skipped(self) -> bool:
        return bool(self._has_just_skipped)

    def scaler_figures(self) -> dict[str, float]:
        if not self.scaler.is_enabled():
            return {}
        figures = {"train/loss_scale": self.scaler.get_scale()}
        if self._skipped_updates is not None:
            figures["train/skipped_updates"] = int(self._skipped_updates)
        return figures

    @property
    def description(self) -> str:
        """What the run rounds, in a few words."""
        words = f"{self._phases[0]}{self._remarks[0]}"
        if self._settings.autocast is not None:
            words = f"autocast; {words}".removesuffix("; nothing")
        if self.optimizer_formats.get("weight_format"):
            words += "; stored weights"
        for later, remark in zip(self._phases[1:], self._remarks[1:], strict=True):
            words += f"; after step {self._settings.switch_after}, {later}{remark}"
        return words

    def apply_to(self, model: nn.Module, forward: Callable[[], object], step: int) -> None:
        """Gives the model its recipes as of `step`. `forward` runs it on a few samples."""
        if not self.emulates:
            self._refuse_idle_keys()
        self._recipes = [self._recipes_in(phase, model, forward) for phase in self._phases]
        own_modules.put_in(self._quantizers)
        self._load_quantizers(model)
        self._remarks = [self._remark_on(n, model, forward) for n in range(len(self._phases))]
        self._enter(self._phase_at(step), model)

    def _refuse_idle_keys(self) -> None:
        keys = list(_NEED_A_RECIPE)
        if not self.optimizer_formats:
            keys.append("rounding")
        if not self._ends_autocast:
            keys.append("switch_to")
        for key in keys:
            if getattr(self._settings, key):
                raise UsageError(f"precision.{key} has nothing to round; set precision.format too")

    def take_quantizers_from(self, weights: Mapping[str, Any]) -> None:
        """Keeps their part of a run's `state_dict`, until `apply_to` has made them."""
        self._stored = {k: x for k, x in weights.items() if own_modules.is_of_a_quantizer(k)}

    def _load_quantizers(self, model: nn.Module) -> None:
        """One that the run did not have starts anew."""
        stored, self._stored = self._stored, {}
        with blaming("precision.formats"):
            if stored:
                model.load_state_dict(stored, strict=False)

    def switches_at(self, step: int) -> bool:
        return self._phase_at(step) != self.phase

    def switch(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._enter(self.phase + 1, model)
        if "weight_format" in self.optimizer_formats:
            formats = self.weight_formats()
            for group in optimizer.param_groups:
                if group["params"]:  # all in a group have the same format
                    group |= self.group_options(formats(group["params"][0])[self.phase])

    def group_options(self, weight_format: str | None) -> dict[str, Any]:
        """For the optimiser's group of weights in this format. Float32 needs no Kahan sum."""
        update = self.optimizer_formats["update"]
        is_idle = update == "kahan" and weight_format is None
        return {"weight_format": weight_format, "update": "nearest" if is_idle else update}

    def weight_formats(self) -> Callable[[Tensor], tuple[str | None, ...]]:
        """A function from a weight to the format that holds it, in each phase."""
        by_weight = [self._formats_by_weight(recipes) for recipes in self._recipes]
        usual = [self._held_in(phase.recipe) for phase in self._phases]
        if self._ends_autocast:
            usual[1] = None
        return lambda weight: tuple(
            found.get(weight, format) for found, format in zip(by_weight, usual, strict=True)
        )

    def _formats_by_weight(
        self, recipes: Mapping[nn.Module, tightfit.Recipe]
    ) -> dict[Tensor, str | None]:
        """None stands for float32."""
        formats: dict[Tensor, str | None] = {}
        if not self._versions.holds_weights_in_one_format:
            for module, recipe in recipes.items():
                for weight in module.parameters(recurse=False):
                    # A tied weight stays in float32 if either of its layers keeps it so.
                    is_kept = recipe == NOTHING or (weight in formats and formats[weight] is None)
                    formats[weight] = None if is_kept else self._held_in(recipe)
        for quantizer in self._quantizers.values():
            formats |= dict.fromkeys(quantizer.parameters())
        return formats

    def autocast(self) -> torch.autocast:
        dtype = AUTOCAST_DTYPES.get(self._settings.autocast or "")
        is_on = dtype is not None and not (self.phase and self._ends_autocast)
        return torch.autocast(self._device.type, dtype, enabled=is_on)

    @property
    def _ends_autocast(self) -> bool:
        return self._settings.autocast is not None and self._settings.switch_to == "fp32"

    def _phase_at(self, step: int) -> int:
        return int(self._settings.switch_after is not None and step > self._settings.switch_after)

    def _recipes_in(
        self, phase: Phase, model: nn.Module, forward: Callable[[], object]
    ) -> dict[nn.Module, tightfit.Recipe]:
        if not phase.emulates:
            return {}
        with blaming("precision.layers" if self._settings.layers else "precision.keep_fp32"):
            Assignment.of(model, *phase)  # refuses a name that matches no layer
        with blaming("precision"):
            tightfit.emulate(model, *phase, example=forward)
        if self._versions.rounds_only_usual_layers:
            round_only_usual_layers(model)
        if phase.overrides.keys() & {"first", "last"} and self._versions.finds_ends_by_running:
            with blaming("precision"), leaving_no_trace(model):
                forward()  # shows which layers those are
        self._quantizers |= own_modules.take_out(model)
        recipes = {module: recipe_of(module) or NOTHING for module in model.modules()}
        tightfit.undo(model, "emulate")
        return recipes

    def _enter(self, phase: int, model: nn.Module) -> None:
        self.phase = phase
        assign_recipes(model, self._recipes[phase])
        if self._versions.rounds_only_usual_layers:
            round_only_usual_layers(model)

    def _remark_on(self, phase: int, model: nn.Module, forward: Callable[[], object]) -> str:
        """Names the less usual layers whose products are rounded, and any whose are not.

        It runs the model in that phase, so a layer that is refused is refused before training.
        """
        if not self._recipes[phase]:
            return ""
        self._enter(phase, model)
        with blaming("precision"), leaving_no_trace(model), tightfit.diagnose(model) as found:
            forward()
        included, skipped = set(), set()
        for layer, is_rounded in layers_with_products(found).items():
            if not is_rounded:
                skipped.add(type(layer).__name__)
            elif recipe_of(layer) != NOTHING and not _is_usual(layer):
                included.add(type(layer).__name__)
        remark = ""
        if included - skipped:
            remark += f"; including {', '.join(sorted(included - skipped))}"
        if skipped:
            remark += f"; except in {', '.join(sorted(skipped))}"
        return remark

    def _held_in(self, recipe: tightfit.Recipe) -> str | None:
        if self._settings.master_weights:
            return None
        return self._settings.autocast if recipe.weights is None else recipe.weights.format

    def _optimizer_formats(self) -> dict[str, Any]:
        """The arguments for one of tightfit's optimisers. They are empty if torch's own will do."""
        settings = self._settings
        recipes = [x for phase in self._phases for x in (phase.recipe, *phase.overrides.values())]
        if not any(map(self._held_in, recipes)) and settings.state_format is None:
            if settings.update is not None:
                raise UsageError("precision.update needs master_weights=false or a state_format")
            return {}
        own = next((recipe.weights.rounding for recipe in recipes if recipe.weights), "nearest")
        return {
            "weight_format": self._held_in(recipes[0]),
            "state_format": settings.state_format,
            "update": settings.update or settings.rounding or own,
        }


def _is_usual(layer: nn.Module) -> bool:
    return is_product_layer(layer) or isinstance(layer, nn.Embedding)  # as a tied head
