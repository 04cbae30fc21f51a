"""Training loops that do more than call a model once and run its backward.

Each takes a function that it calls on its new model, trains, and returns the model.
"""

import copy
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bits import assert_same_bits
from torch import nn

import tightfit

ROWS, WIDTH, WORDS = 768, 24, 2048


class Case(NamedTuple):
    run: object
    share: float  # of the plain run's peak
    reorder: bool


LOOPS = {}


def loop(share=0.55, reorder=False):
    def register(run):
        LOOPS[run.__name__] = Case(run, share, reorder)
        return run

    return register


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(F.silu(self.up(self.norm(x)))))


class Encoder(nn.Module):
    def __init__(self, depth=6, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, passes=1):
        for _ in range(passes):
            x = self.encode(x)
        return x


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(WORDS, WIDTH), Encoder(2)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


def rows(count=ROWS):
    return torch.randn(count, WIDTH)


def size_of(output):
    return output.pow(2).mean()


def train(model, loss_of, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in range(steps):
        loss_of(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def one_call(fit):
    model = fit(Encoder())
    return train(model, lambda _: size_of(model(rows())))


@loop()
def more_calls_in_each_step(fit):
    model = fit(Encoder())
    return train(model, lambda step: sum(size_of(model(rows())) for _ in range(step + 1)))


@loop(0.75)
def similarities_outside(fit):
    model = fit(Encoder())

    def loss(_):
        first, second = model(rows(512)), model(rows(512))
        return F.cross_entropy(first @ second.T, torch.arange(512))

    return train(model, loss)


@loop()
def a_target_without_gradients_after_the_call(fit):
    model = fit(Encoder())

    def loss(_):
        prediction = model(rows())
        with torch.no_grad():
            target = model(rows(3 * ROWS))
        return size_of(prediction - target[:ROWS])

    return train(model, loss)


@loop(0.3, reorder=True)
def validation_first_and_larger(fit):
    model = fit(Speaker())

    def loss(_):
        tokens = torch.randint(WORDS, (ROWS,))
        with torch.no_grad():
            F.cross_entropy(model.eval()(tokens), tokens).item()
        return F.cross_entropy(model.train()(tokens[:512]), tokens[:512])

    return train(model, loss, optimizer=torch.optim.SGD(model.parameters(), 0.1))


@loop(0.5)
def logits_held_for_an_accuracy(fit):
    model, hits = fit(Speaker()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        tokens = torch.randint(WORDS, (ROWS,))
        logits = model(tokens)
        F.cross_entropy(logits, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        hits.append(logits.argmax(-1))
        del logits
    model.register_buffer("hits", torch.stack(hits))
    return model


@loop()
def trained_in_eval_mode(fit):
    model = fit(Encoder().eval())
    return train(model, lambda _: size_of(model(rows())))


@loop()
def another_method(fit):
    model = fit(Encoder())
    return train(model, lambda _: size_of(model.encode(rows())))


class WithOwnArithmetic(Encoder):
    def training_step(self, x):
        for block in self.blocks:
            x = block(x)
            for _ in range(12):
                x = x.sin()
        return size_of(x)


@loop(0.45)
def a_method_that_saves_between_the_parts(fit):
    model = fit(WithOwnArithmetic())
    return train(model, lambda _: model.training_step(rows()))


class Shifted(Block):
    def forward(self, x, shift):
        return super().forward((x + shift).tanh())


class WithShifts(Encoder):
    def forward(self, shift):
        x = 0
        for block in self.blocks:
            x = block(x, shift)
        return x


@loop()
def one_input_buffer_for_two_calls(fit):
    model, buffer = fit(WithShifts(block=Shifted)), rows()
    return train(model, lambda _: sum(size_of(model(buffer.copy_(rows()))) for _ in range(2)))


@loop(0.8)
def a_copy_of_the_model_made_afterwards(fit):
    model = fit(Encoder(24))
    average = copy.deepcopy(model)
    train(model, lambda _: size_of(model(rows(128))))
    del average
    return model


@loop()
def forward_called_by_name(fit):
    model = fit(Encoder())
    return train(model, lambda _: size_of(model.forward(rows())))


@loop()
def forward_replaced(fit):
    model = fit(Encoder())
    model.forward = lambda x: size_of(model.encode(x).tanh())
    return train(model, lambda _: model(rows()))


@loop()
def blocks_added_later(fit):
    model = fit(Encoder(2))

    def loss(step):
        if step == 1:
            model.blocks.extend(Block() for _ in range(6))
        return size_of(model.encode(rows()))

    return train(model, loss)


@loop(0.4)
def work_that_grows_with_the_same_batch(fit):
    model = fit(Encoder(2))
    return train(model, lambda step: size_of(model(rows(), passes=1 + 3 * step)))


@loop()
def batches_that_grow(fit):
    model = fit(Encoder())
    return train(model, lambda step: size_of(model(rows(128 << step))), steps=4)


@loop(0.7)
def batches_fetched_ahead(fit):
    model = fit(Encoder())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for batch in [rows() for _ in range(12)][:3]:
            ahead = [rows() for _ in range(12)]
            size_of(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    del ahead
    return model


@loop(0.8)
def a_penalty_on_the_slope(fit):
    model = fit(Encoder())

    def loss(_):
        x = rows().requires_grad_()
        (slope,) = torch.autograd.grad(size_of(model(x)), x, create_graph=True)
        return size_of(slope)

    return train(model, loss)


@loop()
def two_backwards_of_one_graph(fit):
    model = fit(Encoder())

    def loss(_):
        output = model(rows())
        output.mean().backward(retain_graph=True)
        return size_of(output)

    return train(model, loss)


@loop()
def a_call_from_a_backward(fit):
    model = fit(Encoder())

    def loss(_):
        x, cached = rows(), torch.zeros((), requires_grad=True)
        cached.register_hook(torch.enable_grad()(lambda _: size_of(model(x)).backward()))
        return cached + 0

    return train(model, loss)


@loop()
def a_closure(fit):
    model = fit(Encoder())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(lambda: size_of(model(rows())).backward())
    return model


@loop(0.75)
def weights_unfrozen_later(fit):
    model = fit(Encoder(12))
    model.blocks[1:].requires_grad_(False)
    optimizer = torch.optim.Adam(model.blocks[0].parameters())

    def loss(step):
        if step == 1:
            optimizer.add_param_group({"params": model.blocks[1:].requires_grad_().parameters()})
        return size_of(model(rows(128)))

    return train(model, loss, 4, optimizer)


@torch.library.custom_op("tightfit_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class OpaqueBlock(Block):
    def forward(self, x):
        return x + self.down(cube(cube(self.up(self.norm(x)).tanh())))


@loop(0.4)
def a_librarys_own_kernels(fit):
    model = fit(Encoder(8, OpaqueBlock))
    return train(model, lambda _: size_of(model(rows())))


_library = torch.library.Library("tightfit_tests", "FRAGMENT")
_library.define("mix(Tensor x, Tensor weight, float noise) -> Tensor")


@torch.library.impl("tightfit_tests::mix", "default", lib=_library)
def _mix(x, weight, noise):
    """Autocast has no rule for it, and so casts its product. It does not declare that it draws."""
    result = (x @ weight).float()
    return result + noise * torch.randn_like(result) if noise else result


torch.library.register_autograd(
    "tightfit_tests::mix",
    lambda ctx, gradient: (gradient @ ctx.saved_tensors[0].T, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    lib=_library,
)


class MixingBlock(Block):
    noise = 0.0

    def __init__(self):
        super().__init__()
        self.register_buffer("frozen", torch.randn(WIDTH, 3 * WIDTH) / WIDTH**0.5)

    def forward(self, x):
        normed = self.norm(x)
        wide = torch.ops.tightfit_tests.mix(normed, self.frozen, self.noise) + self.up(normed)
        return x + self.down(F.silu(wide).tanh())


@loop(0.25)
def a_librarys_operator_that_begins_to_draw(fit):
    model = fit(Encoder(24, MixingBlock))

    def loss_of(step):
        for block in model.blocks:
            block.noise = 0.1 * (step >= 3)
        return size_of(model(rows(1024)))

    return train(model, loss_of, steps=6)


class Surprising(Block):
    """When told to, it changes one element behind autograd's back, and takes another course."""

    surprises = False

    def forward(self, x):
        wide = self.up(self.norm(x))
        if self.surprises:
            wide.data[301, 7] += 1
            wide = wide.tanh()
        return x + self.down(F.silu(wide))


@loop()
def a_course_that_changes_once_the_run_has_settled(fit):
    model = fit(Encoder(block=Surprising))

    def loss_of(step):
        for block in model.blocks:
            block.surprises = step in (0, 4, 6)
        return size_of(model(rows()))

    return train(model, loss_of, steps=7)


@loop(0.8)
def a_tied_table_that_is_most_of_the_model(fit):
    table = nn.Embedding(16 * WORDS, WIDTH)
    model = nn.Sequential(table, Block(), nn.Linear(WIDTH, 16 * WORDS, bias=False, device="meta"))
    model[2].weight = table.weight
    optimizer = torch.optim.SGD(fit(model).parameters(), foreach=False)
    return train(model, lambda _: size_of(model(torch.randint(9, (2,)))), optimizer=optimizer)


@loop()
def side_effects(fit):
    model, counter, seen = fit(Encoder()), itertools.count(1), []
    model.blocks[1].register_forward_hook(lambda *call: call[-1] / next(counter))
    model.blocks[2].register_forward_hook(lambda *call: seen.append(call[-1].mean()))
    return train(model, lambda _: size_of(model(rows())) + seen.pop() + len(seen))


def assert_holds(name, peak_of):
    """`peak_of` runs a function, and gives its peak on a meter that is not the guard's."""
    run, share, reorder = LOOPS[name]
    ends = []

    def measured(prepare):
        torch.manual_seed(0)
        return peak_of(
            lambda: ends.append({k: v.cpu() for k, v in run(prepare).state_dict().items()})
        )

    def fit(model):
        tightfit.fit(model, budget, reorder=reorder)
        return model

    budget = int(share * measured(lambda model: model))
    assert measured(fit) <= budget
    if reorder:
        torch.testing.assert_close(*ends)
    else:
        assert_same_bits(*ends)
