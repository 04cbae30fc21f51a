"""Loops whose memory is mostly weights, gradients and state, and that touch those in every way.

Each takes a function that it calls on its new model, which is on the CPU. That returns the model on
its device. A loop returns what must be bit-equal, apart from the weights.
"""

import copy
import functools
import gc
import io
import mmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit
from tightfit.core.torch_private.profiler import Range
from tightfit.storage.meter import traced

WIDTH, WORDS, DEPTH = 96, 160, 12


class Case(NamedTuple):
    run: object
    share: float  # of the plain run's peak


CASES = {}


def case(share=0.2):
    def register(run):
        CASES[run.__name__] = Case(run, share)
        return run

    return register


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Heavy(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(depth)])

    def forward(self, tokens):
        return F.linear(self.blocks(self.embedding(tokens)), self.embedding.weight)


def loss_of(model, step):
    tokens = (torch.arange(24) * (step + 3) % WORDS).to(next(model.parameters()).device)
    return F.cross_entropy(model(tokens).float(), tokens.flip(0))


def train(model, optimizer=None, steps=range(3), before_update=None):
    optimizer, seen = optimizer or torch.optim.AdamW(model.parameters()), []
    for step in steps:
        loss_of(model, step).backward()
        if before_update is not None:
            seen.append(before_update())
        optimizer.step()
        optimizer.zero_grad()
    return seen


def sums_of(tensors):
    """They are small, and change with any bit."""
    bits = (t.detach().flatten().view(torch.uint8) for t in tensors)
    return [int(torch.count_nonzero(each)) + int(each[::7].sum()) for each in bits]


@case()
def clipped_by_norm(prepare):
    model = prepare(Heavy())
    return train(model, before_update=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


@case()
def clipped_by_value_and_logged(prepare):
    model = prepare(Heavy())

    def clip():
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        return [weight.grad.norm().item() for weight in model.parameters()]

    return train(model, before_update=clip)


@case()
def accumulated_into_kept_gradients(prepare):
    model = prepare(Heavy())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)
    for step in range(6):
        loss_of(model, step).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
            seen = sums_of(weight.grad for weight in model.parameters())
            optimizer.zero_grad(set_to_none=False)
    return seen


