"""Cubic smoothing splines of one curve, free or with given slopes."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.stats.splines import SplineBasis


class CurveSmoother:
    """Minimises ``sum (y - s(t))^2 + smoothing * integral s''^2`` over cubic splines with a knot at each time."""

    def __init__(self, times: Tensor) -> None:
        basis = SplineBasis.on(times.cpu().numpy())
        self.values, self.slopes = basis.matrix(times), basis.matrix(times, 1)
        self.roughness = torch.as_tensor(basis.roughness_root(), device=times.device)
        self.unit = self.values.square().sum() / self.roughness.square().sum()

    def fits(self, y: Tensor, smoothings: Tensor, rows: slice = slice(None)) -> Tensor:
        """The free fit to ``y[rows]`` at all times, for each smoothing: (smoothings, times)."""
        # One generalised SVD diagonalises both parts of the objective, and stays exact for huge smoothings.
        n = len(y[rows])
        orthogonal, triangle = torch.linalg.qr(torch.cat([self.values[rows], self.unit.sqrt() * self.roughness]))
        _, rough, rotation = torch.linalg.svd(orthogonal[n:], full_matrices=False)
        rough[-2:] = 0.0  # straight lines
        curves = self.values @ torch.linalg.solve_triangular(triangle, rotation.T, upper=True)
        seen = curves[rows]
        return (y[rows] @ seen / (seen.square().sum(0) + smoothings[:, None] / self.unit * rough.square())) @ curves.T

    def choose_smoothing(self, y: Tensor) -> Tensor:
        """The smoothing under which odd and even times predict each other best. A grid, as there are local minima."""
        grid = self.unit * torch.logspace(-1, 3.5, 91, base=256, dtype=y.dtype, device=y.device)
        even, odd = slice(0, None, 2), slice(1, None, 2)
        errors = [(self.fits(y, grid, a) - y)[:, b].square().sum(1) for a, b in ((even, odd), (odd, even))]
        return grid[(errors[0] + errors[1]).argmin()]

    def constrained(self, smoothing: Tensor) -> tuple[Tensor, Tensor]:
        """Matrices A and C for which ``A y - C g`` is the residual of the best spline with the slopes g."""
        n = len(self.values)
        # Besides its level, which centring removes, the slopes leave a spline one degree of freedom.
        orthogonal, triangle = torch.linalg.qr(self.slopes[:, 1:].T, mode="complete")
        integral = torch.linalg.solve_triangular(triangle[:n].T, orthogonal[:, :n], upper=False, left=False)
        objective = torch.cat([self.values - self.values.mean(0), smoothing.sqrt() * self.roughness])[:, 1:]
        free, forced = objective @ orthogonal[:, n], objective @ integral
        free = free / free.norm()
        centring = torch.eye(n, dtype=free.dtype, device=free.device) - 1 / n
        return centring - free[:n].outer(free[:n]), forced[:n] - free[:n].outer(free @ forced)
