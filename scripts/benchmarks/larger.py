"""Fully fine-tunes a Llama of 1.1B float32 weights in transformers' Trainer, saves and resumes it.

Each part runs in a process of its own, whose peak resident memory includes loading. It takes 45 GB
in the temporary folder, and needs Linux.
"""

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tightfit

BUDGET, TOKENS = "1GiB", 256
_SHAPE = {  # TinyLlama's
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def _make(folder: Path) -> str:
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE, use_cache=False))
    model.save_pretrained(folder / "pretrained")
    return f"{model.num_parameters() / 1e9:.2f}B weights"


def _train(folder: Path, device: torch.device, resumes: bool) -> str:
    """The first process saves after two steps and takes a third, which the second repeats."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained")
    fit = tightfit.fit(model, BUDGET, offload=folder / "pages")

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = state.global_step == 2

    rows = torch.randint(32000, (3, TOKENS), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder / "run",
        per_device_train_batch_size=1,
        max_steps=3,
        logging_steps=1,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[SaveOnce])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resumes)
    checksum = sum(
        int(w.detach().view(torch.int32).sum(dtype=torch.int32)) for w in model.parameters()
    )
    figures = {"loss": trainer.state.log_history[-2]["loss"], "checksum of the weights": checksum}
    return (
        f"tensors {fit.total_bytes / 2**30:.2f} of {fit.plain_bytes / 2**30:.1f} GiB, "
        + json.dumps(figures)
    )


def _report(label: str, part: Callable[..., str], *args: Any) -> None:
    start = time.perf_counter()
    text = part(*args)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    seconds = time.perf_counter() - start
    print(f"  {label:16}resident {peak:.2f} GiB  {seconds:4.0f} s  {text}", flush=True)


def run(device: torch.device, _: int) -> None:
    print(f"\na Llama in Trainer, with a budget of {BUDGET} and a folder")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for job in (
            ("make", _make, folder),
            ("train and save", _train, folder, device, False),
            ("resume", _train, folder, device, True),
        ):
            process = multiprocessing.get_context("spawn").Process(target=_report, args=job)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{job[0]} has failed")
