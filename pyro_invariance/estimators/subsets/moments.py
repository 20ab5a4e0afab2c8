"""Least squares on many sets at once, and the robust test of equal coefficients, from each environment's sums.

Rows are ``(1, design, response)``. A batch of sets is an ``index`` of shape (b, k + 1) into these columns, which
starts at the intercept and ends at the response; a residual is the ``weights`` of those columns.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_invariance.estimators.subsets.tails import log_chi2_tail
from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.rows.chunks import chunk_rows

_JITTER = 1e-12  # above the rounding of a mean product, so that redundant columns still factorise
_REDUNDANT = 1e-9  # a column with less of its variance left than this adds nothing to the rank
_WIDEST_TABULATED = 26  # fourth moments grow with the fourth power of the width


@dataclass(frozen=True)
class Units:
    """The mean and spread of each column. A constant one has spread zero, and becomes zero."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, columns: Tensor) -> Units:
        centre = columns.mean(0)
        spread = (columns - centre).square_().mean(0).sqrt()
        return cls(centre, spread.masked_fill(constant_columns(columns), 0))

    @property
    def inverse(self) -> Tensor:
        return torch.where(self.spread > 0, 1 / self.spread, 0)

    def standardise(self, columns: Tensor) -> Tensor:
        return (columns - self.centre).mul_(self.inverse)


def with_intercept(columns: Tensor) -> Tensor:
    return pad(columns, (1, 0), value=1.0)


