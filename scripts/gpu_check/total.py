"""`fit`, tiled logits and 8-bit AdamW, in whole training iterations."""

from typing import Any

import torch
from benchmarks.optimizers import MakeOptimizer
from benchmarks.total import Training, eight_bit_adamw, whole_run

import tightfit
from gpu_check.journal import Journal
from tightfit.lab.models.gpt import GPT
from tightfit.lab.timing import seconds
from tightfit.lab.workload import Workload, with_random_labels
from tightfit.storage.meter import format_bytes

_CASES = {
    "plain": (None, torch.optim.AdamW),
    "fit, exact": ({}, torch.optim.AdamW),
    'fit, offload="host"': ({"offload": "host"}, torch.optim.AdamW),
    "fit, reordered, 8-bit AdamW": ({"reorder": True}, eight_bit_adamw),
}


def _language_model(device: torch.device) -> Workload:
    """Its vocabulary is wide enough for the logits to be tiled."""
    torch.manual_seed(0)
    vocabulary, context, width = (1024, 32, 16) if device.type == "cpu" else (32000, 512, 256)
    model = GPT(vocabulary, context, 2, width, 2).to(device)
    tokens = torch.randint(vocabulary, (4, context), device=device)
    return with_random_labels(model, tokens, vocabulary, [*model.blocks])


def run(device_name: str, journal: Journal) -> None:
    device = torch.device(device_name)
    for label, (options, make_optimizer) in _CASES.items():
        with journal.case(label):
            _check(label, options, make_optimizer, device, journal)


def _check(
    label: str,
    options: dict[str, Any] | None,
    make_optimizer: MakeOptimizer,
    device: torch.device,
    journal: Journal,
) -> None:
    fits = []

    def start() -> Training:
        training = Training(_language_model(device), make_optimizer)
        if options is not None:
            fits.append(tightfit.fit(training.work.model, "min", **options))
        return training

    training, peak = whole_run(start, device)
    took = min(seconds(training.iteration, device=device) for _ in range(3))
    journal.row(
        {
            "Run": label,
            "Iteration": f"{1000 * took:.1f} ms",
            "Peak": format_bytes(peak),
            "Budget": format_bytes(fits[0].budget_bytes) if fits else "none",
            "Last loss": f"{training.work.loss().item():.6f}",
        }
    )
    if fits and peak > 1.02 * fits[0].budget_bytes:
        journal.error(f"{label}: the run is over its budget")
