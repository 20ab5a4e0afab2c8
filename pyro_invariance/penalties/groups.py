"""A penalty bound to a lone label column with many categories."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.penalties.features import BoundFeatures, u_statistic
from pyro_invariance.rows.chunks import chunk_rows, in_steps
from pyro_invariance.rows.lazy import minibatch, total
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.stats.indicators import Indicators
from pyro_invariance.stats.null_law import with_lengths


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

    def chunked(self, function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
        """A sum over rows, in steps no shorter than its result."""
        return in_steps(function, max(chunk_rows(16, self.scales.device), len(self.scales)))

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        return self.indicators.times(self.chunked(self.residual_sums)(standard, features))

    def features_times(self, columns: Tensor) -> Tensor:
        return self.indicators.times(total(partial(group_sums, count=len(self.scales)), columns, self.features)).T

    def feature_variance(self) -> Tensor:
        return self.shares @ self.indicators.lengths

    def statistic(self, standard: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None and not self.unbiased:
            return super().statistic(standard, None)

        def raw(some: Tensor, codes: Tensor) -> Tensor:
            return group_sums(with_lengths(self.residual_features(some)).T, codes, len(self.scales))

        m = self.n if rows is None else len(standard)
        sums = total(raw, standard, self.features if rows is None else minibatch(self.features, rows))
        batch = Indicators(self.scales, sums[:, 0] / m)
        both = torch.column_stack([sums.sum(0), batch.lengths @ sums, batch.times(sums)])
        return u_statistic(both, m) if self.unbiased else both[2:, 2:].square().sum() / m**2
