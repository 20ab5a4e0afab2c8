"""The allowance for confounding: a squared error that forgives what hidden causes may have put into the residual.

The causal residual is ``c + noise``, where c is what X and the instruments reveal of the hidden causes. Least squares
takes c for part of the function. Under a Gaussian process prior on c, the likelihood of a residual r is instead
``r' (K + noise I)^-1 r``. That says little about the function's broad shape, which the penalty identifies, and much
about its detail, which the penalty barely sees. What the instruments do not move is left to least squares.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.rows.lazy import Matrix, n_rows, rowwise, shards_of
from pyro_invariance.stats.evidence import owners
from pyro_invariance.stats.projection import cross, project_out
from pyro_invariance.training.confounding import ConfoundingFeatures, arguments_of
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.problem import Problem


@dataclass(frozen=True)
class Allowance:
    """c is ``features`` times normal coefficients, whose variance is that of their group, in units of var(y)."""

    features: Any
    """A tensor on the held rows, and lazy rows on more."""
    gram: Tensor
    owner: Tensor
    variances: Tensor
    noise: float
    source: ConfoundingFeatures

    @classmethod
    def of(cls, problem: Problem, moved: Moved, noise: float) -> Allowance:
        """Of rows that are held whole. The lines' variance is that of y; the evidence has yet to set the others."""
        source = ConfoundingFeatures(problem.rows, moved, with_x=not problem.is_network)
        groups = source(*arguments_of(problem.rows))
        features = torch.cat(groups, 1)
        variances = features.new_tensor([1.0] + [noise / 10] * (len(groups) - 1))
        return cls(features, features.T @ features, owners(groups), variances, noise, source)

    def without(self, basis: Matrix | None) -> Allowance:
        """With these orthonormal columns left to least squares."""
        if basis is None:
            return self
        features = rowwise(torch.clone, project_out(self.features, basis), keep=True)
        return replace(self, features=features, gram=cross(features, features))

    def on_all_rows(self, problem: Problem) -> Allowance:
        """With the sample's variances, and without the directions in which next to nothing would be forgiven."""
        scales = (self.variances[self.owner] / self.noise).sqrt()
        sizes, directions = torch.linalg.eigh(scales[:, None] * self.gram * scales)
        axes = (scales[:, None] * directions)[:, sizes * len(problem) / len(self.features) > 0.1]
        features = rowwise(
            lambda *rows: torch.cat(self.source(*rows), 1) @ axes, *arguments_of(problem.rows), keep=True
        )
        owner, variances = self.owner.new_zeros(axes.shape[1]), self.variances.new_full((1,), self.noise)
        return replace(self, features=features, gram=cross(features, features), owner=owner, variances=variances)

    @cached_property
    def root(self) -> Tensor:
        """L, with ``(K / noise + I)^-1 = I - F (L L')^-1 F'`` for the features F."""
        ridge = self.noise / self.variances[self.owner] + 1e-11 * self.gram.diagonal()
        return torch.linalg.cholesky(self.gram + ridge.diag())

    def form(self, squares: Tensor, with_features: Tensor) -> Tensor:
        """The quadratic form per row between columns, from their products with each other and with the features."""
        forgiven = torch.linalg.solve_triangular(self.root, with_features, upper=False)
        return (squares - forgiven.T @ forgiven) / (n_rows(self.features) * self.noise)

    def noise_in(self, columns: Tensor) -> Tensor:
        """What is left of columns of the held rows without their likely confounding."""
        return columns - self.features @ torch.cholesky_solve(cross(self.features, columns), self.root)

    def loss(self, residual: Tensor) -> Tensor:
        squares = shards_of(self.features).sum(residual @ residual)
        return self.form(squares, cross(self.features, residual)[:, None])[0, 0]
