"""Ordinary code on which checkpoints go wrong. `scripts/hazards.py` runs it on torch's too.

Each case takes `run(function, *args, **kwargs)`, builds its own model, runs a step, and returns
what must equal the plain step's. Its docstring is its row in docs/hazards.md.
"""

import collections
import dataclasses
import functools
import itertools
import random
import threading
import types
from collections.abc import Callable

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twin import Log, Unseen, assert_exact, batch, mlp, observe, unwritten_memory_is_nan


@dataclasses.dataclass
class Hazard:
    step: Callable
    error: str | None  # tightfit's message, where it cannot be exact
    reentrant_error: str | None
    up_to_order: bool  # the reentrant form sums a gradient in another order


HAZARDS = {}


def hazard(step=None, *, error=None, reentrant_error=None, up_to_order=False):
    def register(step):
        HAZARDS[step.__name__] = Hazard(step, error, reentrant_error or error, up_to_order)
        return step

    return register if step is None else register(step)


def assert_exact_or_named(hazard, run, reentrant, is_nested=False):
    if is_nested:
        run = functools.partial(run, run)
    if error := hazard.reentrant_error if reentrant else hazard.error:
        with pytest.raises(RuntimeError, match=error):
            observe(hazard.step, run)
    else:
        assert_exact(hazard.step, run, up_to_order=reentrant and hazard.up_to_order)


def autocast(enabled=True):
    return torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled)


def finish(*results):
    """Runs the backward from the first result."""
    results[0].float().square().sum().backward()
    return results


def through(run, model, *shape):
    x = batch(*shape)
    return finish(run(model, x), model, x)


