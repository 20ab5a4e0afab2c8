"""Penalised spline regression at every weight of a smoothed moment penalty."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy import linalg
from scipy.special import ndtr
from torch import Tensor

from pyro_invariance.estimators.nile.additive import AdditiveSplines, Smoother
from pyro_invariance.inputs.streams import Streams
from pyro_invariance.rows.chunks import chunk_rows, in_steps
from pyro_invariance.rows.lazy import Matrix, rowwise, total
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.groups import count_categories, group_shares, group_sums
from pyro_invariance.stats.host import product
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.price import Price
from pyro_invariance.stats.projection import centred, cross

_LEAST_OLS_SHARE = 1e-6


class SplinePath:
    """The fits at every weight, from one pass over the rows. A residual is a combination of ``[B, y]``."""

    def __init__(
        self,
        rows: Streams,
        splines: AdditiveSplines,
        of_instruments: AdditiveSplines,
        smoothing: float | str,
        instrument_smoothing: float | str,
        controls: ControlSpace | None,
    ) -> None:
        self.n, self.mean = rows.shards.n_rows(rows.response), float(rows.shards.mean(rows.response))
        self.variance = rows.shards.std(rows.response) ** 2 * (1 - 1 / self.n)
        self.splines, k = splines, splines.size + 1
        self.n_dummies = sum(basis.size - 1 for basis in of_instruments.bases if basis.degree == 1)

        self.free_rows, given = self.n - (controls.rank if controls else 0), rows.instruments.values
        count = 0 if controls else count_categories(rows.instruments.sample)  # a lone label needs no dummies

        def design(x: Tensor, y: Tensor, a: Tensor) -> Tensor:
            columns = y.new_zeros(len(y), k + (0 if count else of_instruments.size))
            splines.fill(columns[:, : k - 1], x)
            columns[:, k - 1] = y - self.mean
            if not count:
                of_instruments.fill(columns[:, k:], a)
            return columns

        def products(x: Tensor, y: Tensor, a: Tensor) -> Tensor:
            gram = (columns := design(x, y, a)).T @ columns
            return torch.cat([gram, group_sums(columns, a, count)]) if count else gram

        if controls:
            sums = _products_given(rowwise(design, rows.predictors.values, rows.response, given), controls)
        else:
            summed = in_steps(products, chunk_rows((k + (0 if count else of_instruments.size)) // 4, given.device))
            sums = total(summed, rows.predictors.values, rows.response, given).cpu().numpy()
        self.gram, self.cross, self.roughness = sums[:k, :k], sums[k:, :k], splines.roughness()
        gram = np.diag(self.n * group_shares(given, count).cpu().numpy()) if count else sums[k:, k:]
        self.smoother = Smoother(gram, of_instruments.roughness(), self.free_rows)
        if self.smoother.n_free + splines.n_free >= self.free_rows:
            raise ValueError(f"Too few rows: the lines and categories of X and the instruments use up all {self.n}.")
        self.is_smoothing_scaled = smoothing == "auto"
        squares = self.gram[-1, -1]
        if smoothing == "auto":
            smoothing = Smoother(self.gram[:-1, :-1], self.roughness, self.free_rows).tune(self.gram[:-1, -1], squares)
        if instrument_smoothing == "auto":
            instrument_smoothing = self.smoother.tune(self.cross[:, -1], squares)
        self.smoothing, self.instrument_smoothing = float(smoothing), float(instrument_smoothing)
        self.shrinkage = self.smoother.shrinkage(self.instrument_smoothing)
        self.scores = self.smoother.scores(self.cross)
        smoothed = self.shrinkage[:, None] * self.scores
        self.smoothed_gram = product(smoothed.T, smoothed)

    def smoothing_at(self, ols_share: float) -> float:
        """The factor of the roughness, once the objective is divided by ``1 + weight``."""
        return self.smoothing if self.is_smoothing_scaled or ols_share == 0 else self.smoothing * ols_share

    def solve(self, ols_share: float) -> np.ndarray:
        gram = ols_share * self.gram + (1 - ols_share) * self.smoothed_gram
        system = gram[:-1, :-1] + self.smoothing_at(ols_share) * self.roughness
        if ols_share == 0 and self.smoother.rank < self.splines.n_free:
            raise ValueError("The instruments are too few for weight=inf to determine the fit. Use a finite weight.")
        return np.linalg.solve(system, gram[:-1, -1])

    def least_ols_share(self) -> float:
        """Many categories fit part of the confounding, which an OLS share below zero takes out again, as in LIML."""
        if not self.n_dummies or not self.is_smoothing_scaled:
            return _LEAST_OLS_SHARE
        explained = self.smoothed_gram + self.smoothing * np.pad(self.roughness, (0, 1))
        # Above the rounding of either term, which for a nearly straight fit is mostly that of the roughness.
        explained += np.diag(1e-10 * self.gram.diagonal() + 1e-14 * explained.diagonal())
        of_liml = -1 / linalg.eigh(self.gram - self.smoothed_gram, explained, eigvals_only=True)[-1]
        return max(0.99 * of_liml, -self.n_dummies / (self.free_rows - 1 - self.n_dummies))

    def test(self, coefficients: np.ndarray) -> InvarianceTest:
        """``(|P r|^2 - s2 tr P^2) / (s2 sqrt(2 tr P^4))`` against the normal law, with s2 the variance of r - P r.

        Each category of an instrument uses up a row, so s2 counts only the spare ones, and its error widens the law.
        """
        residual = np.append(-coefficients, 1.0)
        squares, nu = (self.scores @ residual) ** 2, self.shrinkage
        rest = residual @ self.gram @ residual - squares @ (nu * (2 - nu))
        spare = self.free_rows - 1 - self.n_dummies
        variance = max(rest, 1e-10 * self.gram[-1, -1]) / spare  # an exact fit leaves only rounding error
        statistic = float(
            (squares @ nu**2 / variance - nu @ nu) / math.sqrt(2 * np.sum(nu**4) + 2 * self.n_dummies**2 / spare)
        )
        return InvarianceTest(statistic, float(ndtr(-statistic)))

    def price(self, coefficients: np.ndarray) -> Price:
        residuals = np.column_stack([-np.array([coefficients, self.solve(1.0)]), np.ones(2)])
        losses, exposures = ((residuals @ form * residuals).sum(1) / self.n for form in (self.gram, self.smoothed_gram))
        return Price.of((float(losses[0]), float(losses[1]), self.variance), *exposures.tolist())

    def relevance(self) -> np.ndarray:
        """For each column of X, the p-value of the instruments having no effect on its mean."""
        lines = self.splines.lines()
        lines -= np.outer(self.splines.constant(), self.splines.constant() @ self.gram[:-1, :-1] @ lines / self.n)
        totals = np.sum(lines * (self.gram[:-1, :-1] @ lines), 0)
        crosses = (self.cross[:, :-1] @ lines).T
        return np.array([self.smoother.p_value(*sums) for sums in zip(crosses, totals, strict=True)])


def _products_given(columns: Matrix, controls: ControlSpace) -> np.ndarray:
    """The cross-products once the controls are regressed out. The means stay, since the splines hold the intercept."""
    sums, rest = total(lambda rows: rows.sum(0), columns), controls.remove(centred(columns))
    return (cross(rest, rest) + sums.outer(sums) / controls.n).cpu().numpy()
