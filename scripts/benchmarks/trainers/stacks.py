"""Fine-tuning as people write it, in each stack. Nothing here knows of tightfit.

The benchmark runs these on pretrained models, and the tests on tiny ones. Settings are each
library's defaults, but for the size of the run and for its output.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

WORDS = ["the", "quick", "brown", "fox", "runs", "over", "a", "lazy", "dog", "and", "cat", "home"]
Train = Callable[[], object]


@dataclass(frozen=True)
class Job:
    pretrained: str  # a model's name on the hub, or its folder
    rows: int  # in a batch
    length: int  # the most words in a row, or the side of an image
    steps: int = 3
    lengths_vary: bool = False
    width: int = 0  # of a network that is not pretrained
    checkpointing: bool | None = None  # the stack's own switch; None leaves its default
    folder: str = ""
    device: str = "cpu"


class Stack(NamedTuple):
    model: Callable[[Job], nn.Module]
    trainer: Callable[[Any, Job], Train]  # sets it up, and returns what trains


# Data.


def _texts(job: Job, seed: int = 0, share: float = 1) -> list[str]:
    """Rows of up to a `share` of the job's length."""
    generator, longest = random.Random(seed), int(share * job.length)
    shortest = 7 * longest // 8 if job.lengths_vary else longest
    lengths = [generator.randint(shortest, longest) for _ in range(job.rows * job.steps)]
    # Each word is then one token. At the start of a text, some would be two.
    return [" ".join(["the", *generator.choices(WORDS, k=length - 1)]) for length in lengths]


def _table(**columns: list[str]) -> Any:
    import datasets

    return datasets.Dataset.from_dict(columns)


def _tokenizer(job: Job) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.pretrained)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _batches(job: Job) -> list[dict[str, torch.Tensor]]:
    tokenizer, texts = _tokenizer(job), _texts(job)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    starts = range(0, len(texts), job.rows)
    return [dict(tokenizer(texts[start : start + job.rows], **options)) for start in starts]


# Models.


def _pretrained(kind: str, job: Job, **options: Any) -> Any:
    import transformers

    auto = getattr(transformers, f"AutoModel{kind}")
    return auto.from_pretrained(job.pretrained, dtype=torch.float32, **options).train()


def _language_model(job: Job) -> nn.Module:
    return _pretrained("ForCausalLM", job)


def _translator(job: Job) -> nn.Module:
    return _pretrained("ForSeq2SeqLM", job)


def _classifier(job: Job) -> nn.Module:
    model = _pretrained("ForSequenceClassification", job)
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    return model


def _with_adapters(model: Any) -> nn.Module:
    import peft

    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return peft.get_peft_model(model, adapters)


def _lora_model(job: Job) -> nn.Module:
    return _with_adapters(_language_model(job))


def _qlora_model(job: Job) -> nn.Module:
    import transformers

    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return _with_adapters(
        _pretrained("ForCausalLM", job, quantization_config=four_bits, device_map=job.device)
    )


# transformers' Trainer, and those that are built on it.


def _arguments(job: Job) -> dict[str, Any]:
    arguments = {
        "output_dir": job.folder,
        "per_device_train_batch_size": job.rows,
        "max_steps": job.steps,
        "use_cpu": job.device == "cpu",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if job.checkpointing is not None:
        arguments["gradient_checkpointing"] = job.checkpointing
    return arguments


def _silent(trainer: Any) -> Train:
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train


def _trainer(model: Any, job: Job) -> Train:
    import transformers

    tokenizer = _tokenizer(job)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = [tokenizer(text) for text in _texts(job)]
    arguments = transformers.TrainingArguments(**_arguments(job))
    return _silent(transformers.Trainer(model, arguments, collator, rows))


def _seq2seq_trainer(model: Any, job: Job) -> Train:
    import transformers

    tokenizer = _tokenizer(job)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    pairs = zip(_texts(job), _texts(job, seed=1, share=0.5), strict=True)
    rows = [tokenizer(source, text_target=target) for source, target in pairs]
    arguments = transformers.Seq2SeqTrainingArguments(**_arguments(job))
    return _silent(transformers.Seq2SeqTrainer(model, arguments, collator, rows))


def _sft_trainer(model: Any, job: Job) -> Train:
    import trl

    data = {"train_dataset": _table(text=_texts(job)), "processing_class": _tokenizer(job)}
    return _silent(trl.SFTTrainer(model, trl.SFTConfig(**_arguments(job)), **data))


def _dpo_trainer(model: Any, job: Job) -> Train:
    """It loads its own reference model."""
    import trl

    prompts, chosen, rejected = (_texts(job, seed, share=0.5) for seed in range(3))
    table = _table(
        prompt=prompts,
        chosen=[f" {text}" for text in chosen],
        rejected=[f" {text}" for text in rejected],
    )
    data = {"train_dataset": table, "processing_class": _tokenizer(job)}
    return _silent(trl.DPOTrainer(model, args=trl.DPOConfig(**_arguments(job)), **data))


def _grpo_trainer(model: Any, job: Job) -> Train:
    import trl

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(len(completion)) for completion in completions]

    config = trl.GRPOConfig(
        num_generations=job.rows, max_completion_length=job.length // 8, **_arguments(job)
    )
    data = {"train_dataset": _table(prompt=_texts(job)), "processing_class": _tokenizer(job)}
    return _silent(trl.GRPOTrainer(model, reward, config, **data))


