"""Choosing anchor regression's gamma on held-out environments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import chdtrc

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.stats.environments import LARGE_SHIFT, Environments, HeldOutErrors, is_labelled
from pyro_invariance.stats.linear.design import LabelledRows
from pyro_invariance.stats.linear.diagnosis import WEAK_F
from pyro_invariance.stats.linear.factorisation import Factorisation

Solve = Callable[[Factorisation, Sequence[float]], np.ndarray]

_CLEAR_LEVEL = 0.001  # strict, since only a clear failure should overrule the held-out errors


def environments_of(data: Dataset, rows: LabelledRows, factors: Factorisation, residual: np.ndarray) -> Environments:
    """Labels, or ranges of the combination of continuous anchors on which this residual depends most."""
    table = data.extras.get("environments", data.instruments)
    if "environments" in data.extras or is_labelled(table, data.shards):
        return Environments.of_labels(table, data.predictors, rows.weights, data.shards)
    weights = rows.origin.new_tensor(factors.instruments @ (factors.Z.T @ factors.values(residual)))
    values = torch.cat([chunk @ weights for _, chunk in rows.chunks()])
    values = values if rows.weights is None else (values / rows.weights.sqrt()).nan_to_num()
    return Environments.of_ranges(values, rows.weights, data.shards)


def held_out_errors(
    rows: LabelledRows, environments: Environments, solve: Solve, gammas: Sequence[float]
) -> HeldOutErrors:
    """Each fold's rows are reduced to a triangle once, from which every fit to the other folds follows."""
    folds = [(fold & rows.counted).nonzero()[:, 0] for fold in environments.folds()]
    triangles, sums = (
        [rows.triangle(fold) for fold in folds],
        rows.origin.new_zeros(2, environments.fold.size, len(gammas)),
    )
    for position, fold in enumerate(folds):
        others = np.linalg.qr(np.vstack(triangles[:position] + triangles[position + 1 :])).R
        factors = Factorisation(others, rows.layout, rows.n - sum(rows.shards.gather(len(fold))))
        weights = rows.origin.new_tensor(factors.residual(solve(factors, gammas)))
        for numbers, chunk in rows.chunks(fold):
            residuals, roots = chunk @ weights, 1 if rows.weights is None else rows.weights[numbers, None].sqrt()
            sums.index_add_(1, environments.codes[numbers], torch.stack([residuals * roots, residuals.square()]))
    sizes = environments.sizes[present := environments.sizes > 0]
    return HeldOutErrors(sizes, *rows.shards.sum(sums).cpu().numpy()[:, present] / sizes[:, None])


def automatic_gamma(
    data: Dataset, rows: LabelledRows, factors: Factorisation, solve: Solve, gammas: Sequence[float], ridge: float
) -> tuple[float, str]:
    """One of ``gammas``, which rise from one, and the reason for it."""
    coefs = solve(factors, gammas)
    explained, totals = np.array([factors.sums_of_squares(coef) for coef in coefs]).T
    p_values = chdtrc(factors.k, factors.residual_df * explained / totals)
    if p_values[0] >= 0.05:
        return gammas[0], "least squares is already invariant"
    # Where the anchors barely move X, an infinite gamma fits noise.
    correlations = factors.ridge_path(ridge).correlations if ridge else factors.path.correlations
    is_strong = factors.residual_df * correlations[-1] ** 2 >= WEAK_F * factors.k * (1 - correlations[-1] ** 2)
    environments = environments_of(data, rows, factors, factors.residual(coefs[0]))
    try:
        errors = held_out_errors(rows, environments, solve, gammas) if len(environments) > 2 else None
    except ValueError:  # a column is constant once some environments are left out
        errors = None
    if errors is None:
        useful = np.flatnonzero(totals <= max(totals[0], factors.constant_loss * factors.n))
        accepted = useful[p_values[useful] >= 0.05]
        position = useful[-1] if is_strong or not len(accepted) else accepted[0]
        return gammas[position], "no environments could be held out to check it; it still beats a constant"
    if (unbiased := errors.removes_bias(0)).any() and p_values.max() >= _CLEAR_LEVEL:
        risks = np.where(unbiased, errors.error + (LARGE_SHIFT**2 - 1) * errors.bias, math.inf)
        position = len(gammas) - 1 if is_strong and unbiased[-1] else int(risks.argmin())
        return gammas[position], "invariance removes the bias in held-out environments"
    return gammas[errors.cautious_best()], "by the error in held-out environments, where invariance does not hold"
