"""A loss that forgives a residual for smooth confounding.

The causal residual is ``c(X, A) + noise``, where c is what X and the instruments A reveal of the hidden causes. Least
squares takes c for part of the function. Under a Gaussian process prior on c, the likelihood of a residual r is
instead ``r' (K + noise I)^-1 r``. That says little about the broad directions, which the penalty identifies, and much
about the fine ones, which it barely sees. The scales of K are read from how a first residual varies with A at fixed X.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_invariance.penalties.kernels import KernelRows
from pyro_invariance.penalties.landmarks import centred_features
from pyro_invariance.stats.evidence import prior_variances
from pyro_invariance.stats.projection import orthonormal_basis, project_out, standard_columns
from pyro_invariance.training.problem import Problem

MOST_ROWS_WORTH = 5000
"""The loss never counts for more rows than this, so that the penalty outweighs a wrong prior as the data grows."""

_MOST_COLUMNS = 64
_MOST_MOVED = 8
_LEAST_NOISE = 0.02
_UNSEEN_VARIANCE = 0.05


@dataclass(frozen=True)
class Confounding:
    root: Tensor
    """L, with ``(K / noise + I)^-1 = I - L L'``."""
    noise: float

    @classmethod
    def of(cls, problem: Problem, residual: Tensor, cautious: bool = False) -> Confounding | None:
        """None where the instruments move no predictor, or more than a kernel can cover.

        What the instruments do not move is left to least squares. Intervals are ``cautious``: they allow for
        confounding there too, and for some that does not show.
        """
        schema = problem.predictors.schema
        if schema.row_shape or len(schema.design_names) > _MOST_COLUMNS:
            return None
        columns = standard_columns(problem.predictors.design())
        moved = problem.bound.moves(columns)
        if not 0 < moved.sum() <= _MOST_MOVED:
            return None
        others = [columns[:, ~moved], *([] if problem.controls is None else [problem.controls.design()])]
        left_alone = orthonormal_basis(torch.cat(others, 1))
        groups = [project_out(group, left_alone) for group in _feature_groups(problem, columns[:, moved], left_alone)]
        spread = residual.std()
        given = [1.0, 1.0, *[None] * (len(groups) - 2)]
        variances, noise = prior_variances(groups, (residual - residual.mean()) / spread, given, _LEAST_NOISE)
        # The first group was there to take up what the first fit has absorbed.
        parts = [group * variance**0.5 for group, variance in zip(groups[1:], variances[1:], strict=True)]
        if cautious:
            unseen = _UNSEEN_VARIANCE + variances[4:].sum() / 2
            parts += [columns[:, ~moved], unseen**0.5 * _additive_features(columns / 1.35)]
        factor = torch.cat(parts, 1) / noise**0.5
        sizes, directions = torch.linalg.eigh(factor.T @ factor)
        kept = sizes > 0.01
        return cls(factor @ (directions[:, kept] * (1 + sizes[kept]).rsqrt()), noise * float(spread) ** 2)

    def loss(self, residual: Tensor) -> Tensor:
        """The quadratic form per row; for a matrix of residuals, between each pair of its columns."""
        forgiven = self.root.T @ residual
        return (residual.t() @ residual - forgiven.t() @ forgiven) / (len(residual) * self.noise)


def _feature_groups(problem: Problem, x: Tensor, left_alone: Tensor) -> list[Tensor]:
    """Curves in X; lines in X and A; and the parts of c, from the simplest to any smooth function."""
    instruments = KernelRows.of(problem.instruments, widen=1.0, short_tails=True)
    lines = standard_columns(
        problem.instruments.values[:, [level is None for level in problem.instruments.schema.levels]]
    )
    curves = _features(instruments, 32)
    of_controls = x[:, :0] if problem.controls is None else _features(KernelRows.of(problem.controls, widen=1.5), 32)
    explaining = torch.cat([lines, curves, of_controls, left_alone * len(x) ** 0.5], 1)
    gram = explaining.T @ explaining
    gram.diagonal().add_(1.0)
    unexplained = standard_columns(x - explaining @ torch.linalg.solve(gram, explaining.T @ x))
    varying_slopes = (unexplained[:, :, None] * curves[:, None, : 32 // x.shape[1]]).flatten(1)
    width = (x.shape[1] + max(1, instruments.coordinates.shape[1])) ** 0.5
    joint = KernelRows(torch.cat([x / width, instruments.coordinates / 1.4], 1), instruments.codes)
    return [
        _additive_features(x / 1.35),
        torch.cat([x, lines], 1),
        curves,
        of_controls,
        _additive_features(unexplained),
        varying_slopes - varying_slopes.mean(0),
        _features(joint, 48),
    ]


def _features(rows: KernelRows, max_rank: int) -> Tensor:
    return centred_features(rows, tolerance=1e-3, max_rank=max_rank)


def _additive_features(columns: Tensor) -> Tensor:
    return torch.cat([_features(KernelRows(column, column[:, :0]), 16) for column in columns.split(1, 1)], 1)
