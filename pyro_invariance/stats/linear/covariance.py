"""The sampling covariance of K-class estimates."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Rows


def coefficient_covariance(
    data: Factorisation, slack: float, rows: Rows | None, clusters: Tensor | None
) -> tuple[np.ndarray, int]:
    """Of the controls' and then X's coefficients, with the degrees of freedom of their t statistics.

    Classical without ``rows``; with them HC1, or the cluster form with its usual correction for small samples.
    """
    path, n, p = data.path, data.n, data.c + data.d
    residual = data.residual(path.coef(slack))
    # How the coefficients respond to a unit step along each orthonormal control, and each of X's directions.
    response = np.zeros((p, p))
    response[: data.c] = data.control_coef(-np.hstack([data.controls, data.predictors @ path.directions]))
    response[data.c :, data.c :] = path.directions
    curvature = np.concatenate([np.ones(data.c), path.curvature(slack)])
    if rows is None:
        variance = np.square(data.values(residual)).sum() / (n - p)
        return variance * (response / curvature) @ response.T, n - p
    regressors = data.predictors @ path.directions
    if slack != 1:
        regressors = data.instruments @ (data.values(data.instruments).T @ data.values(regressors))
    scatter = rows.scores(np.hstack([data.controls, regressors]) / curvature, residual[:, None], clusters)
    if clusters is None:
        return n / (n - p) * response @ scatter @ response.T, n - p
    count = count_clusters(rows, clusters)
    return count / (count - 1) * (n - 1) / (n - p) * response @ scatter @ response.T, count - 1


def count_clusters(rows: Rows, clusters: Tensor) -> int:
    count = int(rows.group_sizes(clusters).count_nonzero())
    if count < 2:
        raise ValueError("clusters has a single value, which leaves no variation between clusters. Pass several.")
    return count
