"""A label column with many categories, folded into a few columns that give the same fit as its dummies.

Dummies reach the other columns only through those columns' means by category. A basis of these means can therefore
stand in for them. The rest of their span is orthogonal to all the data, and only uses up degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Fold, Rows

FOLDABLE = ("instruments", "controls")
_FEWEST_CATEGORIES = 64
_CATEGORIES_PER_COLUMN = 2


def factorise(
    data: Dataset, intercept: bool, robust_moments: int = 0, foldable: Collection[str] = FOLDABLE
) -> tuple[Rows, Factorisation]:
    """Fold the widest label column of the ``foldable`` arguments, where that saves work.

    A robust test needs each instrument, so these stay dummies if that takes at most ``robust_moments`` moments.
    """
    rows = (_folded_rows(data, foldable) if intercept else None) or Rows(data, intercept)
    factors = Factorisation(rows.triangle(), rows.layout, rows.n)
    if (fold := rows.layout.fold) and not fold.is_control and factors.k * (factors.d + 1) <= robust_moments:
        return factorise(data, intercept, foldable=set(foldable) - {"instruments"})
    return rows, factors


@dataclass(frozen=True, kw_only=True)
class _Scored(Schema):
    """Category numbers that stand for rows of a table."""

    scores: Tensor

    def design(self, values: Tensor, argument: str) -> Tensor:
        return self.scores.index_select(0, values[:, 0].long())


class _SplicedRows(Rows):
    """The rows, with other tables in the place of one column."""

    def __init__(self, data: Dataset, table: Table, position: int, inserted: list[Table]) -> None:
        before, after = _columns(table, slice(position)), _columns(table, slice(position + 1, None))
        self._spliced = {table.argument: [before, *inserted, after]}
        super().__init__(data, intercept=True)

    def _blocks(self, data: Dataset) -> list[list[Table]]:
        blocks = super()._blocks(data)
        return [[part for table in block for part in self._spliced.get(table.argument, [table])] for block in blocks]


def _columns(table: Table, place: slice) -> Table:
    return Table(table.argument, table.cells[:, place], Schema(table.schema.names[place], table.schema.levels[place]))


def _folded_rows(data: Dataset, foldable: Collection[str]) -> Rows | None:
    columns = [
        (len(levels), table, position)
        for table in data.tables
        for position, levels in enumerate(table.schema.levels)
        if levels and len(levels) >= _FEWEST_CATEGORIES and table.argument in foldable
    ]
    if not columns:
        return None
    count, table, position = max(columns, key=lambda column: column[0])
    others, label = _SplicedRows(data, table, position, []), _columns(table, slice(position, position + 1))
    if count <= _CATEGORIES_PER_COLUMN * others.layout.width:
        return None
    codes, sums = label.cells[:, 0].long(), others.origin.new_zeros(count, others.layout.width)
    for rows, chunk in others.chunks():
        sums.index_add_(0, codes[rows], (chunk * chunk[:, :1]).contiguous())
    totals = data.shards.sum(sums).cpu().numpy()
    weights, is_control = totals[:, 0], table is data.controls
    present, width = weights > 0, others.layout.width - 1
    if present.sum() <= (count - 1 if is_control else width):
        return None  # a control without weight is an error, which names its dummy
    roots, scores = np.sqrt(weights[present, None]), np.zeros((count, width))
    scores[present] = torch.linalg.qr(torch.from_numpy(totals[present] / roots)).Q.numpy()[:, 1:] / roots
    scores = data.shards.first(scores)
    schema = _Scored(label.schema.names * width, (None,) * width, scores=torch.tensor(scores, device=codes.device))
    folded = _SplicedRows(data, table, position, [replace(label, schema=schema)])
    first = 1 if is_control else folded.layout.instruments.start
    start = first + len(_columns(table, slice(position)).schema.design_names)
    means = totals / np.where(present, weights, 1)[:, None] + others.layout.origin
    fold = Fold(label.schema, is_control, slice(start, start + width), scores, weights, means)
    folded.layout, folded.categories = replace(folded.layout, fold=fold), codes
    return folded
