"""Training steps of small networks, and what they cost on the simulated device."""

import functools
import gc
from unittest import mock

import simulated_device
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from plans import step_of

import tightfit
from tightfit.lab.models.gpt import GPT
from tightfit.lab.models.resnet import ResNet

torchs_checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def classifying(model, device, rows=8):
    """The model on the device, and its forward. The gradients are allocated."""
    images, labels = torch.randn(rows, 3, 32, 32).to(device), torch.randint(10, (rows,)).to(device)
    model.to(device)

    def forward():
        return F.cross_entropy(model(images), labels)

    step_of(forward)()
    return model, forward


def resnet20(device, checkpoint=None, rows=8):
    model = ResNet((3, 32, 32), classes=10, depth=20)
    for block in model.blocks if checkpoint else ():
        block.forward = functools.partial(checkpoint, block.forward)
    return classifying(model, device, rows)


def gpt_iteration(checkpoint=None, budget=None):
    """On the simulated device: a later iteration's counts, its parked bytes, and the run's peak."""
    torch.manual_seed(0)
    with simulated_device.watching() as use:
        model, tokens = GPT(1024, 64, 12, 64, 1).to("sim"), torch.randint(1024, (16, 64)).to("sim")
        for block in model.blocks if checkpoint else ():
            block.forward = functools.partial(checkpoint, block.forward)
        fit = budget and tightfit.fit(model, budget)
        optimizer = torch.optim.AdamW(model.parameters())

        def iteration():
            F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

        iteration()
        iteration()
        counts = counts_of(iteration)
    tightfit.undo(model)
    return counts, fit.written_bytes if fit else 0, use.peak


def counts_of(step):
    """Of a second run, since the first also sends constants to the device."""
    step()
    with simulated_device.counting() as counts:
        step()
    return counts


def allocators_peak(step, device):
    """By the device's own count, which owes nothing to `tightfit.measure`."""
    allocator = torch.get_device_module(device)
    gc.collect()  # or an earlier test's garbage may be freed within the step
    allocator.reset_peak_memory_stats()
    before = allocator.memory_allocated()
    step()
    return allocator.max_memory_allocated() - before


def peak_of_a_run(function):
    """The same for a run under `fit`, which resets the device's record as it goes."""
    if hasattr(torch, "sim"):
        with simulated_device.watching() as use:
            function()
        return use.peak
    records, reset = [], torch.cuda.reset_peak_memory_stats

    def note_and_reset(device=None):
        records.append(torch.cuda.max_memory_allocated())
        reset(device)

    gc.collect()
    reset()
    before = torch.cuda.memory_allocated()
    with mock.patch.object(torch.cuda, "reset_peak_memory_stats", note_and_reset):
        function()
    return max([*records, torch.cuda.max_memory_allocated()]) - before


def scratch_of(function, device):
    function()
    return tightfit.measure(function, device).peak_bytes
