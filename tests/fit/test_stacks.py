"""One line of `fit` in each stack of the benchmark, on tiny models."""

import copy
import dataclasses
import functools
from typing import NamedTuple

import pytest
import torch
from benchmarks.trainers.stacks import STACKS, WORDS, Job
from bits import assert_same_bits
from paging import peak_after

import tightfit

pytestmark = pytest.mark.slow

LAYERS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
# By name: the family, the class, and the sizes.
MODELS = {
    "llama": ("llama", "ForCausalLM", {**LAYERS, "intermediate_size": 256}),
    # TRL's loss holds 64 KiB for each token, and the layers must outweigh that.
    "wide llama": ("llama", "ForCausalLM", {**LAYERS, "intermediate_size": 4096}),
    "bert": ("bert", "", {**LAYERS, "intermediate_size": 128}),
    "t5": ("t5", "ForSeq2SeqLM", {"d_model": 32, "d_ff": 128, "num_heads": 2, "num_layers": 2}),
}
# By stack: the library that it needs, its model, and the share of its plain peak that it gets.
CASES = {
    "trainer": ("accelerate", "llama", 0.45),
    "seq2seq": ("accelerate", "t5", 0.5),
    "lora": ("peft", "llama", 0.45),
    "qlora": ("bitsandbytes", "llama", 0.45),
    "sft": ("trl", "wide llama", 0.75),
    "dpo": ("trl", "wide llama", 0.75),
    "grpo": ("trl", "wide llama", 0.75),
    "sentences": ("sentence_transformers", "bert", 0.5),
    "diffusers": ("diffusers", "bert", 0.6),
    "lightning": ("lightning", "bert", 0.5),
    "accelerate": ("accelerate", "bert", 0.5),
}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Gives the folder of a tiny model with its tokenizer."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    words = {word: at for at, word in enumerate(["<pad>", "<end>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}

    @functools.cache
    def save(name):
        family, kind, sizes = MODELS[name]
        folder = tmp_path_factory.mktemp(family)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
        ).save_pretrained(folder)
        config = transformers.AutoConfig.for_model(family, vocab_size=1024, **special, **sizes)
        model = getattr(transformers, f"AutoModel{kind}").from_config(config)
        # A float32 file would be mapped as it is, and the meter does not count mapped files.
        model.bfloat16().save_pretrained(folder)
        return str(folder)

    return save


class Ending(NamedTuple):
    weights: dict
    peak: int  # by the profiler
    fit: object


def with_fit_before(stack, job, **fitting):
    """The peak is of all that is held from the moment at which `fit` returns."""

    def run(start_counting):
        torch.manual_seed(0)
        model = stack.model(job)
        made.extend([model, fitting and tightfit.fit(model, **fitting)])
        start_counting()
        stack.trainer(model, job)()

    made = []
    peak = peak_after(run)
    return Ending(copy.deepcopy(made[0].state_dict()), peak, made[1])


def with_fit_after(stack, job, **fitting):
    """As in the budget, other models that are older than `fit` are no part of the peak."""
    torch.manual_seed(0)
    model = stack.model(job)
    train = stack.trainer(model, job)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    fit = tightfit.fit(model, **fitting)
    peak = weights + peak_after(lambda _: train())
    return Ending(model.state_dict(), peak, fit)


@pytest.fixture
def job_for(pretrained, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees no other thread

    def job(name, rows=4, length=64):
        library, model, _ = CASES[name]
        pytest.importorskip(library)
        sizes = {"rows": rows, "length": length, "lengths_vary": True, "steps": 2, "width": 8}
        return Job(pretrained(model), folder=str(tmp_path), **sizes)

    return job


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_ends_with_its_plain_bits_in_less_memory(name, job_for):
    stack, (library, _, share) = STACKS[name], CASES[name]
    job = job_for(name, length=32 if name == "diffusers" else 64)
    if library == "trl":  # its own checkpointing leaves nothing to save without `offload=`
        job = dataclasses.replace(job, checkpointing=False)
    plain = with_fit_before(stack, job)
    budget = int(share * plain.peak)
    for train in (with_fit_before, with_fit_after):
        fitted = train(stack, job, budget=budget)
        assert_same_bits(fitted.weights, plain.weights)
        assert fitted.peak <= budget
        # It adds the optimiser's state to the first step, which may be the largest.
        assert fitted.fit.plain_bytes <= 1.03 * plain.peak


@pytest.mark.parametrize(("name", "share"), [("sft", 0.25), ("dpo", 0.5), ("grpo", 0.25)])
def test_trl_with_its_defaults_needs_a_fraction_of_its_peak_under_offload(name, share, job_for):
    """DPO's reference model is not paged."""
    stack, job = STACKS[name], job_for(name, rows=2, length=8)
    plain = with_fit_before(stack, job)
    budget = int(share * plain.peak)
    fitted = with_fit_before(stack, job, budget=budget, offload=job.folder)
    assert_same_bits(fitted.weights, plain.weights)
    assert fitted.peak <= budget


@pytest.mark.parametrize("name", ["trainer", "sft"])
def test_a_trainers_torch_compile_is_kept_block_by_block(name, job_for, pretrained, monkeypatch):
    """TRL replaces the model's `forward`, and never calls the one that was there."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "aot_eager")  # as `torch_compile=True` sets it
    torch.compiler.reset()
    job = dataclasses.replace(job_for(name), pretrained=pretrained("llama"), checkpointing=False)
    fitted = with_fit_before(STACKS[name], job, budget="min")
    assert "compiled block by block, in 4 blocks" in str(fitted.fit)
    assert fitted.peak <= fitted.fit.budget_bytes


def test_trls_own_loss_is_said_to_set_the_least_budget_which_is_below_its_peak(job_for, pretrained):
    stack = STACKS["sft"]
    job = dataclasses.replace(job_for("sft"), pretrained=pretrained("llama"))
    plain = with_fit_before(stack, job)
    fitted = with_fit_after(stack, job, budget="min", reorder=True)
    assert_same_bits(fitted.weights, plain.weights)
    assert fitted.peak <= plain.peak
    assert "own checkpointing is on" in str(fitted.fit)
    assert "least budget is set by a loss that computes the logits" in str(fitted.fit)
    assert "reorder=True has had no effect: the loss computes" in str(fitted.fit)
