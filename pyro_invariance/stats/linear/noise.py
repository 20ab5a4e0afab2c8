"""What a fit assumes of its noise, and so how it estimates the variance of a sum over rows.

The sums are those of ``(row @ left) x (row @ right)``, for weights ``left`` (width, k) and ``right`` (width, m).
Corrections for small samples are fixest's. ``used`` is the number of coefficients fitted, absorbed effects included.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.agreement import shared_groups
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.settings import require_choice, require_count
from pyro_invariance.inputs.table import Schema, Table, listed
from pyro_invariance.stats.fixed_effects import category_sizes, count_effects, label_positions
from pyro_invariance.stats.linear.design import LabelledRows
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.newey_west import (
    AUTOCORRELATION_ROWS,
    autocorrelations,
    default_hac_lags,
    long_run_scatter,
)


def covariance_kind(covariance: str, data: Dataset) -> str:
    """One of "classical", "robust", "cluster", "two-way" and "hac"."""
    require_choice("covariance", covariance, ("auto", "classical", "robust", "cluster", "hac"))
    if (clusters := data.extras.get("clusters")) is None:
        if covariance == "cluster":
            raise ValueError('covariance="cluster" needs labels: call fit(..., clusters=labels).')
        if covariance == "hac" and data.shards.group is not None:
            raise ValueError('covariance="hac" needs the rows in order of time, so they must be in one process.')
        return "robust" if covariance == "auto" else covariance
    if covariance == "hac":
        raise ValueError('covariance="hac" is for one series in order of time. For a panel, pass only clusters=.')
    if len(names := clusters.schema.names) > 2:
        raise ValueError(f"clusters has the columns {listed(names)}. Pass one, or two for two-way clustering.")
    return "cluster" if len(names) == 1 else "two-way"


def may_fold(kind: str) -> bool:
    """Whether this covariance has tests that do without the dummies of a large label among the instruments."""
    return kind not in ("two-way", "hac")


def noise_of(kind: str, data: Dataset, rows: LabelledRows, factors: Factorisation, hac_lags: int | None) -> Noise:
    if kind == "hac":
        return SerialNoise(factors, rows, hac_lags)
    if kind in ("cluster", "two-way"):
        return ClusteredNoise(factors, rows, data)
    return Noise(factors) if kind == "classical" else UnequalNoise(factors, rows)


class Noise:
    """Independent, and of constant variance. This kind needs no rows."""

    description = "classical"

    def __init__(self, factors: Factorisation) -> None:
        self.n, self._triangle = factors.n, factors.triangle

    def scatters(self, left: np.ndarray, right: np.ndarray, definite: bool = False) -> np.ndarray:
        """Shape (m, k, k): one for each column of ``right``. Only two-way clusters need to be told ``definite``."""
        values = self._triangle @ left
        return np.square(self._triangle @ right).sum(0)[:, None, None] / self.n * (values.T @ values)

    def inflation(self, used: int) -> float:
        """For a scatter of fitted residuals."""
        return self.n / (self.n - used)

    def df(self, used: int) -> float:
        """Of a t statistic."""
        return self.n - used

    def under_null(self, used: int) -> tuple[float, float]:
        """For residuals fitted to the controls alone: the inflation, and how many independent terms remain."""
        return self.inflation(used), self.df(used)


class UnequalNoise(Noise):
    """Independent, with any variance in each row."""

    description = "robust"

    def __init__(self, factors: Factorisation, rows: LabelledRows) -> None:
        super().__init__(factors)
        self.rows = rows

    def scatters(self, left: np.ndarray, right: np.ndarray, definite: bool = False) -> np.ndarray:
        return self._scatters(left, right, right.shape[1], definite)

    def cells(self, codes: Tensor) -> Tensor | None:
        """A number for each group of dependent rows within a category; None if rows are independent."""
        return None

    def joint_scatter(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Shape (k, m, k, m), and positive semi-definite."""
        k, m = left.shape[1], right.shape[1]
        return np.ascontiguousarray(self._scatters(left, right, 1, True).reshape(m, k, m, k).transpose(1, 0, 3, 2))

    def concentration(self, left: np.ndarray, residual: np.ndarray) -> float:
        """The sum of the fourth powers of the independent terms' lengths; zero if the terms cannot be listed."""
        parts = (terms[0].square().sum(0).square().sum() for _, terms in self._terms(left, residual[:, None], 1))
        return float(self.rows.shards.sum(sum(parts, next(parts))))

    def _terms(self, left: np.ndarray, right: np.ndarray, blocks: int) -> Iterator[tuple[slice | Tensor, Tensor]]:
        """Row numbers and their terms, of shape (blocks, m k / blocks, rows)."""
        first, second = (torch.tensor(side.T, device=self.rows.device) for side in (left, right))
        for rows, chunk in self.rows.chunks(widened=len(first) * len(second)):
            yield rows, ((second @ chunk.T)[:, None] * (first @ chunk.T)).reshape(blocks, -1, len(chunk))

    def _scatters(self, left: np.ndarray, right: np.ndarray, blocks: int, definite: bool) -> np.ndarray:
        parts = (terms @ terms.mT for _, terms in self._terms(left, right, blocks))
        return self.rows.shards.sum(sum(parts, next(parts))).cpu().numpy()


