"""Whether the spread of a residual differs between environments at like values of the covariates."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.estimators.subsets.moments import sums_by_cluster
from pyro_invariance.estimators.subsets.tails import log_chi2_tail
from pyro_invariance.inputs.labels import Labels
from pyro_invariance.stats.projection import centred, orthonormal_basis, project_out, standard_columns

_MOST_GROUPS = 50
"""More environments than this are pooled in turn, since the test's cost grows with the cube of their number."""


def equal_spread_given(design: Tensor, response: Tensor, environments: Labels, clusters: Tensor | None) -> float:
    """The log p-value of a score test on the absolute residuals of least squares.

    Noise may follow a broken line in each covariate and in the fit, and so differ where environments shift those.
    """
    n, residual = len(response), project_out(centred(response), orthonormal_basis(design) if design.shape[1] else None)
    columns = standard_columns(torch.column_stack([design, response - residual]))
    count = min(5, n // (20 * columns.shape[1]))
    knots = columns.sort(0).values[[n * (knot + 1) // (count + 1) for knot in range(count)]]
    curves = torch.cat([columns, columns.square(), (columns[:, None] - knots).relu().flatten(1)], 1)
    basis = orthonormal_basis(curves) if design.shape[1] else None
    groups = torch.nn.functional.one_hot(environments.codes % _MOST_GROUPS).double()
    contrasts = orthonormal_basis(groups, basis)
    scores = sums_by_cluster(contrasts.T * project_out(centred(residual.abs()), basis), clusters)
    statistic = scores.sum(1) @ torch.linalg.pinv(scores @ scores.T, hermitian=True) @ scores.sum(1)
    return float(log_chi2_tail(float(statistic), len(scores)))
