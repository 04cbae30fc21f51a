"""`Pipeline`: a Sequential cut into stages on several devices."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from tightfit.core.names import check_choice
from tightfit.core.restoring import interruptible
from tightfit.core.torch_private.compiler import left_uncompiled
from tightfit.core.torch_private.hooks import has_call_hooks
from tightfit.core.torch_private.modes import inside_functorch
from tightfit.core.torch_private.modules import module_tables
from tightfit.pipeline.balance import COSTS, find_balance
from tightfit.pipeline.batch_norm import DeferredBatchNorm, deferrable_layers
from tightfit.pipeline.copies import resolve_device
from tightfit.pipeline.micro_batches import gather, scatter
from tightfit.pipeline.schedule import Schedule, clock_order, run_plainly
from tightfit.pipeline.stage import Stage, cut_into_stages
from tightfit.recompute.checkpoint import can_save_memory
from tightfit.recompute.options import CheckpointOptions, resolve_options
from tightfit.replay.kernel_settings import keep_backwards_on_this_thread
from tightfit.wrapping import wrapper_of

CHECKPOINT_MODES = ("except_last", "always", "never")


class Pipeline(nn.Module):
    """Runs a Sequential in stages on several devices, with each batch cut into micro-batches.

    The result is that of a plain loop over the same micro-batches, and lies on the last device.

    Args:
        sequential: The model. Its layers are moved to their devices, and keep their names.
        balance: The number of layers in each stage. Or "time" or "memory", to measure each layer
            on `sample` and make the largest stage as small as possible.
        devices: One for each stage. A device may appear more than once.
        chunks: The number of micro-batches.
        checkpoint: Which micro-batches are recomputed: "except_last", "always" or "never".
        deferred_batch_norm: Update running statistics once, from the whole batch.
        sample: An input to measure the layers on.
        checkpoint_options: As for `tightfit.checkpoint`, except `reentrant` and `after_backward`.

    Example:
        >>> import torch
        >>> from tightfit.pipeline import Pipeline
        >>> model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
        >>> pipeline = Pipeline(model, balance=[2, 2], devices=["cpu", "cpu"], chunks=3)
        >>> output = pipeline(torch.randn(6, 8))
        >>> output.sum().backward()
        >>> output.shape
        torch.Size([6, 8])
    """

    def __init__(
        self,
        sequential: nn.Sequential,
        balance: Iterable[int] | str,
        devices: Iterable[torch.device | str | int],
        chunks: int,
        checkpoint: str = "except_last",
        *,
        deferred_batch_norm: bool = False,
        sample: Any = None,
        checkpoint_options: CheckpointOptions | None = None,
    ):
        super().__init__()
        layers = layers_of(sequential)
        check_choice("checkpoint", checkpoint, CHECKPOINT_MODES)
        if not _is_count(chunks):
            raise ValueError(f"chunks must be a whole number, 1 or more, not {chunks!r}")
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise TypeError(f"devices takes a list with a device for each stage, not {devices!r}")
        self._options = resolve_options(checkpoint_options, early_stop=False)
        if self._options.reentrant or self._options.after_backward:
            raise ValueError("a pipeline's checkpoints take neither reentrant nor after_backward")
        if deferred_batch_norm:
            deferrable_layers(sequential)

        self.devices = [resolve_device(device) for device in devices]
        self.balance = choose_balance(layers, balance, self.devices, sample)
        self.chunks, self.checkpoint = int(chunks), checkpoint
        self.deferred_batch_norm, self.training = deferred_batch_norm, sequential.training
        for name, layer in layers:
            if hasattr(self, name):
                raise ValueError(f"a Pipeline has its own {name!r}; give that layer another name")
            self.add_module(name, layer)
        stages = self._stages()
        _check_sharing(stages)
        for stage in stages:  # last, so that a refused model stays where it was
            stage.to(stage.device)

    @left_uncompiled
    def forward(self, input: Any) -> Any:
        """`input` is a tensor, or tensors in tuples, lists, dicts and dataclasses."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Pipeline.forward)(self, input)
        return self._run(input)

    @interruptible
    def _run(self, input: Any) -> Any:
        stages = self._stages()
        _check_placement(stages)
        inputs, sizes = scatter(input, self.chunks)
        kept = {"always": 0, "except_last": 1, "never": len(sizes)}[self.checkpoint]
        recomputed = len(sizes) - kept if can_save_memory() else 0
        if inside_functorch():
            return gather([run_plainly(stages, value) for value in inputs], sizes)
        if recomputed and len(set(self.devices) - {torch.device("cpu")}) > 1 and _is_emulated(self):
            # Each device's thread would draw for stochastic rounding while another's replay has
            # rewound the same generator.
            keep_backwards_on_this_thread(self)
        schedule = Schedule(stages, inputs, recomputed, self._options)
        deferred = DeferredBatchNorm(deferrable_layers(self) if self.deferred_batch_norm else [])
        with deferred:
            for micro_batch, stage in clock_order(len(sizes), len(stages)):
                deferred.micro_batch = micro_batch
                schedule.run(micro_batch, stage)
        deferred.update()
        return gather(schedule.outputs(), sizes)

    def extra_repr(self) -> str:
        devices = ", ".join(map(str, self.devices))
        return f"balance={self.balance}, devices=[{devices}], chunks={self.chunks}"

    def _stages(self) -> list[Stage]:
        """Made for each forward, so that a layer may be replaced as in any module."""
        return cut_into_stages(list(module_tables(self)[2].items()), self.balance, self.devices)


