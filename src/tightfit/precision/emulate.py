"""`emulate`: runs any model in low precision, by intercepting the torch functions that it calls.

Working on functions rather than replacing modules also reaches `F.relu`, subclasses with a forward
of their own, and parametrised weights.
"""

from __future__ import annotations

import enum
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tightfit.core.frames import with_room_for_frames
from tightfit.core.nested import leaves, tensors_in
from tightfit.core.restoring import Restoring, interruptible
from tightfit.core.torch_private.backward import wrap_the_engine
from tightfit.core.torch_private.compiler import is_exporting, left_uncompiled
from tightfit.core.torch_private.modes import (
    function_modes,
    inside_functorch,
    no_function_modes,
    set_function_modes,
)
from tightfit.core.torch_private.modules import modules_of, parameter_table
from tightfit.precision import coverage, origins, own_modules
from tightfit.precision.diagnostics import forget_rows_of
from tightfit.precision.functions import Emulation
from tightfit.precision.handlers.layers import convolve_with_padding, run_linear_module
from tightfit.precision.origins import is_parameter
from tightfit.precision.overrides import CONVOLUTIONS, Assignment, is_product_layer
from tightfit.precision.own_modules import QuantizerPlace
from tightfit.precision.recipe import NOTHING, Recipe, has_modules
from tightfit.precision.sites import HISTORY, add_history, recipe_of, visit_usual_points
from tightfit.recompute.region import is_first_forward
from tightfit.recompute.selectors import Selector
from tightfit.replay.state import ReplayState
from tightfit.replay.trial import leaving_no_trace
from tightfit.storage.shared_codes import running_forward
from tightfit.wrapping import Forward, ModuleT, undo, wrap_forward, wrapper_of

_WRAPPER = "tightfit_emulated"  # a second reference to it, beside the one in `forward`
_LINEARS_FORWARD = nn.Linear.forward
_STATELESS = (Tensor, numbers.Number, str, type(None), enum.Enum, torch.dtype, torch.device, slice)


def emulate(
    model: ModuleT,
    recipe: Recipe | str,
    overrides: Mapping[Selector, Recipe | str | None] | None = None,
    *,
    example: Callable[[], object] | None = None,
) -> ModuleT:
    """Makes `model` compute as if in a low-precision format, in place, and returns it.

    Every product with a weight rounds its operands, and saves codes in place of floats. Unless
    the recipe is `products_only`, so do normalisation and Embedding, all other weights are rounded
    too, and so are results and gradients. ReLU saves bits and max-pooling saves bytes. A layer that
    cannot be rounded raises a ValueError when it runs. The parameters themselves do not change, but
    a format that is a module adds its own, so make the optimiser afterwards. `undo` restores the
    plain model.

    Args:
        model: Any module that is not TorchScript.
        recipe: A `Recipe`, or a name such as "bf8", "fp8" or "mxfp4".
        overrides: Another recipe for some submodules, or None to leave them unrounded. A key is a
            class, a glob on names, a predicate, or "first" or "last" for the first or last
            convolution or Linear that runs. A later key wins over an earlier one.
        example: Runs the model once, as in `lambda: model(batch)`. It is called only for a format
            that is a module, to find each tensor that needs an instance, and leaves no trace.
            Without it, they are made for torch's usual layers.

    Example:
        >>> import torch, tightfit
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> layer.weight.data[:] = 1.3
        >>> tightfit.emulate(layer, "bf8")(torch.ones(1)).item()
        1.25
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"emulate takes an nn.Module, not {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("emulate cannot see into TorchScript; pass the model before scripting it")
    if example is not None and (isinstance(example, nn.Module) or not callable(example)):
        raise TypeError(f"example is a function such as lambda: model(batch), not {type(example)}")
    instances = own_modules.take_out(model)  # or they would be emulated too
    try:
        assignment = Assignment.of(model, recipe, overrides or {})
        _wrap_all(model, assignment)
        instances = own_modules.instances_for(_places_in(model, assignment, example), instances)
    finally:
        own_modules.put_in(instances)
    return model


def _wrap_all(model: nn.Module, assignment: Assignment) -> None:
    recipes = assignment.recipes(model)
    if replaced := _parts_emulated_otherwise(model, recipes):
        warnings.warn(
            f"emulate replaces the recipe that an earlier call gave to {', '.join(replaced)}. "
            "To keep it, pass it in overrides=, or emulate the part after the whole.",
            stacklevel=3,
        )
    # Each module is wrapped, so that it also rounds when it is called or recomputed on its own.
    for name, module in model.named_modules():
        pending = assignment if module is model and assignment.depends_on_order else None
        wrapper = _Emulated(
            recipes[module],
            name,
            is_root=module is model,
            pending=pending,
            rounds_every_weight=True,
        )
        _wrap(module, wrapper)


def _places_in(
    model: nn.Module, assignment: Assignment, example: Callable[[], object] | None
) -> dict[QuantizerPlace, None]:
    """Where the model rounds to a format that is a module."""
    recipes = [assignment.recipe, *(recipe for _, recipe in assignment.overrides)]
    if not any(map(has_modules, recipes)):
        return {}
    with own_modules.finding_places() as places:
        if example is None:
            for layer in model.modules():
                visit_usual_points(layer)
            return places
        if assignment.depends_on_order:  # a first run settles it
            with leaving_no_trace(model):
                example()
            places.clear()
        with leaving_no_trace(model):
            example()
    return places


def assign_recipes(model: nn.Module, recipes: Mapping[nn.Module, Recipe]) -> None:
    """Emulates with a recipe for each module. With no recipes at all, the model is left plain."""
    instances = own_modules.take_out(model)
    undo(model, "emulate")
    if recipes:
        for name, module in model.named_modules():
            recipe = recipes.get(module, NOTHING)
            _wrap(
                module, _Emulated(recipe, name, is_root=module is model, rounds_every_weight=True)
            )
    own_modules.put_in(instances)


def round_only_usual_layers(model: nn.Module) -> None:
    """For a stored run that began before every weight was rounded."""
    for module in model.modules():
        if isinstance(wrapper := wrapper_of(module, "emulate"), _Emulated):
            wrapper.rounds_every_weight = False


def _wrap(module: nn.Module, wrapper: _Emulated) -> None:
    instances = own_modules.take_out(module, recurse=False)
    wrap_forward(module, "emulate", wrapper)
    vars(module)[_WRAPPER] = wrapper
    add_history(module, wrapper.recipe)
    own_modules.put_in(instances)


def _wrap_again_where_lost(parts: Iterable[nn.Module]) -> None:
    """The `kernels` library removes or replaces a layer's `forward` at each `train` and `eval`."""
    for part in parts:
        attributes = vars(part)
        if _WRAPPER not in attributes or wrapper_of(part, "emulate") is not None:
            continue
        if not hasattr(attributes.get("forward"), "__wrapped__"):
            wrap_forward(part, "emulate", attributes[_WRAPPER])


