"""`model=huggingface`: a pretrained language model or image classifier, with its preprocessing."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tightfit.lab.data.batches import Encoding
from tightfit.lab.errors import optional_module
from tightfit.lab.files import user_path

TARGET = "tightfit.lab.models.pretrained.from_huggingface"
_WHERE_FROM = ("revision", "subfolder", "cache_dir", "local_files_only", "trust_remote_code")
_ROUNDING_NOISE = 1e-4  # of the largest logit


def from_huggingface(
    name: str | None, classes: int | None = None, context: int | None = None, **options: Any
) -> nn.Module:
    """An image classifier if the data gives `classes`, and otherwise a causal language model.

    `options` go to `from_pretrained`. A classifier gets a new head if its own has another size.
    """
    transformers = _transformers()
    # The hub's kernels replace some layers' `forward` at each change of mode, and a saving with it.
    options = {"dtype": torch.float32, "use_kernels": False, **options}
    if classes is not None:
        options = {"num_labels": classes, "ignore_mismatched_sizes": True, **options}
        loader = transformers.AutoModelForImageClassification
        classifier: nn.Module = loader.from_pretrained(_located(name), **options)
        return classifier
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_located(name), **options)
    model.config.use_cache = False  # a recomputed block would add to the cache a second time
    longest = getattr(model.config, "max_position_embeddings", None)
    if context and longest and context > longest > 0:
        raise ValueError(f"{name} reads at most {longest} tokens, but data.context is {context}")
    _check_causal(model, name)
    language_model: nn.Module = model
    return language_model


def encoding_of(config: Mapping[str, Any]) -> Encoding:
    """The tokenizer or the image processor that comes with the model that `config` names."""
    transformers, name = _transformers(), _located(config.get("name"))
    options = {key: config[key] for key in _WHERE_FROM if key in config}
    try:
        described = transformers.AutoConfig.from_pretrained(name, **options)
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name!r} from a folder or from the hub: {cause}") from error
    kind = type(described)
    if kind in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return Encoding(processor=transformers.AutoImageProcessor.from_pretrained(name, **options))
    is_remote = "AutoModelForCausalLM" in getattr(described, "auto_map", ())
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_remote:
        raise ValueError(
            f"{name} is a {described.model_type}, which is neither a causal language model nor an "
            "image classifier"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # Without its files, a tokenizer is made all the same, and knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer; save one there with save_pretrained")
    return Encoding(tokenizer=tokenizer)


def save(
    model: Any,
    config: Mapping[str, Any],
    labels: list[str] | None,
    folder: Path,
    with_weights: bool,
) -> None:
    """With its tokenizer or image processor, so that `from_pretrained` loads them from there."""
    encoding, head = encoding_of(config), model.get_output_embeddings()
    if encoding.tokenizer is not None:
        model.config.use_cache = True  # training turned it off
    elif labels is not None:
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {label: at for at, label in enumerate(labels)}
    # Rounding may have parted a head from the embedding that it was tied to.
    if head and head.weight.data_ptr() != model.get_input_embeddings().weight.data_ptr():
        for each in model.config, model.config.get_text_config():
            each.tie_word_embeddings = False
    if with_weights:
        model.save_pretrained(folder)
    else:
        model.config.save_pretrained(folder)
    preprocessing = encoding.processor or encoding.tokenizer
    preprocessing.save_pretrained(folder)


def _transformers() -> Any:
    return optional_module("transformers", "model=huggingface")


def _located(name: object) -> str:
    if name is None:
        raise ValueError("model.name must be a name on Hugging Face's hub, or a folder")
    folder = user_path(str(name))
    return str(folder) if folder.is_dir() else str(name)


def _check_causal(model: nn.Module, name: object) -> None:
    """An encoder such as BERT loads too. It would see the token that it is to predict."""
    with torch.no_grad():
        # Two texts that differ in their last token must agree in the logits before it.
        first = model(torch.tensor([[3, 4, 5]])).logits[0, :-1]
        second = model(torch.tensor([[3, 4, 6]])).logits[0, :-1]
    if (first - second).abs().max() > _ROUNDING_NOISE * first.abs().max():
        raise ValueError(f"{name} looks at later tokens, so it cannot learn to predict the next")
