"""SGD and AdamW whose weights and state are held in number formats."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.names import check_choice
from tightfit.formats.format import ROUNDINGS
from tightfit.formats.names import parse_format
from tightfit.optim import eight_bit
from tightfit.optim.kernels.reference import Coefficients
from tightfit.optim.state import EIGHT_BIT
from tightfit.optim.weights import (
    HALF_FORMATS,
    Piece,
    Weight,
    check_gradient,
    check_weight,
    elements_of,
    shard_suffix,
)

UPDATES = (*ROUNDINGS, "kahan")
# These choose among torch's kernels for one and the same update, so any value will do.
_KERNEL_OPTIONS = ("foreach", "fused")
# Options of torch's that work with this one value only.
_FIXED_OPTIONS = {"capturable": False, "differentiable": False, "decoupled_weight_decay": True}
_FORMAT_OPTIONS = ("weight_format", "state_format", "update")
_Group = dict[str, Any]


def _refuse_unsupported(group: _Group) -> None:
    for key, value in _FIXED_OPTIONS.items():
        if bool(group.get(key, value)) != value:
            raise ValueError(f"tightfit's optimisers do not support {key}={group[key]}")


def _check_group(group: _Group) -> None:
    _refuse_unsupported(group)
    check_choice("update", group["update"], UPDATES)
    format = None if group["state_format"] == EIGHT_BIT else group["state_format"]
    for name in (group["weight_format"], format):
        if name is not None:
            parse_format(name)
    for key in ("lr", "momentum", "weight_decay", "eps"):
        value = group.get(key, 0)
        if (isinstance(value, Tensor) and value.numel() != 1) or not value >= 0:
            raise ValueError(f"{key} must be one number, 0 or more, not {value}")
    betas = group.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
    if group["update"] == "kahan" and group["weight_format"] is None:
        dtypes = {elements_of(weight).dtype for weight in group["params"]}
        if dtypes and not dtypes & HALF_FORMATS.keys():
            raise ValueError(
                "update='kahan' makes up for rounded weights, so it needs a weight_format "
                "or 16-bit weights"
            )
    beta = max(betas)
    is_deterministic = beta and group["update"] != "stochastic"
    if format and is_deterministic and 1 - beta < 2.0 ** -parse_format(format).element.precision:
        warnings.warn(
            f"an average with beta {beta} changes by less than {format} resolves, so it stalls "
            "and steps get the wrong size. Use update='stochastic', or a finer state_format",
            stacklevel=2,
        )


class _LowPrecision(torch.optim.Optimizer):
    """Computes each weight's update in float32 or wider, and then rounds and packs."""

    def __init__(self, params: Iterable[Any], torch_options: _Group, **defaults: Any):
        for key in torch_options.keys() - {*_KERNEL_OPTIONS, *_FIXED_OPTIONS}:
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
        super().__init__(params, defaults | torch_options)

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a group that is refused must not stay
        _check_group(group)
        if group["weight_format"] is not None:
            for parameter in group["params"]:
                check_weight(parameter)
            with torch.no_grad():
                for parameter in group["params"]:
                    Weight(parameter, {}, group).round_to_nearest()
        self.param_groups.append(group)

    def _change(self, piece: Piece, group: _Group, lr: float | Tensor) -> Tensor:
        """What an exact optimiser would add to a piece of a weight. Advances the state."""
        raise NotImplementedError

    def _fused(self, weight: Weight, group: _Group) -> eight_bit.Update:
        """The same update, as the kernels for 8-bit state take it."""
        raise NotImplementedError

    def _update(self, weight: Weight, group: _Group) -> None:
        has_moments = "betas" in group or float(group["momentum"]) > 0
        is_fused = has_moments and group["state_format"] == EIGHT_BIT
        if is_fused or "betas" in group:
            weight.state["step"] = weight.state.get("step", 0) + 1
        if is_fused:
            eight_bit.step(weight, self._fused(weight, group))
        else:
            lr = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
            weight.update(functools.partial(self._change, group=group, lr=lr))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each weight that has a gradient. Returns the result of `closure`, if any."""
        refuse_graph_capture("An optimiser's step", "the host counts the steps")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for group in self.param_groups:  # all checks come first, so a refused step changes nothing
            _refuse_unsupported(group)
        for parameter, _ in work:
            check_weight(parameter)
            check_gradient(parameter)
        for parameter, group in work:
            self._update(Weight(parameter, self.state[parameter], group), group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the options and the state, with packed state still packed.

        It also takes the state of torch's optimiser of the same name, and then keeps its own
        formats. The next step packs that state.
        """
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
            loaded.update(self._state_in(state_dict))
            own = ({key: group[key] for key in _FORMAT_OPTIONS} for group in self.param_groups)
            groups = [next(own, {}) | group for group in state_dict["param_groups"]]
            return {**state_dict, "param_groups": groups, "state": {}}

        # Torch would cast the state to each weight's dtype. As hooks, these run inside the user's.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def _state_in(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        groups, kind = state_dict["param_groups"], type(self).__name__
        for group in groups:
            # Other optimisers of torch's have a momentum or betas too.
            needed = {"momentum", "betas"} | (
                set() if "update" in group else {"dampening", "amsgrad"}
            )
            if (self.defaults.keys() & needed) - group.keys():
                raise ValueError(f"this is not the state_dict of a tightfit.{kind} or of torch's")
            _refuse_unsupported(group)
        indices = (index for group in groups for index in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return {
            parameter: {name: _copy_for(parameter, name, held) for name, held in state.items()}
            for index, parameter in zip(
                indices, parameters, strict=False
            )  # torch checks the counts
            if (state := state_dict["state"].get(index))
        }


def _copy_for(parameter: Tensor, name: str, held: Any) -> Any:
    if name == "step":
        return int(held)  # torch's optimisers hold a tensor
    if not isinstance(held, list):
        return held.to(parameter.device, copy=True) if isinstance(held, Tensor) else held
    if name != (expected := name.partition("@")[0] + shard_suffix(parameter)):
        raise ValueError(
            f"packed state cannot move to another shard: found {name!r}, but needs {expected!r}"
        )
    parts = [part.to(parameter.device, copy=True) for part in held]
    vars(parts[0]).update(vars(held[0]))  # the format of the codes
    return parts


class SGD(_LowPrecision):
    """`torch.optim.SGD`, with weights rounded to one format and momentum packed in another.

    Args:
        params: Parameters, named parameters or groups of them, as in torch.
        lr: The learning rate.
        momentum: The share of the momentum that each step keeps.
        dampening: The share of each gradient that is left out of the momentum.
        weight_decay: The L2 penalty.
        nesterov: Whether to use Nesterov's momentum.
        maximize: Whether to go up the gradient.
        weight_format: The weights are rounded to this format after each update, and once, to
            nearest, when they are added to the optimiser. They keep their dtype.
        state_format: The momentum is stored packed in this format. With None it is float32, or
            float64 for float64 weights. "8bit" is made for optimisers, and is much the fastest. It
            always rounds stochastically, with noise that draws from no generator.
        update: The rounding of weights and state, which also applies to a 16-bit weight's own
            dtype. "kahan" rounds to nearest, and carries what that dropped into the next update.
        torch_options: `foreach` and `fused` are accepted and change nothing. `capturable=True`
            and `differentiable=True` are refused.

    Example:
        >>> import torch, tightfit
        >>> weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        >>> optimizer = tightfit.SGD([weight], lr=2**-10, update="kahan")
        >>> weight.grad = torch.ones_like(weight)
        >>> for _ in range(256):  # each update alone is too small for bfloat16
        ...     optimizer.step()
        >>> weight.item()
        0.75
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        *,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        weight_format: str | None = None,
        state_format: str | None = None,
        update: str = "nearest",
        **torch_options: bool | None,
    ):
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        common = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        formats = {"weight_format": weight_format, "state_format": state_format, "update": update}
        super().__init__(params, torch_options, **own, **common, **formats)

    def _change(self, piece: Piece, group: _Group, lr: float | Tensor) -> Tensor:
        direction = piece.gradient().add(piece.values, alpha=float(group["weight_decay"]))
        if momentum := float(group["momentum"]):
            share = _share_of_gradient(piece.weight, group)
            velocity = piece.read("momentum_buffer").mul(momentum).add_(direction, alpha=share)
            piece.write("momentum_buffer", velocity)
            direction = direction.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        return direction.mul(-lr)

    def _fused(self, weight: Weight, group: _Group) -> eight_bit.Update:
        coefficients = Coefficients(
            sign=-1 if group.get("maximize") else 1,
            keep=float(group["momentum"]),
            take=_share_of_gradient(weight, group),
            rate=-float(group["lr"]),
            decay=float(group["weight_decay"]),
        )
        rule = "nesterov" if group["nesterov"] else "sgd"
        return eight_bit.Update(rule, ["momentum_buffer"], coefficients)


def _share_of_gradient(weight: Weight, group: _Group) -> float:
    """As in torch, the first gradient is not dampened."""
    return 1 - float(group.get("dampening", 0)) if weight.has("momentum_buffer") else 1


class AdamW(_LowPrecision):
    """`torch.optim.AdamW`, with weights rounded to one format and both moments packed in another.

    Args:
        params: Parameters, named parameters or groups of them, as in torch.
        lr: The learning rate.
        betas: The shares of the first and second moments that each step keeps.
        eps: Added to the root of the second moment.
        weight_decay: The decoupled weight decay.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to go up the gradient.
        weight_format: As for `SGD`.
        state_format: As for `SGD`. A second moment that rounds to zero makes a step huge, so
            choose "8bit", or a format with a wide range, such as "bf16" or "mxfp8_e5m2".
        update: As for `SGD`. With a narrow `state_format` other than "8bit" use "stochastic",
            because the second moment changes too slowly for any other rounding.
        torch_options: As for `SGD`.

    Example:
        >>> import torch, tightfit
        >>> weight = torch.ones(64, requires_grad=True)
        >>> optimizer = tightfit.AdamW([weight], state_format="8bit")
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> sum(part.nbytes for part in optimizer.state[weight]["exp_avg"])
        68
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        weight_format: str | None = None,
        state_format: str | None = None,
        update: str = "nearest",
        **torch_options: bool | None,
    ):
        own = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        common = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        formats = {"weight_format": weight_format, "state_format": state_format, "update": update}
        super().__init__(params, torch_options, **own, **common, **formats)

    def _change(self, piece: Piece, group: _Group, lr: float | Tensor) -> Tensor:
        gradient, (first, second) = piece.gradient(), map(float, group["betas"])
        step = piece.weight.state["step"]
        mean = piece.read("exp_avg").mul(first).add_(gradient * (1 - first))
        piece.write("exp_avg", mean)
        square = piece.read("exp_avg_sq").mul(second).add_(gradient.square() * (1 - second))
        piece.write("exp_avg_sq", square)
        if group.get("amsgrad"):
            square = piece.read("max_exp_avg_sq").maximum(square)
            piece.write("max_exp_avg_sq", square)
        size = (square / (1 - second**step)).sqrt_().add_(float(group["eps"]))
        direction: Tensor = (mean / (1 - first**step)).div_(size)
        return direction.add_(piece.values, alpha=float(group["weight_decay"])).mul_(-lr)

    def _fused(self, weight: Weight, group: _Group) -> eight_bit.Update:
        first, second = map(float, group["betas"])
        step, lr = weight.state["step"], float(group["lr"])
        coefficients = Coefficients(
            keep=first,
            take=first - 1 if group.get("maximize") else 1 - first,
            rate=-lr / (1 - first**step),
            decay=-lr * float(group["weight_decay"]),
            keep_square=second,
            take_square=1 - second,
            root_correction=(1 - second**step) ** -0.5,
            eps=float(group["eps"]),
        )
        if group.get("amsgrad"):
            names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
            return eight_bit.Update("amsgrad", names, coefficients)
        return eight_bit.Update("adamw", ["exp_avg", "exp_avg_sq"], coefficients)
