"""A lone label column with many categories. Its features are indicators, so products with them are sums by category."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.table import Table
from pyro_invariance.penalties.features import BoundFeatures, u_statistic
from pyro_invariance.stats.chunks import chunk_rows, in_steps
from pyro_invariance.stats.null_law import FeatureMoments, NullLaw, with_lengths
from pyro_invariance.stats.streams import Matrix, n_rows, total


def count_categories(table: Table) -> int:
    """Of a table that is one label column; else zero."""
    levels, *others = table.schema.levels
    return len(levels) if levels and not others else 0


def group_sums(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """Shape (count, c), for values (n, c) and category numbers (n, 1)."""
    return values.new_zeros(count, values.shape[1]).index_add_(0, codes[:, 0].long(), values.contiguous())


def group_shares(codes: Matrix, count: int) -> Tensor:
    return total(lambda some: group_sums(torch.ones_like(some), some, count), codes)[:, 0] / n_rows(codes)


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


class BoundGroups(BoundFeatures):
    """Put before a bound penalty's class, this makes it read its ``features`` (n, 1) as category numbers."""

    scales: Tensor
    shares: Tensor

    def __init__(self, indicators: Indicators, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_buffer("scales", indicators.scales, persistent=False)
        self.register_buffer("shares", indicators.shares, persistent=False)

    @property
    def indicators(self) -> Indicators:
        return Indicators(self.scales, self.shares)

    def residual_sums(self, standard: Tensor, codes: Tensor) -> Tensor:
        return group_sums(self.residual_features(standard), codes, len(self.scales))

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        step = max(chunk_rows(16, standard.device), len(self.scales))
        return self.indicators.times(in_steps(self.residual_sums, step)(standard, features))

    def features_times(self, columns: Tensor) -> Tensor:
        return self.indicators.times(group_sums(columns, self.features, len(self.scales))).T

    def feature_variance(self) -> Tensor:
        return self.shares @ self.indicators.lengths

    def statistic(self, standard: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None and not self.unbiased:
            return super().statistic(standard, None)

        def raw(some: Tensor, codes: Tensor) -> Tensor:
            return group_sums(with_lengths(self.residual_features(some)).T, codes, len(self.scales))

        m = self.n if rows is None else len(rows)
        sums = total(raw, standard, self.features if rows is None else self.features[rows])
        batch = Indicators(self.scales, sums[:, 0] / m)
        both = torch.column_stack([sums.sum(0), batch.lengths @ sums, batch.times(sums)])
        return u_statistic(both, m) if self.unbiased else both[2:, 2:].square().sum() / m**2
