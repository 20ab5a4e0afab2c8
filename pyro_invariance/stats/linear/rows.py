"""The only code of the linear family that touches the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg.lapack import dpotrf, dtrtri
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.rows.chunks import chunk_rows

# Cross-products square the condition number. Up to this one they still give ten digits.
_WORST_CONDITION = 1e3
_PARTS = 4
_ORIGIN_ROWS = 64
MAX_COLUMNS = 5000


@dataclass(frozen=True)
class Fold:
    """A label among the instruments, whose dummies gave way to a few scores for each category."""

    place: slice
    """Of the scores, among the columns."""
    rank: int
    """Of the dummies, beyond the intercept and the absorbed labels."""


@dataclass(frozen=True)
class Absorbed:
    """Label controls whose effects were subtracted from every other column."""

    schema: Schema
    """Of all controls."""
    effects: dict[int, np.ndarray]
    """By a label's position in the schema: its effects (categories, columns)."""
    explained: np.ndarray
    """The sum of squares that each column lost."""
    count: int
    """The degrees of freedom used, beyond the intercept's."""
    singletons: int

    @property
    def names(self) -> list[str]:
        return [self.schema.names[position] for position in self.effects]

    def with_dummies(self, entries: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """The coefficients of the intercept and all controls, from those of the columns and a residual's weights."""
        intercept, rest, parts = entries[:1].copy(), entries[1:], []
        for position, (name, levels) in enumerate(zip(self.schema.names, self.schema.levels, strict=True)):
            if position in self.effects:
                own = self.effects[position] @ residual
                intercept += own[:1]
                parts.append((own - own[:1])[self.schema.first_dummy(name) :])
            else:
                width = 1 if levels is None else len(levels) - self.schema.first_dummy(name)
                parts.append(rest[:width])
                rest = rest[width:]
        if self.schema.complete is not None:
            parts[self.schema.names.index(self.schema.complete)] += intercept
            intercept = np.zeros_like(intercept)
        return np.concatenate([intercept, *parts])

    def is_column(self) -> np.ndarray:
        """For each dummy or number among the controls, whether it is one of the columns."""
        columns = zip(self.schema.names, self.schema.levels, strict=True)
        widths = [1 if levels is None else len(levels) - self.schema.first_dummy(name) for name, levels in columns]
        return np.repeat([position not in self.effects for position in range(len(widths))], widths)


@dataclass(frozen=True)
class ColumnLayout:
    """Which columns hold what. The intercept, if any, is the first control."""

    intercept: bool
    controls: slice
    instruments: slice
    predictors: slice
    names: tuple[str, ...]
    origin: np.ndarray
    """A typical row, which was subtracted from every row so that offsets cost no precision."""
    rounding: np.ndarray
    """The relative precision of each column."""
    fold: Fold | None = None
    absorbed: Absorbed | None = None

    @property
    def width(self) -> int:
        return len(self.origin)


class Rows:
    """The matrix ``[1, controls, instruments, X, y]``, shifted and weighted, in chunks."""

    def __init__(self, data: Dataset, intercept: bool) -> None:
        blocks = self._blocks(data)
        self.tables = [table for block in blocks for table in block]
        self.response, self.weights = data.response, data.weights()
        self.device, self.shards = data.response.device, data.shards
        self.n = data.n if self.weights is None else int(self.shards.sum(self.weights.count_nonzero()))
        names = [[name for table in block for name in table.schema.design_names] for block in blocks]
        end = intercept + sum(map(len, names))
        if end > MAX_COLUMNS:
            widest = max(self.tables, key=lambda table: len(table.schema.design_names))
            raise ValueError(
                f"The data has {end:,} columns once labels are dummies, most of them in {widest.argument}; "
                f"the limit is {MAX_COLUMNS:,}. Merge categories or drop columns."
            )
        first_predictor = end - len(names[-1])
        first_instrument = first_predictor - len(names[-2])
        self.intercept = intercept
        self.origin = self.response.new_zeros(end + 1)
        counted = None if self.weights is None else self.weights.nonzero()[:, 0]
        step = max(1, len(self.response if counted is None else counted) // _ORIGIN_ROWS)
        few = slice(None, None, step) if counted is None else counted[::step]
        rows = torch.column_stack([*(_design(table, few) for table in self.tables), self.response[few]]).cpu().numpy()
        rows = np.concatenate(self.shards.gather(rows))
        if intercept:
            # The mean of a few rows, since a fit keeps this. It is exact for a column that is constant.
            self.origin[1:] = self.origin.new_tensor(rows[0] + (rows - rows[0]).mean(0))
        self.layout = ColumnLayout(
            intercept,
            slice(0, first_instrument),
            slice(first_instrument, first_predictor),
            slice(first_predictor, end),
            (*["intercept"] * intercept, *(name for part in names for name in part), "y"),
            self.origin.cpu().numpy(),
            np.concatenate([np.zeros(int(intercept)), _rounding(rows)]),
        )

    def _blocks(self, data: Dataset) -> list[list[Table]]:
        """The tables of the controls, of the instruments and of X."""
        return [[] if data.controls is None else [data.controls], [data.instruments], [data.predictors]]

    def _assemble(self, rows: slice | Tensor) -> Tensor:
        response = self.response[rows, None]
        columns = response.new_empty(len(self.origin), len(response))  # long columns multiply fastest
        columns[: self.intercept] = 1
        start = int(self.intercept)
        for block in (*(_design(table, rows) for table in self.tables), response):
            place = slice(start, start := start + block.shape[1])
            torch.sub(block.T, self.origin[place, None], out=columns[place])
        return columns.T

    def chunks(
        self, among: Tensor | None = None, at_least: int = 0, widened: int = 0
    ) -> Iterator[tuple[slice | Tensor, Tensor]]:
        """Pairs of row numbers and their values, of all rows or of those numbered in ``among``.

        A chunk has ``at_least`` so many rows, and leaves room for being ``widened`` to so many columns.
        """
        width = max(self.layout.width, widened)
        step = max(at_least, _PARTS * max(chunk_rows(width, self.device) // 2, width // 4))
        everything = (slice(start, start + step) for start in range(0, len(self.response), step))
        for rows in everything if among is None else among.split(step):
            chunk = self._assemble(rows)
            yield rows, chunk if self.weights is None else chunk.mul_(self.weights[rows, None].sqrt())

    def triangle(self, among: Tensor | None = None) -> np.ndarray:
        """A square matrix with the same cross-products as the rows, which then stands in for them."""
        width = self.layout.width
        gram = self.origin.new_zeros(width, width)
        for _, chunk in self.chunks(among):
            # A product with so small a result runs on one thread; a batch of them runs on all.
            count = math.gcd(len(chunk), _PARTS)
            parts = chunk.T.reshape(width, count, len(chunk) // count).transpose(0, 1)
            gram += (parts @ parts.mT).sum(0)
        factor, failure = dpotrf(self.shards.sum(gram).cpu().numpy())
        if not failure and is_well_conditioned(factor):
            return factor
        triangle = self.origin.new_zeros(width, width)
        for _, chunk in self.chunks(among):
            triangle = torch.linalg.qr(torch.cat([triangle, chunk]), mode="r").R
        return torch.linalg.qr(torch.cat(self.shards.gather(triangle)), mode="r").R.cpu().numpy()


def is_well_conditioned(triangle: np.ndarray) -> bool:
    """Whether, with columns of length one, no combination of them comes near zero."""
    inverse, failure = dtrtri(triangle)
    with np.errstate(all="ignore"):
        return not failure and bool(np.square(triangle).sum(0) @ np.square(inverse).sum(1) < _WORST_CONDITION**2)


def _rounding(rows: np.ndarray) -> np.ndarray:
    """Judged by the values, since a table of mixed types has widened its single-precision columns."""
    with np.errstate(over="ignore"):
        single = rows.astype(np.float32)
    is_single = (single == rows).all(0) & (single.view(np.int32) & 7).any(0) & (rows != rows.round()).any(0)
    return np.where(is_single, 2.0**-24, 2.0**-53)


def _design(table: Table, rows: slice | Tensor) -> Tensor:
    return table.schema.design(table.cells[rows].double(), table.argument)
