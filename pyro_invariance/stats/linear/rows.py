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
    """A label column whose dummies gave way to a few scores for each category."""

    label: Schema
    is_control: bool
    place: slice
    """Of the scores, among the columns."""
    scores: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    """Of all other columns. Like the scores and weights, they have one row for each category."""

    @property
    def omitted(self) -> int:
        """How many dimensions the dummies span beyond the scores."""
        return int(np.count_nonzero(self.weights)) - 1 - self.scores.shape[1]

    def unfold(self, entries: np.ndarray, by_category: np.ndarray) -> np.ndarray:
        """Entries for the controls, with the first category's for the intercept and the others' for the scores."""
        return np.concatenate(
            [by_category[:1], entries[1 : self.place.start], by_category[1:], entries[self.place.stop :]]
        )


@dataclass(frozen=True)
class Layout:
    """Which columns hold what. The intercept, if any, is the first control."""

    intercept: bool
    controls: slice
    instruments: slice
    predictors: slice
    names: tuple[str, ...]
    origin: np.ndarray
    """One of the rows, which was subtracted from every row so that offsets cost no precision."""
    fold: Fold | None = None

    @property
    def width(self) -> int:
        return len(self.origin)

    @property
    def control_names(self) -> tuple[str, ...]:
        """With every dummy, and without the intercept."""
        names, fold = self.names[self.controls], self.fold
        if fold and fold.is_control:
            names = (*names[: fold.place.start], *fold.label.design_names, *names[fold.place.stop :])
        return names[self.intercept :]


class Rows:
    """The matrix ``[1, controls, instruments, X, y]``, shifted and weighted, in chunks."""

    categories: Tensor
    """Each row's number in the label column of ``layout.fold``, if there is one."""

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
        if intercept:
            # The mean of a few rows, since a fit keeps this. It is exact for a column that is constant.
            few = slice(_ORIGIN_ROWS) if self.weights is None else self.weights.nonzero()[:_ORIGIN_ROWS, 0]
            rows = torch.column_stack([*(_design(table, few) for table in self.tables), self.response[few]])
            self.origin[1:] = rows[:1].sum(0) + (rows - rows[:1]).sum(0) / max(1, len(rows))
            self.origin = self.shards.first(self.origin)
        self.layout = Layout(
            intercept,
            slice(0, first_instrument),
            slice(first_instrument, first_predictor),
            slice(first_predictor, end),
            (*["intercept"] * intercept, *(name for part in names for name in part), "y"),
            self.origin.cpu().numpy(),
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

    def chunks(self, among: Tensor | None = None) -> Iterator[tuple[slice | Tensor, Tensor]]:
        """Pairs of row numbers and their values, of all rows or of those numbered in ``among``."""
        step = _PARTS * max(chunk_rows(self.layout.width, self.device) // 2, self.layout.width // 4)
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

    def scores(self, left: np.ndarray, right: np.ndarray, groups: Tensor | None) -> np.ndarray:
        """``sum s s'`` for ``s = (row @ left) x (row @ right)``, first summed within any groups."""
        first, second = (torch.tensor(side.T, device=self.device) for side in (left, right))
        width = left.shape[1] * right.shape[1]
        total = first.new_zeros(width if groups is None else len(self.group_sizes(groups)), width)
        for rows, chunk in self.chunks():
            products = ((first @ chunk.T)[:, None] * (second @ chunk.T)).flatten(0, 1)
            if groups is None:
                total.addmm_(products, products.T)
            else:
                total.index_add_(0, groups[rows], products.T.contiguous())
        total = self.shards.sum(total)
        return (total if groups is None else total.T @ total).cpu().numpy()

    def group_errors(self, residuals: np.ndarray, groups: Tensor, among: Tensor) -> np.ndarray:
        """The mean square of each column of ``rows @ residuals``, in each group that occurs ``among``."""
        combinations = torch.tensor(residuals, device=self.device)
        sizes = self.group_sizes(groups, among)
        totals = combinations.new_zeros(len(sizes), combinations.shape[1])
        for rows, chunk in self.chunks(among):
            totals.index_add_(0, groups[rows], (chunk @ combinations).square_())
        return (self.shards.sum(totals)[sizes > 0] / sizes[sizes > 0, None]).cpu().numpy()

    def group_sizes(self, groups: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """The weight of each group's rows."""
        weights = torch.ones_like(self.response) if self.weights is None else self.weights
        sizes = weights.new_zeros(int(self.shards.bounds(groups)[1]) + 1)
        return self.shards.sum(sizes.index_add_(0, groups[among], weights[among]))


def is_well_conditioned(triangle: np.ndarray) -> bool:
    """Whether, with columns of length one, no combination of them comes near zero."""
    inverse, failure = dtrtri(triangle)
    with np.errstate(all="ignore"):
        return not failure and bool(np.square(triangle).sum(0) @ np.square(inverse).sum(1) < _WORST_CONDITION**2)


def _design(table: Table, rows: slice | Tensor) -> Tensor:
    return table.schema.design(table.cells[rows].double(), table.argument)
