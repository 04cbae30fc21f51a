"""A step of the small GPT under each recipe, beside the plain step."""

import copy

import torch

import tightfit
from tightfit.lab.comparison import Comparison
from tightfit.lab.models.gpt import GPT
from tightfit.lab.workload import with_random_labels

_RECIPES = ("bf8", "fp8", "fp8_blocks", "mxfp8", "mxfp4", "nvfp4")
_VOCABULARY, _CONTEXT = 65, 64


def run(device: torch.device, pairs: int) -> None:
    plain = GPT(_VOCABULARY, _CONTEXT, depth=4, width=128, heads=4)
    for rows in (12, 64):  # the batches of experiment=nanogpt and of model=gpt
        tokens = torch.randint(_VOCABULARY, (rows, _CONTEXT), device=device)
        comparison = Comparison(with_random_labels(plain, tokens, _VOCABULARY), pairs)
        peak = comparison.baseline_peak / 2**20
        print(f"\nthe small GPT at batch {rows}, beside plain fp32 (step peak {peak:.0f} MiB)")
        for recipe in _RECIPES:
            model = tightfit.emulate(copy.deepcopy(plain), recipe)
            emulated = with_random_labels(model, tokens, _VOCABULARY)
            print(f"  {recipe:36}{comparison.cost(emulated.step)}", flush=True)
