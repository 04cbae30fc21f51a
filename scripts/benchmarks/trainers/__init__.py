"""`fit` beside each stack's own memory switch, which is its gradient checkpointing.

Each row is a short run. Only the first has the switch on. A peak counts the model, and all that is
allocated once the trainer has been made. Times leave out the first step.
"""

import dataclasses
import statistics
import tempfile

import torch

from benchmarks.trainers.lockstep import Trainee
from benchmarks.trainers.stacks import Job

_GPT2 = "distilbert/distilgpt2"
_T5 = "google-t5/t5-small"
_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BERT = "distilbert/distilbert-base-uncased"
_MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
JOBS = {
    "trainer": Job(_GPT2, rows=2, length=192),
    "seq2seq": Job(_T5, rows=4, length=128),
    "lora": Job(_LLAMA, rows=2, length=128),
    "qlora": Job(_LLAMA, rows=2, length=128),
    "sft": Job(_LLAMA, rows=2, length=128),
    "dpo": Job(_GPT2, rows=1, length=128),
    "grpo": Job(_GPT2, rows=4, length=64),
    "sentences": Job(_MINI_LM, rows=16, length=128),
    "diffusers": Job(_MINI_LM, rows=4, length=64, width=64),
    "lightning": Job(_BERT, rows=4, length=192),
    "accelerate": Job(_MINI_LM, rows=8, length=192),
}
_MOST_TIMED_STEPS = 5  # when all stacks run, since each step takes seconds
_OWN, _PLAIN = "its own checkpointing", "plain"


def _compare(name: str, job: Job) -> None:
    # Its second step is the first with the optimiser's state, and gives `fit` its budget.
    own = Trainee(name, dataclasses.replace(job, checkpointing=True, steps=job.steps + 1))
    own.wait_until_ready()
    own.step()
    own_peak = own.step().peak

    job = dataclasses.replace(job, checkpointing=False)
    place = job.folder if job.device == "cpu" else "host"
    others = {
        "fit, at that peak": Trainee(name, job, budget=own_peak),
        "fit, least": Trainee(name, job, budget="min"),
        "fit, least, offload": Trainee(name, job, budget="min", offload=place),
        _PLAIN: Trainee(name, job),
    }
    for trainee in others.values():
        trainee.wait_until_ready()
    for trainee in others.values():
        trainee.step()
    trainees = {_OWN: own, **others}
    rounds = [
        {label: trainee.step() for label, trainee in trainees.items()} for _ in range(job.steps - 1)
    ]
    weights = {label: trainee.finish() for label, trainee in trainees.items()}

    seconds = statistics.median(each[_OWN].seconds for each in rounds)
    print(f"\n{name}: {job.pretrained}, {job.rows} rows of {job.length}, {seconds:.1f} s a step")
    for label, last in rounds[-1].items():
        ratio = statistics.median(each[label].seconds / each[_OWN].seconds for each in rounds)
        line = f"  {label:22}{last.peak / 2**20:6.0f} MiB {last.peak / own_peak:7.1%}  {ratio:.2f}x"
        if label not in (_OWN, _PLAIN):
            line += "  bit-equal" if weights[label] == weights[_PLAIN] else "  other bits"
        print(line, flush=True)


def run_one(name: str, device: torch.device, pairs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = dataclasses.replace(JOBS[name], steps=1 + pairs, folder=folder, device=device.type)
        _compare(name, job)


def run(device: torch.device, pairs: int) -> None:
    for name in JOBS:
        run_one(name, device, min(pairs, _MOST_TIMED_STEPS))
