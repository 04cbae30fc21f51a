"""A fine-tuning whose memory is mostly weights, gradients and state, with those in a folder."""

import functools
import gc
import tempfile
from typing import Any

import torch

import tightfit
from benchmarks.total import Training
from tightfit.lab.timing import time_ratio
from tightfit.lab.workload import Workload
from tightfit.storage.live_timeline import watching

_TOKENS = 1024
_MOST_PAIRS = 5  # an iteration takes seconds
# The share of the plain peak, and `fit`'s options.
_FULL = {"exact": (0.08, {}), "reordered": (0.055, {"reorder": True}), "exact, roomy": (0.5, {})}
_LORA = {"LoRA, exact": (0.1, {})}


def _llama(device: torch.device, has_adapters: bool) -> Workload:
    """225M weights. As in models of 1B to 8B, the embedding and the head are 11% each."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device).train()
    if has_adapters:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    tokens = torch.randint(config.vocab_size, (1, _TOKENS)).to(device)
    return Workload(model, lambda: model(tokens, labels=tokens).loss, [])


def _trained(
    device: torch.device, has_adapters: bool, **fitting: Any
) -> tuple[Training, int, tightfit.Fit | None]:
    """After three iterations, with their peak since `fit` returned."""
    gc.collect()
    timeline = watching(device)
    work = _llama(device, has_adapters)
    fit = tightfit.fit(work.model, **fitting) if fitting else None
    timeline.take_peaks()
    training = Training(work, functools.partial(torch.optim.AdamW, lr=1e-4))
    for _ in range(3):
        training.iteration()
    return training, timeline.peak, fit


def run(device: torch.device, pairs: int) -> None:
    for cases in (_FULL, _LORA):
        plain, plain_peak, _ = _trained(device, cases is _LORA)
        expected = [weight.detach().cpu().clone() for weight in plain.work.model.parameters()]
        weights = sum(weight.nbytes for weight in expected)
        print(f"\na Llama of 225M weights, beside the plain {plain_peak / 2**20:.0f} MiB")
        for label, (share, options) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                budget, place = int(share * plain_peak), folder if device.type == "cpu" else "host"
                training, peak, fit = _trained(
                    device, cases is _LORA, budget=budget, offload=place, **options
                )
                found = (weight.detach().cpu() for weight in training.work.model.parameters())
                is_exact = all(map(torch.equal, found, expected))
                count = min(pairs, _MOST_PAIRS)
                ratio = time_ratio(training.iteration, plain.iteration, count, device)
                print(
                    f"  {label:16}{peak / plain_peak:6.1%}  time {ratio:.2f}x  "
                    f"{'bit-equal' if is_exact else 'other bits':10}  times the weights: "
                    f"read {fit.read_bytes / weights:.2f}, "
                    f"written {fit.written_bytes / weights:.2f}",
                    flush=True,
                )
                del training, fit
