"""Models that others wrote, each with a batch and the blocks that one would checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], Tensor]
    blocks: list[nn.Module]

    def gradients(self, step: Callable[[], None]) -> Tensor:
        """Also leaves them allocated, as the step peak assumes."""
        self.model.zero_grad()
        torch.manual_seed(1)
        step()
        return torch.cat([weight.grad.flatten() for weight in self.model.parameters()])


def _on_images(
    model: nn.Module, blocks: list[nn.Module], batch: int, device: torch.device
) -> Workload:
    images, labels = (
        torch.randn(batch, 3, 96, 96).to(device),
        torch.randint(10, (batch,)).to(device),
    )
    return Workload(model.to(device), lambda: F.cross_entropy(model(images), labels), blocks)


def resnet50(device: torch.device) -> Workload:
    net = models.resnet50(num_classes=10)
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = [stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4]
    return _on_images(nn.Sequential(*blocks, net.avgpool, nn.Flatten(), net.fc), blocks, 16, device)


def vit(device: torch.device) -> Workload:
    sizes = {"num_layers": 12, "num_heads": 3, "hidden_dim": 192, "mlp_dim": 768}
    model = models.VisionTransformer(image_size=96, patch_size=8, num_classes=10, **sizes)
    model.heads.head.reset_parameters()  # it starts at zero, which would zero every gradient
    return _on_images(model, list(model.encoder.layers), 12, device)


def gpt2(device: torch.device) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    sizes = {"n_layer": 12, "n_head": 4, "n_embd": 256, "n_positions": 256, "vocab_size": 256}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes, **no_dropout)).to(device).train()
    tokens = torch.randint(256, (4, 256)).to(device)
    return Workload(model, lambda: model(tokens, labels=tokens).loss, list(model.transformer.h))


def each_workload(device: torch.device):
    """Yields a name and a workload, for those whose package is installed."""
    for build in (resnet50, vit, gpt2):
        try:
            yield build.__name__, build(device)
        except ModuleNotFoundError as error:
            print(f"  {build.__name__}: not run, since {error.name} is not installed")
