"""One call of a head: what all the deferred tensors that come from it share, and its tiles."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tightfit.core.denormals import THREADS_DIFFER, parts_keep_the_bits
from tightfit.core.torch_private.backward import running_node
from tightfit.core.torch_private.modes import no_autocast, no_dispatch_modes, no_function_modes
from tightfit.logits.formulas import Formula, Rows, Source, Tile, uses_in
from tightfit.logits.ledger import TileLedger
from tightfit.logits.selection import Selection
from tightfit.logits.sources import Gradients, StoredLogits

BACKWARD = "the backward"  # as the cause of a pass
_TILES = 32  # at least, so that the few tiles that are alive at once are a small share
_CACHED_ELEMENTS = 2**19  # a tile of this size stays in a CPU's cache
_ALIGNED_ROWS = 16  # tiles of so many rows leave each row at its alignment


@dataclass(eq=False)
class Outcome:
    """What became of one call's logits."""

    met_a_softmax: bool = False
    met_the_compiler: bool = False
    reached_a_loss: bool = False
    nll_losses: int = 0
    gradient_was_anticipated: bool = False  # or could have been
    first_other_use: str | None = None  # an operator that has no rule
    # Each time that an operator needed all of the logits at once: why, and their bytes.
    made_whole: list[tuple[str, int]] = field(default_factory=list)
    # By what they were computed for: how many times, in fractions of all the rows.
    passes: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def is_no_head(self) -> bool:
        return self.first_other_use is not None and not (self.met_a_softmax or self.reached_a_loss)

    def note_whole(self, cause: str, nbytes: int) -> None:
        self.made_whole.append((cause, nbytes))


