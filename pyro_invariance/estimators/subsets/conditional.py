"""A test of invariance for the out-of-fold residuals of any regressor.

A flexible learner errs most where rows are few, and environments put their rows in different places. Its residuals
therefore differ between environments even when the relation is invariant. So they are compared only at like values
of the covariates: both the residuals and the environments are first freed of what the covariates predict of them.
The bias left is the product of two errors, as in Shah and Peters' generalised covariance measure.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.subsets.linked import link_of, unseen_variance
from pyro_invariance.estimators.subsets.stacks import sums_by_cluster
from pyro_invariance.estimators.subsets.tails import bonferroni, log_chi2_tail
from pyro_invariance.inputs.labels import MIN_ENVIRONMENT_ROWS, Labels
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.projection import RANK_TOLERANCE, centred, orthonormal_basis, project_out, standard_columns
from pyro_invariance.stats.splines import SplineBasis

MAX_ENVIRONMENTS = 200
LEAST_OVERLAP = 0.15
"""Below this, the test has little power against a change in that environment."""
_SEPARATE = 0.05  # with less overlap, X gives the environment away and nothing is left to compare
_MOST_INTERACTIONS = 400


@dataclass(frozen=True)
class ResidualComparison:
    """How the residuals of one fit compare between the environments."""

    log_p_values: dict[str, float]
    """Of equal "mean", "slopes" and "spread"."""
    overlap: np.ndarray
    """For each environment, the share of its indicator's variance that the covariates leave unexplained."""
    missed: float
    """The share of the residuals' variance that the covariates still explain."""

    def log_p_value(self, spread: bool = True) -> float:
        return float(bonferroni([value for name, value in self.log_p_values.items() if spread or name != "spread"]))


def require_few_environments(environments: Labels) -> None:
    if len(environments) > MAX_ENVIRONMENTS:
        raise ValueError(
            f"environments has {len(environments):,} labels, past the limit of {MAX_ENVIRONMENTS} for the test of "
            "a regressor's residuals. Merge similar environments."
        )


def compare_environments(
    design: Tensor, fitted: Tensor, response: Tensor, environments: Labels, clusters: Tensor | None
) -> ResidualComparison:
    """Test whether the out-of-fold residuals depend on the environment, given the design. Rows are in random order."""
    n, indicators, is_bounded = len(response), environments.indicators(), link_of(response) is not None
    features = standard_columns(torch.column_stack([fitted, design]))
    basis = _smooth_functions(features)
    spare = n - basis.shape[1] - 1
    inflation = (1 - 1 / n - torch.linalg.vector_norm(basis, dim=1).square()).clamp_min(0.01).rsqrt()

    def freed(values: Tensor) -> Tensor:
        return project_out(centred(values), basis)

    def uncorrelated(values: Tensor, contrasts: Tensor) -> float:
        if not contrasts.shape[1]:
            return 0.0
        directions = orthonormal_basis(contrasts, basis)
        scores = sums_by_cluster(directions.T * (values * inflation), clusters)
        total, variance = directions.T @ values, scores @ scores.T
        if is_bounded:
            variance.diagonal().add_(unseen_variance(values) * len(environments) / n)
        statistic = total @ torch.linalg.pinv(variance, hermitian=True) @ total
        return float(log_chi2_tail(float(statistic), directions.shape[1]))

    surprise = indicators - _membership(features[:, 1:], environments, indicators)
    # The second estimate also sees what the classifier cannot, but is noisier, so it has to win by three errors.
    flexible = freed(surprise).square().sum(0) / spare * (1 + 3 * math.sqrt(2 * basis.shape[1]) / spare)
    overlap = (torch.minimum(surprise.square().mean(0), flexible) / indicators.var(0)).clamp_max(1)
    # Where an environment is all but a function of the covariates, only the errors of approximation are left of it.
    comparable = surprise[:, overlap >= _SEPARATE]
    contrasts = (comparable - comparable.mean(1, keepdim=True))[:, 1:]
    # Rounding is all that an exact fit leaves, and must not be tested.
    residual = freed(response - fitted) * ((response - fitted).std() > 1e-10 * response.std())
    tests = {"mean": uncorrelated(residual, contrasts)}
    if design.shape[1]:
        affordable = contrasts.shape[1] * features.shape[1] <= min(n / 5, _MOST_INTERACTIONS)
        slopes = features if affordable else features[:, :1]
        tests["slopes"] = uncorrelated(residual, (contrasts[:, :, None] * slopes[:, None, :]).flatten(1))
    if not is_bounded:  # else the spread follows the mean
        tests["spread"] = uncorrelated(freed(residual.abs() * inflation), contrasts)

    missed = 1 - residual.square().sum() / spare / (response - fitted).var() if residual.any() else 0
    return ResidualComparison(tests, overlap.cpu().numpy(), max(float(missed), 0))


def _membership(design: Tensor, environments: Labels, indicators: Tensor) -> Tensor:
    """Out-of-fold probabilities of the environments, from the covariates' levels and spreads."""
    from sklearn.linear_model import LogisticRegression  # slow to import
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    if not design.shape[1]:
        return indicators.mean(0)
    tamed = design.clamp(-4, 4)
    probabilities = cross_val_predict(
        LogisticRegression(max_iter=1000, tol=1e-3),
        torch.cat([tamed, tamed.square() / 2], 1).cpu().numpy(),
        environments.codes.cpu().numpy(),
        cv=StratifiedKFold(MIN_ENVIRONMENT_ROWS),
        method="predict_proba",
    )
    return design.new_tensor(probabilities)


def _smooth_functions(features: Tensor) -> Tensor:
    """An orthonormal basis of centred functions: lines, splines of each feature, and bumps in all of them."""
    n, width = features.shape
    budget = int(min(n / 12, 3 * math.sqrt(n), 150))
    pieces = min(budget // width - 2, 12)
    splines = {}
    for position, column in enumerate(features.T if pieces >= 0 else ()):
        quantiles = np.quantile(column.cpu().numpy(), np.linspace(0, 1, max(pieces, 1) + 1))
        if len(breakpoints := np.unique(quantiles.round(6))) > 1:
            splines[position] = SplineBasis.on(breakpoints, 3 if pieces else 2)
    centres = features[: budget if width > 2 else 0, 1:]

    def functions(rows: Tensor) -> Tensor:
        bumps = torch.cdist(rows[:, 1:], centres).square_().div_(1 - width).exp_()
        return torch.cat([rows, *(spline.matrix(rows[:, position]) for position, spline in splines.items()), bumps], 1)

    # The result overwrites the one matrix that has a row for every row.
    columns = features.new_empty(n, functions(features[:1]).shape[1])
    step = chunk_rows(columns.shape[1], features.device)
    for rows, chunk in zip(features.split(step), columns.split(step), strict=True):
        chunk.copy_(functions(rows))
    lengths = torch.linalg.vector_norm(columns.sub_(columns.mean(0)), dim=0)
    columns *= torch.where(lengths > RANK_TOLERANCE, 1 / lengths, 0)
    variances, directions = torch.linalg.eigh(columns.T @ columns)
    kept = (variances > RANK_TOLERANCE).nonzero()[-(n // 4) :, 0]
    whitening = directions[:, kept] / variances[kept].sqrt()
    for chunk in columns.split(step):
        chunk[:, : len(kept)] = chunk @ whitening
    return columns[:, : len(kept)]
