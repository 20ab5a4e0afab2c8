"""The values of one coefficient that the test of independence does not reject."""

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
_GRID_RATIO = 1.5


def conf_set(
    bound: BoundFeatures, features: Tensor, residual: Tensor, position: int, estimate: float, alpha: float
) -> Intervals:
    """The values whose residual passes once the other coefficients have minimised the statistic.

    ``residual`` is that of the estimate. The search is on a geometric grid around it, with each edge refined.
    """
    column, others = features[:, position], features[:, torch.arange(features.shape[1]) != position]
    # Free to grow, a column that the instruments do not move would drown any dependence. Least squares settles it.
    moved = bound.moves(others)
    settled = orthonormal_basis(others[:, ~moved], bound.control_basis)
    column, residual = (project_out(bound.adjusted(v - v.mean()), settled) for v in (column, residual))
    free = project_out(orthonormal_basis(others[:, moved], bound.control_basis), settled)
    own = float(project_out(column, orthonormal_basis(free)).std())
    if own <= 1e-7 * float(features[:, position].std()):
        return [(-math.inf, math.inf)]
    unit = float(residual.std()) / own
    solved: dict[float, Tensor] = {0.0: residual}

    def margin(offset: float) -> float:
        nearest = min(solved, key=lambda other: abs(other - offset))
        start = solved[nearest] - (offset - nearest) * unit * project_out(column, orthonormal_basis(free))
        solved[offset] = _least_dependent(bound, start, free)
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


def _least_dependent(bound: BoundFeatures, residual: Tensor, free: Tensor) -> Tensor:
    """Gauss-Newton over additions of the free columns."""
    for _ in range(20 if free.shape[1] else 0):
        moments, jacobian, noise = bound.linearise(residual, free)
        step = free @ torch.linalg.solve(jacobian.T @ jacobian + 0.01 * noise, -jacobian.T @ moments)
        statistic = float(moments @ moments)
        trials = ((bound.n * float(bound.value(residual + step / 3**k, None)), k) for k in range(5))
        value, shrink = next((trial for trial in trials if trial[0] < statistic), (statistic, math.inf))
        residual = residual + step / 3**shrink
        if statistic - value < 0.01 * max(1.0, statistic / 10):
            break
    return residual
