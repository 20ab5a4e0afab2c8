"""Holding out whole environments: the one way in which estimators are validated under shift."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.agreement import shared_groups
from pyro_invariance.inputs.streams import SAMPLE_ROWS
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.stats.fixed_effects import category_sizes
from pyro_invariance.stats.projection import Standardiser

FOLDS = 4  # each fit keeps most rows, and still has to extrapolate
LARGE_SHIFT = 3.0
"""Where invariance holds, fits guard against shifts so many times those that were held out."""
_RANGES = 8
_LEAST_ROWS = 5
"""In the average environment. Numbers that repeat less often are a measurement, and are cut into ranges."""
_HALF_WEIGHT_ROWS = 10  # the mean error of so few rows is mostly noise
_REMAINING_BIAS = 0.15
"""The share of the ordinary fit's squared bias that may remain, since an invariant fit has to extrapolate too."""
_CHANCE = 3.0
"""A bias is clear if it is this many times what sampling gives."""


def is_labelled(table: Table, shards: Shards = ALONE) -> bool:
    """Whether the distinct rows of a table name environments."""
    few = Table(table.argument, shards.sample(table.cells, SAMPLE_ROWS), table.schema)
    is_text = any(isinstance(levels[0], str | tuple) for levels in table.schema.levels if levels)
    return (is_text and all(table.schema.levels)) or _LEAST_ROWS * (int(few.groups().max()) + 1) <= len(few)


