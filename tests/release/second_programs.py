"""Programs written against the second release, under the rules of `programs.py`."""

import dataclasses
import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from release.programs import noise, with_fixed_weights
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import tightfit
from tightfit import Recipe


def two_layers():
    """Each product has more than one block of 32 elements along some axis."""
    return nn.Sequential(nn.Linear(40, 6), nn.Tanh(), nn.Linear(6, 40))


def attention_layer():
    attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (5, 8)), attention, nn.Flatten())


def emulated(name, build=two_layers, **changes):
    return lambda: tightfit.emulate(build(), dataclasses.replace(Recipe.named(name), **changes))


MODELS = {
    **{name: emulated(name) for name in ("hfp8", "fp8", "fp8_blocks", "mxfp8", "mxfp4", "nvfp4")},
    "products_only": emulated("e4m3", products_only=True),
    "attention": emulated("mxfp8", attention_layer, attention=True, residuals=True),
}


def step(model, seed=0):
    """The loss and the gradients of one step."""
    torch.manual_seed(seed)
    model.zero_grad()
    loss = (model(noise(48, 40, seed=seed)) * noise(48, 40, seed=seed + 100)).sum()
    loss.backward()
    return torch.cat([loss.detach()[None], *(w.grad.flatten() for w in model.parameters())])


def used_model(name):
    model = with_fixed_weights(MODELS[name]())
    step(model, seed=1)
    model.zero_grad()
    return model


OPTIMIZERS = {"adamw_8bit": (tightfit.AdamW, {}), "sgd_8bit": (tightfit.SGD, {"momentum": 0.9})}


def new_optimizer(name):
    """The matrix fills two blocks of the state, and part of a third."""
    kind, options = OPTIMIZERS[name]
    matrix, vector = nn.Parameter(noise(5, 30)), nn.Parameter(noise(7))
    groups = [{"params": [matrix]}, {"params": [vector], "lr": 0.2}]
    return kind(groups, lr=0.1, state_format="8bit", **options)


def language_model_step():
    """A model whose logits are most of its step peak, and its forward."""
    layers = nn.Embedding(2048, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2048)
    model = with_fixed_weights(nn.Sequential(*layers)).float()
    tokens = torch.arange(513) * 37 % 2048
    return model, lambda: F.cross_entropy(model(tokens[:-1]), tokens[1:])


def wide_run():
    """A model and an optimiser whose state is half of their total memory.

    All the hidden units are alike, so that the stored state compresses well.
    """
    model = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 8)).double()
    for weight in model.parameters():
        nn.init.constant_(weight, 0.01)
    return model, torch.optim.AdamW(model.parameters(), lr=0.001)


def train(model, optimizer, seeds):
    """The loss of one update for each seed."""
    losses = []
    for seed in seeds:
        loss = F.mse_loss(model(noise(2, 8, seed=seed)), noise(2, 8, seed=seed + 100))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


# The lab's runs, and the user's own parts that they name.

QUICK = "device=cpu wandb.mode=disabled train.max_steps=6 train.batch_size=8"
_HERE = "release.second_programs"
_OWN = f"model=custom model._target_={_HERE}.Net data=custom data.workers=0"
_GPT = "model=gpt model.depth=2 model.width=8 model.heads=2 train.snapshot_best=false"
_TEXT = "data.path=text.txt data.context=8"
RUNS = {
    "own_parts": f"{_OWN} data._target_={_HERE}.points loss=custom loss._target_={_HERE}.Loss "
    f"optim=custom optim._target_={_HERE}.Momentum optim.lr=0.1 schedule=custom "
    "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR train.validate_every=2 "
    f"+callbacks.mean._target_={_HERE}.MeanWeights",
    "fit": f"{_GPT} {_TEXT} ckpt=fit ckpt.offload=spill optim.lr=0.03",
    "products_only": f"{_OWN} data._target_={_HERE}.points precision=bf8 optim=adamw optim.lr=0.1 "
    "precision.products_only=true precision.state_format=8bit train.snapshot_best=false",
    # The release ran these two with a warning at most.
    "doubtful": f"{_OWN} model._target_={_HERE}.NetWithPenalty data._target_={_HERE}.stream "
    f"data.epoch_size=16 loss=custom loss._target_={_HERE}.weighted_loss train.accumulate=4 "
    f"+callbacks.rate._target_={_HERE}.SetsRate train.snapshot_best=false",
    "unshifted": f"{_GPT} data=custom data._target_={_HERE}.copies data.workers=0 optim.lr=0.03",
}
_SHARDED = f"{_OWN} data._target_={_HERE}.points parallel=fsdp train.snapshot_best=false"
_UNEVEN = f"{_SHARDED} model._target_={_HERE}.Uneven"
SHARDED_RUNS = {  # on two ranks
    "sharded_adamw": f"{_UNEVEN} optim=adamw optim.lr=0.1 optim.decay_vectors=false",
    "sharded_packed": f"{_UNEVEN} optim=custom optim._target_=tightfit.AdamW optim.lr=0.1 "
    "+optim.state_format=bf16",
    "sharded_factored": f"{_SHARDED} optim=custom optim._target_={_HERE}.Factored optim.lr=0.1",
}
STOPPED_AFTER = 3


