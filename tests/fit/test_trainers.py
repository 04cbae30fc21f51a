"""`fit` in trainers that know nothing of it: the same bits, within the budget."""

import pytest
import torch
from bits import assert_same_bits
from fits import Network, entropy, held_bytes

import tightfit

pytestmark = pytest.mark.slow
LENGTHS = (40, 9, 33, 64, 20, 12, 64, 50)  # of the longest row in each batch


def batches():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(10, (8, length), generator=generator) for length in LENGTHS]


def in_transformers(prepare, folder):
    """Every batch has rows of other lengths, which the collator pads."""
    pytest.importorskip("accelerate")  # which the Trainer needs
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 3, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 256}
    prepare(model := transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)))
    rows = [{"tokens": row[: len(row) - cut]} for each in batches() for cut, row in enumerate(each)]

    def padded(rows):
        labels = torch.nn.utils.rnn.pad_sequence([row["tokens"] for row in rows], True, -100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        gradient_accumulation_steps=2,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, padded, rows)
    trainer.train()
    longest = padded(rows[24:32])

    def iteration():
        trainer.training_step(model, dict(longest))
        trainer.optimizer.step()

    return model, trainer.optimizer, iteration


def in_lightning(prepare, folder):
    """With a profiler, which has a schedule. `fit` gets the module that Lightning never calls."""
    lightning = pytest.importorskip("lightning")
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = model

        def training_step(self, tokens):
            return entropy(self.network(tokens), tokens)

        def configure_optimizers(self):
            return optimizer

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "profiler": "pytorch"}
    options |= {"default_root_dir": folder, "logger": False, "enable_checkpointing": False}
    prepare(task := Task())
    loader = torch.utils.data.DataLoader(batches(), batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(task, loader)
    longest = batches()[3]

    def iteration():
        task.training_step(longest).backward()
        optimizer.step()

    return model, optimizer, iteration


def in_accelerate(prepare, _):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    model = Network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    prepare(model)
    for tokens in batches():
        with accelerator.accumulate(model):
            accelerator.backward(entropy(model(tokens), tokens))
            optimizer.step()
            optimizer.zero_grad()
    longest = batches()[3]

    def iteration():
        accelerator.backward(entropy(model(longest), longest))
        optimizer.step()

    return model, optimizer, iteration


@pytest.mark.parametrize("train", [in_transformers, in_lightning, in_accelerate])
def test_a_trainer_ends_with_the_same_bits_within_the_budget(train, tmp_path):
    ends, totals, fits = [], [], []
    for prepare in (lambda _: None, lambda model: fits.append(tightfit.fit(model, "60%"))):
        torch.manual_seed(0)
        model, optimizer, iteration = train(prepare, tmp_path)
        iteration()  # allocates the gradients
        totals.append(held_bytes(model, optimizer) + tightfit.measure(iteration).peak_bytes)
        ends.append(model.state_dict())
    assert_same_bits(*ends)
    assert totals[1] <= fits[0].budget_bytes <= 0.62 * totals[0]
