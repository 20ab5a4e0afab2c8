"""The summary that every fit prints."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

Cells = Sequence[Sequence[Any]]


class Summary(str):
    """Text that shows itself as tables in a notebook."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


class Report:
    """A result that prints, and shows in a notebook, as its summary."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().html


def describe_rows(used: int, dropped: int) -> str:
    return f"{used}" + (f" ({dropped} dropped as incomplete)" if dropped else "")


def summarise(title: str, facts: Mapping[str, Any], tables: Sequence[Cells] = (), notes: Sequence[str] = ()) -> Summary:
    """Facts as name and value, then tables whose first row is the header, then notes in words."""
    blocks = [[[_cell(value) for value in row] for row in rows] for rows in (list(facts.items()), *tables)]
    text = [
        f"{title}\n{'=' * len(title)}\n{text_table(blocks[0], numbers=False)}",
        *map(text_table, blocks[1:]),
    ]
    summary = Summary("\n\n".join([*text, *(textwrap.fill(note, 88) for note in notes)]))
    # The classes keep MathJax from reading a dollar sign in a column name as mathematics.
    summary.html = (
        f'<div class="tex2jax_ignore mathjax_ignore"><h4>{escape(title)}</h4>'
        + "".join(_html_table(rows, header=position > 0) for position, rows in enumerate(blocks))
        + "".join(f"<p>{escape(note)}</p>" for note in notes)
        + "</div>"
    )
    return summary


def as_frame(cells: Cells, index: int = 1) -> Any:
    """A pandas table, indexed by its first columns."""
    import pandas as pd  # needed only here

    header, *rows = cells
    return pd.DataFrame(rows, columns=list(header)).set_index(list(header[:index]))


def text_table(rows: Sequence[Sequence[str]], numbers: bool = True) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if numbers and position else cell.ljust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _html_table(rows: Sequence[Sequence[str]], header: bool) -> str:
    lines = []
    for position, row in enumerate(rows):
        tag = "th" if header and position == 0 else "td"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return f"<table>{''.join(lines)}</table>"
