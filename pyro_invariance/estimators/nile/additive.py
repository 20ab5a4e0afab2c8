"""Additive penalised splines, and their regression from sums over rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import fdtrc
from torch import Tensor

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.streams import SAMPLE_ROWS
from pyro_invariance.inputs.table import Table
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.rows.shards import Shards
from pyro_invariance.stats.host import eigh, product
from pyro_invariance.stats.splines import SplineBasis

MAX_SPLINES = 3000
_SHARED, _FEWEST_EACH, _MOST_EACH = 500, 5, 50
"""The default splines of all numeric columns, and of each. Time grows with the cube of their total."""


@dataclass(frozen=True)
class AdditiveSplines:
    """A basis for each column: B-splines for numbers, and for labels a hat on each category number.

    Each sums to one, so all but the first lose their first member.
    """

    bases: tuple[SplineBasis, ...]
    columns: tuple[int, ...]

    @classmethod
    def of(cls, table: Table, size: int | None, shards: Shards) -> AdditiveSplines:
        """Constant columns are left out."""
        ends, sample = torch.stack(shards.bounds(table.cells)), shards.sample(table.cells, SAMPLE_ROWS)
        values = torch.cat([ends, sample])
        columns = tuple((~constant_columns(ends)).nonzero()[:, 0].tolist())
        levels = [table.schema.levels[column] for column in columns]
        size = size or min(_MOST_EACH, max(_FEWEST_EACH, _SHARED // max(1, levels.count(None))))
        if (total := sum(len(labels) if labels else size for labels in levels)) > MAX_SPLINES:
            raise ValueError(
                f"{table.argument} needs {total:,} splines and dummies, past the limit of {MAX_SPLINES:,}. "
                "Use fewer splines, columns or categories."
            )
        bases = [
            SplineBasis.on(range(len(labels)), 1) if labels else SplineBasis.covering(values[:, column], size)
            for column, labels in zip(columns, levels, strict=True)
        ]
        return cls(tuple(bases), columns)

    @property
    def size(self) -> int:
        return 1 + sum(basis.size - 1 for basis in self.bases)

    @property
    def n_free(self) -> int:
        """How many combinations have no roughness."""
        return 1 + self.lines().shape[1]

    def fill(self, matrix: Tensor, values: Tensor) -> None:
        """Add the splines at these rows to a matrix of zeros. Each column but the first lacks its first spline."""
        start = 0
        for basis, column in zip(self.bases, self.columns, strict=True):
            numbers, alive = basis.local(values[:, column])
            matrix.scatter_add_(1, numbers + start, alive * (numbers > 0) if start else alive)
            start += basis.size - 1

    def evaluate(self, values: Tensor, coefficients: np.ndarray) -> Tensor:
        full = np.zeros(len(kept := self._kept()))
        full[kept] = coefficients
        parts = torch.as_tensor(full, device=values.device).split([basis.size for basis in self.bases])

        def on_chunk(rows: Tensor) -> Tensor:
            alive = (basis.local(rows[:, column]) for basis, column in zip(self.bases, self.columns, strict=True))
            return torch.stack([(part[at] * size).sum(1) for part, (at, size) in zip(parts, alive, strict=True)]).sum(0)

        return torch.cat([on_chunk(rows) for rows in values.split(chunk_rows(4, values.device))])

    def roughness(self) -> np.ndarray:
        """The integral of the squared second derivative, with every column stretched to the first one's range."""
        widths = [np.ptp(basis.breakpoints) for basis in self.bases if basis.degree > 1]
        roots = [
            basis.roughness_root() * (np.ptp(basis.breakpoints) / widths[0]) ** 1.5
            if basis.degree > 1
            else np.zeros((1, basis.size))
            for basis in self.bases
        ]
        root = block_diag(*roots)[:, self._kept()]
        return product(root.T, root)

    def constant(self) -> np.ndarray:
        """The coefficients of the function one."""
        return 1.0 * (np.arange(self.size) < self.bases[0].size)

    def lines(self) -> np.ndarray:
        """The coefficients of each numeric column and each dummy, up to a constant."""
        blocks = [
            np.eye(basis.size)[:, 1:] if basis.degree == 1 else basis.line()[:, None] - basis.breakpoints[0]
            for basis in self.bases
        ]
        return block_diag(*blocks)[self._kept()]

    def _kept(self) -> np.ndarray:
        return np.concatenate([np.arange(basis.size) >= (place > 0) for place, basis in enumerate(self.bases)])


class Smoother:
    """``P = C (C'C + smoothing * roughness)^-1 C'`` in its eigenbasis, which serves every smoothing at once."""

    def __init__(self, gram: np.ndarray, roughness: np.ndarray, n: int) -> None:
        # C'C itself may be singular, as when an instrument has few values.
        self.n, self.unit = n, np.trace(gram) / (np.trace(roughness) or 1.0)
        if not roughness.any() and np.count_nonzero(gram) == np.count_nonzero(counts := gram.diagonal()) == len(gram):
            # The dummies of one label are an eigenbasis already.
            self.rank = self.n_free = len(gram)
            self.basis, self.stiffness = np.diag(counts**-0.5), np.zeros(len(gram))
            return
        sizes, directions = eigh(gram + self.unit * roughness)
        whitening = directions[:, (kept := sizes > 1e-12 * sizes[-1])] / np.sqrt(sizes[kept])
        shares, rotation = eigh(product(whitening.T, gram, whitening))
        reached = shares > 1e-11
        self.rank, self.basis = int(reached.sum()), product(whitening, rotation[:, reached]) / np.sqrt(shares[reached])
        self.stiffness = np.where(shares > 1 - 1e-9, 0.0, 1 / shares.clip(min=1e-11) - 1)[reached] / self.unit
        self.n_free = int(np.sum(self.stiffness == 0))

    def scores(self, cross: np.ndarray) -> np.ndarray:
        """Of columns v with the sums ``C' v``: their coordinates in the orthonormal eigenvectors of P."""
        return product(self.basis.T, cross)

    def shrinkage(self, smoothing: float | np.ndarray) -> np.ndarray:
        """The eigenvalues of P."""
        return 1 / (1 + np.multiply.outer(smoothing, self.stiffness))

    def tune(self, cross: np.ndarray, total: float) -> float:
        """The smoothing of greatest restricted likelihood, for a response v with sums ``C' v`` and ``v' v``."""
        candidates = self.unit * 10 ** np.linspace(-4, 8, 241)
        shrinkage = self.shrinkage(candidates)
        misfit = np.maximum(total - product(shrinkage, self.scores(cross) ** 2), 1e-14 * total)
        cost = (self.n - self.n_free) * np.log(misfit) - np.log1p(-shrinkage[:, self.stiffness > 0]).sum(1)
        return float(candidates[cost.argmin()])

    def p_value(self, cross: np.ndarray, total: float) -> float:
        """Of the approximate F test that a centred response has no trend."""
        shrinkage = self.shrinkage(self.tune(cross, total))
        explained, mean, squares = shrinkage @ self.scores(cross) ** 2, shrinkage.sum() - 1, shrinkage @ shrinkage - 1
        spare = self.n - 1 - mean
        return float(fdtrc(mean**2 / squares, spare, explained / mean / max(total - explained, 1e-14 * total) * spare))
