"""Least squares on many sets at once, and the robust test of equal coefficients, from each environment's sums.

The layout of sets and residuals is that of :mod:`stacks`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_invariance.estimators.subsets.stacks import Adjustment, EnvironmentStack, of_equal_size, submatrices
from pyro_invariance.estimators.subsets.tails import log_chi2_tail
from pyro_invariance.stats.projection import Standardiser

_JITTER = 1e-12  # above the rounding of a mean product, so that redundant columns still factorise
_REDUNDANT = 1e-9  # a column with less of its variance left than this adds nothing to the rank
_STACKED_CELLS = 2**20  # of the matrices of all sets in all environments of a stack: 8 MB


def factorise(products: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky factors and ranks of a batch of mean products of standardised columns."""
    factors = torch.linalg.cholesky(_add_to_diagonal(products.clone(), _JITTER))
    return factors, (factors.diagonal(dim1=-2, dim2=-1).square() > _REDUNDANT).sum(-1)


def _add_to_diagonal(matrices: Tensor, amount: Tensor | float) -> Tensor:
    matrices.diagonal(dim1=-2, dim2=-1).add_(amount)
    return matrices


def hansen_test(blocks: Iterable[tuple[Tensor, Tensor, int]]) -> Tensor:
    """``min_b sum_e n_e (u_e - G_e b)' M_e^-1 (u_e - G_e b)`` for a batch, from each stack's M, [G u] and n."""
    total: Any = 0
    for variance, moments, n in blocks:
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(variance), moments, upper=False)
        whitened = whitened.transpose(0, 1).flatten(1, 2)  # one product then sums over the environments
        total = total + n * whitened.mT @ whitened
    # The least value of the quadratic in b is the square of its last Cholesky pivot.
    jitter = _JITTER * (1 + total.diagonal(dim1=1, dim2=2))
    return torch.linalg.cholesky(_add_to_diagonal(total, jitter))[:, -1, -1].square()


def quadratic(matrices: Tensor, weights: Tensor) -> Tensor:
    return ((matrices * weights[..., None, :]).sum(-1) * weights).sum(-1).clamp_min(0)


@dataclass(frozen=True)
class Fits:
    """The least-squares fits of a batch of sets, in standardised units."""

    index: Tensor
    weights: Tensor
    mean_square: Tensor
    factors: Tensor
    rank: Tensor

    @classmethod
    def of(cls, products: Tensor, index: Tensor) -> Fits:
        own = submatrices(products, index)
        factors, rank = factorise(own[..., :-1, :-1])
        weights = pad(-torch.cholesky_solve(own[..., :-1, -1:], factors)[..., 0], (0, 1), value=1.0)
        return cls(index, weights, quadratic(own, weights), factors, rank)


class Moments:
    """The sums of several environments, each given by its row numbers; ``n_sets`` says how much work will follow."""

    def __init__(
        self,
        design: Tensor,
        response: Tensor,
        environments: Sequence[Tensor],
        n_sets: int,
        clusters: Tensor | None,
        adjustments: Sequence[Adjustment] | None = None,
    ) -> None:
        rows = torch.column_stack([design, response])
        self.standardise, self.n_sets = Standardiser(rows), n_sets
        self.stacks = [
            EnvironmentStack(
                rows.index_select(0, numbers.flatten()).unflatten(0, numbers.shape),
                self.standardise,
                Adjustment.stacked([adjustments[position] for position in positions]) if adjustments else None,
                None if clusters is None else clusters[numbers],
            )
            for positions, numbers in of_equal_size(environments, _STACKED_CELLS // (n_sets * rows.shape[1] ** 2))
        ]
        self.n = sum(stack.count * stack.n for stack in self.stacks)
        self.products = torch.cat([stack.n / self.n * stack.pooled_products for stack in self.stacks]).sum(0)

    def fit(self, columns: Tensor) -> Fits:
        """Pooled least squares on an intercept and each row of design columns."""
        return Fits.of(self.products, pad(pad(columns + 1, (1, 0)), (0, 1), value=len(self.products) - 1))

    def equal_coefficients(self, fits: Fits) -> np.ndarray:
        """Log p-values of the score test for interactions of ``(1, x)`` with the environment, with sandwich variance.

        That statistic equals Hansen's J, ``min_b sum_e (u_e - G_e b)' M_e^-1 (u_e - G_e b)``, where u, G and M are
        the sums of ``x r``, ``x x'`` and ``r^2 x x'``. In this form its cost is linear in the number of environments.
        """
        index = fits.index

        def block(stack: EnvironmentStack) -> tuple[Tensor, Tensor, int]:
            weights = stack.own_weights(index, fits.weights)
            variance = stack.score_products(index, weights, self.n_sets)
            # Directions in which the environment has no variation, or no residual, must not divide by zero.
            floor = 1e-7 * fits.mean_square + 1e-13 * (1 + weights.square().sum(-1))
            moments = submatrices(stack.cross, index)[..., :-1, :]
            moments[..., -1] = (moments * fits.weights[:, None, :]).sum(-1)
            return _add_to_diagonal(variance, floor[..., None]), moments, stack.n

        df = sum(factorise(submatrices(stack.products, index[:, :-1]))[1].sum(0) for stack in self.stacks) - fits.rank
        return log_chi2_tail(hansen_test(map(block, self.stacks)).cpu().numpy(), df.cpu().numpy())
