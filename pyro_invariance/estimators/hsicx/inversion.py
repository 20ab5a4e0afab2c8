"""The values of one coefficient that a test of invariance does not reject."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from pyro_invariance.penalties.features import BoundFeatures
from pyro_invariance.stats.linear.anderson_rubin import Intervals
from pyro_invariance.stats.projection import orthonormal_basis, project_out

_FARTHEST = 200.0  # noise standard deviations per standard deviation of the feature
_GRID_RATIO = 1.5  # a geometric grid reaches a far end of the set in a few dozen tests


def conf_set(
    bound: BoundFeatures, features: Tensor, residual: Tensor, position: int, estimate: float, alpha: float
) -> Intervals:
    """The values whose residual passes once the other coefficients have minimised the statistic.

    ``residual`` is that of the estimate. The search is on a geometric grid around it, with each edge refined.
    """
    column, others = features[:, position], torch.cat([features[:, :position], features[:, position + 1 :]], 1)
    unmoved = orthonormal_basis(others[:, ~bound.moves(others)], bound.controls)
    free = orthonormal_basis(others, bound.controls)
    column = project_out(bound.adjusted(column - column.mean()), free)
    if column.std() <= 1e-7 * features[:, position].std():
        return [(-math.inf, math.inf)]
    unit = float(residual.std() / column.std())
    solved = {0.0: bound.adjusted(residual - residual.mean())}

    def margin(offset: float) -> float:
        nearest = min(solved, key=lambda other: abs(other - offset))
        solved[offset] = _least_dependent(bound, solved[nearest] - (offset - nearest) * unit * column, free, unmoved)
        return math.log(max(bound.test_vector(solved[offset]).p_value, 1e-300) / alpha)

    first = len(residual) ** -0.5
    steps = first * _GRID_RATIO ** np.arange(math.ceil(math.log(_FARTHEST / first, _GRID_RATIO)))
    passes = {offset: margin(offset) >= 0 for offset in (0.0, *steps, *-steps)}
    grid = sorted(passes)
    edges = [-math.inf] * passes[grid[0]]
    for low, high in pairwise(grid):
        if passes[low] != passes[high]:
            signs = {low: 2 * passes[low] - 1, high: 2 * passes[high] - 1}
            edges.append(brentq(lambda x, ends=signs: ends.get(x) or margin(x), low, high, xtol=1e-3 * (high - low)))
    edges += [math.inf] * passes[grid[-1]]
    values = [float(estimate + unit * edge) for edge in edges]
    return list(zip(values[::2], values[1::2], strict=True))


def _least_dependent(bound: BoundFeatures, residual: Tensor, free: Tensor, unmoved: Tensor) -> Tensor:
    """Gauss-Newton over additions of the free columns.

    Free to grow, a column that the instruments do not move would hide any dependence. Such columns may make up at
    most half of the residual's variance.
    """

    def limited(trial: Tensor) -> Tensor:
        rest = project_out(trial, unmoved)
        return rest + (trial - rest) * (rest.norm() / (trial - rest).norm()).clamp(max=1)

    residual = limited(residual)
    for _ in range(20 if free.shape[1] else 0):
        moments, jacobian, noise = bound.linearise(residual, free)
        step = free @ torch.linalg.solve(jacobian.T @ jacobian + 0.01 * noise, -jacobian.T @ moments)
        statistic = value = float(moments @ moments)
        for trial in (limited(residual + step / 3**shrink) for shrink in range(5)):
            if (value := bound.n * float(bound.value(trial, None))) < statistic:
                residual = trial
                break
        if statistic - value < 0.01 * max(1.0, statistic / 10):
            break
    return residual