class Lambda(nn.Module):
    """A Linear, then `function(self, y)`, then a Tanh; with these buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.function(self, self.linear(x)).tanh()


# Gradients and autograd


@hazard
def frozen_embedding(run):
    """No input needs a gradient, as after a frozen embedding"""
    embedding, block = nn.Embedding(5, 8).requires_grad_(False), mlp()
    return finish(run(block, embedding(torch.arange(4))), block, embedding)


@hazard
def nothing_needs_a_gradient(run):
    """Nothing in the region needs a gradient"""
    return run(mlp().requires_grad_(False), torch.randn(4, 8))


@hazard
def frozen_transformer_in_eval(run):
    """A frozen TransformerEncoderLayer in eval mode, which takes a fused kernel"""
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval().requires_grad_(False)
    model = nn.Sequential(layer, nn.Linear(32, 8))
    return finish(run(model, torch.randn(3, 9, 32)), model)


@hazard
def kernels_that_depend_on_grad_mode(run):
    """LSTM and TransformerEncoderLayer, whose kernels differ without gradients"""
    lstm = nn.LSTM(32, 32, batch_first=True)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = batch(3, 9, 32)
    return finish(run(lambda x: layer(lstm(x)[0]), x), lstm, layer, x)


@hazard
def uninitialised_workspaces(run):
    """CTC loss and EmbeddingBag, which save partly unwritten memory"""
    model, bag, x = mlp(), nn.EmbeddingBag(9, 8), batch(30, 4, 8)
    targets = torch.randint(1, 8, (4, 9))

    def loss(x):
        logits = model(x + bag(targets)).log_softmax(2)
        return F.ctc_loss(logits, targets, [30, 20, 25, 19], [9, 3, 5, 1])

    return finish(run(loss, x), model, bag, x)


@hazard
def autograd_grad(run):
    """`autograd.grad` for inputs and parameters"""
    model, x = mlp(), batch()
    return torch.autograd.grad(run(model, x).sum(), [x, model[0].weight]), model, x


@hazard
def backward_with_inputs(run):
    """`backward(inputs=...)`"""
    model, x = mlp(), batch()
    run(model, x).sum().backward(inputs=[model[2].weight])
    return model, x


@hazard(reentrant_error="use_reentrant=False")
def gradient_penalty(run):
    """A gradient penalty"""
    model, x = mlp(), batch()
    (gradient,) = torch.autograd.grad(run(model, x).sum(), x, create_graph=True)
    return finish(gradient, model, x)


@hazard
def gradient_within_the_region(run):
    """`autograd.grad` within the region"""
    model, x = mlp(), batch()

    def force(x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].sin()

    return finish(run(force, x), model, x)


@hazard
def two_backwards(run):
    """Two backwards with `retain_graph`, through BatchNorm and dropout"""
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout()), batch()
    y = run(model, x)
    y.sum().backward(retain_graph=True)
    return finish(y, model, x)


@hazard(up_to_order=True)
def shared_weight_with_hooks(run):
    """One weight in two regions, with gradient hooks"""
    model, x, calls = mlp(), batch(), []
    model[0].weight.register_hook(lambda gradient: calls.append("hook") or gradient * 2)
    model[0].weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    return finish(run(model, run(model, x)), model, x, calls)


@hazard
def unused_outputs(run):
    """Only some outputs get a gradient, and one is an input"""
    first, second, x, unused = mlp(), mlp(), batch(), batch()
    y, _, same = run(lambda x, _: (first(x), second(x), x), x, unused * 2)
    return finish(y + same, first, second, x, unused)


@hazard
def captured_activation(run):
    """The region reads an activation that is not an argument"""
    model, x = mlp(), batch()
    context = model(x)
    return finish(run(lambda x: model(x * context), x) + context, model, x)


@hazard(up_to_order=True)
def escaping_loss(run):
    """An auxiliary loss leaves the region through an attribute"""

    def route(self, y):
        self.auxiliary = y.sin().mean()
        return y

    model, x = Lambda(route), batch()
    return finish(run(model, x) + model.auxiliary, model, x)


@hazard
def unfrozen_before_backward(run):
    """Parameters are unfrozen between forward and backward, as in a GAN"""
    model, x = mlp().requires_grad_(False), batch()
    y = run(model, x)
    return finish(y, model.requires_grad_(True), x)


@hazard(error="modified by an inplace operation")
def changed_bias(run):
    """A bias, which autograd does not save, is changed before the backward"""
    model, x = mlp(), batch()
    y = run(model, x)
    with torch.no_grad():
        model[0].bias.add_(1)
    return finish(y, model, x)


class _ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


@hazard(reentrant_error="other settings in _ReverseGradient")
def setting_of_the_backward(run):
    """A number that only the backward uses is changed before it"""
    model, x = Lambda(lambda m, y: _ReverseGradient.apply(y, m.strength)), batch()
    model.strength = 1.0
    y = run(model, x)
    model.strength = 0.1
    return finish(y, model, x)


@hazard(reentrant_error="other parameters")
def detached_by_a_loop_variable(run):
    """A loop variable decides what is detached"""
    model, x, outputs = mlp(), batch(), []
    for stop in (False, True):
        outputs.append(run(lambda x: x.sin() + (model(x).detach() if stop else model(x)), x))  # noqa: B023
    return finish(outputs[0], model, x)


@hazard
def gradient_of_an_inner_activation(run):
    """`retain_grad` on an inner activation, as in Grad-CAM"""
    kept = []
    model = Lambda(lambda _, y: (y.retain_grad(), kept.append(y), y)[2])
    return through(run, model), kept[0].grad


@hazard
def loss_added_up_in_place(run):
    """An auxiliary loss is added up in place, on the module"""

    def route(self, y):
        self.auxiliary += y.square().mean()
        return y

    model, y = Lambda(route), batch()
    model.auxiliary = torch.zeros((), requires_grad=True) * 1
    for _ in range(3):
        y = run(model, y)
    return finish(y, model, model.auxiliary)


@hazard(error="would do so twice")
def outside_result_changed_in_place(run):
    """The region adds in place to an activation that it was not given"""
    total = batch() * 2
    return through(run, Lambda(lambda _, y: total.add_(y) * 1)), total


@hazard
def backward_within_the_region(run):
    """A local loss whose `backward` runs within the region"""
    body, probe, other, calls = mlp(), mlp(), mlp(), []
    probe[0].weight.register_post_accumulate_grad_hook(lambda _: calls.append(None))

    def block(x):
        shifted = x.detach().requires_grad_()
        probe[2].zero_grad()
        other.zero_grad(set_to_none=False)
        other(x.detach()).sum().backward()
        probe(shifted).square().sum().backward()
        torch.autograd.backward(probe(x.detach()).sum(), inputs=[probe[2].bias])
        return body(x + shifted.grad).tanh()

    return finish(run(block, run(block, batch())), body, probe, other), len(calls)


def _with_a_hook_for_the_forward(run, hook):
    model, x = mlp(), batch()
    with model[0].register_forward_hook(lambda _, __, y: hook(y)):
        y = run(model, x)
    return finish(y, model, x)


@hazard(reentrant_error="other operations")
def removed_hook_that_detached(run):
    """A hook that detached half of an activation is removed before the backward"""
    return _with_a_hook_for_the_forward(run, lambda y: torch.cat([y[:2].detach(), y[2:]]))


@hazard
def hook_on_a_node(run):
    """A hook that is removed before the backward has put a hook on a graph node"""

    def double(y):
        y.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))

    return _with_a_hook_for_the_forward(run, double)


@hazard(reentrant_error="more hooks")
def hook_added_before_the_backward(run):
    """A hook that changes gradients is added between forward and backward"""

    def double(_, __, y):
        y.register_hook(lambda gradient: gradient * 2)

    model, x = mlp(), batch()
    y = run(model, x)
    model[0].register_forward_hook(double)
    return finish(y, model, x)


@hazard(reentrant_error="other settings in Mul")
def gradient_scale_changed(run):
    """A factor that scales only the gradient is changed before the backward"""
    model, x = Lambda(lambda m, y: y.detach() + m.factor * (y - y.detach())), batch()
    model.factor = 1.0
    y = run(model, x)
    model.factor = 0.5
    return finish(y, model, x)


# Arguments and results


class _ScaledProduct(torch.autograd.Function):
    """Reads and writes attributes of what it saved, as Megatron's linear layer does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight * getattr(x, "scale", 1.0)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        gradient = gradient * getattr(x, "scale", 1.0)
        if hasattr(weight, "main_grad"):
            weight.main_grad = weight.main_grad + x.T @ gradient
        return gradient @ weight.T, None


