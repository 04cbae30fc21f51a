"""Models that others wrote, each with a batch and the blocks that one would checkpoint."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tightfit.lab.workload import Workload, with_random_labels

Builder = Callable[[torch.device], Workload]


def on_images(
    model: nn.Module, blocks: list[nn.Module], batch: int, device: torch.device
) -> Workload:
    return with_random_labels(model, torch.randn(batch, 3, 96, 96).to(device), 10, blocks)


def resnet50(device: torch.device) -> Workload:
    from torchvision import models

    net = models.resnet50(num_classes=10)
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = [stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4]
    return on_images(nn.Sequential(*blocks, net.avgpool, nn.Flatten(), net.fc), blocks, 16, device)


def vit(device: torch.device) -> Workload:
    from torchvision import models

    sizes = {"num_layers": 12, "num_heads": 3, "hidden_dim": 192, "mlp_dim": 768}
    model = models.VisionTransformer(image_size=96, patch_size=8, num_classes=10, **sizes)
    model.heads.head.reset_parameters()  # it starts at zero, which would zero every gradient
    return on_images(model, list(model.encoder.layers), 12, device)


def on_tokens(
    family: str, settings: dict[str, object], batch: tuple[int, int], device: torch.device
) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(family, use_cache=False, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    body, tokens = model.base_model, torch.randint(config.vocab_size, batch).to(device)

    def fused_loss() -> Tensor:
        hidden = body(tokens).last_hidden_state[:, :-1].flatten(0, 1)
        targets, options = tokens[:, 1:].flatten(), nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden, model.lm_head.weight, targets, options=options)

    blocks = next(part for part in body.children() if isinstance(part, nn.ModuleList))
    return Workload(model, lambda: model(tokens, labels=tokens).loss, list(blocks), fused_loss)


_NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


def gpt2(device: torch.device) -> Workload:
    sizes = {"n_layer": 12, "n_head": 4, "n_embd": 256, "n_positions": 256, "vocab_size": 256}
    return on_tokens("gpt2", sizes | _NO_DROPOUT, (4, 256), device)


def llama(device: torch.device) -> Workload:
    """32,000 tokens in its vocabulary, and a single row, which accumulation cannot split."""
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 32000}
    return on_tokens("llama", sizes, (1, 1536), device)


def tied_gpt2(device: torch.device) -> Workload:
    """GPT-2's own vocabulary. Its head shares the embedding's weight."""
    sizes = {"n_layer": 6, "n_head": 6, "n_embd": 384, "n_positions": 512}
    return on_tokens("gpt2", sizes | _NO_DROPOUT, (3, 512), device)


def tiny_llama(device: torch.device) -> Workload:
    """Its kernels cost next to nothing, so only the host's time shows, as on a fast card."""
    sizes = {"num_hidden_layers": 24, "num_attention_heads": 2}
    sizes |= {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 256}
    return on_tokens("llama", sizes, (1, 32), device)


def each_workload(
    device: torch.device, builders: Iterable[Builder] = (resnet50, vit, gpt2)
) -> Iterator[tuple[str, Workload]]:
    """Yields a name and a workload, for those whose package is installed."""
    for build in builders:
        try:
            yield build.__name__, build(device)
        except ModuleNotFoundError as error:
            print(f"  {build.__name__}: not run, since {error.name} is not installed")
