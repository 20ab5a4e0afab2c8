"""From a data set to its rows and their factorisation, without the dummies of large labels.

Label controls are absorbed: their effects are subtracted from every other column. The widest label among the
instruments is folded: its dummies reach the other columns only through its effects on them, so a basis of those
effects can stand in for the dummies. The rest of their span only uses up degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.stats.fixed_effects import (
    MOST_DUMMIES,
    FixedEffects,
    category_sizes,
    count_effects,
    label_positions,
    without_singletons,
)
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Absorbed, Fold, Rows
from pyro_invariance.stats.projection import CollinearError

_FEWEST_FOLDED = 64
_CATEGORIES_PER_COLUMN = 2


def tidy_labels(data: Dataset, intercept: bool) -> Dataset:
    """Drop the categories whose rows all weigh zero. With no intercept, one label keeps its first category."""
    X, instruments, controls = data.predictors, data.instruments, data.controls
    if (weights := data.weights()) is not None:
        X, instruments = (_without_weightless(table, weights, data) for table in (X, instruments))
        controls = None if controls is None else _without_weightless(controls, weights, data)
    if not intercept and controls is not None and any(controls.schema.levels):
        controls = _with_first_category(controls)
    elif not intercept:
        X, instruments = _with_first_category(X), _with_first_category(instruments)
    return replace(data, predictors=X, instruments=instruments, controls=controls)


def _without_weightless(table: Table, weights: Tensor, data: Dataset) -> Table:
    for position in label_positions(table.schema):
        codes, levels = table.codes(position), list(table.schema.levels)
        present = category_sizes(codes, len(labels := levels[position] or ()), weights, data.shards) > 0
        if not present.all():
            levels[position] = tuple(label for label, flag in zip(labels, present.tolist(), strict=True) if flag)
            cells = table.values.clone()
            cells[:, position] = (present.cumsum(0) - 1).clamp(min=0)[codes]
            table = replace(table, cells=cells, schema=replace(table.schema, levels=tuple(levels)))
    return table


def _with_first_category(table: Table) -> Table:
    """Of the widest label."""
    if not (positions := label_positions(schema := table.schema)):
        return table
    widest = max(positions, key=lambda position: len(schema.levels[position] or ()))
    return replace(table, schema=replace(schema, complete=schema.names[widest]))


def factorise(data: Dataset, intercept: bool, fold: bool = True) -> tuple[LabelledRows, Factorisation]:
    """Small labels among the controls stay dummies, unless other labels overlap with them."""
    schema = Schema((), ()) if data.controls is None else data.controls.schema
    large, every = label_positions(schema, MOST_DUMMIES), label_positions(schema)
    try:
        return _factorise(data, intercept, large, fold)
    except CollinearError:
        if len(every) < 2 or every == large:
            raise
        return _factorise(data, intercept, every, fold)


def _factorise(data: Dataset, intercept: bool, absorbed: list[int], fold: bool) -> tuple[LabelledRows, Factorisation]:
    labels, controls = [], []
    if data.controls is not None:
        labels = [_Label.of(data.controls, position) for position in absorbed]
        controls = [data.controls.without(absorbed)]
    intercept = intercept or bool(labels)  # absorbed labels span it
    rows = _folded_rows(data, controls, labels) if fold and intercept else None
    rows = rows or LabelledRows(data, intercept, controls, [data.instruments])
    if labels and data.controls is not None:
        rows.absorb(labels, data.controls.schema, absorbed)
    return rows, Factorisation(rows.triangle(), rows.layout, rows.n)


@dataclass(frozen=True)
class _Label:
    codes: Tensor
    count: int

    @classmethod
    def of(cls, table: Table, position: int) -> _Label:
        return cls(table.codes(position), len(table.schema.levels[position] or ()))


@dataclass(frozen=True, kw_only=True)
class _Scored(Schema):
    """Category numbers that stand for rows of a table."""

    scores: Tensor

    def design(self, values: Tensor, argument: str) -> Tensor:
        return self.scores.index_select(0, values[:, 0].long())


class LabelledRows(Rows):
    """The rows with these tables as controls and instruments, less the effects of any absorbed labels."""

    folded: _Label

    def __init__(self, data: Dataset, intercept: bool, controls: list[Table], instruments: list[Table]) -> None:
        self._tables = [controls, instruments, [data.predictors]]
        self._absorbed: list[tuple[Tensor, Tensor]] = []
        super().__init__(data, intercept)
        self.counted = torch.ones_like(self.response, dtype=torch.bool) if self.weights is None else self.weights > 0

    def _blocks(self, data: Dataset) -> list[list[Table]]:
        return self._tables

    def effects(self, labels: list[_Label]) -> tuple[FixedEffects, Tensor, Tensor]:
        """The labels' equations, and the sums and effects of every column but the intercept."""
        codes, counts = [label.codes for label in labels], [label.count for label in labels]
        equations = FixedEffects(codes, counts, self.weights, self.shards)
        sums = self.origin.new_zeros(sum(counts), self.layout.width - 1)
        squares = torch.zeros_like(sums[0])
        for rows, chunk in self.chunks(at_least=len(sums)):
            squares += chunk[:, 1:].square().sum(0)
            sums += equations.sums(chunk[:, 1:] * chunk[:, :1], *(some[rows] for some in codes))
        sums = self.shards.sum(sums)
        return equations, sums, equations.solve(sums, self.shards.sum(squares))

    def absorb(self, labels: list[_Label], schema: Schema, positions: list[int]) -> None:
        equations, sums, effects = self.effects(labels)
        codes, given = [label.codes for label in labels], self.n
        self._absorbed = list(
            zip(codes, (part.T.contiguous() for part in effects.split(equations.counts)), strict=True)
        )
        self.counted = without_singletons(codes, equations.counts, self.counted, self.shards)
        self.n = int(self.shards.sum(self.counted.sum()))
        count = sum(count_effects(label.codes, label.count, self.counted, self.shards) for label in labels)
        by_mean = sums[: labels[0].count].sum(0).square() / equations.sizes[0].sum()
        explained = np.pad(((sums * effects).sum(0) - by_mean).clamp(min=0).cpu().numpy(), (1, 0))
        by_label = [np.pad(part.cpu().numpy(), ((0, 0), (1, 0))) for part in effects.split(equations.counts)]
        absorbed = Absorbed(schema, dict(zip(positions, by_label, strict=True)), explained, count, given - self.n)
        self.layout = replace(self.layout, absorbed=absorbed)

    def _assemble(self, rows: slice | Tensor) -> Tensor:
        chunk = super()._assemble(rows)
        for codes, effects in self._absorbed:
            chunk.T[1:] -= effects.gather(1, codes[rows].expand(len(effects), -1))
        return chunk