@hazard
def attributes_of_saved_tensors(run):
    """A custom Function reads and sets attributes of the tensors that it saved"""
    weight, x = nn.Parameter(torch.randn(8, 8)), batch()
    weight.main_grad = torch.zeros(8, 8)

    def block(x):
        y = _ScaledProduct.apply(x, weight).sin()
        y.scale = 0.5
        result = _ScaledProduct.apply(y, weight).sin()
        result.scale = 3.0
        return result

    given = x * 2
    given.scale = 0.25
    return finish(run(block, run(block, given)), x), weight.main_grad


@hazard
def attributes_of_saved_inputs(run):
    """Those tensors are the region's arguments, and get an attribute after the forward"""
    weight, x = nn.Parameter(torch.randn(8, 8)), batch()
    weight.main_grad, given = torch.zeros(8, 8), x * 2
    y = run(lambda *inputs: _ScaledProduct.apply(*inputs).sin(), given, weight)
    given.scale = 0.25
    return finish(y, x), weight.main_grad


@hazard
def container_changed_and_returned(run):
    """The region changes a dict that it is given, and returns it"""
    model, graph = mlp(), {"nodes": batch()}

    def block(graph):
        graph["nodes"] = model(graph["nodes"]).tanh()
        return graph

    returned = run(block, graph)
    return finish(graph["nodes"], model, returned is graph)


@hazard
def packed_sequence(run):
    """A PackedSequence goes in and comes out"""
    model, sequences = nn.LSTM(8, 4), [batch(3, 8), batch(2, 8)]
    with torch.device("cpu"):  # where its lengths must be
        packed = nn.utils.rnn.pack_sequence(sequences)
    return finish(run(model, packed)[0].data, model, sequences)


@hazard
def lazy_modules(run):
    """Lazy modules, in their first call and their second"""
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(2))
    return through(run, model), through(run, model)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    note: object = None


@hazard
def nested_arguments(run):
    """None, strings, masks, ids, keywords and tensors in containers go in"""
    model, embedding, tensors = mlp(), nn.Embedding(5, 8), [batch() for _ in range(3)]

    def function(none, text, inner, *, mask, ids, record):
        assert (none, text) == (None, "text")
        x = inner["list"][0] * inner["pair"].second + embedding(ids) * record.value
        return model(x).masked_fill(mask, 0)

    a, b, c = (tensor * 2 for tensor in tensors)
    keywords = {"mask": torch.rand(4, 8) > 0.5, "ids": torch.arange(4), "record": Record(c)}
    y = run(function, None, "text", {"list": [a], "pair": Pair(1, b)}, **keywords)
    return finish(y, model, embedding, tensors)


