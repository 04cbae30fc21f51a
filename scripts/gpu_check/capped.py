"""A run that really runs out of memory, and then finishes with the one line of `fit`."""

import gc
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import tightfit
from gpu_check.journal import Journal
from tightfit.storage.live_timeline import peak_of
from tightfit.storage.meter import format_bytes

_SHARE = 0.6  # of the plain run's peak


def _train(device: torch.device, is_fitted: bool, budget: int | None) -> tuple[list[Tensor], int]:
    """The weights that it ends with, and the allocator's own peak."""
    import transformers

    width, length = (32, 64) if device.type == "cpu" else (512, 1024)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=8,
        num_attention_heads=4,
        attn_implementation="eager",  # the fused kernels' backward is not deterministic
        use_cache=False,
    )
    weights = []

    def train() -> None:
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (24, length))]
        if is_fitted:
            tightfit.fit(model, budget)
        with tempfile.TemporaryDirectory() as folder:
            options = {"bf16": True, "use_cpu": device.type == "cpu", "disable_tqdm": True}
            arguments = transformers.TrainingArguments(
                folder, num_train_epochs=1, save_strategy="no", report_to=[], **options
            )
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        weights.extend(weight.detach().cpu() for weight in model.parameters())

    gc.collect()
    peak = peak_of(train, device)
    return weights, peak


@contextmanager
def capped(device: torch.device, nbytes: int) -> Iterator[None]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info(device)[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def run(device_name: str, journal: Journal) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        journal.note("This part needs transformers and accelerate.")
        journal.skip()
        return
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_card  # or the Trainer would use nn.DataParallel
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    device = torch.device(device_name)
    expected, plain_peak = _train(device, is_fitted=False, budget=None)
    cap = int(_SHARE * plain_peak)
    journal.row({"Run": "plain", "Peak": format_bytes(plain_peak), "Limit": "none"})
    if device.type == "cpu":
        journal.note("A CPU cannot be capped, so here `fit` is given the limit as its budget.")
        found, peak = _train(device, is_fitted=True, budget=cap)
    else:
        with capped(device, cap):
            try:
                _train(device, is_fitted=False, budget=None)
                journal.error("the plain run did not run out of memory, so the cap shows nothing")
            except torch.OutOfMemoryError:
                journal.row({"Run": "plain", "Peak": "out of memory", "Limit": format_bytes(cap)})
        with capped(device, cap):
            found, peak = _train(device, is_fitted=True, budget=None)
    is_equal = all(map(torch.equal, found, expected))
    weights = "bit-equal" if is_equal else "other bits"
    journal.row(
        {"Run": "fit", "Peak": format_bytes(peak), "Limit": format_bytes(cap), "Weights": weights}
    )
    if peak > cap or not is_equal:
        journal.error("under fit, the run is over its limit or ends with other weights")
