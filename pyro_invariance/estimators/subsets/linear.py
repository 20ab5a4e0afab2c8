"""Linear models on sets of covariates: tests of invariance, the choice among accepted sets, and intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import chdtri, ndtri
from torch import Tensor

from pyro_invariance.estimators.subsets.linked import LinkedSets, link_of
from pyro_invariance.estimators.subsets.moments import Fits, Moments, quadratic
from pyro_invariance.estimators.subsets.search import batches
from pyro_invariance.estimators.subsets.spread import SpreadGivenCovariates
from pyro_invariance.estimators.subsets.stacks import EnvironmentStack, submatrices, with_intercept
from pyro_invariance.estimators.subsets.tails import bonferroni, log_f_tail
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.labels import Labels, cluster_codes
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.projection import centred, project_out, require_full_rank, require_spare_rows, unit_columns


class LinearSets:
    """Pooled least squares. Each test takes a batch of design columns and gives the logarithms of p-values.

    The robust tests look again, more closely, at sets that they would reject at the level ``alpha``. The spread is not
    tested for sets whose coefficients have a p-value below ``settled``.
    """

    def __init__(
        self,
        design: Tensor,
        data: Dataset,
        names: Sequence[str],
        labels: Labels,
        n_sets: int,
        alpha: float,
        settled: float,
    ) -> None:
        self.design, self.response, self.names, self.alpha, self.settled = design, data.response, names, alpha, settled
        self.labels, self.clusters, environments = labels, cluster_codes(data), labels.rows()
        self.moments, self.n = Moments(design, self.response, environments, n_sets, self.clusters), data.n
        self.sizes = np.concatenate([np.full((stack.count, 1), stack.n) for stack in self.moments.stacks])
        self.linked = None
        if link_of(self.response):
            self.linked = LinkedSets(design, self.response, self.response, environments, self.clusters)

    def _fit(self, columns: Tensor) -> Fits:
        require_spare_rows(self.n, columns.shape[1] + 2, f"sets of {columns.shape[1]} columns of X")
        fits = self.moments.fit(columns)
        if fits.rank.min() <= columns.shape[1]:
            suspects = columns[fits.rank.argmin()].tolist()
            require_full_rank(self.design[:, suspects], [self.names[column] for column in suspects])
        if fits.mean_square.min() < 1e-12:
            exact = [self.names[column] for column in columns[fits.mean_square.argmin()].tolist()]
            raise ValueError(
                f"y is an exact linear function of the columns {exact} of X, so no residual is left to test. "
                "Check that y, or something computed from it, is not among them."
            )
        return fits

    def mean(self, columns: Tensor) -> np.ndarray:
        log_p_values = self.moments.equal_coefficients(self._fit(columns))
        return self.linked.second_look(columns, log_p_values, self.alpha) if self.linked else log_p_values

    def robust(self, columns: Tensor) -> np.ndarray:
        if self.linked:  # the spread follows the mean
            return self.mean(columns)
        fits = self._fit(columns)
        coefficients, spread = self.moments.equal_coefficients(fits), np.zeros(len(columns))
        if (undecided := np.exp(coefficients) >= self.settled).any():
            spread[undecided] = self._equal_spread(fits, torch.as_tensor(undecided, device=columns.device))
        # Noise that follows the covariates, or is shared in clusters, also makes the quick test reject.
        for doubted in np.flatnonzero((2 * np.exp(spread) <= self.alpha) & (2 * np.exp(coefficients) > self.alpha)):
            spread[doubted] = max(spread[doubted], self._closer_look.log_p_value(columns[doubted], self.alpha / 100))
        return bonferroni([coefficients, spread])

    @cached_property
    def _closer_look(self) -> SpreadGivenCovariates:
        return SpreadGivenCovariates(self.design, self.response, self.labels, self.clusters)

    def _equal_spread(self, fits: Fits, among: Tensor) -> np.ndarray:
        """Brown and Forsythe's test: an analysis of variance of the distances from each environment's median."""
        sums, chosen = [], among.nonzero()[:, 0]
        for stack in self.moments.stacks:
            weights = stack.scattered(fits.index[chosen], stack.own_weights(fits.index[chosen], fits.weights[chosen]))
            parts = weights.split(chunk_rows(stack.count * stack.n // 4, weights.device) // 4, 1)
            sums.append(torch.cat([_distances(part @ stack.columns) for part in parts], -1))
        means, squares = torch.cat(sums, 1).cpu().numpy()
        between = (self.sizes * (means - (self.sizes * means).sum(0) / self.n) ** 2).sum(0)
        within, count = (self.sizes * (squares - means**2)).sum(0), len(self.sizes)
        # The floor keeps rounding from deciding when all distances are equal.
        within = np.maximum(within, 1e-12 * self.n * squares.max(0))
        return log_f_tail(between / (count - 1), within / (self.n - count), count - 1, self.n - count)

    def residual(self, columns: Tensor) -> np.ndarray:
        """Welch's t-test and the F-test of each environment's residuals against all others, as in causalicp."""
        fits, sums = self._fit(columns), []
        for stack in self.moments.stacks:
            weights, products = stack.own_weights(fits.index, fits.weights), submatrices(stack.products, fits.index)
            sums.append(torch.stack([(products[..., 0] * weights).sum(-1), quadratic(products, weights)]))
        inside = torch.cat(sums, 1).cpu().numpy() * self.sizes
        # The first axis of what follows is the environment, then the rest.
        totals, squares = np.stack([inside, inside.sum(1, keepdims=True) - inside], 1)
        sizes = np.stack([self.sizes, self.n - self.sizes])
        means, df = totals / sizes, sizes - 1
        variances = np.maximum((squares - totals * means) / df, 1e-30)
        errors = variances / sizes
        welch_df = errors.sum(0) ** 2 / (errors**2 / df).sum(0)
        location = log_f_tail((means[0] - means[1]) ** 2, errors.sum(0), 1, welch_df)
        spread = bonferroni(log_f_tail(variances, variances[::-1], df, df[::-1]))
        return bonferroni(np.concatenate([location, spread]), 2 * (len(self.sizes) - 1))

    def chow(self, columns: Tensor) -> np.ndarray:
        """Chow's test of how well the other environments predict each one. It is exact for Gaussian noise."""
        fits, tails = self._fit(columns), []
        for stack in self.moments.stacks:
            size = self.n - stack.n
            require_spare_rows(size, columns.shape[1] + 1, "without one environment, the columns of X")
            products = self.moments.products - stack.n / self.n * stack.pooled_products
            rest = Fits.of(products, fits.index)
            added, left = (part.cpu().numpy() for part in (fits.mean_square - rest.mean_square, rest.mean_square))
            df_added = (stack.n - fits.rank + rest.rank).clamp_min(1).cpu().numpy()
            df_left = (size - rest.rank).cpu().numpy()
            tails.append(log_f_tail(added / df_added, left / df_left, df_added, df_left))
        return bonferroni(np.concatenate(tails))

    def _each(self, sets: np.ndarray) -> Iterator[tuple[np.ndarray, Fits]]:
        """The fits of sets that are given as flags of their columns."""
        return ((part, self.moments.fit(columns)) for part, columns in batches(sets, self.design.device))

    def mean_squares(self, sets: np.ndarray) -> np.ndarray:
        """The training error of each set."""
        errors = np.empty(len(sets))
        for part, fits in self._each(sets):
            errors[part] = (fits.mean_square * self.moments.standardise.spreads[-1] ** 2).cpu().numpy()
        return errors

    def best(self, sets: np.ndarray, errors: np.ndarray) -> int:
        """By Schwarz's criterion: the least training error would take in every irrelevant covariate."""
        return int(np.argmin(self.n * np.log(errors) + math.log(self.n) * sets.sum(1)))

    def cutoff(self, columns: np.ndarray) -> float:
        """The 95% quantile of this set's training error, had it been fitted to a bootstrap sample of the rows.

        In the limit the excess is a weighted sum of chi-squares, whose first two moments need no resampling.
        """
        basis = torch.linalg.qr(with_intercept(unit_columns(self.design)[:, columns])).Q
        residual = project_out(centred(self.response), basis)
        scores = basis * residual[:, None]
        sandwich = scores.T @ scores
        mean, half_variance = float(sandwich.trace()), float(sandwich.square().sum())
        excess = half_variance / mean * chdtri(mean**2 / half_variance, 0.05)
        return (float(residual @ residual) + excess) / self.n

    def _in_raw_units(self, fits: Fits, values: Tensor) -> Tensor:
        """Values on the scale of the slopes, among all columns and zero outside each set."""
        units = self.moments.standardise
        placed = values.new_zeros(len(values), len(self.names)).scatter_(1, fits.index[:, 1:-1] - 1, values)
        return placed * units.factors[:-1] * units.spreads[-1]

    def average(self, sets: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean of the sets' slopes and intercepts."""
        sums = [self._in_raw_units(fits, -fits.weights[:, 1:-1]).sum(0) for _, fits in self._each(sets)]
        slopes, centre = torch.stack(sums).sum(0) / len(sets), self.moments.standardise.centre
        return slopes.cpu().numpy(), float(centre[-1] - slopes @ centre[:-1])

    def intervals(self, sets: np.ndarray, alpha: float, robust: bool) -> np.ndarray:
        """For each column, the hull of its intervals in the sets, in which its coefficient is 0 if it is left out."""
        ends = []
        rows, clusters = torch.column_stack([self.design, self.response]), self.clusters
        pooled = EnvironmentStack(
            rows[None], self.moments.standardise, None, None if clusters is None else clusters[None]
        )
        for _, fits in self._each(sets):
            inverse = torch.cholesky_inverse(fits.factors)
            if robust:
                covariance = inverse @ pooled.score_products(fits.index, fits.weights[None], len(sets))[0] @ inverse
            else:
                covariance = inverse * fits.mean_square[:, None, None]
            errors = (covariance.diagonal(dim1=1, dim2=2)[:, 1:] / (self.n - fits.rank)[:, None]).sqrt()
            slopes, margins = (self._in_raw_units(fits, part) for part in (-fits.weights[:, 1:-1], errors))
            margins *= ndtri(1 - alpha / 4)
            ends += [(slopes - margins).amin(0), (slopes + margins).amax(0)]
        return torch.stack(torch.stack(ends).aminmax(dim=0), 1).cpu().numpy()


def _distances(residuals: Tensor) -> Tensor:
    """The mean distance from the median along the last dimension, and its mean square. Overwrites the residuals."""
    n = residuals.shape[-1]
    if residuals.is_cpu:
        rows = residuals.numpy()
        rows.partition(n // 2)  # several times faster than the median of PyTorch or NumPy
        residuals -= (residuals[..., : (n + 1) // 2].amax(-1, keepdim=True) + residuals[..., n // 2, None]) / 2
    else:
        residuals -= residuals.sort().values[..., (n - 1) // 2 : n // 2 + 1].mean(-1, keepdim=True)
    return torch.stack([residuals.abs_().mean(-1), residuals.square_().mean(-1)])
