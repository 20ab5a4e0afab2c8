"""B-splines that continue as straight lines beyond their breakpoints."""

from __future__ import annotations

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline
from torch import Tensor

# Kept apart from the bases, so that a pickle holds nothing of a device.
_TABLES: WeakKeyDictionary[SplineBasis, dict[tuple[torch.device, int], list[Tensor]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """The B-splines on increasing breakpoints, with the end knots repeated. They sum to one everywhere.

    >>> SplineBasis.on([0.0, 1.0]).matrix(torch.tensor([0.5, -1.0])).tolist()
    [[0.125, 0.375, 0.375, 0.125], [4.0, -3.0, 0.0, 0.0]]
    """

    breakpoints: np.ndarray
    # (piece, power, spline): Taylor coefficients of the splines alive on a piece. The first and last are the lines.
    pieces: np.ndarray

    @classmethod
    def on(cls, breakpoints: ArrayLike, degree: int = 3) -> SplineBasis:
        breaks = np.asarray(breakpoints, dtype=np.float64)
        knots, order = np.pad(breaks, degree, mode="edge"), degree + 1
        # Splines whose numbers differ by a multiple of the order never overlap, so one curve can carry them all.
        curves = BSpline(knots, np.eye(order)[np.arange(len(knots) - order) % order], degree)
        origins = np.concatenate([breaks[:1], breaks])
        taylor = np.stack([curves(origins, nu=power) / math.factorial(power) for power in range(order)], axis=1)
        first = np.clip(np.arange(len(origins)) - 1, 0, len(breaks) - 2)
        pieces = np.take_along_axis(taylor, ((first[:, None] + np.arange(order)) % order)[:, None], axis=2)
        pieces[[0, -1], 2:] = 0.0
        return cls(breaks, pieces)

    @classmethod
    def covering(cls, column: Tensor, size: int) -> SplineBasis:
        """Cubic splines on equal steps over a column's range. Far outliers get one long step, not most of them."""
        least, low, high, most = np.quantile(column.detach().cpu().numpy(), [0, 0.05, 0.95, 1])
        reach = high - low or most - least
        low, high = (
            (least if least > low - 2 * reach else low - reach),
            (most if most < high + 2 * reach else high + reach),
        )
        return cls.on(np.unique([least, *np.linspace(low, high, size - 2), most]))

    @property
    def degree(self) -> int:
        return self.pieces.shape[1] - 1

    @property
    def size(self) -> int:
        return len(self.breakpoints) + self.degree - 1

    def _tables(self, device: torch.device, derivative: int) -> list[Tensor]:
        """The breakpoints and the derivative's pieces, copied to a device once."""
        known = _TABLES.setdefault(self, {})
        if (device, derivative) not in known:
            pieces = np.polynomial.polynomial.polyder(self.pieces, derivative, axis=1)
            known[device, derivative] = [torch.as_tensor(part, device=device) for part in (self.breakpoints, pieces)]
        return known[device, derivative]

    def local(self, x: Tensor, derivative: int = 0) -> tuple[Tensor, Tensor]:
        """Numbers and float64 values of the splines alive at each of n points, both (n, degree + 1)."""
        breaks, table = self._tables(x.device, derivative)
        x = x.to(torch.float64).contiguous()
        piece = torch.bucketize(x, breaks[:-1], right=True) + (x > breaks[-1])
        offset = (x - breaks[(piece - 1).clamp_min(0)])[:, None]
        *lower, values = (coefficients.index_select(0, piece) for coefficients in table.unbind(1))
        for coefficients in reversed(lower):
            values = torch.addcmul(coefficients, values, offset)
        first = (piece - 1).clamp(0, len(breaks) - 2)
        return first[:, None] + torch.arange(self.degree + 1, device=x.device), values

    def matrix(self, x: Tensor, derivative: int = 0) -> Tensor:
        """Every spline, or its derivative, at each of n points: (n, size)."""
        numbers, values = self.local(x, derivative)
        return values.new_zeros(len(x), self.size).scatter_(1, numbers, values)

    def line(self) -> np.ndarray:
        """The coefficients of the identity function."""
        knots = np.pad(self.breakpoints, self.degree - 1, mode="edge")
        return np.convolve(knots, np.full(self.degree, 1 / self.degree), "valid")

    def roughness_root(self, derivative: int = 2) -> np.ndarray:
        """R with ``|R c|^2`` the integral, between the end breakpoints, of the squared derivative of spline c."""
        nodes, weights = np.polynomial.legendre.leggauss(self.degree - derivative + 1)
        half = np.diff(self.breakpoints)[:, None] / 2
        points = torch.from_numpy((self.breakpoints[:-1, None] + half * (nodes + 1)).ravel())
        return np.sqrt(half * weights).reshape(-1, 1) * self.matrix(points, derivative).numpy()


@dataclass(frozen=True)
class SmoothCurves:
    """Curves in one column, the smoothest first. The roughness of a combination is its coefficients' sum of squares."""

    basis: SplineBasis
    mixing: Tensor

    @classmethod
    def of(cls, column: Tensor, size: int) -> SmoothCurves | None:
        """None for a column with up to three values."""
        if len(column[:64].unique()) <= 3 and len(column.unique()) <= 3:
            return None
        basis = SplineBasis.covering(column, size)
        _, sizes, directions = np.linalg.svd(basis.roughness_root() * float(column.std()) ** 1.5)
        return cls(basis, column.new_tensor(directions[: basis.size - 2][::-1].T / sizes[: basis.size - 2][::-1]))

    def __call__(self, column: Tensor) -> Tensor:
        return self.basis.matrix(column) @ self.mixing.to(column.device)