class LogitsOrigin:
    def __init__(
        self,
        count: int,
        device: torch.device,
        outcome: Outcome,
        ledger: TileLedger,
        keeps_bits: bool,
        anticipates: bool,
    ):
        self.device, self.outcome, self.ledger = device, outcome, ledger
        self.keeps_bits, self.anticipates = keeps_bits, anticipates
        # The gradient that the forward expected, and what follows from it if that was computed.
        self.anticipated: tuple[Formula, Gradients | None] | None = None
        self.has_summed_a_gradient = False
        self.everything = Selection.everything(count, device)
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Tensors that the forward took rows from. The backward pads a gradient back to one.
        self.sliced: list[tuple[torch.Size, Selection]] = []
        self.names = itertools.count(0, count)  # for `Selection.picked`
        self.tile_rows = max(count // _TILES, 2)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Tiles are no operators of the step, so nothing may record, cast or count them."""
        with (
            self.ledger.own(),
            no_function_modes(),
            no_dispatch_modes(),
            no_autocast(),
            torch.no_grad(),
        ):
            yield

    def _tile_rows(self, width: int) -> int:
        if self.device.type != "cpu":
            return self.tile_rows + -self.tile_rows % _ALIGNED_ROWS
        enough = max(_CACHED_ELEMENTS // width, _ALIGNED_ROWS, torch.get_num_threads())
        return min(self.tile_rows, enough)

    def sweep(
        self,
        cause: str | None,
        formulas: Sequence[Formula],
        selection: Selection,
        visit: Callable[..., object],
        source: Source | None = None,
        finish: Callable[[Rows, Tensor], None] | None = None,
    ) -> None:
        """Calls `visit` with each tile's place within the selection, and the formulas' values.

        The `cause` is for the report; it is None for a pass over a few rows.
        With `finish`, the last formula's values go over the source's block instead of to `visit`,
        and `finish` gets each block with its rows.
        """
        if self.keeps_bits and not parts_keep_the_bits(self.device):
            raise RuntimeError(THREADS_DIFFER)
        source, uses = source or formulas[0].source, uses_in(formulas)
        if source is not None and cause is not None:
            self.outcome.passes[cause] += len(selection) / selection.total
        tile_rows = self._tile_rows(formulas[0].width)
        block_rows = tile_rows if source is None else source.block_rows(tile_rows)

        def rows_at(place: slice) -> Rows:
            return place if selection.is_everything else selection.index[place]

        def run_block(span: slice) -> None:
            block = None if source is None else source.block(rows_at(span))
            for place in _spans(span.start, span.stop, tile_rows):
                known: dict[Formula, Tensor] = {}
                if source is not None and block is not None:
                    known[source] = block[place.start - span.start : place.stop - span.start]
                target = known[source] if finish is not None and source is not None else None
                tile = Tile(rows_at(place), self.device, uses, known)
                visit(place, *map(tile.take, formulas if target is None else formulas[:-1]))
                if target is not None:
                    target.copy_(tile.take(formulas[-1]))
            if finish is not None and block is not None:
                finish(rows_at(span), block)

        with self.working():
            if source is not None:
                source.check()
            for span in _spans(0, len(selection), block_rows):
                run_block(span)

    def collect(
        self, cause: str | None, formula: Formula, selection: Selection, into: Tensor | None = None
    ) -> Tensor:
        """The formula's values on all the selected rows."""
        with self.working():
            shape = len(selection), formula.width
            whole = into
            if whole is None:
                whole = torch.empty(shape, dtype=formula.dtype, device=self.device)
                self.ledger.note_extra_allocation(
                    whole.untyped_storage(), whole.nbytes, self.device
                )
            self.sweep(cause, [formula], selection, lambda place, tile: whole[place].copy_(tile))
        return whole


def _spans(start: int, stop: int, rows: int) -> Iterator[slice]:
    """A last row joins the span before it, since torch's threads would split a lone row's sum."""
    starts = range(start, max(stop - 1, start + 1), rows)
    return itertools.starmap(slice, itertools.pairwise([*starts, stop]))


class Cell:
    """Stands for one dense block of rows that the plain step allocates. Its views share it."""

    def __init__(
        self, origin: LogitsOrigin, formula: Formula, selection: Selection, memory: Tensor | None
    ):
        self.origin, self.selection, self.memory = origin, selection, memory
        self.formula: Formula | None = formula  # until it is written to
        self.width, self.dtype = formula.width, formula.dtype
        self.nbytes = len(selection) * self.width * self.dtype.itemsize
        origin.cells.add(self)

    def values(self, cause: str, keeps: bool = False) -> Tensor:
        """All its values, to be read. They are kept if computing them again takes a product."""
        if self.memory is not None:
            return self.memory
        assert self.formula is not None
        if (held := self._source_of_its_size()) is not None:
            is_shared = self.shares_its_source()
            with self.origin.working():
                copy = self.origin.ledger.park_if_short(held.memory) if is_shared else None
            if copy is not None or not is_shared:
                return self._write_over(held, cause, copy)
        if cause == "add" and running_node() is not None and not self.origin.has_summed_a_gradient:
            # The plain step adds gradients in place, which autograd does not do to deferred ones.
            self.origin.has_summed_a_gradient = True
            self.origin.ledger.note_extra_allocation(self.origin, self.nbytes, self.origin.device)
        self.origin.outcome.note_whole(cause, self.nbytes)
        values = self.origin.collect(cause, self.formula, self.selection)
        if keeps or not self.origin.keeps_bits:
            self.memory = values
        return values

    def _source_of_its_size(self) -> StoredLogits | None:
        """The logits that it is computed from, if it fits over them and no tensor shares them."""
        held = self.formula and self.formula.source
        if not isinstance(held, StoredLogits) or (held.width, held.dtype) != (
            self.width,
            self.dtype,
        ):
            return None
        return held if held.is_private() and self.selection.is_everything else None

    def _write_over(
        self, held: StoredLogits, cause: str, copy: Callable[[], Tensor] | None
    ) -> Tensor:
        assert self.formula is not None
        memory = self.origin.collect(cause, self.formula, self.selection, held.memory)
        if copy is not None:
            held.give_up_memory(copy)
            for cell in self.origin.cells:
                if cell.memory is memory:
                    cell.memory = None
        self.formula = StoredLogits(memory)
        self.memory = self.formula.memory
        return self.memory

    def memory_to_write(self, cause: str) -> Tensor:
        memory = self.values(cause, keeps=True)
        if isinstance(self.formula, Source) and self.origin.keeps_bits and self.shares_its_source():
            self.origin.outcome.note_whole(cause, self.nbytes)
            with self.origin.working():
                memory = memory.clone()
        self.memory, self.formula = memory, None
        return memory

    def shares_its_source(self) -> bool:
        """Whether another tensor that is still alive is computed from the same logits."""
        source = self.formula and self.formula.source
        others = (cell.formula for cell in self.origin.cells if cell is not self)
        return any(formula is not None and formula.source is source for formula in others)