@hazard
def nested_results(run):
    """Dicts, named tuples, dataclasses, None and numbers come out"""
    model, x = nn.ModuleList([mlp(), mlp()]), batch()

    def function(x):
        return {
            "pair": Pair(model[0](x), None),
            "record": Record(model[1](x), 3),
            "ids": x.argmax(1),
        }

    out = run(function, x)
    y = out["pair"].first * out["record"].value
    return finish(y, model, x, out["pair"].second, out["record"].note, out["ids"])


@hazard
def one_tensor_as_several_arguments(run):
    """Self-attention, which compares its arguments by identity"""
    attention, x = nn.MultiheadAttention(8, 2, dropout=0.3), batch(5, 2, 8)
    y = x * 2
    return finish(run(attention, y, y, y)[0], attention, x)


@hazard
def first_operator_in_place(run):
    """The first operator works in place"""
    first, rest, x = nn.Linear(8, 8), nn.Sequential(nn.SiLU(inplace=True), mlp()), batch()
    middle = first(x)
    return finish(run(rest, middle) + middle, first, rest, x)


@hazard
def output_changed_in_place(run):
    """The output is then changed in place"""
    model, x = mlp(), batch(2, 4, 8)
    return finish(run(model, x).relu_(), model, x)


@hazard
def list_argument_that_grows(run):
    """The region appends to a list that it is given"""
    model, x, features = mlp(), batch(), []

    def layer(x, features):
        features.append(torch.rand(4, 8))
        return model(x * sum(features))

    return finish(run(layer, run(layer, x, features), features), x, len(features))


# State and context


@hazard
def batch_norm(run):
    """BatchNorm, with two forwards before one backward"""
    models = [nn.Sequential(mlp(), nn.BatchNorm1d(8, momentum=None)) for _ in range(2)]
    with torch.no_grad():
        run(models[0], batch())
    models[1][1] = models[0][1].requires_grad_(False)
    return finish(run(models[0], batch()) * run(models[1], batch()), models)


@hazard
def spectral_norm(run):
    """Spectral norm, as a parametrisation"""
    return through(run, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))


@hazard
def spectral_norm_hook(run):
    """Spectral norm, as a hook"""
    return through(run, nn.utils.spectral_norm(nn.Linear(8, 8)))


@hazard
def buffer_updated_in_place(run):
    """A buffer is updated in place, then used"""
    return through(run, Lambda(lambda m, y: y * m.count.add_(1), count=torch.ones(8)))


@hazard
def large_buffer_through_data(run):
    """A large buffer is updated through `.data`, then used"""

    def update(self, y):
        self.table.data[:4] += y.detach()
        return y * self.table[:4].clone()

    return through(run, Lambda(update, table=torch.ones(9000, 8)))


@hazard
def buffer_replaced(run):
    """A buffer is replaced, or given new `.data`, then used"""

    def update(self, y):
        self.mean = 0.5 * self.mean + y.detach().mean(0)
        self.scale.data = self.scale * 1.5
        return (y - self.mean) * self.scale

    return through(run, Lambda(update, mean=torch.ones(8), scale=torch.ones(8)))


@hazard
def weight_swapped_through_data(run):
    """A weight gets other `.data` for the forward alone, as in BinaryConnect"""
    conv = nn.Conv1d(8, 8, 1)

    def binarised(x):
        real = conv.weight.data
        conv.weight.data = real.sign()
        y = conv(x.sin()).tanh()
        conv.weight.data = real
        return y

    x = batch(2, 8, 3)
    return finish(run(binarised, x), conv, x)


@hazard
def saved_result_rounded_through_data(run):
    """The last saved tensor is then rounded through `.data`, as a straight-through estimator"""

    def rounded(x):
        y = model(x).tanh()
        y.data.round_()
        return y * 2

    model, small, large = mlp(), batch(), batch(9000, 8)
    return finish(run(rounded, small)), finish(run(rounded, large)), model, small, large