def _sentence_model(job: Job) -> nn.Module:
    import sentence_transformers

    options = {"device": job.device, "model_kwargs": {"dtype": torch.float32}}
    return sentence_transformers.SentenceTransformer(job.pretrained, **options)


def _sentence_trainer(model: Any, job: Job) -> Train:
    """It calls the model once for each column, before one backward."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    table = _table(anchor=_texts(job, share=0.25), positive=_texts(job, seed=1))
    arguments = st.SentenceTransformerTrainingArguments(**_arguments(job))
    loss = MultipleNegativesRankingLoss(model)
    return _silent(st.SentenceTransformerTrainer(model, arguments, table, loss=loss))


# Lightning and accelerate.


def _classification_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch, labels=batch["input_ids"][:, 1] % 2).loss


def _lightning_module(job: Job) -> nn.Module:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.classifier = _classifier(job)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return _classification_loss(self.classifier, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 5e-5)

    return Task()


def _lightning_trainer(task: Any, job: Job) -> Train:
    import lightning

    trainer = lightning.Trainer(accelerator=job.device, devices=1, max_epochs=1, barebones=True)
    batches = torch.utils.data.DataLoader(_batches(job), batch_size=None)
    return lambda: trainer.fit(task, batches)


def _accelerate_loop(model: Any, job: Job) -> Train:
    import accelerate

    accelerator = accelerate.Accelerator(cpu=job.device == "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    batches = torch.utils.data.DataLoader(_batches(job), batch_size=None)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)

    def train() -> None:
        for batch in batches:
            accelerator.backward(_classification_loss(model, batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return train


# diffusers, whose users write the loop.

_LATENT_CHANNELS, _TEXT_FEATURES, _NOISE_LEVELS = 4, 32, 1000


def _unet(job: Job) -> nn.Module:
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        in_channels=_LATENT_CHANNELS,
        out_channels=_LATENT_CHANNELS,
        block_out_channels=(job.width, 2 * job.width),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=_TEXT_FEATURES,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    if job.checkpointing:
        unet.enable_gradient_checkpointing()
    return unet.to(job.device)


def _diffusion_loop(unet: Any, job: Job) -> Train:
    """Text to image, with frozen encoders of both, and a moving average of the weights."""
    import diffusers

    image_encoder = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        latent_channels=_LATENT_CHANNELS,
        norm_num_groups=8,
    )
    text_encoder = _pretrained("", job)
    for encoder in (image_encoder, text_encoder):
        encoder.to(job.device).requires_grad_(False).eval()
    scheduler, batches = diffusers.DDPMScheduler(_NOISE_LEVELS), _batches(job)
    average = diffusers.training_utils.EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-4)

    def train() -> None:
        for batch in batches:
            images = torch.randn(job.rows, 3, job.length, job.length).to(job.device)
            latents = image_encoder.encode(images).latent_dist.sample()
            text = text_encoder(batch["input_ids"].to(job.device))[0][..., :_TEXT_FEATURES]
            noise = torch.randn_like(latents)
            levels = torch.randint(_NOISE_LEVELS, (job.rows,)).to(job.device)
            prediction = unet(scheduler.add_noise(latents, noise, levels), levels, text).sample
            F.mse_loss(prediction, noise).backward()
            nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            average.step(unet.parameters())

    return train


STACKS = {
    "trainer": Stack(_language_model, _trainer),
    "seq2seq": Stack(_translator, _seq2seq_trainer),
    "lora": Stack(_lora_model, _trainer),
    "qlora": Stack(_qlora_model, _trainer),
    "sft": Stack(_language_model, _sft_trainer),
    "dpo": Stack(_language_model, _dpo_trainer),
    "grpo": Stack(_language_model, _grpo_trainer),
    "sentences": Stack(_sentence_model, _sentence_trainer),
    "diffusers": Stack(_unet, _diffusion_loop),
    "lightning": Stack(_lightning_module, _lightning_trainer),
    "accelerate": Stack(_classifier, _accelerate_loop),
}