def scaled(prepare, **options):
    model = prepare(Heavy())
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**19)
    for step in range(6):
        with torch.autocast(device, torch.float16):
            loss = loss_of(model, step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen = sums_of(weight.grad for weight in model.parameters())
        optimizer.zero_grad()
    assert 2.0**13 < scaler.get_scale() < 2.0**19  # some steps were skipped, and some were not
    return seen


@case()
def with_a_scaler(prepare):
    return scaled(prepare)


@case()
def with_a_scaler_and_a_fused_kernel(prepare):
    return scaled(prepare, fused=True)


@case(0.4)
def with_a_moving_average(prepare):
    model = prepare(Heavy())
    averages = [weight.detach().clone() for weight in model.blocks[:4].parameters()]
    live = model.blocks[:4].state_dict()

    def follow():
        torch._foreach_lerp_(averages, list(live.values()), 0.5)
        for weight, average in zip(model.blocks[:4].parameters(), averages, strict=True):
            backup, weight.data = weight.data, average
            weight.data = backup

    train(model, before_update=follow)
    return sums_of(averages)


def negate(weight):
    weight.grad.neg_()


@case()
def written_in_every_way(prepare):
    model = prepare(Heavy())
    first, second = model.blocks[0].up.weight, model.blocks[1].up.weight
    row = first.detach()[5]
    model.blocks[2].up.weight.register_hook(lambda gradient: 2 * gradient)
    model.blocks[3].up.weight.register_post_accumulate_grad_hook(negate)

    def write():
        first.data.mul_(0.9).clamp_(-0.05, 0.05)
        row.add_(1)
        second.data = second.data * 0.5
        second.grad[:3] = 0
        first.grad = first.grad.flip(0)
        with torch.no_grad():
            model.embedding.weight[3].zero_()
            model.blocks[4].down.weight.copy_(model.blocks[5].down.weight)
            model.state_dict()["blocks.6.up.weight"].div_(3)
            torch.mul(second, 2, out=model.blocks[7].up.weight.data)
        return row.tolist()

    return train(model, before_update=write)


@case()
def evaluated_between_steps(prepare):
    model = prepare(Heavy())

    def evaluate():
        with torch.no_grad():
            first = loss_of(model, 7).item()
        with torch.inference_mode():
            return first, loss_of(model, 8).item(), model.embedding.weight.reshape(-1).sum().item()

    return train(model, before_update=evaluate)


@case()
def cast_and_resized(prepare):
    model = prepare(Heavy())
    train(model, steps=[0])
    table = model.embedding.weight
    table.data = torch.cat([table.data, table.data[:24]])
    model.blocks[0].up.weight = nn.Parameter(model.blocks[1].up.weight.detach() + 1)
    train(model.bfloat16())


@case(0.45)
def mostly_frozen(prepare):
    model = prepare(Heavy().requires_grad_(False))
    optimizer = torch.optim.AdamW(model.parameters())
    model.blocks[0].requires_grad_()
    train(model, optimizer)
    model.blocks[5].requires_grad_()
    train(model, optimizer)


@case(0.3)
def convolutions_with_channels_last(prepare):
    layers = [nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48)) for _ in range(16)]
    model = prepare(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        images = torch.randn(2, 48, 4, 4).to(next(model.parameters()).device)
        model(images).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@case()
def with_a_closure(prepare):
    model = prepare(Heavy())
    optimizer = torch.optim.AdamW(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return loss.item()

    return [optimizer.step(closure) for _ in range(3)]


class Subclass(torch.optim.AdamW):
    """Nothing is known of it, so it cannot be run in pieces."""


class OwnMomentum(torch.optim.Optimizer):
    """It makes its state from a shape, and not from a weight."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros(weight.shape, device=weight.device)
            weight.sub_(state["momentum"].lerp_(weight.grad, 0.1), alpha=0.01)


def _muon(weights):
    return torch.optim.Muon([weight for weight in weights if weight.dim() == 2])


OPTIMIZERS = {
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "own_momentum": OwnMomentum,
    "muon": _muon,
    "a_foreach_subclass": functools.partial(Subclass, foreach=True),
    "8_bit_state": functools.partial(tightfit.AdamW, state_format="8bit"),
    "packed_state": functools.partial(tightfit.SGD, momentum=0.9, state_format="bf16"),
}


def _resumed(kind, prepare):
    model = prepare(Heavy())
    train(model, first := kind(model.parameters()), range(2))
    torch.save([model.state_dict(), first.state_dict()], file := io.BytesIO())
    train(model, first, [7])
    del first
    weights, state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    model.load_state_dict(weights)
    (second := kind(model.parameters())).load_state_dict(state)
    del weights, state
    train(model, second, range(2, 4))


for _name, _kind in {"adamw": torch.optim.AdamW, **OPTIMIZERS}.items():
    CASES[f"resumed_with_{_name}"] = Case(functools.partial(_resumed, _kind), 0.3)


def peak_after(run):
    """On a CPU, by the profiler. It counts from the last time that `run` calls its argument."""

    def start_counting():
        with torch.profiler.record_function("start counting"):
            pass

    def is_a_mapped_file(block):
        is_aligned = block.address % mmap.PAGESIZE == 0
        return is_aligned and block.size >= 2**20 and block.size % 64 != 0

    gc.collect()
    blocks, live, peak = {}, 0, 0
    for event in traced(lambda: run(start_counting)):
        if isinstance(event, Range):
            peak = live if event.name == "start counting" else peak
        elif is_a_mapped_file(event):
            continue
        elif event.size > 0:
            blocks[event.address] = event.size
            peak = max(peak, live := live + event.size)
        else:
            live -= blocks.pop(event.address, 0)
    return peak


def assert_holds(name, device, offload, peak_after):
    """`peak_after(run)` gives the peak on another meter, from when `run` calls its argument."""
    run, share = CASES[name]

    def measured(fit):
        models, seen = [], []

        def whole(start_counting):
            def prepare(model):
                fit(model)
                models.append(model.to(device))
                start_counting()
                return model

            torch.manual_seed(0)
            seen.append(run(prepare))

        peak = peak_after(whole)
        return peak, [seen, copy.deepcopy(models[0].state_dict())]

    plain, expected = measured(lambda _: None)
    budget = int(share * plain)
    peak, found = measured(lambda model: tightfit.fit(model, budget, offload=offload))
    assert_same_bits(found, expected)
    assert peak <= budget