@hazard
def saved_input_rounded_through_data(run):
    """A product's result is saved by the last operator, and then rounded through `.data`"""

    def rounded(x):
        y = model(x)
        result = y.sin()
        y.data.round_()
        return result

    model, x = mlp(), batch()
    return finish(run(rounded, x), model, x)


@hazard
def saved_result_changed_by_numpy(run):
    """The last saved tensor is then changed through NumPy"""

    def clipped(x):
        y = model(x)
        values = y.detach().numpy()
        result = y.sin()
        values.clip(0, 1, out=values)
        return result

    model, x = mlp(), batch()
    return finish(run(clipped, x), model, x)


@hazard
def saved_activation_given_new_data(run):
    """An activation is saved, and then gets other `.data`, as in BinaryNet"""

    def binarise(self, y):
        shortcut = y.sin()
        y.data = y.data.sign()
        return shortcut + self.linear(y)

    return through(run, Lambda(binarise))


@hazard
def state_updated_after_its_use(run):
    """A codebook and a weight are used, then updated through `.data`, as in VQ-VAE"""

    def quantise(self, y):
        codes = y @ self.codebook
        self.codebook.data.lerp_(y.detach().mean(0), 0.5)
        self.linear.weight.data.clamp_(-0.1, 0.1)
        return codes

    model, x = Lambda(quantise, codebook=torch.randn(8, 8)), batch()
    return finish(run(model, run(model, x)), model, x)


@hazard
def initialised_on_first_use(run):
    """A layer initialises itself from its first batch"""

    def normalise(self, y):
        if not getattr(self, "ready", False):
            self.scale.copy_(1 / y.detach().std(0))
            self.ready = True
        return y * self.scale

    return through(run, Lambda(normalise, scale=torch.ones(8)))


@hazard(up_to_order=True)
def counter_and_flag(run):
    """A module counts its calls, and sets a flag in the third, all before one backward"""

    def warm_up(self, y):
        self.calls = getattr(self, "calls", 0) + 1
        result = y * self.calls if self.is_warm else y / self.calls
        self.is_warm = self.is_warm or self.calls == 3
        return result

    model, y = Lambda(warm_up), torch.randn(4, 8)
    model.is_warm = False
    results = [y := run(model, y) for _ in range(4)]
    return finish(results[-1], results, model.linear), model.calls, model.is_warm


@hazard
def set_up_on_first_use(run):
    """A flag guards a gradient hook that is registered on first use"""

    def set_up(self, y):
        if not self.is_set_up:
            self.linear.weight.register_hook(lambda gradient: gradient * 2)
            self.is_set_up = True
        return y

    model = Lambda(set_up)
    model.is_set_up = False
    return through(run, model), through(run, model)


@hazard
def parameter_replaced_on_first_use(run):
    """A flag guards the replacing of a child's parameter on first use"""

    def set_up(self, y):
        if not self.is_set_up:
            self.norm.weight, self.is_set_up = nn.Parameter(torch.full((8,), 2.0)), True
        return self.norm(y)

    model = Lambda(set_up)
    model.norm, model.is_set_up = nn.LayerNorm(8), False
    return through(run, model)


@hazard
def child_reached_by_a_method(run):
    """The region calls a child's `forward` directly, which counts its calls"""

    def count(self, y):
        self.calls += 1
        return y

    parent, x = nn.Module(), batch()
    parent.child = Lambda(count)
    parent.child.calls = 0
    return finish(run(lambda x: parent.child.forward(x), x), parent), parent.child.calls


@hazard
def state_of_a_module_never_called(run):
    """The region updates the buffers of a module that it never calls"""
    holder = {"norm": nn.BatchNorm1d(8)}

    def normalise(self, y):
        norm = holder["norm"]
        norm.num_batches_tracked.add_(1)
        return F.batch_norm(y, norm.running_mean, norm.running_var, training=True)

    return through(run, Lambda(normalise)), holder["norm"]


@hazard
def renormalised_embedding(run):
    """An Embedding with `max_norm`, which changes its own weight"""
    model = nn.Sequential(nn.Embedding(5, 8, max_norm=1), mlp())
    return finish(run(model, torch.arange(4)), model)