class ClusteredNoise(UnequalNoise):
    """Rows may depend on each other if they share a label, in either of up to two columns."""

    def __init__(self, factors: Factorisation, rows: LabelledRows, data: Dataset) -> None:
        super().__init__(factors, rows)
        table, shards = data.extras["clusters"], data.shards
        ways = [shared_groups(shards, table.columns([position])) for position in range(len(table.schema.names))]
        self.groups = [*ways, shared_groups(shards, table)] if len(ways) == 2 else ways
        self._lengths = [int(shards.bounds(groups)[1]) + 1 for groups in self.groups]
        sizes = (category_sizes(*way, rows.counted, shards) for way in zip(ways, self._lengths, strict=False))
        counts = [int(one.count_nonzero()) for one in sizes]
        self.count = min(counts)
        if self.count < 2:
            raise ValueError("clusters has a single value, which leaves no variation between clusters. Pass several.")
        self.description = f"cluster ({' and '.join(map(str, counts))} clusters)"
        # Effects that are nested in the clusters cost nothing: the sums over clusters have lost them anyway.
        self._nested = 0
        if (controls := data.controls) is not None:
            for position in label_positions(controls.schema):
                codes, count = controls.codes(position), len(controls.schema.levels[position] or ())
                if any(self._is_nested(codes, count, groups) for groups in ways):
                    self._nested += count_effects(codes, count, rows.counted, shards)

    def _is_nested(self, codes: Tensor, count: int, groups: Tensor) -> bool:
        shards, counted = self.rows.shards, self.rows.counted
        own = groups.new_zeros(count).scatter_reduce_(0, codes, groups * counted, "amax")
        own = torch.stack(shards.gather(own)).amax(0)
        return not any(shards.gather(bool(((own[codes] != groups) & counted).any())))

    def cells(self, codes: Tensor) -> Tensor | None:
        pairs = torch.stack([codes, self.groups[0]], 1)
        return shared_groups(self.rows.shards, Table("clusters", pairs, Schema(("label", "cluster"), (None, None))))

    def concentration(self, left: np.ndarray, residual: np.ndarray) -> float:
        sums, *others = self._sums(left, residual[:, None], 1)
        return 0.0 if others else float(sums[0].square().sum(0).square().sum())

    def _sums(self, left: np.ndarray, right: np.ndarray, blocks: int) -> list[Tensor]:
        width = left.shape[1] * right.shape[1]
        totals = [self.rows.origin.new_zeros(blocks, width // blocks, length) for length in self._lengths]
        for rows, terms in self._terms(left, right, blocks):
            for total, groups in zip(totals, self.groups, strict=True):
                total.scatter_add_(2, groups[rows].expand_as(terms), terms)
        return list(map(self.rows.shards.sum, totals))

    def _scatters(self, left: np.ndarray, right: np.ndarray, blocks: int, definite: bool) -> np.ndarray:
        scatters = [(sums @ sums.mT).cpu().numpy() for sums in self._sums(left, right, blocks)]
        if len(scatters) == 1:
            return scatters[0]
        first, second, both = scatters
        return (
            both + _positive_part(first - both) + _positive_part(second - both) if definite else first + second - both
        )

    def inflation(self, used: int) -> float:
        return self.count / (self.count - 1) * self.under_null(used)[0]

    def df(self, used: int) -> float:
        return self.count - 1

    def under_null(self, used: int) -> tuple[float, float]:
        return (self.n - 1) / (self.n - used + self._nested), self.count


def _positive_part(matrices: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * values.clip(min=0)[:, None]) @ vectors.mT


class SerialNoise(UnequalNoise):
    """The rows are one series in order of time, and near ones may depend on each other."""

    def __init__(self, factors: Factorisation, rows: LabelledRows, lags: int | None) -> None:
        super().__init__(factors, rows)

        def correlations(reach: int) -> np.ndarray:
            first = torch.arange(min(len(rows.response), AUTOCORRELATION_ROWS), device=rows.device)
            weights = rows.origin.new_tensor(factors.strongest_instruments_and_residual())
            values = torch.cat([chunk @ weights for _, chunk in rows.chunks(first)]).T.cpu().numpy()
            return autocorrelations(values, np.arange(len(first)), reach)

        if lags is None:
            self.lags = default_hac_lags(self.n, factors.k, correlations)
        else:
            self.lags = require_count("hac_lags", lags, least=0)
        if 2 * self.lags >= self.n:
            raise ValueError(f"hac_lags={self.lags} leaves too few independent stretches in {self.n} rows. Use fewer.")
        self.description = f"hac ({self.lags} lags)"

    def concentration(self, left: np.ndarray, residual: np.ndarray) -> float:
        return 0.0

    def _scatters(self, left: np.ndarray, right: np.ndarray, blocks: int, definite: bool) -> np.ndarray:
        return long_run_scatter((terms for _, terms in self._terms(left, right, blocks)), self.lags).cpu().numpy()

    def df(self, used: int) -> float:
        """Bartlett's estimate is about as noisy as a sum of this many squares."""
        return min(self.n - used, 1.5 * self.n / (self.lags + 1))
