"""HSIC and its gradient to rounding error, without an n x n matrix.

Each kernel matrix is ``F F' + E``. The remainder E is positive semidefinite, so it is negligible outside
the rows whose diagonal entry is not: the stragglers. Products with the matrix are taken through F, and
pair by pair among the stragglers. These are a few outliers when the kernel has low rank, and all rows
when it has not. A lone discrete column needs neither: its products are sums by category.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyro_invariance.penalties.kernels import KernelRows
from pyro_invariance.penalties.landmarks import Landmarks
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.groups import group_sums

_TOLERANCE = 1e-12  # of a kernel's entries: near rounding
MAX_PAIRWISE_ROWS = 200_000
_FEW_ROWS = 600  # up to here, whole kernel matrices cost less than their factors
_PAIR_COST = 20  # of one pair of stragglers, in multiplications of features


class _KernelMatrix:
    def __init__(self, rows: KernelRows) -> None:
        n = len(rows)
        self.rows, self.categories = rows, None
        self.whole = rows.gram(rows) if n <= _FEW_ROWS else None
        self.features = rows.codes.new_empty(n, 0)
        self.stragglers = rows.codes.new_ones(n, dtype=torch.bool)
        if self.whole is not None:
            return
        if (categories := rows.categories()) is not None:
            self.categories, self.stragglers = categories, ~self.stragglers
        elif landmarks := _cheapest_landmarks(rows):
            self.features = landmarks.features(rows)
            self.stragglers = 1 - torch.linalg.vector_norm(self.features, dim=1).square() > _TOLERANCE
        if (count := int(self.stragglers.sum())) > MAX_PAIRWISE_ROWS:
            raise ValueError(
                f"The kernel matrix has no low rank, so exact HSIC would compare {count:,} rows pair by pair; the "
                f"limit is {MAX_PAIRWISE_ROWS:,}. Use a subsample or a wider bandwidth, or hsic_test or HSICPenalty."
            )


def _cheapest_landmarks(rows: KernelRows) -> Landmarks | None:
    """Landmarks for a core of the rows: a wider one needs more features, a narrower one leaves more pairs."""
    n = len(rows)
    pool = rows[rows.representatives(max(512, int(n ** (2 / 3))), extremes=False)]
    best, least_cost = None, _PAIR_COST * float(n) ** 2
    max_rank = min(1024, len(pool) // 2)
    for core in (1.0, 0.99, 0.97, 0.9):
        landmarks = Landmarks(pool[: int(core * len(pool))], _TOLERANCE / 10, max_rank)
        cost = n * landmarks.rank**2 + _PAIR_COST * (n * (1 - core)) ** 2
        if landmarks.rank < max_rank and cost < least_cost:
            best, least_cost = landmarks, cost
        if landmarks.rank <= 64:
            break
    return best


def _multiply(matrices: Sequence[_KernelMatrix], weights: Tensor) -> Tensor:
    """The elementwise product of one or two kernel matrices, times ``weights`` (n, c)."""
    if wholes := [matrix.whole for matrix in matrices if matrix.whole is not None]:
        return reduce(torch.mul, wholes) @ weights
    stragglers = torch.stack([matrix.stragglers for matrix in matrices]).any(0).nonzero()[:, 0]
    rows = [matrix.rows[stragglers] for matrix in matrices]
    if len(stragglers) == len(weights):
        return _multiply_pairwise(rows, weights)
    product = _multiply_factors(matrices, slice(None), weights)
    if len(stragglers):
        counted = _multiply_factors(matrices, stragglers, weights[stragglers])
        product[stragglers] += _multiply_pairwise(rows, weights[stragglers]) - counted
    return product


def _multiply_factors(matrices: Sequence[_KernelMatrix], rows: Tensor | slice, weights: Tensor) -> Tensor:
    """Among these rows, and without the remainders E."""
    features = [matrix.features[rows] for matrix in matrices if matrix.categories is None]
    labels = [matrix.categories[rows] for matrix in matrices if matrix.categories is not None]
    if not labels:
        return _multiply_low_rank(features, weights)
    cells, codes = reduce(lambda one, other: one * (other.max() + 1) + other, labels).unique(return_inverse=True)
    (factor,) = features or [weights.new_ones(len(weights), 1)]
    sums = (group_sums(factor * column[:, None], codes, len(cells)) for column in weights.T)
    return torch.stack([(factor * one[codes]).sum(1) for one in sums], 1)


def _multiply_low_rank(features: Sequence[Tensor], weights: Tensor) -> Tensor:
    if len(features) == 1:
        return features[0] @ (features[0].T @ weights)
    step = chunk_rows(max(side.shape[1] for side in features), weights.device)
    chunks = list(zip(features[0].split(step), features[1].split(step), strict=True))
    columns = []
    for column in weights.T:
        cross = sum((f * w[:, None]).T @ g for (f, g), w in zip(chunks, column.split(step), strict=True))
        columns.append(torch.cat([((f @ cross) * g).sum(1) for f, g in chunks]))
    return torch.stack(columns, 1)


def _multiply_pairwise(sides: Sequence[KernelRows], weights: Tensor) -> Tensor:
    product = torch.zeros_like(weights)
    step = chunk_rows(256, weights.device)
    blocks = [slice(start, start + step) for start in range(0, len(weights), step)]
    for position, these in enumerate(blocks):
        for those in blocks[position:]:
            gram = sides[0][these].gram(sides[0][those])
            for side in sides[1:]:
                gram *= side[these].gram(side[those])
            product[these].addmm_(gram, weights[those])
            if those is not these:
                product[those].addmm_(gram.T, weights[these])
    return product


class ExactHSIC(torch.autograd.Function):
    """The gradient comes from its own formula, since differentiating ``F F'`` would not match K's derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, x_rows: KernelRows, y_rows: KernelRows) -> Tensor:
        n = len(x)
        matrices = _KernelMatrix(x_rows), _KernelMatrix(y_rows)
        ones = x.new_ones(n, 1)
        x_means, y_means = (_multiply([matrix], ones)[:, 0] / n for matrix in matrices)
        joint = _multiply(matrices, ones)
        ctx.save_for_backward(x, y, x_means, y_means, joint)
        ctx.matrices = matrices
        return (joint.mean() / n - 2 * (x_means * y_means).mean() + x_means.mean() * y_means.mean()).clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, x_means, y_means, joint = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * 4
        for side, (points, other_means) in enumerate([(x, y_means), (y, x_means)]):
            if not ctx.needs_input_grad[side]:
                continue
            # Row i gets 2 / n^2 sum_j K_ij (H L H)_ij (x_j - x_i), and (H L H)_ij = L_ij - m_i - m_j + mean(m).
            n = len(points)
            weights = torch.cat([torch.ones_like(joint), points], 1)
            means = other_means[:, None]
            plain, weighted = _multiply([ctx.matrices[side]], torch.cat([weights, means * weights], 1)).chunk(2, 1)
            sums = torch.cat([joint, _multiply(ctx.matrices, points)], 1) - (means - means.mean()) * plain - weighted
            gradients[side] = (sums[:, 1:] - points * sums[:, :1]) * (2 * upstream / n**2)
        return tuple(gradients)