def submatrices(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.take(index[:, :, None] * len(matrix) + index[:, None, :])


def factorise(products: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky factors and ranks of a batch of mean products of standardised columns."""
    factors = torch.linalg.cholesky(_add_to_diagonal(products.clone(), _JITTER))
    return factors, (factors.diagonal(dim1=1, dim2=2).square() > _REDUNDANT).sum(1)


def _add_to_diagonal(matrices: Tensor, amount: Tensor | float) -> Tensor:
    matrices.diagonal(dim1=1, dim2=2).add_(amount)
    return matrices


def sums_by_cluster(scores: Tensor, clusters: Tensor | None) -> Tensor:
    """Along the last dimension. Without clusters, each row is its own."""
    if clusters is None:
        return scores
    present, codes = clusters.unique(return_inverse=True)
    return scores.new_zeros(*scores.shape[:-1], len(present)).index_add_(-1, codes, scores)


def hansen_test(blocks: Iterable[tuple[Tensor, Tensor, int]]) -> Tensor:
    """``min_b sum_e n_e (u_e - G_e b)' M_e^-1 (u_e - G_e b)`` for a batch, from each environment's M, [G u] and n."""
    total: Any = 0
    for variance, moments, n in blocks:
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(variance), moments, upper=False)
        total = total + n * whitened.mT @ whitened
    # The least value of the quadratic in b is the square of its last Cholesky pivot.
    jitter = _JITTER * (1 + total.diagonal(dim1=1, dim2=2))
    return torch.linalg.cholesky(_add_to_diagonal(total, jitter))[:, -1, -1].square()


def quadratic(matrices: Tensor, weights: Tensor) -> Tensor:
    return ((matrices * weights[:, None, :]).sum(2) * weights).sum(1).clamp_min(0)


@dataclass(frozen=True)
class Fits:
    """The least-squares fits of a batch of sets, in standardised units."""

    index: Tensor
    weights: Tensor
    mean_square: Tensor
    factors: Tensor
    rank: Tensor

    @classmethod
    def of(cls, products: Tensor, index: Tensor) -> Fits:
        own = submatrices(products, index)
        factors, rank = factorise(own[:, :-1, :-1])
        weights = pad(-torch.cholesky_solve(own[:, :-1, -1:], factors)[:, :, 0], (0, 1), value=1.0)
        return cls(index, weights, quadratic(own, weights), factors, rank)


@dataclass(frozen=True)
class Adjustment:
    """For a response that was itself estimated. Both parts refer to an environment's own standardised columns."""

    scores: Tensor
    """Shape (n, 1 + d): what each row adds to its score ``(1, x) * residual``."""
    variance: Tensor
    """Shape (1 + d, 1 + d): what is added to the sum of the scores' squares."""


class Environment:
    """One environment's rows, kept in its own units so that a far shift from the ``pooled`` ones costs no precision."""

    def __init__(self, rows: Tensor, pooled: Units, adjustment: Adjustment | None, clusters: Tensor | None) -> None:
        own = Units.of(rows)
        self.n, self.adjustment, self.clusters = len(rows), adjustment, clusters
        self.columns = pad(own.standardise(rows).T, (0, 0, 1, 0), value=1.0).contiguous()
        self.products = self.columns @ self.columns.T / self.n
        # A pooled column is its shift plus its stretch times the environment's own column.
        self.shift = with_intercept(pooled.standardise(own.centre))
        self.stretch = pad(own.spread * pooled.inverse, (1, 0))
        self.cross = self.products * self.stretch + self.products[:, :1] * self.shift
        self.pooled_products = self.stretch[:, None] * self.cross + self.shift[:, None] * self.cross[:1]

    def own_weights(self, fits: Fits) -> Tensor:
        weights = fits.weights * self.stretch[fits.index]
        weights[:, 0] = (fits.weights * self.shift[fits.index]).sum(1)
        return weights

    def scattered(self, index: Tensor, weights: Tensor) -> Tensor:
        """The weights among all columns."""
        return weights.new_zeros(len(weights), len(self.columns)).scatter_(1, index, weights)

    def score_products(self, index: Tensor, weights: Tensor, n_sets: int) -> Tensor:
        """The mean products of the scores ``(1, x) * residual``, from fourth moments if that pays for so many sets."""
        regressors, width = index[:, :-1], len(self.columns)
        if self.clusters is not None:
            step = max(1, chunk_rows(self.n * index.shape[1] // 16, index.device) // 4)
            total = torch.cat(list(map(self._from_clusters, index.split(step), weights.split(step))))
            return (
                total + (0 if self.adjustment is None else submatrices(self.adjustment.variance, regressors))
            ) / self.n
        tabulate = width <= _WIDEST_TABULATED and min(n_sets, self.n) > width**2 / 4
        total = self._from_sums(index, weights) if tabulate else self._from_rows(index, weights)
        if self.adjustment is not None:
            total += submatrices(self._adjustment_products, regressors)
        return total / self.n

    def _from_clusters(self, index: Tensor, weights: Tensor) -> Tensor:
        values = self.columns[index]
        scores = values[:, :-1] * (weights[:, None, :] @ values)
        if self.adjustment is not None:
            scores += self.adjustment.scores.T[index[:, :-1]]
        sums = sums_by_cluster(scores, self.clusters)
        return sums @ sums.mT

    def _from_rows(self, index: Tensor, weights: Tensor) -> Tensor:
        total = weights.new_zeros(len(index), index.shape[1] - 1, index.shape[1] - 1)
        step = 4 * chunk_rows(index.numel(), index.device)
        for rows in (slice(start, start + step) for start in range(0, self.n, step)):
            values = self.columns[:, rows][index]
            scores = values[:, :-1] * (weights[:, None, :] @ values)
            total.baddbmm_(scores, scores.mT)
            if self.adjustment is not None:
                mixed = scores @ self.adjustment.scores[rows].T[index[:, :-1]].mT
                total += mixed + mixed.mT
        return total

    def _from_sums(self, index: Tensor, weights: Tensor) -> Tensor:
        first, second, places, sums = self._fourth_moments
        weights = self.scattered(index, weights)
        terms = weights[:, first] * weights[:, second] * (1 + (first != second))
        entries = (terms if self.adjustment is None else torch.cat([terms, weights], 1)) @ sums
        wanted = submatrices(places, index[:, :-1])
        return entries.gather(1, wanted.flatten(1)).view(wanted.shape)

    @cached_property
    def _fourth_moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pairs of columns, the number of each pair, and the sums that the scores' products are linear in."""
        width, device = len(self.columns), self.columns.device
        first, second = torch.triu_indices(width, width, device=device)
        places = first.new_empty(width, width)
        places[first, second] = places[second, first] = torch.arange(len(first), device=device)
        sums = self.columns.new_zeros(len(first) + width * (self.adjustment is not None), len(first))
        step = chunk_rows(len(first), device)
        for rows in (slice(start, start + step) for start in range(0, self.n, step)):
            values = self.columns[:, rows]
            pairs = values[first] * values[second]
            sums[: len(first)].addmm_(pairs, pairs.T)
            if self.adjustment is not None:
                added = pad(self.adjustment.scores[rows], (0, 1)).T
                sums[len(first) :].addmm_(values, (values[first] * added[second] + added[first] * values[second]).T)
        return first, second, places, sums

    @cached_property
    def _adjustment_products(self) -> Tensor:
        assert self.adjustment is not None
        return self.adjustment.scores.T @ self.adjustment.scores + self.adjustment.variance


class Moments:
    """The sums of several environments, each given by its row numbers; ``n_sets`` says how much work will follow."""

    def __init__(
        self,
        design: Tensor,
        response: Tensor,
        environments: Sequence[Tensor],
        n_sets: int,
        clusters: Tensor | None,
        adjustments: Sequence[Adjustment] | None = None,
    ) -> None:
        rows = torch.column_stack([design, response])
        self.units, self.n_sets = Units.of(rows), n_sets
        self.environments = [
            Environment(
                rows.index_select(0, own),
                self.units,
                adjustments[position] if adjustments else None,
                None if clusters is None else clusters[own],
            )
            for position, own in enumerate(environments)
        ]
        self.n = sum(environment.n for environment in self.environments)
        self.products = torch.stack([part.n / self.n * part.pooled_products for part in self.environments]).sum(0)

    def fit(self, columns: Tensor) -> Fits:
        """Pooled least squares on an intercept and each row of design columns."""
        return Fits.of(self.products, pad(pad(columns + 1, (1, 0)), (0, 1), value=len(self.products) - 1))

    def equal_coefficients(self, fits: Fits) -> np.ndarray:
        """Log p-values of the score test for interactions of ``(1, x)`` with the environment, with sandwich variance.

        That statistic equals Hansen's J, ``min_b sum_e (u_e - G_e b)' M_e^-1 (u_e - G_e b)``, where u, G and M are
        the sums of ``x r``, ``x x'`` and ``r^2 x x'``. In this form its cost is linear in the number of environments.
        """
        index = fits.index

        def block(environment: Environment) -> tuple[Tensor, Tensor, int]:
            weights = environment.own_weights(fits)
            variance = environment.score_products(index, weights, self.n_sets)
            # Directions in which the environment has no variation, or no residual, must not divide by zero.
            floor = 1e-7 * fits.mean_square + 1e-13 * (1 + weights.square().sum(1))
            moments = submatrices(environment.cross, index)[:, :-1]
            moments[:, :, -1] = (moments * fits.weights[:, None, :]).sum(2)
            return _add_to_diagonal(variance, floor[:, None]), moments, environment.n

        df = sum(factorise(submatrices(part.products, index[:, :-1]))[1] for part in self.environments) - fits.rank
        return log_chi2_tail(hansen_test(map(block, self.environments)).cpu().numpy(), df.cpu().numpy())
