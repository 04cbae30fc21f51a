"""A whole run on padded batches of many lengths, timed from its first step."""

from collections.abc import Callable
from typing import Any

import torch

import tightfit
from tightfit.core.devices import clock
from tightfit.storage.live_timeline import peak_of

_STEPS, _ROWS, _MEDIAN_LENGTH, _LONGEST = 60, 4, 96, 512
# As (vocabulary, width, layers).
_MODELS = {"a small vocabulary": (1024, 256, 8), "a large vocabulary": (16000, 192, 6)}


def _batches(vocabulary: int, device: torch.device) -> list[dict[str, torch.Tensor]]:
    torch.manual_seed(1)
    batches = []
    for _ in range(_STEPS):
        lengths = (_MEDIAN_LENGTH * (0.6 * torch.randn(_ROWS)).exp()).clamp(8, _LONGEST).long()
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = torch.randint(vocabulary, mask.shape)
        labels = tokens.masked_fill(~mask, -100)
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
        batches.append({name: value.to(device) for name, value in batch.items()})
    return batches


def _train(
    sizes: tuple[int, int, int], device: torch.device, prepare: Callable[[Any], object]
) -> tuple[int, float, float]:
    """The run's peak, its time and its last loss."""
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary, width, layers = sizes
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    batches, found = _batches(vocabulary, device), []

    def train() -> None:
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).to(device).train()
        optimizer, start = torch.optim.AdamW(model.parameters()), clock([device])
        prepare(model)
        for batch in batches:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        found.extend([clock([device]) - start, loss.item()])

    return peak_of(train, device), *found


def run(device: torch.device, _pairs: int) -> None:
    for name, sizes in _MODELS.items():
        print(f"\n{_STEPS} steps of a Llama with {name}, beside gradient checkpointing")
        peak, seconds, loss = _train(sizes, device, lambda m: m.gradient_checkpointing_enable())
        print(
            f"  {'checkpointing':16}peak {peak / 2**20:.0f} MiB  time {seconds:.1f} s", flush=True
        )
        for label, prepare in {
            "fit": lambda model, peak=peak: tightfit.fit(model, peak),
            "plain": lambda _: None,
        }.items():
            its_peak, its_seconds, its_loss = _train(sizes, device, prepare)
            print(
                f"  {label:16}peak {its_peak / peak:.1%}  time {its_seconds / seconds:.2f}x  "
                f"{'the same' if its_loss == loss else 'another'} last loss",
                flush=True,
            )
