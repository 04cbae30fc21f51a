"""A plan that was made on the largest batch keeps its budget on all others, however padded."""

import random

import pytest
import torch
from plans import peak_of, step_of

import tightfit

SEARCHES_BRIEFLY = True
ROWS, LENGTH, VOCABULARY = 3, 64, 128
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_attention_heads": 4, "pad_token_id": 0}
_SIZES |= {"num_hidden_layers": 4, "use_cache": False}
_DECODER = {**_SIZES, "intermediate_size": 192, "num_key_value_heads": 2}
_T5 = {**_SIZES, "num_hidden_layers": 2, "d_kv": 16, "d_ff": 192, "decoder_start_token_id": 0}
_ENDS = {"bos_token_id": 0, "eos_token_id": 0}
FAMILIES = {
    "llama": ("AutoModelForCausalLM", "llama", _DECODER, "sdpa"),
    "qwen3, eager": ("AutoModelForCausalLM", "qwen3", {**_DECODER, "head_dim": 16}, "eager"),
    "gpt2": ("AutoModelForCausalLM", "gpt2", {**_SIZES, "attn_pdrop": 0.0, **_ENDS}, "sdpa"),
    "bert": ("AutoModelForMaskedLM", "bert", {**_SIZES, "intermediate_size": 192}, "sdpa"),
    "bert, eager": ("AutoModelForMaskedLM", "bert", {**_SIZES, "intermediate_size": 192}, "eager"),
    "t5": ("AutoModelForSeq2SeqLM", "t5", _T5, None),
}


def built(family):
    import transformers

    kind, name, sizes, attention = FAMILIES[family]
    config = transformers.AutoConfig.for_model(name, **sizes)
    return getattr(transformers, kind).from_config(config, attn_implementation=attention).train()


def loss_on(model, lengths, pads_left=False):
    tokens = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if pads_left else mask
    batch = {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return lambda: model(tokens, **batch).loss


def drawn_lengths(choices):
    rows, longest = choices.randint(1, ROWS), choices.choice([LENGTH, choices.randint(2, LENGTH)])
    is_padded = choices.random() < 0.6
    return [longest] + [
        choices.randint(1, longest) if is_padded else longest for _ in range(1, rows)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("planned_with_padding", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_lengths_and_padding(family, planned_with_padding):
    model, choices = built(family), random.Random(family)
    full, padded = [LENGTH] * ROWS, [LENGTH] * (ROWS - 1) + [LENGTH // 2]
    largest = loss_on(model, padded if planned_with_padding else full)
    step_of(largest)()
    plan = tightfit.plan(largest, choices.choice(["30%", "45%", "60%"]), repeatable=True)
    for lengths in [full, padded, *(drawn_lengths(choices) for _ in range(5))]:
        forward = loss_on(model, lengths, pads_left=choices.random() < 0.3)
        assert peak_of(forward, plan) <= plan.budget_bytes, lengths
    assert tightfit.verify(model, loss_on(model, [LENGTH - 1, 5]), plan)
