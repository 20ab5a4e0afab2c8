"""Gaussian and discrete kernels, their product, and the choice of bandwidths."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist
from torch import Tensor

from pyro_invariance.inputs.settings import require_number
from pyro_invariance.inputs.table import Table
from pyro_invariance.stats.projection import column_medians

KERNELS = ("auto", "gaussian", "discrete")
# exp() and products are many times slower near underflow, and anything this small is zero to us.
SMALLEST_EXPONENT = -60.0
# PyTorch's exp2() is up to three times faster than its exp().
TO_BASE_TWO = math.log2(math.e)
_BANDWIDTH_ROWS = 160  # their 12,720 distances fix a median far more closely than a bandwidth matters
_FEW_DIFFERENCES = 2**16  # up to here, a product's extra calls cost more than they save
_NEAR = 16.0  # bandwidths from the centre, within which cancellation costs less than 1e-13


@dataclass(frozen=True)
class KernelRows:
    """Rows, placed so that their kernel is ``exp(-|u - v|^2 / 2)`` times a factor per discrete column.

    A lone discrete column contributes 1 if equal and 0 if not. With q of them, each mismatch contributes
    ``(1 - 1/q)^2``: strict equality of many columns would leave almost every row alone in its cell.
    """

    coordinates: Tensor
    """(n, d): the continuous columns, in bandwidths."""
    codes: Tensor
    """(n, q): the discrete columns, whose values are only compared."""

    @classmethod
    def of(cls, table: Table, **options: Any) -> KernelRows:
        return Placement.of(table, **options)(table.values)

    def __len__(self) -> int:
        return self.codes.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> KernelRows:
        return KernelRows(self.coordinates[rows], self.codes[rows])

    def detach(self) -> KernelRows:
        return replace(self, coordinates=self.coordinates.detach())

    def cpu(self) -> KernelRows:
        return KernelRows(self.coordinates.cpu(), self.codes.cpu())

    def categories(self) -> Tensor | None:
        """If these rows are a lone discrete column, the number of each one's category."""
        lone = self.codes.shape[1] == 1 and not self.coordinates.shape[1]
        return self.codes[:, 0].unique(return_inverse=True)[1] if lone else None

    def gram(self, other: KernelRows) -> Tensor:
        """The kernel between each of these rows and each of the other's."""
        exponent = _exponent(self.coordinates, other.coordinates)
        q = self.codes.shape[1]
        mismatch = TO_BASE_TWO * (2 * math.log1p(-1 / q) if q > 1 else SMALLEST_EXPONENT)
        for own, theirs in zip(self.codes.unbind(1), other.codes.unbind(1), strict=True):
            exponent.add_(own[:, None] != theirs, alpha=mismatch)
        return exponent.clamp_(min=SMALLEST_EXPONENT * TO_BASE_TWO).exp2_()

    def representatives(self, count: int, extremes: bool = True) -> Tensor:
        """Numbers of about ``count`` rows that stand for all, rare categories included, centre first.

        They are evenly spaced by distance from the centre, so they do not depend on the order of the rows.
        """
        codes = [column.unique(return_inverse=True)[1] for column in self.codes.T]
        columns = torch.column_stack([self.coordinates, *codes])
        order = _centre_first(columns)
        if len(order) <= count:
            return order
        spaced = _evenly_spaced(len(order), count, order.device)
        outermost = torch.arange(len(order) - (count // 16 if extremes else 0), len(order), device=order.device)
        firsts = [self._first_of_each(column[order], count) for column in codes]
        return order[torch.cat([spaced, outermost, *firsts]).unique()]

    @staticmethod
    def _first_of_each(codes: Tensor, limit: int) -> Tensor:
        """Where each of the commonest categories first occurs."""
        counts = torch.bincount(codes)
        positions = torch.arange(len(codes), device=codes.device)
        firsts = torch.zeros_like(counts).scatter_reduce_(0, codes, positions, "amin", include_self=False)
        return firsts[counts.argsort(descending=True, stable=True)[:limit]]


@dataclass(frozen=True)
class Placement:
    """The map from an argument's rows to :class:`KernelRows`."""

    discrete: Tensor
    continuous: Tensor
    """Column numbers. A list would be copied to the device at each call."""
    centre: Tensor
    bandwidths: Tensor
    widen: float = 1.0
    short_tails: bool = False

    @classmethod
    def of(
        cls, table: Table, *, kernel: str = "auto", bandwidth: Any = None, widen: float = 1.0, short_tails: bool = False
    ) -> Placement:
        """Labels are discrete; so, under ``"auto"`` and the median rule, are columns with two values.

        ``short_tails`` lets the median rule's bandwidth grow away from the centre, where the rows thin out.
        """
        values = table.values.detach()
        discrete = [
            position
            for position, (levels, column) in enumerate(zip(table.schema.levels, values.T, strict=True))
            if levels is not None
            or kernel == "discrete"
            or (kernel == "auto" and bandwidth is None and _at_most_two_values(column))
        ]
        continuous = sorted(set(range(values.shape[1])) - set(discrete))
        codes, numbers = (torch.tensor(part, dtype=torch.long, device=values.device) for part in (discrete, continuous))
        values = values[:, numbers]
        if not continuous:
            return cls(codes, numbers, values.new_empty(0), values.new_empty(0))
        centre = column_medians(values)
        if bandwidth is None:
            return cls(codes, numbers, centre, _median_bandwidths(values - centre), widen, short_tails)
        return cls(codes, numbers, centre, _given_bandwidths(bandwidth, values))

    def __call__(self, values: Tensor) -> KernelRows:
        scaled = (values[:, self.continuous] - self.centre) / self.bandwidths
        coordinates = (2 * (scaled / 2).asinh() if self.short_tails else scaled) / self.widen
        return KernelRows(coordinates, values.detach()[:, self.discrete])


def _exponent(some: Tensor, others: Tensor) -> Tensor:
    """``-|u - v|^2 / 2`` for each pair of rows, as a power of two."""
    if some.is_cpu and len(some) * len(others) * some.shape[1] > _FEW_DIFFERENCES:
        own, theirs = (torch.linalg.vecdot(rows, rows)[:, None] for rows in (some, others))
        # Expanding the square makes it one product, but the terms would cancel for far outliers.
        if min(float(own.max()), float(theirs.max())) < _NEAR**2:
            left = torch.cat([some, own / -2, torch.ones_like(own)], 1).mul_(TO_BASE_TWO)
            return left @ torch.cat([others, torch.ones_like(theirs), theirs / -2], 1).T
    exponent = some.new_zeros(len(some), len(others))
    for own, theirs in zip(some.unbind(1), others.unbind(1), strict=True):
        difference = own[:, None] - theirs
        exponent.addcmul_(difference, difference, value=-0.5 * TO_BASE_TWO)
    return exponent


def _at_most_two_values(column: Tensor) -> bool:
    if len(column[:16].unique()) > 2:
        return False
    low, high = column.aminmax()
    return bool(((column == low) | (column == high)).all())


def _evenly_spaced(n: int, count: int, device: torch.device) -> Tensor:
    count = min(n, count)
    return (2 * torch.arange(count, device=device) + 1) * n // (2 * count)


def _centre_first(columns: Tensor) -> Tensor:
    # The slight offset breaks ties between rows that mirror each other, which row order would decide.
    offset = 1e-6 * torch.arange(2, 2 + columns.shape[1], device=columns.device).double().log()
    return _argsort((columns + offset).square_().sum(1))


def _argsort(values: Tensor) -> Tensor:
    # NumPy sorts several times faster than PyTorch on a CPU.
    return torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()


def _median_distance(rows: np.ndarray) -> float:
    """Of the pairs that differ: in a mostly constant column the plain median would be zero."""
    distances = pdist(rows)
    ties = len(distances) - np.count_nonzero(distances)
    if ties == len(distances):
        return 1.0
    distances.partition(middle := (ties + len(distances) - 1) // 2)
    return distances[middle]


def _median_bandwidths(centred: Tensor) -> Tensor:
    """The median rule ``s^2 = median(|u - v|^2) / 2``, after putting each column on its own scale."""
    spaced = _evenly_spaced(len(centred), _BANDWIDTH_ROWS, centred.device)
    # NumPy sorts several times faster than PyTorch on a CPU.
    ordered = torch.from_numpy(np.sort(centred.T.numpy())) if centred.is_cpu else centred.T.sort().values
    scales = []
    for position, quantiles in enumerate(ordered[:, spaced].cpu().numpy()):
        if quantiles[0] == quantiles[-1]:
            distinct = ordered[position].unique_consecutive()
            quantiles = distinct[_evenly_spaced(len(distinct), _BANDWIDTH_ROWS, centred.device)].cpu().numpy()
        scales.append(_median_distance(quantiles[:, None]))
    scale = centred.new_tensor(scales)
    if len(scale) > 1:
        rows = centred / scale
        scale = scale * _median_distance(rows[_centre_first(rows)[spaced]].cpu().numpy())
    return scale / math.sqrt(2)


def _given_bandwidths(bandwidth: Any, centred: Tensor) -> Tensor:
    bandwidths = torch.as_tensor(bandwidth, dtype=centred.dtype, device=centred.device).flatten()
    if len(bandwidths) not in (1, centred.shape[1]):
        raise ValueError(
            f"bandwidth has {len(bandwidths)} entries for {centred.shape[1]} numeric columns. "
            "Pass one number, or one per numeric column."
        )
    for entry in bandwidths.tolist():
        require_number("bandwidth", entry)
    return bandwidths


def bandwidth_pair(bandwidth: Any) -> tuple[Any, Any]:
    """The bandwidths of the two sides; one number (or None, the median rule) serves both."""
    if not isinstance(bandwidth, tuple | list):
        return bandwidth, bandwidth
    if len(bandwidth) != 2:
        raise ValueError(f"bandwidth must be a number or a pair, one for each side, but got {bandwidth!r}.")
    return bandwidth[0], bandwidth[1]
