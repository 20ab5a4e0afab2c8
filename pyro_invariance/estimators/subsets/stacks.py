"""The sums of products in each environment. Environments of one size are stacked, so that thousands cost few calls.

Rows are ``(1, design, response)``. A batch of sets is an ``index`` of shape (sets, k + 1) into these columns, which
starts at the intercept and ends at the response. A residual is the ``weights`` of those columns. Results have the
environment as their first dimension, and the set as their second.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.projection import Standardiser

_WIDEST_TABULATED = 26  # fourth moments grow with the fourth power of the width
_STACKED_ROWS = 2**13  # with more, the arithmetic outweighs the cost of the calls


def of_equal_size(environments: Sequence[Tensor], most: int) -> Iterator[tuple[list[int], Tensor]]:
    """The positions of up to ``most`` environments, and their row numbers, of shape (environments, n)."""
    by_size = defaultdict(list)
    for position, rows in enumerate(environments):
        by_size[rows.shape[0]].append(position)
    for size, positions in by_size.items():
        step = max(1, min(most, _STACKED_ROWS // size))
        for start in range(0, len(positions), step):
            some = positions[start : start + step]
            yield some, torch.stack([environments[position] for position in some])


def sums_by_cluster(scores: Tensor, clusters: Tensor | None) -> Tensor:
    """Along the last dimension, for the clusters that occur there. Without clusters, each row is its own."""
    if clusters is None:
        return scores
    ordered, order = clusters.sort()
    ranks = pad(ordered.diff().ne(0).cumsum(-1), (1, 0))
    numbers = torch.empty_like(ranks).scatter_(-1, order, ranks)
    sums = scores.new_zeros(*scores.shape[:-1], int(numbers.max()) + 1)
    return sums.scatter_add_(-1, numbers.expand_as(scores), scores)


def with_intercept(columns: Tensor) -> Tensor:
    return pad(columns, (1, 0), value=1.0)


def submatrices(matrices: Tensor, index: Tensor) -> Tensor:
    """From (..., width, width) to (..., sets, k, k)."""
    cells = index[:, :, None] * matrices.shape[-1] + index[:, None, :]
    flat = matrices.flatten(-2)
    return flat.gather(-1, cells.flatten().expand(*flat.shape[:-1], -1)).unflatten(-1, cells.shape)


@dataclass(frozen=True)
class Adjustment:
    """For a response that was itself estimated. Both parts refer to an environment's own standardised columns."""

    scores: Tensor
    """Shape (n, 1 + d): what each row adds to its score ``(1, x) * residual``."""
    variance: Tensor
    """Shape (1 + d, 1 + d): what is added to the sum of the scores' squares."""

    @classmethod
    def stacked(cls, parts: Sequence[Adjustment]) -> Adjustment:
        return cls(torch.stack([part.scores for part in parts]), torch.stack([part.variance for part in parts]))


