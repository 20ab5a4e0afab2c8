"""Whether the spread of a residual differs between environments at like values of the covariates."""

from __future__ import annotations

import math
from functools import cache, partial

import torch
from torch import Tensor

from pyro_invariance.estimators.subsets.stacks import sums_by_cluster
from pyro_invariance.estimators.subsets.tails import log_chi2_tail
from pyro_invariance.inputs.labels import Labels
from pyro_invariance.rows.shards import ALONE
from pyro_invariance.stats.projection import standard_columns

_MOST_KNOTS, _ROWS_PER_KNOT = 5, 20
_FEW_ROWS, _MOST_CELLS = 2**13, 2**21
"""A sample of few rows settles a clear case. Past so many cells of the design, a sample stands in for all rows."""
_MOST_GROUPS = 50
"""More environments than this are pooled in turn, since the test's cost grows with the cube of their number."""


class SpreadGivenCovariates:
    """A score test on the absolute residuals of least squares.

    Noise may follow a curve in each covariate and in the fit, and so differ where environments shift those.
    """

    def __init__(self, design: Tensor, response: Tensor, environments: Labels, clusters: Tensor | None) -> None:
        self.on_rows = cache(partial(_Sample, design, response, environments, clusters))
        most = min(len(response), _MOST_CELLS // max(1, design.shape[1]))
        self.sizes = sorted({min(_FEW_ROWS, most), most})

    def log_p_value(self, columns: Tensor, settled: float) -> float:
        for size in self.sizes:
            if math.exp(found := self.on_rows(size).log_p_value(columns)) < settled:
                break
        return found


class _Sample:
    def __init__(
        self, design: Tensor, response: Tensor, environments: Labels, clusters: Tensor | None, size: int
    ) -> None:
        rows = ALONE.sample(torch.arange(len(response), device=response.device), size).long()
        self.response, self.clusters = standard_columns(response[rows]), None if clusters is None else clusters[rows]
        self.groups = standard_columns(torch.nn.functional.one_hot(environments.codes[rows] % _MOST_GROUPS).double()).T
        self.n_knots = min(_MOST_KNOTS, len(rows) // (_ROWS_PER_KNOT * (design.shape[1] + 1)))
        self.curves = self._curves(standard_columns(design[rows]).T)
        flat = self.curves.flatten(end_dim=1)
        self.products = (flat @ flat.T).view(*self.curves.shape[:2], *self.curves.shape[:2])

    def _curves(self, columns: Tensor) -> Tensor:
        """(columns, curves, n): each standardised column, its square, and hinges at some quantiles, all centred."""
        some, levels = columns[:, :: 1 + columns.shape[1] // 500].sort().values, range(1, self.n_knots + 1)
        knots = some[:, [some.shape[1] * level // (self.n_knots + 1) for level in levels], None]
        curves = torch.cat([columns[:, None], columns[:, None].square(), (columns[:, None] - knots).relu()], 1)
        return curves - curves.mean(2, keepdim=True)

    def log_p_value(self, columns: Tensor) -> float:
        own, products = self.curves[columns], self.products[columns][:, :, columns]
        fitted = _solve(products[:, 0, :, 0], own[:, 0] @ self.response[:, None])[:, 0] @ own[:, 0]
        of_fit = self._curves(standard_columns(fitted)[None])[0]
        tested = torch.vstack([self.groups, standard_columns((self.response - fitted).abs())])
        # Take out the covariates' curves from all else, and then the fit's.
        own, rest = own.flatten(end_dim=1), torch.cat([of_fit, tested])
        rest -= _solve(products.reshape(len(own), len(own)), own @ rest.T).T @ own
        of_fit, tested = rest.split([len(of_fit), len(tested)])
        tested = tested - _solve(of_fit @ of_fit.T, of_fit @ tested.T).T @ of_fit
        sizes, axes = torch.linalg.eigh(tested[:-1] @ tested[:-1].T)
        contrasts = axes[:, sizes > 1e-6 * len(fitted)].T @ tested[:-1]
        scores = sums_by_cluster(contrasts * tested[-1], self.clusters)
        statistic = scores.sum(1) @ _solve(scores @ scores.T, scores.sum(1, keepdim=True))
        return float(log_chi2_tail(float(statistic), len(scores)))


def _solve(products: Tensor, right: Tensor) -> Tensor:
    """A faint ridge settles the curves that repeat each other, as those of a dummy do."""
    ridge = 1e-9 * products.diagonal() + 1e-6
    return torch.linalg.solve(products + ridge.diag(), right)