def _parts_emulated_otherwise(model: nn.Module, recipes: dict[nn.Module, Recipe]) -> list[str]:
    names = []
    for name, part in model.named_modules():
        if part is model or not getattr(wrapper_of(part, "emulate"), "is_root", False):
            continue
        if any(recipe_of(module) not in (None, recipes[module]) for module in part.modules()):
            names.append(name)
    return names


@dataclass
class _Emulated:
    recipe: Recipe
    name: str = ""
    is_root: bool = False  # whether this is the module that `emulate` was given
    pending: Assignment | None = None  # until a forward has shown which layers are first and last
    # A pickle without this field goes on rounding only torch's usual layers and `x @ weight`.
    rounds_every_weight: bool = False

    @left_uncompiled
    def __call__(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if is_compiling():
            if is_exporting():
                raise RuntimeError("an emulated model cannot be exported; call tightfit.undo first")
            return torch.compiler.disable(self.__call__)(module, forward, args, kwargs)
        if inside_functorch():
            raise RuntimeError("an emulated model cannot run within torch.func; use torch.autograd")
        if running_forward.codes is None:
            return _run_outermost(lambda: self._checked(module, forward, args, kwargs))
        if self.pending is not None:
            return self._finding_the_order(self.pending, module, forward, args, kwargs)
        return self._run(module, forward, args, kwargs)

    def _checked(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        modules = modules_of(module)
        _wrap_again_where_lost(modules[1:])
        origins.note_state(modules)  # a module's hooks read its buffers before it runs
        with no_function_modes():
            inputs = {tensor.grad_fn for tensor in tensors_in((args, kwargs))}
        output = self(module, forward, args, kwargs)
        if self.rounds_every_weight:
            coverage.refuse_unseen_weights(modules, inputs, output)
        return output

    def _run(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        before = function_modes()
        others = [mode for mode in before if type(mode) is not Emulation]
        if parameters := _of_a_bare_linear(forward, args, kwargs):
            try:
                set_function_modes(others)
                return run_linear_module(module, self.recipe, args[0], *parameters)
            finally:
                set_function_modes(before)
        mode = Emulation(module, self.recipe, self.rounds_every_weight)
        try:
            origins.note_state([module])
            if isinstance(module, CONVOLUTIONS) and _pads_by_itself(module, self.recipe):
                set_function_modes(others)
                return convolve_with_padding(module, self.recipe, *args, *kwargs.values())
            products = coverage.this_forward.products
            count = len(products)
            set_function_modes([*others, mode])
            output = forward(*args, **kwargs)
        finally:
            set_function_modes(before)
            mode.scaling = None  # a region keeps the mode for its replay, but must keep no tensor
        if len(products) == count and is_product_layer(module) and _is_computed(output, args):
            coverage.note_product(module)
            coverage.refuse(module, "it ran no product that emulate knows")
        return output

    def _finding_the_order(
        self,
        assignment: Assignment,
        model: nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Runs the first forward, and runs it again if other layers were first or last."""
        guessed, state = assignment.recipes(model), ReplayState(is_a_trial=True)
        start = len(coverage.this_forward.products)
        with state.recording(tensors_in((args, kwargs)), (), model):
            output = self._run(model, forward, args, kwargs)
        recipes = assignment.recipes(model, coverage.this_forward.products[start:])
        self.pending = None
        # A part that has been emulated again since keeps its newer recipe.
        moved = [m for m, guess in guessed.items() if recipes[m] != guess == recipe_of(m)]
        if not moved:
            return output
        del output
        state.rewind()
        for module in moved:
            wrapper: Any = wrapper_of(module, "emulate")
            wrapper.recipe = recipes[module]  # in place, or a trial would undo it
            _wrap(module, wrapper)
            forget_rows_of(module)
        is_stateless = all(isinstance(leaf, _STATELESS) for leaf in leaves((args, kwargs)))
        if state.inputs_before_write or is_first_forward() or not is_stateless:
            names = ", ".join(map(coverage.name_of, moved))
            raise RuntimeError(
                "The model's layers run in another order than they were defined in, so 'first' and "
                f"'last' have moved between {names}. This forward cannot be repeated, because it "
                "is in a checkpoint or may have changed its arguments. Run it again, or name the "
                "layers in overrides=."
            )
        return self._run(model, forward, args, kwargs)

    @staticmethod
    def remove_from(module: nn.Module) -> None:
        if hasattr(module, HISTORY):
            delattr(module, HISTORY)
        own_modules.take_out(module, recurse=False)
        lost = [part for part in module.children() if "forward" not in vars(part)]
        for part in (module, *lost):  # `undo` does not visit a part that has lost its wrapper
            vars(part).pop(_WRAPPER, None)


@interruptible
@with_room_for_frames
def _run_outermost(forward: Callable[[], Any]) -> Any:
    """Starts sharing codes, and cleans up for all the modules within, even after an interrupt."""
    wrap_the_engine()
    with Restoring() as restoring:
        restoring.defer(set_function_modes, function_modes())
        restoring.defer(setattr, running_forward, "codes", None)
        restoring.defer(coverage.reset)
        running_forward.codes = weakref.WeakKeyDictionary()
        return forward()


def _is_computed(output: object, args: tuple[Any, ...]) -> bool:
    """A layer may also hand out its weight, or pass its input on, and then needs no product."""
    results = [x for x in tensors_in(output) if not any(x is given for given in args)]
    return len(origins.weights_among(results)) < len(results)


def _of_a_bare_linear(
    forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if the call comes to one `F.linear`, which no mode has to look for."""
    if getattr(forward, "__func__", None) is not _LINEARS_FORWARD:
        return None
    layer = forward.__self__  # type: ignore[attr-defined]
    if type(layer) is not nn.Linear or kwargs or len(args) != 1 or type(args[0]) is not Tensor:
        return None
    parameters, attributes = parameter_table(layer), vars(layer)
    if "weight" in attributes or "bias" in attributes:  # as after pruning
        return None
    if "weight" not in parameters or "bias" not in parameters:
        return None
    weight, bias = parameters["weight"], parameters["bias"]
    if is_parameter(weight) and (bias is None or is_parameter(bias)):
        return weight, bias
    return None


def _pads_by_itself(convolution: nn.Module, recipe: Recipe) -> bool:
    is_torchs = any(type(convolution).forward is layer.forward for layer in CONVOLUTIONS)
    return recipe.backward is None and convolution.padding_mode != "zeros" and is_torchs