class EnvironmentStack:
    """Environments of n rows, each in its own units so that a far shift from the ``pooled`` ones costs no precision.

    ``rows`` has shape (environments, n, d + 1), and ``clusters`` (environments, n).
    """

    def __init__(
        self, rows: Tensor, pooled: Standardiser, adjustment: Adjustment | None, clusters: Tensor | None
    ) -> None:
        own = Standardiser(rows.transpose(0, 1))
        (self.count, self.n, _), self.adjustment = rows.shape, adjustment
        self.clusters = None if clusters is None else clusters[:, None, None]
        self.columns = pad(own(rows.transpose(0, 1)).permute(1, 2, 0), (0, 0, 1, 0), value=1.0).contiguous()
        self.width, self.products = self.columns.shape[1], self.columns @ self.columns.mT / self.n
        # A pooled column is its shift plus its stretch times the environment's own column.
        self.shift = with_intercept(pooled(own.centre))
        self.stretch = pad(own.spreads * pooled.factors, (1, 0))
        self.cross = self.products * self.stretch[:, None] + self.products[:, :, :1] * self.shift[:, None]
        self.pooled_products = self.stretch[:, :, None] * self.cross + self.shift[:, :, None] * self.cross[:, :1]

    def own_weights(self, index: Tensor, pooled_weights: Tensor) -> Tensor:
        weights = pooled_weights * self.stretch[:, index]
        weights[:, :, 0] = (pooled_weights * self.shift[:, index]).sum(-1)
        return weights

    def scattered(self, index: Tensor, weights: Tensor) -> Tensor:
        """The weights among all columns."""
        return weights.new_zeros(self.count, len(index), self.width).scatter_(-1, index.expand_as(weights), weights)

    def score_products(self, index: Tensor, weights: Tensor, n_sets: int) -> Tensor:
        """The mean products of the scores ``(1, x) * residual``, from fourth moments if that pays for so many sets."""
        if self.clusters is not None:
            step = max(1, chunk_rows(self.count * self.n * index.shape[1] // 16, index.device) // 4)
            total = torch.cat(list(map(self._from_clusters, index.split(step), weights.split(step, 1))), 1)
        elif self.width <= _WIDEST_TABULATED and min(n_sets, self.n) > self.width**2 / 4:
            total = self._from_sums(index, weights)
        else:
            total = self._from_rows(index, weights)
        if self.adjustment is not None:
            total += submatrices(self._adjustment_products, index[:, :-1])
        return total.div_(self.n)

    def _scores(self, index: Tensor, weights: Tensor, rows: slice) -> Tensor:
        columns = self.columns[:, :, rows]
        residuals = self.scattered(index, weights) @ columns
        return columns[:, index[:, :-1]].mul_(residuals[:, :, None])

    def _from_clusters(self, index: Tensor, weights: Tensor) -> Tensor:
        scores = self._scores(index, weights, slice(None))
        if self.adjustment is not None:
            scores += self.adjustment.scores.mT[:, index[:, :-1]]
        sums = sums_by_cluster(scores, self.clusters)
        return sums @ sums.mT

    def _from_rows(self, index: Tensor, weights: Tensor) -> Tensor:
        total = weights.new_zeros(self.count, len(index), index.shape[1] - 1, index.shape[1] - 1)
        step = 4 * chunk_rows(self.count * index.numel(), index.device)
        for rows in (slice(start, start + step) for start in range(0, self.n, step)):
            scores = self._scores(index, weights, rows)
            total += scores @ scores.mT
            if self.adjustment is not None:
                mixed = scores @ self.adjustment.scores[:, rows].mT[:, index[:, :-1]].mT
                total += mixed + mixed.mT
        return total

    def _from_sums(self, index: Tensor, weights: Tensor) -> Tensor:
        first, second, places, sums = self._fourth_moments
        weights = self.scattered(index, weights)
        terms = weights[..., first] * weights[..., second] * (1 + (first != second))
        entries = (terms if self.adjustment is None else torch.cat([terms, weights], -1)) @ sums
        wanted = submatrices(places, index[:, :-1])
        return entries.gather(-1, wanted.flatten(1).expand(self.count, -1, -1)).view(self.count, *wanted.shape)

    @cached_property
    def _fourth_moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pairs of columns, the number of each pair, and the sums that the scores' products are linear in."""
        width, device = self.width, self.columns.device
        first, second = torch.triu_indices(width, width, device=device)
        places = first.new_empty(width, width)
        places[first, second] = places[second, first] = torch.arange(len(first), device=device)
        sums = self.columns.new_zeros(self.count, len(first) + width * (self.adjustment is not None), len(first))
        step = chunk_rows(self.count * len(first), device)
        for rows in (slice(start, start + step) for start in range(0, self.n, step)):
            values = self.columns[:, :, rows]
            pairs = values[:, first] * values[:, second]
            sums[:, : len(first)].baddbmm_(pairs, pairs.mT)
            if self.adjustment is not None:
                added = pad(self.adjustment.scores[:, rows], (0, 1)).mT
                mixed = values[:, first] * added[:, second] + added[:, first] * values[:, second]
                sums[:, len(first) :].baddbmm_(values, mixed.mT)
        return first, second, places, sums

    @cached_property
    def _adjustment_products(self) -> Tensor:
        """With clusters, the adjustment's scores were summed together with the others."""
        assert self.adjustment is not None
        scores, variance = self.adjustment.scores, self.adjustment.variance
        return variance if self.clusters is not None else variance + scores.mT @ scores
