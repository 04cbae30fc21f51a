"""Runs torch's recurrent layers step by step, since their fused kernels cannot round within."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.nested import tensors_in
from tightfit.precision import origins
from tightfit.precision.scope import Scope, linear

State = tuple[Tensor, ...]  # the hidden state, and then an LSTM's cell
Gates = Callable[[Tensor, Tensor, State], State]
Product = Callable[[Tensor], Tensor]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    take, keep, new, give = (of_input + of_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + take.sigmoid() * new.tanh()
    return give.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    inputs, hidden = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    reset, keep = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    new = (inputs[2] + reset * hidden[2]).tanh()
    return ((1 - keep) * new + keep * state[0],)


GATES: dict[str, Gates] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, _: ((of_input + of_hidden).tanh(),),
    "rnn_relu": lambda of_input, of_hidden, _: ((of_input + of_hidden).relu(),),
}


class _Cell(NamedTuple):
    gates: Gates
    of_input: Product
    of_hidden: Product
    projection: Product | None = None

    def step(self, of_input: Tensor, state: State) -> State:
        hidden, *rest = self.gates(of_input, self.of_hidden(state[0]), state)
        if self.projection is not None:
            hidden = self.projection(hidden)
        return hidden, *rest

    def run(
        self, tokens: Tensor, batch_sizes: list[int], state: State, backwards: bool
    ) -> tuple[Tensor, State]:
        """`tokens` are in the order of a PackedSequence, whose longest sequences come first."""
        steps, outputs = self.of_input(tokens).split(batch_sizes), []
        for of_input in reversed(steps) if backwards else steps:
            running = len(of_input)
            new = self.step(of_input, tuple(part[:running] for part in state))
            outputs.append(new[0])
            if running < len(state[0]):
                new = tuple(torch.cat([a, b[running:]]) for a, b in zip(new, state, strict=True))
            state = new
        return torch.cat(outputs[::-1] if backwards else outputs), state


def _products(
    scope: Scope, function: Any, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Product]:
    products: list[Product] = []
    for weight, bias in zip(weights, [*biases, None, None, None], strict=False):
        site = scope.start_product(function, weight)
        multiply = F.linear if site is None else functools.partial(linear, site)
        products.append(functools.partial(multiply, weight=weight, bias=bias))
    return products


def _is_left_out(scope: Scope, function: Any, weight: Tensor) -> bool:
    """Such a layer runs torch's own kernel, and so keeps torch's bits."""
    return scope.start_product(function, weight) is None


def run_cell(
    gates: Gates,
    scope: Scope,
    function: Any,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State | None:
    if _is_left_out(scope, function, w_ih):
        return None
    cell = _Cell(gates, *_products(scope, function, (w_ih, w_hh), (b_ih, b_hh)))
    state = cell.step(cell.of_input(input), (hx,) if isinstance(hx, Tensor) else tuple(hx))
    for part in state:
        origins.mark_output(part, tensors_in((input, hx, w_ih, w_hh)))
    return state[0] if isinstance(hx, Tensor) else state


def run_layers(gates: Gates, scope: Scope, function: Any, *args: Any) -> State | None:
    """Takes the arguments of `torch.lstm` and its like, for a padded or a packed input."""
    is_packed = isinstance(args[3], (list, tuple))
    if is_packed:
        x, batch_sizes, hx, weights, has_biases, layers, dropout, training, both_ways = args
        tokens, batch_sizes, batch_first = x, batch_sizes.tolist(), False
    else:
        x, hx, weights, has_biases, layers, dropout, training, both_ways, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        tokens, batch_sizes = x.flatten(0, 1), [x.size(1)] * len(x)
    if not batch_sizes or _is_left_out(scope, function, weights[0]):
        return None

    directions = 2 if both_ways else 1
    first = (hx,) if isinstance(hx, Tensor) else hx
    each = len(weights) // (layers * directions)
    last = []
    for layer in range(layers):
        if layer > 0:
            tokens = F.dropout(tokens, dropout, training)
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            matrices, biases = list(weights[number * each : (number + 1) * each]), []
            if has_biases:  # they come before any projection
                of_input, of_hidden, input_bias, hidden_bias, *projection = matrices
                matrices, biases = [of_input, of_hidden, *projection], [input_bias, hidden_bias]
            cell = _Cell(gates, *_products(scope, function, matrices, biases))
            state = tuple(part[number] for part in first)
            output, state = cell.run(tokens, batch_sizes, state, backwards=direction == 1)
            outputs.append(output)
            last.append(state)
        tokens = torch.cat(outputs, -1)

    output = tokens if is_packed else tokens.unflatten(0, x.shape[:2])
    if batch_first:
        output = output.transpose(0, 1)
    results = output, *map(torch.stack, zip(*last, strict=True))
    return tuple(origins.mark_output(result, tensors_in(args)) for result in results)
