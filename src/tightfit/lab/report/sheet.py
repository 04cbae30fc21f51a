"""A table of text, for a terminal, as Markdown or as LaTeX."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tightfit.lab.files import write_atomically

_AS_WIDE_AS_NEEDED = 10_000
_IN_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # The command that ends a row would take these for its options.
    "[": "{[}",
    "*": "{*}",
}


@dataclass
class Sheet:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    notes: Sequence[str] = field(default_factory=list)
    labels: int = 1  # the first columns, which say what a row is; the others align to the right
    columns_are: str = ""  # in LaTeX, a heading over those others

    def as_markdown(self) -> str:
        rule = ["---" if at < self.labels else "--:" for at in range(len(self.columns))]
        header, *rows = ([*map(_escaped, row)] for row in (self.columns, *self.rows))
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
        paragraphs = [table, *self.notes]
        if self.title:
            paragraphs.insert(0, f"## {_escaped(self.title)}")
        return "\n\n".join(paragraphs) + "\n"

    def as_latex(self) -> str:
        """A `tabular` for the booktabs package. The title and notes are comments above it."""
        sides = "".join("l" if at < self.labels else "r" for at in range(len(self.columns)))
        header, *rows = (" & ".join(map(_as_latex, x)) + r" \\" for x in (self.columns, *self.rows))
        lines = [f"% {_printable(text)}" for text in (self.title, *self.notes) if text]
        lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule"]
        if self.columns_are:
            count, heading = len(self.columns) - self.labels, _as_latex(self.columns_are)
            lines.append("& " * self.labels + rf"\multicolumn{{{count}}}{{c}}{{{heading}}} \\")
            lines.append(rf"\cmidrule(l){{{self.labels + 1}-{len(self.columns)}}}")
        lines += [header, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def save(self, path: Path) -> None:
        """Writes it beside `path`, as Markdown and as LaTeX."""
        for suffix, text in (".md", self.as_markdown()), (".tex", self.as_latex()):
            write_atomically(path.with_suffix(suffix), text.encode(errors="replace"))

    def show(self) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for at, column in enumerate(self.columns):
            side = "left" if at < self.labels else "right"
            table.add_column(Text(column), justify=side, overflow="fold")  # type: ignore[arg-type]
        for row in self.rows:
            table.add_row(*(Text(_printable(cell)) for cell in row))
        console = Console()
        if not console.is_terminal:
            console.width = _AS_WIDE_AS_NEEDED
        with console.capture() as captured:
            for part in (Text(self.title, "bold"), table, *map(Text, self.notes)):
                if part:
                    console.print(part)
        print(captured.get().encode(console.encoding, "replace").decode(console.encoding))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _as_latex(text: str) -> str:
    escaped = "".join(_IN_LATEX.get(character, character) for character in _printable(text))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # TeX would join these into a dash or a quote


def _escaped(text: str) -> str:
    """An underscore within a word means nothing in Markdown."""
    return re.sub(r"[\\|*`<$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))
