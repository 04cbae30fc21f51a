"""Programs written against the first release, which every later one must still run.

`make_fixtures.py` ran them with the release, and the tests run them with today's code. So they use
the public API alone, and must not be changed to follow it. They compute in float64, so that another
CPU's rounding does not move a value to the next point of a format's grid.
"""

import contextlib
import functools
import operator

import torch
from torch import nn
from twin import Log

import tightfit
from tightfit import Accumulator, CheckpointOptions, Coupling, Quantizer, Recipe
from tightfit.pipeline import Pipeline, Pop, Stash

WIDTH = 8
CALLS = Log()
"""The names of the callbacks that have run."""


def noise(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1


def branch():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())


def network():
    return nn.Sequential(branch(), branch(), branch(), branch())


def loss_of(model, seed=0):
    x = noise(16, WIDTH, seed=seed).requires_grad_()
    if isinstance(model, tightfit.ReversibleSequential):
        output = operator.mul(*model(x, x.flip(0)))
    else:
        output = model(x)
    return (output * noise(16, WIDTH, seed=seed + 100)).sum()


def step(model, seed=0):
    """The loss, the gradients and the buffers after one step."""
    torch.manual_seed(seed)
    model.zero_grad()
    loss = loss_of(model, seed)
    loss.backward()
    gradients = [weight.grad.flatten() for weight in model.parameters()]
    buffers = [tensor.flatten() for name, tensor in model.state_dict().items() if "running" in name]
    return torch.cat([loss.detach()[None], *gradients, *buffers])


def after_backward(module):
    CALLS.append("after_backward")


def context_fn():
    CALLS.append("context_fn")
    return contextlib.nullcontext(), contextlib.nullcontext()


OPTIONS = {
    "default": {},
    "reentrant": {"reentrant": True},
    "offload": {"offload": "host"},
    "keep": {"keep": ["addmm"]},
    "after_backward": {"after_backward": after_backward},
    "check": {"check": "all"},
    "preserve_rng_state": {"preserve_rng_state": False},
    "early_stop": {"early_stop": False},
    "context_fn": {"context_fn": context_fn},
}


def marked(**options):
    return tightfit.checkpoint_modules(network(), ["0", "1", "2"], CheckpointOptions(**options))


def in_segments():
    model = network()
    model.grad_checkpointing, model.grad_checkpointing_step = True, 2
    return tightfit.checkpoint_modules(model)


def recipe_with_history():
    return Recipe(
        weights=Quantizer("e4m3_scaled", history=2),
        activations=Quantizer("e4m3_scaled", "truncate", history=3),
        activation_gradients=Quantizer("e5m2_scaled", "stochastic", history=2),
        products_only=True,
        accumulator=Accumulator("fp16", chunk=4),
    )


def reversible(exact):
    blocks = [Coupling(branch(), branch(), exact) for _ in range(2)]
    return tightfit.ReversibleSequential(*blocks, checkpoint_options=CheckpointOptions(check="all"))


def pipeline():
    layers = nn.Sequential(branch(), Stash("skip"), branch(), Pop("skip", operator.add))
    return Pipeline(layers, [2, 2], ["cpu", "cpu"], 2, "always", deferred_batch_norm=True)


MODELS = {
    **{f"marked_{name}": functools.partial(marked, **each) for name, each in OPTIONS.items()},
    "segments": in_segments,
    "emulated": lambda: tightfit.emulate(network(), "bf8", {"first": None, "2": "mxfp4"}),
    "emulated_with_history": lambda: tightfit.emulate(network(), recipe_with_history()),
    "emulated_and_marked": lambda: tightfit.emulate(in_segments(), "fp8"),
    "reversible_exact": lambda: reversible(exact=True),
    "reversible_float": lambda: reversible(exact=False),
    "pipeline": pipeline,
}


def with_fixed_weights(model):
    model.double()
    with torch.no_grad():
        for seed, weight in enumerate(model.parameters()):
            weight.copy_(noise(*weight.shape, seed=seed))
    return model


def used_model(name):
    """After one step, which fills running statistics and the history of delayed scaling."""
    model = with_fixed_weights(MODELS[name]())
    step(model, seed=1)
    model.zero_grad()
    return model


def lab_models():
    from tightfit.lab.models import convnet, gpt, resnet, revnet, vit, zoo

    images, shape = noise(2, 1, 8, 8).float(), (1, 8, 8)
    return {
        "convnet": (lambda: convnet.ConvNet(shape, 3), images),
        "resnet": (lambda: resnet.ResNet(shape, 3, depth=8), images),
        "revnet": (lambda: revnet.RevNet(shape, 3, units=2, channels=[4, 4, 8, 8]), images),
        "vit": (lambda: vit.ViT(shape, 3, depth=1, width=8, heads=2, patch=4), images),
        "rev_gpt": (lambda: gpt.GPT(4, 4, 1, 8, 2, reversible=True), torch.arange(4)[None]),
        "torchvision": (lambda: zoo.from_torchvision("squeezenet1_1", 3, size=32), images),
    }


OPTIMIZERS = {
    "sgd": (tightfit.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "sgd_int8_state": (tightfit.SGD, {"momentum": 0.9, "state_format": "int8"}),
    "sgd_kahan": (tightfit.SGD, {"momentum": 0.9, "weight_format": "bf16", "update": "kahan"}),
    "adamw": (tightfit.AdamW, {}),
    "adamw_bf16_state": (tightfit.AdamW, {"state_format": "bf16", "update": "stochastic"}),
    "adamw_mx_state": (
        tightfit.AdamW,
        {"weight_format": "fp16", "state_format": "mxfp8_e5m2", "update": "stochastic"},
    ),
}


def new_optimizer(name):
    kind, options = OPTIMIZERS[name]
    matrix, vector = nn.Parameter(noise(5, 9)), nn.Parameter(noise(7))
    return kind([{"params": [matrix]}, {"params": [vector], "lr": 0.2}], lr=0.1, **options)


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def update(optimizer, seeds):
    """The weights after one update for each seed."""
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in weights_of(optimizer):
            weight.grad = noise(*weight.shape, seed=seed)
        optimizer.step()
    return [weight.detach().clone() for weight in weights_of(optimizer)]


PACKED_FORMATS = ("bf16", "e4m3", "e2m1", "q3.4", "int8", "e4m3_scaled", "mxfp4", "nvfp4")


def tensor_to_pack():
    tensor = noise(40, 3).float().T
    tensor[1, 2] = torch.nan
    return tensor


def used_random_streams():
    streams = tightfit.RandomStreams()
    streams.add("used", 1)
    streams.add("unused", 2)
    with streams.fork("used"):
        torch.rand(3)
    return streams


def planned_step():
    """A model and its forward. Its products are costly, so that a lossy plan prefers to pack."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU())]
    model, x = with_fixed_weights(nn.Sequential(*layers)).float(), noise(1024, 256).float() / 100
    return model, lambda: model(x).square().mean()
