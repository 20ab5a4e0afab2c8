"""Prior variances of groups of regression coefficients, chosen by the marginal likelihood."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.stats.host import positive_inverse

_ROUNDS = 12
_VARIANCE_RANGE = (1e-5, 1e6)


def prior_variances(
    groups: Sequence[Tensor], response: Tensor, given: Sequence[float | None], least_noise: float = 1e-8
) -> tuple[np.ndarray, float]:
    """The variance of the coefficients of each group of centred features, and that of the noise.

    The response is centred, with variance about one. Variances that are not ``given`` follow MacKay's fixed point.
    """
    columns = torch.cat([*groups, response[:, None]], 1)
    sums = (columns.T @ columns).cpu().numpy()
    gram, cross = sums[:-1, :-1], sums[:-1, -1]
    owner = np.repeat(np.arange(len(groups)), [group.shape[1] for group in groups])
    free = np.array([variance is None for variance in given])
    variances, noise = np.array([1.0 if variance is None else variance for variance in given]), 1.0
    for _ in range(_ROUNDS):
        precision = gram / noise + np.diag(1 / variances[owner])
        covariance = positive_inverse(precision)
        mean = covariance @ cross / noise
        determined = 1 - covariance.diagonal() / variances[owner]
        squares, counts = (np.bincount(owner, terms, len(groups)) for terms in (mean**2, determined))
        variances[free] = (squares / (counts + 1e-9)).clip(*_VARIANCE_RANGE)[free]
        misfit = sums[-1, -1] - mean @ (2 * cross - gram @ mean)
        noise = max(least_noise, misfit / max(1.0, len(response) - determined.sum()))
    return variances, noise
