"""A robust Anderson-Rubin test for a label with too many categories to estimate the scatter of their moments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.rows.shards import ALONE
from pyro_invariance.stats.fixed_effects import category_sizes
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.stats.linear.anderson_rubin import AndersonRubin, ChiSquareTest, Intervals
from pyro_invariance.stats.linear.design import LabelledRows
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.null_law import InvarianceTest


class CategoryNoise:
    """What each row, or each of the ``cells`` of dependent rows, adds to ``|P r|^2`` on its own.

    P is taken to weigh rows as the label's dummies would. That is exact for a lone label and, whatever the other
    columns, right on average for noise of constant variance.
    """

    def __init__(self, data: Factorisation, rows: LabelledRows, cells: Tensor | None) -> None:
        self.rows, self.cells, self.codes, self.count = rows, cells, rows.folded.codes, rows.folded.count
        self.share = data.k / self.count
        self._scales = category_sizes(self.codes, self.count, rows.weights, rows.shards).rsqrt()
        self.leverage = float(
            (1 / category_sizes(self.codes, self.count, rows.counted, rows.shards).clamp(min=1)).mean()
        )

    def forms(self, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a residual ``basis @ b``: these terms' sum as a form in b, and the variance of the rest in ``b x b``."""
        rows, width = self.rows, basis.shape[1]
        weights = rows.origin.new_tensor(basis)
        terms = torch.cat([chunk @ weights * chunk[:, :1] for _, chunk in rows.chunks()])
        terms, codes, shards = terms * self._scales[self.codes, None], self.codes, rows.shards
        if self.cells is not None:
            length = int(rows.shards.bounds(self.cells)[1]) + 1
            terms = shards.sum(group_sums(terms, self.cells, length))
            codes = codes.new_zeros(length).scatter_(0, self.cells, codes)
            codes, shards = torch.stack(shards.gather(codes)).amax(0), ALONE  # each process now has every cell
        by_category, alone = terms.new_zeros(self.count, width**2), terms.new_zeros(width**2, width**2)
        for some, numbers in zip(*(part.split(2**20 // width**2) for part in (terms, codes)), strict=True):
            squares = (some[:, :, None] * some[:, None]).flatten(1)
            by_category.index_add_(0, numbers, squares)
            alone.addmm_(squares.T, squares)
        by_category, alone = shards.sum(by_category), shards.sum(alone)
        mean, variance = by_category.sum(0).reshape(width, width), 2 * (by_category.T @ by_category - alone)
        return self.share * mean.cpu().numpy(), self.share * variance.cpu().numpy()


class JackknifeAndersonRubin(AndersonRubin):
    """``|P r|^2`` without the terms that pair a row with itself, put on the scale of a chi-square law.

    After Crudu, Mellace and Sándor (2021). Free coefficients take their LIML values.
    """

    def __init__(self, data: Factorisation, noise: CategoryNoise, inflation: float) -> None:
        super().__init__(data)
        mean, variance = noise.forms(self.basis)
        self._mean, self._variance = inflation * mean, inflation**2 * variance

    def least(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, residuals = super().least(spans)
        k, squares = self.data.k, (residuals[:, :, None] * residuals[:, None]).reshape(len(spans), -1)
        means, variances = squares @ self._mean.ravel(), (squares @ self._variance * squares).sum(1)
        excess = np.square(residuals @ self.moments.T).sum(1) - means
        # Where every category lies within one cluster, no pair of independent terms is left to test.
        testable = variances > 1e-9 * means**2 / k
        statistics = k + excess * np.sqrt(2 * k / np.where(testable, variances, np.inf))
        return statistics.clip(min=0) * testable, residuals

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        return super().test(span, "chi2")

    def conf_sets(self, positions: Sequence[int], alpha: float, critical: str) -> list[Intervals]:
        return [self.invert(self.p_values, position, alpha) for position in positions]

    def likelihood_ratios(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise ValueError(
            f"There is no robust likelihood-ratio test for {self.data.k:,} instruments that come from a label. "
            'Use method="ar", or covariance="classical" if the noise has constant variance.'
        )

    def rank_at_most(self, rank: int) -> ChiSquareTest:
        direction = np.eye(self.data.d + 1)[None, :, rank, None]
        return ChiSquareTest.of(self.least(direction)[0][0], self.data.k - rank)
