"""A model whose weights alone pass the card's cap, under `fit` and under FSDP2's CPU offload."""

import gc
import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.total import Training
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import tightfit
from gpu_check.capped import capped
from gpu_check.journal import Journal
from tightfit.lab.timing import seconds
from tightfit.lab.workload import Workload
from tightfit.storage.live_timeline import watching
from tightfit.storage.meter import format_bytes

_SHARE = 0.8  # of the weights' bytes
_DEPTH = 24


def _trained(
    device: torch.device, prepare: Callable[[nn.Sequential], object]
) -> tuple[list[Tensor], dict[str, str], int]:
    """Its weights, its row of the report, and its peak. The model is made on the CPU."""
    gc.collect()
    timeline = watching(device)
    torch.manual_seed(0)
    width, rows = (64, 8) if device.type == "cpu" else (1024, 1024)
    layers = ((nn.Linear(width, 4 * width), nn.Linear(4 * width, width)) for _ in range(_DEPTH))
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(width), a, nn.GELU(), b) for a, b in layers))
    prepare(model)
    timeline.take_peaks()
    x = torch.randn(rows, width).to(device)
    training = Training(Workload(model, lambda: F.mse_loss(model(x), x), []))
    for _ in range(2):
        training.iteration()
    took = seconds(training.iteration, device=device)
    peak = timeline.peak
    local = (getattr(weight, "to_local", weight.detach)() for weight in model.parameters())
    row = {"Iteration": f"{1000 * took:.0f} ms", "Peak": format_bytes(peak)}
    return [weight.detach().to("cpu", copy=True) for weight in local], row, peak


def _shard(device: torch.device, model: nn.Sequential) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh, policy = init_device_mesh(device.type, (1,)), CPUOffloadPolicy(device.type != "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh, offload_policy=policy)


def run(device_name: str, journal: Journal) -> None:
    device = torch.device(device_name)
    expected, row, _ = _trained(device, lambda model: model.to(device))
    journal.row({"Run": "plain", **row})
    cap = int(_SHARE * sum(weight.nbytes for weight in expected))
    journal.note(f"The cap is {format_bytes(cap)}.")

    def compared(label: str, prepare: Callable[[nn.Sequential], object]) -> bool:
        with nullcontext() if device.type == "cpu" else capped(device, cap):
            found, row, peak = _trained(device, prepare)
        is_equal = all(map(torch.equal, found, expected))
        journal.row({"Run": label, **row, "Weights": "bit-equal" if is_equal else "other bits"})
        return is_equal and peak <= cap

    def fit(model: nn.Sequential) -> None:
        if device.type == "cpu":  # which cannot be capped
            tightfit.fit(model, cap, offload=folder)
        else:
            tightfit.fit(model, offload="host")
        model.to(device)

    with journal.case("fit"), tempfile.TemporaryDirectory() as folder:
        if not compared("fit, with offload", fit):
            journal.error("under fit, the run is over its cap or ends with other weights")
    with journal.case("FSDP2"):
        compared("FSDP2, with CPU offload", lambda model: _shard(device, model))
        dist.destroy_process_group()
