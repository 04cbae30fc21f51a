"""SGD and AdamW whose weights and state are held in number formats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tightfit.core.devices import refuse_graph_capture
from tightfit.core.names import check_choice
from tightfit.formats.format import HALF_FORMATS, ROUNDINGS
from tightfit.formats.names import parse_format
from tightfit.formats.shards import is_dtensor
from tightfit.optim.fused import FusedStep, Update
from tightfit.optim.kernels.variant import EIGHT_BIT, Coefficients
from tightfit.optim.moments import OWED, Packing, go_on_as_stored, packing_of
from tightfit.optim.packed_state import guarded
from tightfit.optim.repeated import RepeatedStep, WaitingWeights
from tightfit.optim.state import format_of_codes
from tightfit.optim.weights import (
    Weight,
    check_gradient,
    check_weight,
    elements_of,
    shard_suffix,
)
from tightfit.storage.paging.tensor import updating_in_memory

UPDATES = (*ROUNDINGS, "kahan")
# These choose among torch's kernels for one and the same update, so any value will do.
_KERNEL_OPTIONS = ("foreach", "fused")
# Options of torch's that work with this one value only.
_FIXED_OPTIONS = {"capturable": False, "differentiable": False, "decoupled_weight_decay": True}
_FORMAT_OPTIONS = {"weight_format": None, "state_format": None, "update": "nearest"}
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


class _LowPrecision(torch.optim.Optimizer):
    """Computes each weight's update in float32 or wider, and then rounds and packs."""

    _ranks_draw_alike = False  # the lab sees to that, and says so here

    def __init__(self, params: Iterable[Any], torch_options: _Group, **defaults: Any):
        if unknown := torch_options.keys() - {*_KERNEL_OPTIONS, *_FIXED_OPTIONS}:
            key = min(unknown)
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

    def _update_of(self, weight: Weight, group: _Group) -> Update:
        raise NotImplementedError

    def _may_draw(self, parameter: Tensor, group: _Group) -> bool:
        """Under DDP each rank has its own generator, whose noise would drive the replicas apart."""
        if group["update"] != "stochastic" or self._ranks_draw_alike or is_dtensor(parameter):
            return True
        return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)

    def _update(
        self, group: _Group, packing: Packing, parameter: Tensor, state: dict[str, Any]
    ) -> RepeatedStep | None:
        with updating_in_memory(parameter, state):
            weight = Weight(parameter, state, group, packing, self._may_draw(parameter, group))
            has_eight_bits = packing.format == EIGHT_BIT and float(group.get("momentum", 0)) > 0
            needs_noise = has_eight_bits or packing.noise_from_step or not weight.may_draw
            if "betas" in group or needs_noise:
                state["step"] = state.get("step", 0) + 1
            step = FusedStep(weight, self._update_of(weight, group))
            step.run()
            return step.repeated()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each weight that has a gradient. Returns the result of `closure`, if any."""
        refuse_graph_capture("An optimiser's step", "the host counts the steps")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work: list[tuple[_Group, Packing, list[Tensor]]] = []
        for group in self.param_groups:  # all checks come first, so a refused step changes nothing
            _refuse_unsupported(group)
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            work.append((group, packing_of(group), parameters))
            for parameter in parameters:
                check_weight(parameter)
                check_gradient(parameter)
        for group, packing, parameters in work:
            waiting = WaitingWeights(functools.partial(self._update, group, packing))
            for parameter in parameters:
                waiting.add(parameter, self.state[parameter])
            waiting.update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Packed state is a plain list of tensors here, which `weights_only` loads."""

        def as_lists(_: object, state_dict: dict[str, Any]) -> None:
            state_dict["state"] = {
                key: {name: [*x] if isinstance(x, list) else x for name, x in state.items()}
                for key, state in state_dict["state"].items()
            }

        with self.register_state_dict_post_hook(as_lists, prepend=True):
            return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_up_loaded_state()

    def _take_up_loaded_state(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                state, count = self.state.get(parameter, {}), elements_of(parameter).numel()
                for name, held in state.items():
                    state[name] = guarded(held, _format_of(name, group, parameter), count)
            go_on_as_stored(group, (self.state.get(p, {}) for p in group["params"]))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the options and the state, with packed state still packed.

        A `weight_format`, `state_format` or `update` that this optimiser was given stays, and the
        next step converts the state. It also takes the state of torch's optimiser of the same name.
        """
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
            loaded.update(self._state_in(state_dict))
            own = iter(self.param_groups)
            groups = [_with_formats(next(own, None), group) for group in state_dict["param_groups"]]
            return {**state_dict, "param_groups": groups, "state": {}}

        def put_state(_: object) -> None:
            self.state.update(loaded)
            self._take_up_loaded_state()

        # Torch would cast the state to each weight's dtype. As hooks, these run inside the user's.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _state_in(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        groups, kind = state_dict["param_groups"], type(self).__name__
        for group in groups:
            # Other optimisers of torch's have a momentum or betas too.
            needed = {"momentum", "betas"}
            if "update" not in group:  # it is torch's
                needed |= {"dampening", "amsgrad"}
            if (self.defaults.keys() & needed) - group.keys():
                raise ValueError(f"this is not the state_dict of a tightfit.{kind} or of torch's")
            _refuse_unsupported(group)
        indices = ((index, group) for group in groups for index in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return {
            parameter: {name: _copy_for(parameter, name, x, group) for name, x in state.items()}
            # Torch checks the counts.
            for (index, group), parameter in zip(indices, parameters, strict=False)
            if (state := state_dict["state"].get(index))
        }


def _with_formats(own: _Group | None, loaded: _Group) -> _Group:
    """The loaded group, with each format that the optimiser's own group has chosen."""
    if own is None:  # torch will say that the groups do not match
        return loaded
    chosen = {key: own[key] for key, usual in _FORMAT_OPTIONS.items() if own[key] != usual}
    return _FORMAT_OPTIONS | loaded | chosen


def _format_of(name: str, group: _Group, parameter: Tensor) -> str | None:
    of_weights = group["weight_format"] or HALF_FORMATS.get(parameter.dtype)
    return of_weights if name.startswith(OWED) else group["state_format"]


def _copy_for(parameter: Tensor, name: str, held: Any, group: _Group) -> Any:
    if name == "step":
        return int(held)  # torch's optimisers hold a tensor
    if not isinstance(held, list):
        return held.to(parameter.device, copy=True) if isinstance(held, Tensor) else held
    if name != (expected := name.partition("@")[0] + shard_suffix(parameter)):
        raise ValueError(
            f"packed state cannot move to another shard: found {name!r}, but needs {expected!r}"
        )
    parts = [part.to(parameter.device, copy=True) for part in held]
    vars(parts[0])["format"] = format_of_codes(held, _format_of(name, group, parameter))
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
            float64 for float64 weights. "8bit" is made for optimisers.
        update: The rounding of weights, which also applies to a 16-bit weight's own dtype. "kahan"
            rounds to nearest, and carries what that dropped into the next update. The state is
            rounded stochastically, unless this is "truncate", "up" or "down" and it is not "8bit".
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

    def _update_of(self, weight: Weight, group: _Group) -> Update:
        coefficients = Coefficients(
            sign=-1 if group.get("maximize") else 1,
            keep=float(group["momentum"]),
            take=_share_of_gradient(weight, group),
            rate=-float(group["lr"]),
            decay=float(group["weight_decay"]),
        )
        if not coefficients.keep:
            return Update("sgd", [], coefficients)
        return Update("nesterov" if group["nesterov"] else "sgd", ["momentum_buffer"], coefficients)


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
        state_format: As for `SGD`. The second moment needs a wide range, as "8bit" and
            "bf16" have. `step` refuses a narrower format. With `amsgrad`, only the first
            moment is packed.
        update: As for `SGD`.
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

    def _update_of(self, weight: Weight, group: _Group) -> Update:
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
            return Update("amsgrad", names, coefficients)
        return Update("adamw", ["exp_avg", "exp_avg_sq"], coefficients)
