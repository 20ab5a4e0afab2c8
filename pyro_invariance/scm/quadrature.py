"""Integrating the hidden sites out of each row: a sum over the discrete ones, adaptive quadrature for the others."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.observations import Values, count_rows, repeat

_GRID_POINTS, _GRID_REACH = 16, 5.0
"""An even grid over so many standard deviations each way integrates a bell to many digits, and can follow two."""
_HERMITE_POINTS = {2: 5, 3: 4}
"""Along each axis, by the dimension."""
_LEAST_POINTS = 64
_MOST_ADAPTATIONS = 12


@dataclass(frozen=True)
class Quadrature:
    """For each row and each combination of discrete values, the nodes ``centre + root @ t`` for a fixed rule's t.

    A row has ``size`` nodes in all. They follow one another wherever rows are repeated.
    """

    joint: Joint
    rows: Values
    """Repeated for each combination of the discrete hidden sites, whose values they include."""
    n_combinations: int
    centre: Tensor
    root: Tensor
    nodes: Tensor
    log_weights: Tensor
    """Of the rule, for an integral over t."""

    @classmethod
    def of(cls, joint: Joint, rows: Values, seed: int, fineness: int = 1) -> Quadrature:
        """Adapted to the parameters that are in place, with about ``fineness`` times the usual nodes."""
        n, d, like = count_rows(rows), joint.dimension, _like(joint)
        count = count_rows(joint.combinations) if joint.discrete else 1
        tiled = {name: value.repeat(n, *[1] * (value.ndim - 1)) for name, value in joint.combinations.items()}
        rows = repeat(rows, count) | tiled
        centre, spread = _prior_range(joint, rows, seed) if d else (like.new_zeros(0),) * 2
        start = centre.to(like).expand(n * count, d), spread.to(like).diag().expand(n * count, d, d)
        return cls(joint, rows, count, *start, *(part.to(like) for part in _rule(d, fineness))).adapted(seed)

    @staticmethod
    def size_for(joint: Joint) -> int:
        return len(_rule(joint.dimension)[0]) * (count_rows(joint.combinations) if joint.discrete else 1)

    def __len__(self) -> int:
        return len(self.centre) // self.n_combinations

    def points(self) -> Tensor:
        """Shape (rows and combinations, nodes, dimension)."""
        offsets = (self.root.flatten(end_dim=1) @ self.nodes.T).view(*self.centre.shape, len(self.nodes))
        return (self.centre[..., None] + offsets).mT

    @cached_property
    def _log_volume(self) -> Tensor:
        return torch.linalg.slogdet(self.root)[1] if self.nodes.shape[1] > 1 else self.root.flatten(1).log().sum(1)

    def log_terms(self, points: Tensor | None = None) -> Tensor:
        """Shape (rows and combinations, nodes). The sum of their exponentials is a row's likelihood."""
        points = self.points() if points is None else points
        density = self.joint.evaluate(repeat(self.rows, points.shape[1]), points.flatten(end_dim=1))[0]
        return density.view(points.shape[:2]) + self.log_weights + self._log_volume[:, None]

    def log_likelihood(self) -> Tensor:
        return self.log_terms().reshape(len(self), -1).logsumexp(1)

    def adapted(self, seed: int) -> Quadrature:
        """With each row's nodes moved to where its posterior lies."""
        d, current = self.nodes.shape[1], self
        if d == 0:
            return self
        # Each row's rule is shifted or turned at random, so that the rows' errors average out.
        generator = torch.Generator().manual_seed(seed)
        noise = torch.rand(len(self.root), d, d, generator=generator, device="cpu").to(self.root) - 0.5
        for number in range(_MOST_ADAPTATIONS):
            current, change = current._matching_moments() if d == 1 else current._matching_slopes(number)
            if (change > 1).sum() <= len(change) // 200:
                break
        if d == 1:
            return replace(current, centre=current.centre + (current.root * noise)[:, 0] * self.nodes.diff(dim=0)[0])
        return replace(current, root=current.root @ torch.linalg.qr(noise).Q)

    @torch.no_grad()
    def _matching_moments(self) -> tuple[Quadrature, Tensor]:
        """On a line. The second result is above one where the grid was too coarse or out of place."""
        t, shares = self.nodes[:, 0], self.log_terms().nan_to_num(-math.inf, neginf=-math.inf).softmax(1)
        mean = shares @ t
        variance = (shares @ t.square() - mean.square()).nan_to_num(1.0)
        # Mass at the edge may go on beyond it, and a peak may be narrower than the grid can show.
        mean, at_edge = mean.nan_to_num(0.0), (shares[:, 0] + shares[:, -1]).nan_to_num(0.0)
        factor = (variance + 4 * at_edge + (_GRID_REACH / len(t)) ** 2 / 4).sqrt()
        moved = replace(
            self, centre=self.centre + self.root[:, 0] * mean[:, None], root=self.root * factor[:, None, None]
        )
        return moved, (0.4 / factor).maximum(10 * at_edge)

    def _matching_slopes(self, number: int) -> tuple[Quadrature, Tensor]:
        """A Newton step, with the curvature from a regression of the gradients on the nodes. It is exact for a bell."""
        with torch.enable_grad():
            points = self.points().requires_grad_()
            (gradients,) = torch.autograd.grad(self.log_terms(points).sum(), points)
        t, gradients = self.nodes, gradients.nan_to_num(0.0, 0.0, 0.0).clamp(-1e12, 1e12) @ self.root
        shares = (self.log_weights - t.square().sum(1) / 2).softmax(0)
        slopes = (t.T * shares) @ gradients
        sizes, axes = torch.linalg.eigh(-(slopes + slopes.mT).double() / 2)
        sizes, axes = sizes.clamp(min=0.25).to(t), axes.to(t)
        step = (shares @ gradients)[:, None] @ axes / sizes[:, None]
        # Whole steps can circle around the posterior of a row that is far from normal.
        pace = 1.0 if number < 3 else 0.6
        step = pace * step * (4 / step.norm(dim=2, keepdim=True)).clamp(max=1)
        root = self.root @ axes
        moved = replace(self, centre=self.centre + (step @ root.mT)[:, 0], root=root * sizes[:, None] ** (-pace / 2))
        return moved, 3 * (step[:, 0].square() * sizes + sizes.log().square()).amax(1).sqrt()

    @torch.no_grad()
    def draws(self, count: int, seed: int) -> tuple[Values, Tensor]:
        """So many draws from each row's posterior, as the arguments of :meth:`Joint.evaluate`."""
        generator, d, fine = torch.Generator().manual_seed(seed), self.nodes.shape[1], self
        if d and count > 1:
            nodes, log_weights = _grid(count + _LEAST_POINTS) if d == 1 else _wide_rule(d, 2 * count + 256, seed)
            fine = replace(self, nodes=nodes.to(self.nodes), log_weights=log_weights.to(self.nodes))
        points = fine.points()
        log_terms = fine.log_terms(points).reshape(len(self), -1).nan_to_num(-math.inf, neginf=-math.inf)
        if (log_terms.amax(1) == -math.inf).any():
            raise ValueError("Some row cannot occur under the model. Check its values against the distributions.")
        # Systematic resampling, shuffled so that any one draw is a fair one. The sum is made on the host, in order.
        shares = log_terms.double().softmax(1).cpu().cumsum(1)
        order = torch.rand(len(self), count, generator=generator, device="cpu").argsort(1)
        levels = (order + torch.rand(len(self), 1, generator=generator, device="cpu").double()) / count
        chosen = torch.searchsorted(shares, levels).clamp(max=shares.shape[1] - 1)
        chosen = (chosen + shares.shape[1] * torch.arange(len(self), device="cpu")[:, None]).flatten().to(points.device)
        rows = {name: value[chosen // points.shape[1]] for name, value in self.rows.items()}
        return rows, points.flatten(end_dim=1)[chosen]


def _like(joint: Joint) -> Tensor:
    is_double = any(site.dtype == torch.float64 for site in joint.sites.values())
    return torch.empty(0, dtype=torch.float64 if is_double else torch.float32, device=joint.program.device)


@torch.no_grad()
def _prior_range(joint: Joint, rows: Values, seed: int) -> tuple[Tensor, Tensor]:
    """A centre and a spread of each hidden number, from quantiles since there may be no moments."""
    n = 512
    chosen = torch.linspace(0, count_rows(rows) - 1, n, device=joint.program.device).long()
    run = joint.run({name: value[chosen] for name, value in rows.items()}, n, seed)
    draws = torch.cat([joint.unconstrained(run, name).reshape(n, -1) for name in joint.continuous], 1).sort(0).values
    return draws[n // 2], ((draws[-n // 10] - draws[n // 10]) / 2.56).clamp(min=1e-6)


@cache
def _rule(d: int, fineness: int = 1) -> tuple[Tensor, Tensor]:
    if d == 1:
        return _grid(_GRID_POINTS * fineness)
    if d == 0:
        return torch.zeros(1, 0, device="cpu"), torch.zeros(1, device="cpu")
    if d in _HERMITE_POINTS:
        line, weights = map(
            torch.from_numpy, np.polynomial.hermite_e.hermegauss(round(_HERMITE_POINTS[d] * fineness ** (1 / d)))
        )
        nodes = torch.cartesian_prod(*[line] * d)
        return nodes, torch.cartesian_prod(*[weights.log()] * d).sum(1) + nodes.square().sum(1) / 2
    # Mirrored and whitened, the nodes have the first three moments of a normal law exactly.
    half = _normal_points(d, fineness * max(_LEAST_POINTS // 2, 4 * d), 0)
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(half.T @ half / len(half)), half.T, upper=False).T
    nodes = torch.cat([half, -half])
    return nodes, nodes.square().sum(1) / 2 + d / 2 * math.log(2 * math.pi) - math.log(len(nodes))


def _grid(count: int) -> tuple[Tensor, Tensor]:
    nodes = torch.linspace(-_GRID_REACH, _GRID_REACH, count, dtype=torch.float64, device="cpu")
    return nodes[:, None], (nodes[1] - nodes[0]).log().expand(count)


def _wide_rule(d: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """For importance sampling, up to a constant. It is a little wider than the posterior, to reach its tails."""
    standard = _normal_points(d, count, seed)
    return standard * (1 + 0.5 / d**0.5), standard.square().sum(1) / 2


def _normal_points(d: int, count: int, seed: int) -> Tensor:
    with torch.device("cpu"):
        uniform = torch.quasirandom.SobolEngine(d, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    return torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
