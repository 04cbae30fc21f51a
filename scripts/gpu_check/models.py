"""The lab's models, at a size that suits the device. They need nothing but torch."""

import torch

from gpu_check.memory import free_bytes, power_of_two_within
from tightfit.lab.models.gpt import GPT
from tightfit.lab.models.resnet import ResNet
from tightfit.lab.models.revnet import RevNet
from tightfit.lab.workload import Workload, with_random_labels

# Enough to keep a large card busy. Planning copies this much to the host, and time is short.
_MOST_ACTIVATIONS = 2.5 * 2**30
_SHARE_OF_FREE_MEMORY = 1 / 4


def _batch_size(device: torch.device, mib_per_sample: int) -> int:
    room = min(_SHARE_OF_FREE_MEMORY * free_bytes(device), _MOST_ACTIVATIONS)
    return max(2, power_of_two_within(room / (mib_per_sample * 2**20)))


def _on_images(
    model: ResNet | RevNet, batch: int, side: int, device: torch.device
) -> tuple[str, Workload]:
    images = torch.randn(batch, 3, side, side, device=device)
    return f"{batch} images of {side}²", with_random_labels(model, images, 10, [*model.blocks])


def resnet(device: torch.device) -> tuple[str, Workload]:
    is_tiny = device.type == "cpu"
    depth, side, batch = (8, 16, 4) if is_tiny else (56, 128, _batch_size(device, 70))
    data, work = _on_images(ResNet((3, side, side), 10, depth), batch, side, device)
    return f"ResNet-{depth}, {data}", work


def revnet(device: torch.device) -> tuple[str, Workload]:
    is_tiny = device.type == "cpu"
    units, side, batch = (2, 8, 4) if is_tiny else (9, 64, _batch_size(device, 36))
    model = RevNet((3, side, side), 10, units, (8, 8) if is_tiny else (32, 32, 64, 128))
    data, work = _on_images(model, batch, side, device)
    return f"RevNet of {len(work.blocks)} units, {data}", work


def gpt(device: torch.device, reversible: bool = False) -> tuple[str, Workload]:
    is_tiny = device.type == "cpu"
    depth, width, context = (2, 16, 16) if is_tiny else (8, 512, 512)
    batch, vocabulary = 4 if is_tiny else _batch_size(device, 140), 256
    model = GPT(vocabulary, context, depth, width, 2 if is_tiny else 8, reversible=reversible)
    tokens = torch.randint(vocabulary, (batch, context), device=device)
    name = f"GPT of {depth} layers, width {width}, {batch} texts of {context}"
    return name, with_random_labels(model, tokens, vocabulary, [*model.blocks])


def reversible_gpt(device: torch.device) -> tuple[str, Workload]:
    return gpt(device, reversible=True)