def _is_emulated(model: nn.Module) -> bool:
    return any(wrapper_of(module, "emulate") for module in model.modules())


def layers_of(sequential: nn.Sequential) -> list[tuple[str, nn.Module]]:
    kind = type(sequential).__name__
    if not isinstance(sequential, nn.Sequential):
        raise TypeError(f"a pipeline is made from an nn.Sequential, not {kind}")
    parameters, buffers, layers = module_tables(sequential)
    if type(sequential).forward is not nn.Sequential.forward or parameters or buffers:
        raise TypeError(
            f"this {kind} has a forward or tensors of its own, which a pipeline would leave out; "
            "move them into its layers"
        )
    if has_call_hooks(sequential):
        raise ValueError(f"a pipeline never calls the {kind}, so put its hooks on the pipeline")
    return list(layers.items())


def choose_balance(
    layers: Sequence[tuple[str, nn.Module]],
    balance: Iterable[int] | str,
    devices: Sequence[torch.device],
    sample: Any,
) -> list[int]:
    if not 1 <= len(devices) <= len(layers):
        raise ValueError(f"{len(layers)} layers cannot be cut into {len(devices)} stages")
    if isinstance(balance, str):
        check_choice("balance", balance, COSTS)
        if sample is None:
            raise ValueError(f"balance={balance!r} needs sample=, an input to measure it on")
        return find_balance(layers, balance, len(devices), sample, devices[0])
    counts = list(balance) if isinstance(balance, Iterable) else []
    if not all(map(_is_count, counts)) or sum(counts) != len(layers):
        raise ValueError(
            f"balance must list each stage's number of layers, which add up to {len(layers)}, "
            f"not {counts or balance}"
        )
    if len(counts) != len(devices):
        raise ValueError(f"balance has {len(counts)} stages, but there are {len(devices)} devices")
    return list(map(int, counts))


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _check_sharing(stages: Sequence[Stage]) -> None:
    homes: dict[int, tuple[str, torch.device]] = {}
    for stage in stages:
        for name, tensor in (*stage.layers.named_parameters(), *stage.layers.named_buffers()):
            first, device = homes.setdefault(id(tensor), (name, stage.device))
            if device != stage.device:
                raise ValueError(
                    f"{first} and {name} are one tensor, which cannot be on both {device} and "
                    f"{stage.device}; give their stages the same device"
                )


def _check_placement(stages: Sequence[Stage]) -> None:
    for stage in stages:
        name, weight = next(stage.layers.named_parameters(), (None, None))
        if weight is not None and weight.device != stage.device:
            raise RuntimeError(
                f"{name} is on {weight.device}, but its stage on {stage.device}; "
                "do not move a Pipeline, make a new one"
            )