@hazard
def delayed_scaling(run):
    """Delayed fp8 scaling, from a history of maxima"""

    def scale(self, y):
        factor = 448 / self.history.max()
        self.history.copy_(self.history.roll(1))
        self.history[0] = y.detach().abs().max()
        return y + ((y * factor).to(torch.float8_e5m2).float() / factor - y).detach()

    return through(run, Lambda(scale, history=torch.full((4,), 0.3)))


@hazard
def dropout(run):
    """Dropout, also within `fork_rng`"""

    def forked(self, y):
        with torch.random.fork_rng():
            return F.dropout(y)

    model, x = nn.Sequential(Lambda(forked), nn.Dropout(), mlp()), batch()
    return finish(run(model[1:], run(model[0], x)), model, x)


@hazard
def rrelu_at_the_end(run):
    """RReLU comes last, and saves its slopes before it draws them"""
    model, x = nn.Sequential(mlp(), nn.RReLU()), batch()
    with unwritten_memory_is_nan():
        return finish(run(model, x), model, x)


@hazard
def own_generator(run):
    """A `torch.Generator` of the user's"""
    held = {"generator": torch.Generator(torch.get_default_device()).manual_seed(1)}
    model = Lambda(lambda _, y: y * torch.rand(y.shape, generator=held["generator"]))
    return through(run, model), held["generator"].get_state()


@hazard
def python_random(run):
    """Python's `random`"""
    return through(run, Lambda(lambda _, y: y * random.gauss(1, 1)))


@hazard
def numpy_random(run):
    """NumPy's global generator, and one held by a module"""
    model = Lambda(lambda m, y: y * np.random.randn() * m.generator.random())
    model.generator = np.random.default_rng(0)
    np.random.randn()  # leaves a second normal number in reserve, for the region
    return through(run, model), through(run, model), model.generator.random()


@hazard
def global_generators_by_other_names(run):
    """Python's and NumPy's global generators, behind an attribute and a `partial`"""
    model = Lambda(lambda m, y: y * m.draws[0]() * m.uniform())
    model.draws, model.uniform = [random.random], functools.partial(np.random.uniform, 1, 2)
    return through(run, model)


@hazard
def loader_thread(run):
    """Another thread draws from Python's and NumPy's generators meanwhile"""
    drawn = Log()

    def let_the_loader_run(_, y):
        thread = threading.Thread(target=lambda: drawn.extend([random.random(), np.random.rand()]))
        thread.start()
        thread.join()
        return y

    results = through(run, Lambda(let_the_loader_run))
    drawn += random.random(), np.random.rand()
    random.seed(0)  # the loader has drawn more often, but must never repeat itself
    np.random.seed(0)
    return results, len(drawn) - len(set(drawn))


@hazard
def generator_in_a_dict(run):
    """A NumPy generator in a dict that a closure holds"""
    held = {"generator": np.random.default_rng(0)}
    return through(run, Lambda(lambda _, y: y * held["generator"].random())), held[
        "generator"
    ].random()


@hazard
def seeded_generators(run):
    """Two regions seed each global generator, and so the second leaves it as it found it"""

    def pattern(_, y):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        return y * random.random() * np.random.rand() * torch.rand(8)

    model, x = Lambda(pattern), batch()
    y = run(model, run(model, x))
    return finish(y * random.random() * np.random.rand() * torch.rand(8), model, x)


def _autocast(run, forward, backward):
    model, x = mlp(), batch()
    with autocast(forward):
        y = run(lambda x: model(x) + F.linear(x, model[0].weight.detach()), x * 2)
    with autocast(backward):
        return finish(y, model, x)


@hazard
def autocast_forward(run):
    """Autocast around the forward"""
    return _autocast(run, forward=True, backward=False)


@hazard
def autocast_backward(run):
    """Autocast around the backward"""
    return _autocast(run, forward=False, backward=True)


@hazard
def autocast_cached_cast(run):
    """Autocast around both, with a weight's cast cached by an earlier region"""
    model, x = mlp(), batch()
    with autocast():
        with torch.no_grad():
            run(nn.Linear(8, 8), x)
        return finish(run(model, run(model, x)), model, x)


@hazard(error=r"parametrize.cached\(\)")
def cached_parametrisation(run):
    """`parametrize.cached()` around two regions that share a weight"""
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), batch()
    with nn.utils.parametrize.cached():
        y = run(model, run(model, x))
    return finish(y, model, x)


