"""Many columns, reduced to what they say about the instruments."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.rows.chunks import chunk_rows

_WAVES = 1024


class Reduction(nn.Module):
    """The canonical variates of X: its smooth functions that best predict features of the instruments.

    They come from a ridge regression on X's columns and on random Fourier features of them, so no row is kept.
    """

    centre: Tensor
    factors: Tensor
    frequencies: Tensor
    mixing: Tensor

    def __init__(self, X: Tensor, targets: Tensor, most: int) -> None:
        """``targets`` are centred features of the instruments, of variance at most one."""
        super().__init__()
        low, high = X.aminmax(dim=0)
        # By range, since the standard deviation would blow up a pixel that is rarely lit.
        factors = (high - low).reciprocal().masked_fill(constant_columns(X), 0)
        self.register_buffer("centre", X.mean(0))
        self.register_buffer("factors", factors / (X * factors).var(0).sum().sqrt())
        generator = torch.Generator().manual_seed(0)
        frequencies = torch.randn(X.shape[1], _WAVES // 2, generator=generator, dtype=X.dtype, device="cpu")
        self.register_buffer("frequencies", frequencies.to(X.device))
        features = self._features(X)
        features = features - features.mean(0)
        sizes, axes = torch.linalg.eigh(features.T @ features)
        cross = axes.T @ (features.T @ targets)

        def generalised_cv(ridge: float) -> float:
            misfit = targets.square().sum() - cross.square().sum(1) @ ((sizes + 2 * ridge) / (sizes + ridge) ** 2)
            return float(misfit / (len(X) - 1 - (sizes / (sizes + ridge)).sum()) ** 2)

        ridge = min((float(sizes[-1]) / 2**step for step in range(24)), key=generalised_cv)
        slopes = cross / (sizes + ridge)[:, None]
        explained, directions = torch.linalg.eigh(cross.T @ slopes)
        # Chance alone explains about as much of a target as there are degrees of freedom; ask for three times that.
        count = int((explained > 3 * (sizes / (sizes + ridge)).sum()).sum().clamp(1, most))
        self.register_buffer("mixing", axes @ slopes @ directions[:, -count:].flip(1))

    def _features(self, X: Tensor) -> Tensor:
        scaled = (X.to(self.centre) - self.centre) * self.factors
        phases = scaled @ self.frequencies
        return torch.cat([scaled, torch.cat([phases.cos(), phases.sin()], 1) / math.sqrt(phases.shape[1])], 1)

    def of_table(self, table: Table) -> Table:
        chunks = table.cells.split(chunk_rows(_WAVES // 8, table.cells.device))
        variates = torch.cat([self(table.schema.design(rows.double(), table.argument)) for rows in chunks])
        names = tuple(f"variate {number}" for number in range(1, variates.shape[1] + 1))
        return Table(table.argument, variates, Schema(names, (None,) * len(names)))

    def forward(self, X: Tensor) -> Tensor:
        return self._features(X) @ self.mixing
