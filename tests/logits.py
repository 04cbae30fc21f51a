"""A tiny language model, the ways in which people use its logits, and a step that tiles them."""

import functools

import torch
import torch.nn.functional as F
from bits import assert_same_bits
from plans import peak_of, step_of
from torch import nn

from tightfit.logits.survey import Survey
from tightfit.logits.tiling import Tiling

ROWS, LENGTH, WIDTH, FEATURES = 4, 64, 1028, 8
COPY = ROWS * LENGTH * WIDTH * 4  # bytes


class Model(nn.Module):
    def __init__(self, bias=False, tied=False, features=FEATURES, width=WIDTH):
        super().__init__()
        self.embedding, self.body = nn.Embedding(width, features), nn.Linear(features, features)
        self.head = nn.Linear(features, width, bias)
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, tokens):
        return self.body(self.embedding(tokens)).tanh()

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def new_batch(rows=ROWS, length=LENGTH, width=WIDTH):
    """Tokens, and labels of which a fifth are ignored."""
    tokens, labels = torch.randint(width, (2, rows, length))
    return tokens, labels.masked_fill(torch.rand(rows, length) < 0.2, -100)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def class_weights(logits):
    return torch.linspace(0.5, 2, WIDTH, device=logits.device)


def weighted(logits, labels, **options):
    return entropy(logits, labels, weight=class_weights(logits), **options)


def picked(values, labels):
    return values.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def preference(logps, labels):
    sums = (logps * (labels >= 0)).sum(-1) / LENGTH
    return -F.logsigmoid(sums[::2] - sums[1::2]).mean()


def row_by_row(logits, labels):
    rows = [picked(row.log_softmax(-1), mine) for row, mine in zip(logits, labels, strict=True)]
    return preference(torch.stack(rows), labels)


def indexed(logits, labels):
    logp, labels = logits.flatten(0, 1).log_softmax(1), labels.flatten().clamp(min=0)
    return -logp[torch.arange(len(logp)), labels].mean()


def in_chunks(logits, labels):
    parts = zip(logits.chunk(2), labels.chunk(2), strict=True)
    return sum(entropy(*part, reduction="sum") for part in parts)


def with_accuracy(logits, labels):
    return entropy(logits, labels) + (logits.detach().argmax(-1) == labels).float().mean()


def scaled_in_place(logits, labels):
    logits /= 3
    return entropy(logits, labels)


def with_entropy_bonus(logits, labels):
    logp = logits.log_softmax(-1)
    return entropy(logits, labels) + (logp.exp() * logp).sum(-1).mean()


# Each takes one copy of the logits in an exact plan, and none in a reordered one.
ONE_COPY = {
    "mean": entropy,
    "sum": functools.partial(entropy, reduction="sum"),
    "none": lambda x, y: entropy(x, y, reduction="none").square().mean(),
    "scaled loss": lambda x, y: entropy(x, y) / 3,
    "other ignore_index": lambda x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "smoothed": functools.partial(entropy, label_smoothing=0.1),
    "weighted": weighted,
    "weighted, none": lambda x, y: weighted(x, y, reduction="none").sum(),
    "weighted, smoothed": functools.partial(weighted, label_smoothing=0.1),
    "nll_loss": lambda x, y: F.nll_loss(F.log_softmax(x, -1).flatten(0, 1), y.flatten()),
    "shifted": lambda x, y: entropy(x[..., :-1, :].contiguous(), y[:, 1:]),
    "shifted by a view": lambda x, y: entropy(x[1, :-1], y[1, 1:]),
    "fewer classes": lambda x, y: entropy(x[..., :1000], y.clamp(max=999)),
    "float64": lambda x, y: entropy(x.double(), y),
    "temperature": lambda x, y: entropy(x / 0.7, y),
    "scaled in place": scaled_in_place,
    "own bias": lambda x, y: entropy(x + class_weights(x), y),
    "masked rows": lambda x, y: entropy(x[y >= 0], y[y >= 0]),
    "in chunks": in_chunks,
    "with accuracy": with_accuracy,
    "preference": lambda x, y: preference(picked(x.log_softmax(-1), y), y),
    "row by row": row_by_row,
    "indexed": indexed,
}
# These take no copy in a reordered plan.
NO_COPY = {
    "soft cap": lambda x, y: entropy(torch.tanh(x / 3) * 3, y),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "transposed rows": lambda x, y: entropy(x.transpose(0, 1), y.t()),
    "z-loss": lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "logsumexp": lambda x, y: preference(picked(x, y) - x.logsumexp(-1), y),
    "entropy bonus": with_entropy_bonus,
}
# These need the true values.
WHOLE = {
    "sorted": lambda x, y: entropy(x, y) + x.sort(-1).values[..., 0].mean(),
    "cumsum": lambda x, y: entropy(x.cumsum(1), y),
    "dropout": lambda x, y: entropy(F.dropout(x, 0.5), y),
    "numpy": lambda x, y: entropy(x, y) * float(x.detach().cpu().numpy().max().round(2)),
    "written in part": lambda x, y: entropy(x.index_fill_(-1, y[0, :3].abs(), 0.5), y),
    "written through a view": lambda x, y: (x[:, 3].mul_(2), entropy(x, y))[1],
    "soft labels": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), torch.rand(x.shape, device=x.device).flatten(0, 1)
    ),
}


class Tiled:
    """Tiles the logits as a plan does, but stores all else as the plain step does."""

    def __init__(self, forward, reorder):
        survey = Survey(reorder)
        step_of(forward, survey)()
        self.findings = survey.findings()
        self.report = "\n".join(self.findings.report)

    def __enter__(self):
        self._tiling = Tiling(self.findings).__enter__()

    def __exit__(self, *error):
        self._tiling.__exit__(*error)


def results_of(model, forward, plan=None):
    model.zero_grad()
    torch.manual_seed(1)
    loss = step_of(forward, plan)()
    return [loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def assert_agrees(model, forward, plan, reorder, tolerance=1e-5):
    """Returns the step peak, in copies of the logits."""
    expected, found = results_of(model, forward), results_of(model, forward, plan)
    if reorder:
        for ours, plain in zip(found, expected, strict=True):
            assert (ours.dtype, ours.shape) == (plain.dtype, plain.shape)
            assert (ours - plain).norm() <= tolerance * plain.norm()
    else:
        assert_same_bits(found, expected)
    return peak_of(forward, plan) / COPY