@hazard
def eval_before_backward(run):
    """`eval()` is called before the backward"""
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout()), batch()
    y = run(model, x)
    return finish(y, model.eval(), x), [module.training for module in model.modules()]


@hazard
def functional_call(run):
    """The region runs within `functional_call`"""

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = mlp()

        def forward(self, x):
            return run(self.block, x)

    model, x = Outer(), batch()
    weights = {name: batch(*weight.shape) for name, weight in model.named_parameters()}
    return finish(torch.func.functional_call(model, weights, x), model, x, list(weights.values()))


@hazard(error="loop variable")
def loop_variable(run):
    """A lambda captured a loop variable"""
    blocks, x = nn.ModuleList([mlp(), mlp()]), batch()
    y = x
    for block in blocks:
        y = run(lambda y: block(y), y)  # noqa: B023
    return finish(y, blocks, x)


@hazard(error="Python attribute")
def switched_adapter(run):
    """An adapter is switched before the backward"""
    model, x = Lambda(lambda m, y: y + m.adapters[m.active](y)), batch()
    model.adapters, model.active = nn.ModuleList([mlp(), mlp()]), 0
    y = run(model, x)
    model.active = 1
    return finish(y, model, x)


@hazard
def key_value_cache(run):
    """A key/value cache that the region appends to"""

    def attend(self, y):
        self.cache.append(y.detach())
        keys = torch.cat(self.cache)
        return (y @ keys.T).softmax(1) @ keys

    model = Lambda(attend)
    model.cache = []
    return finish(run(model, run(model, batch())), model, model.cache)


@hazard(up_to_order=True)
def list_of_losses(run):
    """Layers append auxiliary losses to one list, which the loop clears before each backward"""
    losses, results = [], []
    model = Lambda(lambda m, y: (m.losses.append(y.square().mean()), y)[1])
    model.losses = losses
    for _ in range(2):
        loss = run(model, run(model, batch())).sum() + sum(losses)
        losses.clear()
        results.append(finish(loss))
    return results, model, len(losses)


@hazard
def hook_that_collects(run):
    """A forward hook collects features in a list and a dict"""
    model, features, latest = mlp(), [], {}

    def collect(module, _, output):
        features.append(output.detach())
        latest[module] = latest.get(module, 0) + output.detach()

    model[0].register_forward_hook(collect)
    return through(run, model), through(run, model), features, list(latest.values())


@hazard
def counters_outside_modules(run):
    """Counts of calls in an object, an array and a closure scale the result"""
    schedule, usage, calls = types.SimpleNamespace(steps=0), np.zeros(2), 0

    def scale(_, y):
        nonlocal calls
        calls += 1
        schedule.steps += 2
        usage[1] += 3
        return y * calls / schedule.steps * float(usage[1])

    model = Lambda(scale)
    return finish(run(model, run(model, batch())), model), calls, schedule.steps, usage.tolist()


@hazard
def popped_skip(run):
    """The region pops a skip connection from a list, as in a U-Net"""
    model, x = mlp(), batch()
    skips = [x.sin(), x.cos()]
    y = run(lambda y: model(y * skips.pop()), run(lambda y: model(y * skips.pop()), x))
    return finish(y, model, x, len(skips))


@hazard(error="changed the count 'steps'")
def iterator_without_effect(run):
    """The region takes a number from an iterator, for a label"""
    steps = itertools.count()
    return through(run, Lambda(lambda _, y: (next(steps), y)[1])), next(steps)


@hazard(error="other values")
def one_row_of_a_side_branch(run):
    """One row of a side branch depends on the world outside, such as a clock"""
    side, main, x, rows = mlp(), mlp(), batch(9000, 8), Unseen(itertools.count(5))

    def function(x):
        shift = torch.zeros(len(x), 1)
        shift[next(rows)] = 1
        return side(x + shift) + main(x)

    return finish(run(function, x), side, main, x)


@hazard(error="other values")
def one_element_of_many(run):
    """One element of a large tensor depends on the world outside"""
    model, x, calls = mlp(), batch(9000, 8), Unseen(itertools.count())

    def function(x):
        shift = torch.zeros_like(x)
        shift[4567, 3] = next(calls)
        return model(x + shift)

    return finish(run(function, x), model, x)