def samples(count, seed):
    inputs = noise(count, 4, seed=seed).float()
    return inputs, inputs[:, :3].argmax(1)


def points():
    return TensorDataset(*samples(40, seed=1)), TensorDataset(*samples(16, seed=2))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples(40, seed=1), strict=True)


def stream():
    return Stream(), points()[1]


def copies():
    tokens = (torch.arange(160) ** 2 % 7).view(40, 4)
    return TensorDataset(tokens, tokens), TensorDataset(tokens[:8], tokens[:8])


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, classes)
        self.calls, self.mean, self.counts = 0, torch.zeros(8), np.zeros(2)
        self.generator = torch.Generator().manual_seed(1)
        with_fixed_weights(self).float()

    def forward(self, x):
        x = self.first(x).tanh()
        if self.training:
            self.calls, self.mean = self.calls + 1, (self.mean + x.detach().mean(0)) / 2
            self.counts += 1
            x = x + torch.rand(8, generator=self.generator) * float(self.counts[0]) / 10
        return self.head(x - self.mean) * (1 + self.calls / 10)


class NetWithPenalty(Net):
    def forward(self, x):
        return {"logits": super().forward(x), "aux_loss": self.head.weight.square().sum()}


def weighted_loss():
    return nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 25.0]))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.ones(())), 0

    def forward(self, logits, targets):
        self.calls += self.training
        return F.cross_entropy(logits * self.scale, targets) * (1 + self.calls / 10)


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.updates = 0

    @torch.no_grad()
    def step(self):
        self.updates += 1
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.sub_(mean.lerp_(weight.grad, 1 / self.updates), alpha=group["lr"])


class MeanWeights:
    def __init__(self, model):
        self.means = {weight: weight.detach().clone() for weight in model.parameters()}
        self.losses, self.steps, self.random = [], set(), random.Random(0)

    @torch.no_grad()
    def after_step(self, step):
        for weight, mean in self.means.items():
            mean.lerp_(weight, self.random.random())
        self.losses.append(float(step.loss))
        self.steps.add(step.number)
        norm = sum(mean.norm() for mean in self.means.values())
        return {"mine/norm": norm, "mine/losses": sum(self.losses), "mine/steps": sum(self.steps)}


class SetsRate:
    def __init__(self):
        self.unused = itertools.count()

    def before_step(self, step):
        step.optimizer.param_groups[0]["lr"] = 0.0


class Uneven(nn.Sequential):
    """Two ranks get 3 and 2 of the first layer's rows, and 1 and none of the second's."""

    def __init__(self, classes):
        super().__init__(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1), nn.Linear(1, classes))


class Factored(torch.optim.Optimizer):
    """Under FSDP, the ranks share out a matrix's `rows`, and each has all its `columns`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["updates"] = self.state.get("updates", 0) + 1
        for group in self.param_groups:
            for weight in group["params"]:
                state, squares = self.state[weight], weight.grad.square()
                by_row = squares.sum(1, keepdim=True) if weight.dim() > 1 else squares
                if not state:
                    state["rows"] = torch.zeros_like(by_row)
                    state["columns"] = weight.new_zeros(1, *weight.shape[1:])
                state["rows"].add_(by_row)
                state["columns"].add_(squares.sum(0, keepdim=True))
                scale = (state["rows"] + state["columns"] + 1e-8).sqrt()
                weight.sub_(weight.grad / scale, alpha=group["lr"] / self.state["updates"])
