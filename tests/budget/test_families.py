"""Models that others wrote, with dropout on: exact, and within half of the plain step's peak."""

import pytest
import torch
import torch.nn.functional as F
from plans import assert_fits_exactly, gradients_of, peak_of
from torchvision import models

import tightfit

pytestmark = pytest.mark.slow

_CONVNEXT = [models.convnext.CNBlockConfig(16, 32, 3), models.convnext.CNBlockConfig(32, None, 3)]
_VGG = [16, 16, 16, 16, "M", 32, 32, 32, 32, "M", 32, 32, 32, 32]
VISION = {
    "resnet": lambda: models.resnet.ResNet(models.resnet.BasicBlock, [4, 2, 1, 1], num_classes=10),
    "densenet": lambda: models.DenseNet(8, (4, 4), 16, drop_rate=0.1, num_classes=10),
    "mobilenet": lambda: models.mobilenet_v3_small(num_classes=10),
    "convnext": lambda: models.ConvNeXt(_CONVNEXT, stochastic_depth_prob=0.2, num_classes=10),
    "swin": lambda: models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], dropout=0.1),
    "vgg": lambda: torch.nn.Sequential(
        models.vgg.make_layers(_VGG, batch_norm=True), torch.nn.Dropout(), torch.nn.Flatten()
    ),
}
_SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
_DECODER = {**_SIZES, "intermediate_size": 64, "attention_dropout": 0.1, "num_key_value_heads": 1}
TEXT = {
    "gpt2": ("AutoModelForCausalLM", _SIZES),
    "bert": ("AutoModelForMaskedLM", {**_SIZES, "intermediate_size": 64}),
    "llama": ("AutoModelForCausalLM", {**_DECODER, "use_cache": False}),
    "mixtral": ("AutoModelForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {**_SIZES, "num_hidden_layers": 2, "d_kv": 16, "d_ff": 64, "decoder_start_token_id": 0},
    ),
}


@pytest.mark.parametrize("family", VISION)
def test_torchvision(family):
    model = VISION[family]().train()
    images = torch.randn(32, 3, 64, 64) if family == "resnet" else torch.randn(16, 3, 48, 48)
    labels = torch.randint(10, (len(images),))
    assert_fits_exactly(model, lambda: F.cross_entropy(model(images), labels), "50%")


@pytest.mark.parametrize("family", TEXT)
def test_transformers(family):
    import transformers

    kind, sizes = TEXT[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = getattr(transformers, kind).from_config(config).train()
    tokens = torch.randint(64, (8, 48))
    assert_fits_exactly(model, lambda: model(tokens, labels=tokens).loss, "50%")


_NARROW = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_GATED = {**_NARROW, "intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
WITH_REAL_VOCABULARIES = {
    "gpt2": ("AutoModelForCausalLM", _NARROW),
    "llama": ("AutoModelForCausalLM", _GATED),
    "gemma2": ("AutoModelForCausalLM", _GATED),  # a soft cap
    "cohere": ("AutoModelForCausalLM", _GATED),  # a scale
    "bert": ("AutoModelForMaskedLM", {**_NARROW, "intermediate_size": 64}),  # a bias
    "t5": (TEXT["t5"][0], {**TEXT["t5"][1], "vocab_size": 32128}),
}


@pytest.mark.parametrize("family", WITH_REAL_VOCABULARIES)
def test_reordered_logits_take_a_fifth_of_the_plain_peak(family):
    import transformers

    kind, sizes = WITH_REAL_VOCABULARIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = getattr(transformers, kind).from_config(config).train()
    tokens = torch.randint(config.vocab_size, (2, 128))

    def forward():
        return model(tokens, labels=tokens).loss

    plan, expected = tightfit.plan(forward, "20%", reorder=True), gradients_of(model, forward)
    assert (gradients_of(model, forward, plan) - expected).norm() < 1e-5 * expected.norm()
    assert peak_of(forward, plan) <= peak_of(forward) / 5
