"""Paging under trainers and libraries that know nothing of it."""

import copy
import functools
import gc

import pytest
import torch
from bits import assert_same_bits
from paging import Heavy, loss_of, peak_after
from torch import nn

import tightfit

pytestmark = pytest.mark.slow


def llama_in(folder):
    transformers = pytest.importorskip("transformers")
    if not folder.exists():
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=10, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def in_transformers(prepare, folder, name):
    """It saves, resumes, evaluates and generates."""
    import transformers

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(128, (8, 12))]
    for resumes in (False, folder / name / "checkpoint-2"):
        model = prepare(llama_in(folder / "pretrained"))
        options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
        options |= {"gradient_accumulation_steps": 2, "max_steps": 3, "save_steps": 2}
        arguments = transformers.TrainingArguments(
            folder / name, use_cpu=True, report_to=[], disable_tqdm=True, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resumes and str(resumes))
        loss = trainer.evaluate(rows[:2])["eval_loss"]
        tokens = model.generate(rows[0]["input_ids"][None], max_new_tokens=3).tolist()
        del model, trainer
    saved = folder / name / "checkpoint-3"
    return lambda: [
        (loss, tokens),
        torch.load(saved / "optimizer.pt", weights_only=True)["state"],
        torch.frombuffer(bytearray((saved / "model.safetensors").read_bytes()), dtype=torch.uint8),
    ]


def in_lightning(prepare, folder, name):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Heavy()

        def training_step(self, step):
            return loss_of(self.network, int(step))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    file, loader = folder / f"{name}.ckpt", torch.utils.data.DataLoader(range(2))
    for epochs in (1, 2):
        trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=0.1, **options)
        trainer.fit(prepare(Task()), loader, ckpt_path=file if epochs == 2 else None)
        trainer.save_checkpoint(file)
        del trainer
        gc.collect()
    return lambda: [
        (saved := torch.load(file, weights_only=True))["state_dict"],
        saved["optimizer_states"][0]["state"],
    ]


def with_adapters(prepare, folder, name):
    peft = pytest.importorskip("peft")
    model = copy.deepcopy(llama_in(folder / "pretrained"))  # the meter leaves out mapped files
    torch.manual_seed(0)
    model = prepare(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in torch.randint(128, (3, 1, 4)):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / name)
    return lambda: [peft.load_peft_weights(folder / name), model.merge_and_unload().state_dict()]


def with_bitsandbytes(prepare, *_):
    bnb = pytest.importorskip("bitsandbytes")
    layers = [bnb.nn.Linear4bit(128, 128, quant_type="nf4").to("cpu") for _ in range(160)]
    model = prepare(nn.Sequential(nn.Linear(128, 128), *layers)).to("cpu")
    optimizer = bnb.optim.AdamW8bit(model[0].parameters())
    for x in torch.randn(3, 2, 128):
        model(x).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict


@pytest.mark.parametrize(
    ("run", "share"),
    [(in_transformers, 0.2), (in_lightning, 0.2), (with_adapters, 0.5), (with_bitsandbytes, 0.6)],
)
def test_it_ends_with_the_plain_bits_within_the_budget(run, share, tmp_path):
    llama_in(tmp_path / "pretrained")

    def measured(name, fit):
        def whole(counting):
            def prepare(model):
                gc.collect()
                fit(model)
                counting()
                return model

            torch.manual_seed(0)
            ends.append(run(prepare, tmp_path, name))

        ends = []
        return peak_after(whole), ends[0]()

    plain, expected = measured("plain", lambda _: None)
    budget = int(share * plain)
    peak, found = measured(
        "paged", functools.partial(tightfit.fit, budget=budget, offload=tmp_path)
    )
    assert_same_bits(found, expected)
    assert peak <= budget