@dataclass(frozen=True)
class Environments:
    """Each row's environment, and the fold in which each environment is held out.

    Similar environments share a fold, so that a validation has to extrapolate, as a prediction under shift will.
    """

    codes: Tensor
    sizes: np.ndarray
    fold: np.ndarray
    """Of each environment; -1 for one without weight."""

    @classmethod
    def of_labels(cls, table: Table, X: Table, weights: Tensor | None = None, shards: Shards = ALONE) -> Environments:
        """Environments are ordered along the direction in which their means of X differ most."""
        codes = shared_groups(shards, table)
        sizes = category_sizes(codes, int(shards.bounds(codes)[1]) + 1, weights, shards)
        standardise = Standardiser(X.schema.design(shards.sample(X.cells, SAMPLE_ROWS), X.argument))
        sums = sizes.new_zeros(len(sizes), len(standardise.centre))
        for start in range(0, len(X), step := chunk_rows(sums.shape[1], sums.device)):
            rows = slice(start, start + step)
            values = standardise(X.schema.design(X.cells[rows].double(), X.argument))
            sums.index_add_(0, codes[rows], values if weights is None else values * weights[rows, None])
        counts = sizes.cpu().numpy()
        present = np.flatnonzero(counts)
        means = shards.sum(sums).cpu().numpy()[present] / counts[present, None]
        return cls.in_order(codes, counts, present[np.argsort(_first_component(means), kind="stable")])

    @classmethod
    def of_ranges(cls, values: Tensor, weights: Tensor | None = None, shards: Shards = ALONE) -> Environments:
        """Ranges of one continuous variable, with equally many rows."""
        few = shards.sample(values, SAMPLE_ROWS).sort().values
        ends = few[len(few) * torch.arange(1, _RANGES, device=few.device) // _RANGES]
        codes = torch.bucketize(values.contiguous(), ends - 1e-9 * few.std())  # equal values stay together
        sizes = category_sizes(codes, _RANGES, weights, shards).cpu().numpy()
        return cls.in_order(codes, sizes, np.flatnonzero(sizes))

    @classmethod
    def of(cls, table: Table, X: Table) -> Environments:
        """Labels as they are. Measurements are cut along the combination of them that moves X most."""
        if is_labelled(table):
            return cls.of_labels(table, X)
        anchors, predictors = (Standardiser(values)(values) for values in (as_anchors(table).design(), X.design()))
        slopes = torch.linalg.pinv(anchors.T @ anchors, hermitian=True) @ (anchors.T @ predictors)
        return cls.of_ranges(anchors.new_tensor(_first_component((anchors @ slopes).cpu().numpy())))

    @classmethod
    def in_order(cls, codes: Tensor, sizes: np.ndarray, order: np.ndarray) -> Environments:
        fold = np.full(len(sizes), -1)
        fold[order] = np.arange(len(order)) * min(FOLDS, len(order)) // len(order)
        return cls(codes, sizes, fold)

    def __len__(self) -> int:
        return int(np.sum(self.fold >= 0))

    def take(self, rows: Tensor) -> Environments:
        """For a sample of the rows."""
        sizes = self.codes[rows].bincount(minlength=len(self.sizes)).double().cpu().numpy()
        order = np.argsort(self.fold, kind="stable")
        return self.in_order(self.codes[rows], sizes, order[sizes[order] > 0])

    def folds(self) -> list[Tensor]:
        """For each fold, which rows it holds out."""
        of_rows = torch.as_tensor(self.fold, device=self.codes.device)[self.codes]
        return [of_rows == fold for fold in range(int(self.fold.max()) + 1)]

    def errors(self, residuals: np.ndarray) -> HeldOutErrors:
        """From each row's held-out residuals, shape (n, models)."""
        codes, present = self.codes.cpu().numpy(), self.sizes > 0
        sums = [[np.bincount(codes, one**power, len(present)) for one in residuals.T] for power in (1, 2)]
        return HeldOutErrors(self.sizes[present], *(np.array(sums)[..., present] / self.sizes[present]).mT)


def as_anchors(table: Table) -> Table:
    """Environments as one label column, and measurements as numbers, however either was read."""
    if is_labelled(table):
        if all(table.schema.levels) and len(table.schema.names) == 1:
            return table
        codes = table.groups()
        return Table(table.argument, codes[:, None], Schema((table.argument,), (tuple(range(int(codes.max()) + 1)),)))
    levels = table.schema.levels[0]
    if len(table.schema.names) > 1 or not levels:
        return table
    values = table.values.new_tensor(np.array(levels).astype(float))[table.codes(0), None]
    return Table(table.argument, values, Schema(table.schema.names, (None,)))


def _first_component(rows: np.ndarray) -> np.ndarray:
    """With a sign that the order of the columns does not affect."""
    centred = rows - rows.mean(0)
    scores = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    return scores * np.sign(scores[abs(scores).argmax()])


def environment_weights(sizes: np.ndarray) -> np.ndarray:
    """Environments count equally, unless they are too small for their errors to mean much."""
    weights = sizes / (sizes + _HALF_WEIGHT_ROWS)
    return weights / weights.sum()


class HeldOutErrors(NamedTuple):
    """The mean residual and the mean squared residual, shape (environments, models)."""

    sizes: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return environment_weights(self.sizes) @ self.squares

    @property
    def bias(self) -> np.ndarray:
        """The squared mean residual: the part of the error that grows with a shift."""
        return environment_weights(self.sizes) @ self.means**2

    @property
    def chance(self) -> np.ndarray:
        """The bias that sampling alone would show."""
        return environment_weights(self.sizes) / self.sizes @ (self.squares - self.means**2)

    def removes_bias(self, ordinary: int) -> np.ndarray:
        """For each model: whether the ordinary one has a clear bias in new environments, and this one nearly none."""
        chance = self.chance[ordinary]  # a model's own would excuse one that only adds noise
        excess = self.bias - chance
        is_clear = excess[ordinary] > _CHANCE * chance
        return is_clear & (excess <= _REMAINING_BIAS * excess[ordinary])

    def cautious_best(self) -> int:
        """Of models in order of boldness, the first whose error is within one standard error of the least."""
        weights = environment_weights(self.sizes)
        gaps = self.squares - self.squares[:, [self.error.argmin()]]
        variances = weights**2 @ (gaps - weights @ gaps) ** 2 / max(1e-9, 1 - weights @ weights)
        return int(np.argmax(weights @ gaps <= np.sqrt(variances)))
