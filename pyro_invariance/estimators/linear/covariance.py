"""The sampling covariance of K-class estimates."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Fold, Rows


def coefficient_covariance(
    data: Factorisation, slack: float, rows: Rows | None, clusters: Tensor | None
) -> tuple[np.ndarray, int]:
    """Its diagonal for the controls' and then X's coefficients, with the degrees of freedom of their t statistics.

    Classical without ``rows``; with them HC1, or the cluster form with its usual correction for small samples.
    """
    path, n, c, df = data.path, data.n, data.controls.shape[1], data.n - data.c - data.d
    residual = data.residual(path.coef(slack))
    # How the coefficients respond to a unit step along each orthonormal control, and each of X's directions.
    regressors, response = data.predictors @ path.directions, np.zeros((c + data.d, c + data.d))
    response[:c] = data.column_coef(-np.hstack([data.controls, regressors]))
    response[c:, c:] = path.directions
    curvature = np.concatenate([np.ones(c), path.curvature(slack)])
    if rows is None:
        scale, covariance = np.square(data.values(residual)).sum() / df, (response / curvature) @ response.T
    else:
        if slack != 1:
            regressors = data.instruments @ (data.Z.T @ data.values(regressors))
        steps = np.hstack([data.controls, regressors]) / curvature
        scale, covariance = n / df, response @ rows.scores(steps, residual[:, None], clusters) @ response.T
        if clusters is not None:
            count = count_clusters(rows, clusters)
            scale, df = count / (count - 1) * (n - 1) / df, count - 1
    if (fold := data.effects) is None:
        return scale * covariance.diagonal(), df
    # A category's level is its mean of y, less its means of the other regressors times their slopes.
    slopes = np.r_[1 : fold.place.start, fold.place.stop : len(response)]
    means = fold.means[:, np.r_[1 : len(slopes) - data.d + 1, -data.d - 1 : -1]]
    contrasts = np.vstack([means[:1], means[1:] - means[:1]])
    of_levels = (contrasts @ covariance[np.ix_(slopes, slopes)] * contrasts).sum(1)
    if rows is None:
        of_levels += 1 / fold.weights + (np.arange(len(means)) > 0) / fold.weights[0]
    else:
        of_levels += _from_mean_residuals(rows, fold, steps @ response[slopes].T, residual, contrasts, clusters)
    return scale * fold.unfold(covariance.diagonal(), of_levels), df


def _from_mean_residuals(
    rows: Rows, fold: Fold, influence: np.ndarray, residual: np.ndarray, contrasts: np.ndarray, clusters: Tensor | None
) -> np.ndarray:
    """What the categories' mean residuals add to the robust variances of the intercept and of the dummies.

    A row moves the slopes by its residual times ``row @ influence``. Units are rows, or clusters.
    """
    sides = rows.origin.new_tensor(np.column_stack([residual, np.eye(len(residual), 1), influence]))
    products = (chunk @ sides for _, chunk in rows.chunks())
    terms = torch.cat([part[:, :1] * part[:, 1:] for part in products]).cpu().numpy()
    codes, numbers = rows.categories.cpu().numpy(), np.arange(len(terms))
    own = csr_array((terms[:, 0] / fold.weights[codes], (numbers, codes)), (len(terms), len(contrasts)))
    moves = terms[:, 1:]
    if clusters is not None:
        shape = len(rows.group_sizes(clusters)), len(terms)
        members = csr_array((np.ones(len(terms)), (clusters.cpu().numpy(), numbers)), shape)
        own, moves = (reduce(add, rows.shards.gather(members @ part)) for part in (own, moves))
    first, cross = own @ np.eye(len(contrasts), 1)[:, 0], own.T @ moves
    variances = own.power(2).sum(0) - 2 * (cross * contrasts).sum(1)
    variances[1:] += np.square(first).sum() - 2 * (own.T @ first)[1:] + 2 * contrasts[1:] @ cross[0]
    return variances if clusters is not None else reduce(add, rows.shards.gather(variances))


def count_clusters(rows: Rows, clusters: Tensor) -> int:
    count = int(rows.group_sizes(clusters).count_nonzero())
    if count < 2:
        raise ValueError("clusters has a single value, which leaves no variation between clusters. Pass several.")
    return count
