"""Prior variances of groups of regression coefficients, chosen by the marginal likelihood."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_invariance.stats.groups import group_sums

LEAST_VARIANCE, MOST_VARIANCE = 1e-6, 1e6  # in standard units: as good as switched off, and as good as free


@dataclass(frozen=True)
class Evidence:
    """A Bayesian linear regression, on a response that is centred and of variance about one."""

    variances: Tensor
    """Of the coefficients in each group."""
    noise: float
    mean: Tensor
    determined: Tensor
    """For each group, how many of its coefficients the data determine."""

    @classmethod
    def of(cls, groups: Sequence[Tensor], response: Tensor, given: Sequence[float | None] | None = None) -> Evidence:
        """Of groups of centred features. Variances that are not ``given`` are estimated."""
        given = given or [None] * len(groups)
        columns = torch.cat([*groups, response[:, None]], 1)
        variances = response.new_tensor([1.0 if variance is None else variance for variance in given])
        free = response.new_tensor([variance is None for variance in given]).bool()
        return cls.from_sums(columns.T @ columns, len(response), owners(groups), variances, free, 1.0, rounds=12)

    @classmethod
    def from_sums(
        cls, sums: Tensor, n: int, owner: Tensor, variances: Tensor, free: Tensor, noise: float, rounds: int
    ) -> Evidence:
        """Rounds of MacKay's fixed point for the ``free`` variances and the noise, from the values given.

        ``sums`` are the cross-products of the features and then the response, and ``owner`` is each feature's group.
        """
        gram, cross = sums[:-1, :-1], sums[:-1, -1]
        for _ in range(rounds):
            precision = gram / noise
            precision.diagonal().mul_(1 + 1e-11).add_(1 / variances[owner])  # more than the sums' rounding error
            covariance = torch.cholesky_inverse(torch.linalg.cholesky(precision))
            mean = covariance @ cross / noise
            shares = (1 - covariance.diagonal() / variances[owner]).clamp(min=0)
            squares, determined = (group_sums(t, owner, len(variances)) for t in (mean**2, shares))
            variances = (squares / (determined + 1e-9)).clamp(LEAST_VARIANCE, MOST_VARIANCE).where(free, variances)
            misfit = sums[-1, -1] - mean @ (2 * cross - gram @ mean)
            noise = max(1e-8, float(misfit / (n - determined.sum()).clamp(min=1)))
        return cls(variances, noise, mean, determined)


def owners(groups: Sequence[Tensor]) -> Tensor:
    """For each column of the groups side by side, the number of its group."""
    return torch.cat([g.new_full(g.shape[1:], number, dtype=torch.long) for number, g in enumerate(groups)])
