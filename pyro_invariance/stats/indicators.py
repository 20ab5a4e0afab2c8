"""The indicators of a label column, whose products with other columns are sums by category."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_invariance.stats.null_law import FeatureMoments, NullLaw


@dataclass(frozen=True)
class Indicators:
    """The features ``scales * (indicators - shares)``, which are centred and never formed."""

    scales: Tensor
    shares: Tensor

    def times(self, sums: Tensor) -> Tensor:
        """``values' features``, from the values' :func:`group_sums`."""
        return (sums.T - sums.sum(0).outer(self.shares)) * self.scales

    @property
    def lengths(self) -> Tensor:
        """The squared length of each category's features."""
        return self.scales.square() * (1 - 2 * self.shares) + (self.scales * self.shares).square().sum()

    def product_and_law(self, sums: Tensor, gram: Tensor) -> tuple[float, NullLaw]:
        """As :func:`cross_product_and_law`, from the group sums of other features and their raw Gram matrix."""
        left = FeatureMoments.from_raw_sums(gram)
        # The covariance is diag(a) - v v', with b the squares of v.
        n, a = left.n, self.scales.square() * self.shares
        b = a * self.shares
        rest, mixed = b.sum(), a @ b
        moments = [
            n * (a.sum() - rest),
            n**2 * (a @ a - 2 * mixed + rest**2),
            n**3 * (a.pow(3).sum() - 3 * a.square() @ b + 3 * rest * mixed - rest**3),
            n * self.shares @ self.lengths.square(),
        ]
        law = NullLaw.under_permutation(left, FeatureMoments(n, *torch.stack(moments).tolist()))
        return float(self.times(sums).square().sum()), law
