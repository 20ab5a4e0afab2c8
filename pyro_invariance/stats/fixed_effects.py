"""Regression on the dummies of label columns, without forming them.

The rows enter only through their sums by category and the labels' cross-tables, so chunks and processes add up.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, combinations
from operator import add
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyro_invariance.inputs.table import Schema
from pyro_invariance.rows.shards import Shards
from pyro_invariance.stats.groups import group_sums

MOST_DUMMIES = 12
"""A label control with more categories is absorbed."""
_TOLERANCE = 1e-11  # relative: near rounding, so that the order of the rows does not show


def label_positions(schema: Schema, more_than: int = 0) -> list[int]:
    return [position for position, levels in enumerate(schema.levels) if len(levels or ()) > more_than]


def category_sizes(codes: Tensor, count: int, weights: Tensor | None, shards: Shards) -> Tensor:
    """The weight of each category's rows."""
    weights = torch.ones_like(codes, dtype=torch.float64) if weights is None else weights.double()
    return shards.sum(group_sums(weights, codes, count))


class FixedEffects:
    """The normal equations of some label columns, whose categories are numbered on from one column to the next.

    The label with most categories is eliminated exactly. Conjugate gradients solve for the others.
    """

    def __init__(self, codes: Sequence[Tensor], counts: Sequence[int], weights: Tensor | None, shards: Shards) -> None:
        self.counts, self.shards = list(counts), shards
        self.sizes = [
            category_sizes(*label, weights, shards).cpu().numpy() for label in zip(codes, counts, strict=True)
        ]
        self.tables: dict[tuple[int, int], Any] = {}
        for first, second in combinations(range(len(counts)), 2):
            entries = np.ones(len(codes[first])) if weights is None else weights.cpu().numpy()
            places = codes[first].cpu().numpy(), codes[second].cpu().numpy()
            table = sparse.csr_array((entries, places), (counts[first], counts[second]))
            table = reduce(add, shards.gather(table))
            self.tables[first, second], self.tables[second, first] = table, table.T
        self.main = int(np.argmax(counts))
        self.others = [label for label in range(len(counts)) if label != self.main]
        self._inverse_sizes = [_reciprocal(sizes)[:, None] for sizes in self.sizes]
        if self.others:
            self._cross = sparse.hstack([self.tables[self.main, label] for label in self.others], format="csr")
            blocks = {(label, label): sparse.diags_array(self.sizes[label]) for label in self.others} | self.tables
            self._gram = sparse.block_array([[blocks[a, b] for b in self.others] for a in self.others], format="csr")
            sizes = self._gram.diagonal()
            diagonal = sizes - self._cross.power(2).T @ self._inverse_sizes[self.main][:, 0]
            # A category made of whole categories of the main label has nothing left to explain.
            self._preconditioner = _reciprocal(diagonal * (diagonal > 1e-12 * sizes))[:, None]

    def sums(self, values: Tensor, *codes: Tensor) -> Tensor:
        """Of values (n, m), for all categories."""
        columns = values.T.contiguous()
        parts = [
            columns.new_zeros(len(columns), count).scatter_add(1, some.expand_as(columns), columns)
            for some, count in zip(codes, self.counts, strict=True)
        ]
        return torch.cat(parts, 1).T

    def solve(self, sums: Tensor, squares: Tensor) -> Tensor:
        """The effects of all categories, from the :meth:`sums` and the sums of squares of all rows."""
        return sums.new_tensor(self._effects(*(part.double().contiguous().cpu().numpy() for part in (sums, squares))))

    def effects_on(self, values: Tensor, *codes: Tensor) -> Tensor:
        return self.solve(self.shards.sum(self.sums(values, *codes)), self.shards.sum(values.square().sum(0)))

    def remove(self, values: Tensor, *codes: Tensor) -> Tensor:
        """What the labels leave of values (n, m). Differentiable."""
        return _Remove.apply(values, self, codes)

    def fitted(self, effects: Tensor, *codes: Tensor) -> Tensor:
        """Each row's sum of effects."""
        parts = zip(effects.split(self.counts), codes, strict=True)
        return reduce(add, (part.index_select(0, some) for part, some in parts))

    def components(self, first: int, second: int) -> int:
        """Into how many separate groups two labels split the rows. Each group's dummies have one sum in common."""
        table = self.tables[first, second] > 0
        count, _ = connected_components(sparse.block_array([[None, table], [table.T, None]]), directed=False)
        return count - sum(int(np.sum(self.sizes[label] == 0)) for label in (first, second))

    def _effects(self, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
        parts = np.split(sums, list(accumulate(self.counts))[:-1])
        inverse = self._inverse_sizes[self.main]
        main = parts[self.main] * inverse
        if not self.others:
            return main
        targets = np.vstack([parts[label] for label in self.others]) - self._cross.T @ main
        solved = self._conjugate_gradients(targets, _TOLERANCE**2 * squares)
        parts = np.split(solved, list(accumulate(self.counts[label] for label in self.others))[:-1])
        parts.insert(self.main, main - self._cross @ solved * inverse)
        return np.vstack(parts)

    def _conjugate_gradients(self, remainder: np.ndarray, negligible: np.ndarray) -> np.ndarray:
        """For all columns at once, which SciPy's solver cannot do."""
        solution, direction = np.zeros_like(remainder), remainder * self._preconditioner
        misfit, transposed = (remainder * direction).sum(0), self._cross.T
        for _ in range(100 + 20 * len(remainder)):
            if not (active := misfit > negligible).any():
                return solution
            image = self._gram @ direction - transposed @ (self._cross @ direction * self._inverse_sizes[self.main])
            step = active * misfit * _reciprocal((direction * image).sum(0))
            solution += step * direction
            remainder = remainder - step * image
            scaled = remainder * self._preconditioner
            misfit, previous = (remainder * scaled).sum(0), misfit
            direction = scaled + active * misfit * _reciprocal(previous) * direction
        raise ValueError(
            "The effects of the label controls could not be told apart to working precision. "
            "Drop a label that the others nearly determine, or narrow the range of sample_weight."
        )


class _Remove(torch.autograd.Function):
    """A projection is symmetric, so it is its own gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, equations: FixedEffects, codes: Sequence[Tensor]) -> Tensor:
        ctx.equations, ctx.codes, precise = equations, codes, values.double()
        return (precise - equations.fitted(equations.effects_on(precise, *codes), *codes)).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Remove.apply(upstream, ctx.equations, ctx.codes), None, None


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def without_singletons(codes: Sequence[Tensor], counts: Sequence[int], counted: Tensor, shards: Shards) -> Tensor:
    """Which of the ``counted`` rows carry information. One that is alone in a category is fitted exactly."""
    while True:
        alone = [category_sizes(some, count, counted, shards) == 1 for some, count in zip(codes, counts, strict=True)]
        if not any(flags.any() for flags in alone):
            return counted
        for flags, some in zip(alone, codes, strict=True):
            counted = counted & ~flags[some]


def count_effects(codes: Tensor, count: int, counted: Tensor, shards: Shards) -> int:
    """What a label adds to the intercept. As in fixest, overlap between labels is not subtracted."""
    return max(0, int(category_sizes(codes, count, counted, shards).count_nonzero()) - 1)