def _folded_rows(data: Dataset, controls: list[Table], labels: list[_Label]) -> LabelledRows | None:
    table = data.instruments
    position = max(range(len(table.schema.names)), key=lambda column: len(table.schema.levels[column] or ()))
    if len(table.schema.levels[position] or ()) < _FEWEST_FOLDED:
        return None
    label, rest = _Label.of(table, position), table.without([position])
    others = LabelledRows(data, True, controls, [rest])
    if label.count <= _CATEGORIES_PER_COLUMN * others.layout.width:
        return None
    equations, _, effects = others.effects([label, *labels])
    roots = effects.new_tensor(equations.sizes[0]).sqrt()[:, None]
    basis = torch.linalg.qr(torch.cat([roots, roots * effects[: label.count]], 1)).Q
    scores, width = data.shards.first(basis[:, 1:] / roots), effects.shape[1]
    schema = _Scored((table.schema.names[position],) * width, (None,) * width, scores=scores)
    rows = LabelledRows(data, True, controls, [rest, replace(table.columns([position]), schema=schema)])
    shared = max((equations.components(0, other + 1) for other in range(len(labels))), default=1)
    end = rows.layout.instruments.stop
    rows.layout, rows.folded = replace(rows.layout, fold=Fold(slice(end - width, end), label.count - shared)), label
    return rows
