"""A loss that forgives a residual for smooth confounding.

The causal residual is ``c(X, A) + noise``, where c is what X and the instruments A reveal of the hidden causes. Least
squares takes c for part of the function. Under a Gaussian process prior on c, the likelihood of a residual r is
instead ``r' (K + noise I)^-1 r``. That says little about the broad directions, which the penalty identifies, and much
about the fine ones, which it barely sees. The scales of K are read from how a first residual varies with A at fixed X.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.streams import Streams
from pyro_invariance.penalties.kernels import KernelRows, Placement
from pyro_invariance.penalties.landmarks import Landmarks
from pyro_invariance.rows.lazy import Matrix, n_rows, rowwise, shards_of, side_by_side
from pyro_invariance.stats.evidence import prior_variances
from pyro_invariance.stats.projection import centred, cross, orthonormal_basis, project_out, standard_columns
from pyro_invariance.training.problem import Problem

T = TypeVar("T")

_FULL_ROWS = 5000
_MOST_COLUMNS = 64
_MOST_MOVED = 8
_LEAST_NOISE = 0.02
_UNSEEN_VARIANCE = 0.05
_CURVE_WIDTH = 1.35


def least_strength(n: int) -> float:
    """How many times the penalty outweighs this loss. It grows, so that a wrong prior cannot keep a bias alive."""
    return max(1.0, n / _FULL_ROWS) ** 0.5


@dataclass(frozen=True)
class Confounding:
    root: Matrix
    """L, with ``(K / noise + I)^-1 = I - L L'``."""
    noise: float
    n_moved: int
    on_pilot: Confounding | None = None

    @classmethod
    def of(cls, problem: Problem, first_fit: Tensor, cautious: bool = False) -> Confounding | None:
        """None where the instruments move no predictor, or more than a kernel can cover.

        What the instruments do not move is left to least squares. Intervals are ``cautious``: they allow for
        confounding there too, and for some that does not show.
        """
        held = problem.pilot or problem
        schema = held.rows.predictors.sample.schema
        if schema.row_shape or len(schema.design_names) > _MOST_COLUMNS:
            return None
        columns = held.rows.predictors.sample.design()
        try:
            moved = held.bound.moves(columns)
        except ValueError:
            return None  # a rare instrument does not vary in the sample
        if not 0 < (count := int(moved.sum())) <= _MOST_MOVED:
            return None
        features = _Features(held.rows, moved)
        left_alone = _left_alone(held.rows, moved)
        groups = [project_out(group, left_alone) for group in features.groups(*_arguments(held.rows))]
        residual = held.residual_at(first_fit)
        given = [1.0, 1.0, *[None] * (len(groups) - 2)]
        variances, noise = prior_variances(groups, standard_columns(residual), given, _LEAST_NOISE)
        # The first group was there to take up what the first fit has absorbed.
        scales = torch.cat(
            [torch.full_like(g[0], (v / noise) ** 0.5) for g, v in zip(groups[1:], variances[1:], strict=True)]
        )
        factor = torch.cat(groups[1:], 1) * scales
        if cautious:
            standard, unseen = standard_columns(columns), _UNSEEN_VARIANCE + variances[4:].sum() / 2
            more = [standard[:, ~moved], unseen**0.5 * _Features(held.rows, moved).additive(standard / _CURVE_WIDTH)]
            factor = torch.cat([factor, torch.cat(more, 1) / noise**0.5], 1)
        noise *= float(residual.var())
        mixing = _root_mixing(factor)
        on_held = cls(factor @ mixing, noise, count)
        if problem.pilot is None:
            return on_held
        axes = scales[:, None] * mixing / mixing.norm(dim=0)
        whole = rowwise(lambda *rows: torch.cat(features.groups(*rows)[1:], 1) @ axes, *_arguments(problem.rows))
        whole = project_out(centred(whole), _left_alone(problem.rows, moved))
        whole_mixing = _root_mixing(whole)
        return cls(rowwise(lambda rows: rows @ whole_mixing, whole, keep=True), noise, count, on_held)

    def loss(self, residual: Tensor) -> Tensor:
        """The quadratic form per row; for a matrix of residuals, between each pair of its columns."""
        forgiven, squares = cross(self.root, residual), shards_of(self.root).sum(residual.t() @ residual)
        return (squares - forgiven.t() @ forgiven) / (n_rows(self.root) * self.noise)


def _root_mixing(factor: Matrix) -> Tensor:
    sizes, directions = torch.linalg.eigh(cross(factor, factor))
    kept = sizes > 0.01
    return directions[:, kept] * (1 + sizes[kept]).rsqrt()


def _arguments(rows: Streams) -> list[Any]:
    return [rows.predictors.design(), rows.instruments.values, *([rows.controls.values] if rows.controls else [])]


def _left_alone(rows: Streams, moved: Tensor) -> Matrix | None:
    if moved.all() and rows.controls is None:
        return None
    unmoved = (~moved).nonzero()[:, 0]
    columns = rowwise(lambda design: design[:, unmoved], rows.predictors.design())
    return orthonormal_basis(side_by_side(columns, *([rows.controls.design()] if rows.controls else [])))


class _Features:
    """The features of c. Whatever the first call of :meth:`groups` fits to its rows, later calls reuse."""

    def __init__(self, rows: Streams, moved: Tensor) -> None:
        self.moved, self.unmoved = moved.nonzero()[:, 0], (~moved).nonzero()[:, 0]
        self.instruments = Placement.of(rows.instruments.sample, short_tails=True)
        self.controls = rows.controls and (rows.controls.sample.schema, Placement.of(rows.controls.sample, widen=1.5))
        self._fitted: list[Any] = []
        self._used = 0

    def groups(self, design: Tensor, a: Tensor, w: Tensor | None = None) -> list[Tensor]:
        """Curves in X; lines in X and A; curves in A and the controls; then ever more general joint terms."""
        self._used = 0
        raw, instruments = self._standard(design[:, self.moved]), self.instruments(a)
        # Causes often multiply in a skewed predictor, which makes c a line in its logarithm.
        maps = self._once(lambda: [_unskewing(column) for column in raw.T])
        logs = [column if own is None else own(column) for column, own in zip(raw.T, maps, strict=True)]
        even = self._standard(torch.stack(logs, 1))
        x = torch.cat([raw, *(even[:, j, None] for j, own in enumerate(maps) if own)], 1)
        lines, curves = self._standard(a[:, self.instruments.continuous]), self._kernel(instruments, 32)
        of_controls, others = x[:, :0], design[:, self.unmoved]
        if self.controls and w is not None:
            schema, place = self.controls
            of_controls, others = self._kernel(place(w), 32), torch.cat([others, schema.design(w, "controls")], 1)
        explaining = torch.cat([lines, curves, of_controls, self._standard(others)], 1)
        unexplained = self._standard(x - explaining @ self._once(lambda: _ridge(explaining, x)))
        varying_slopes = (unexplained[:, :, None] * curves[:, None, : 32 // x.shape[1]]).flatten(1)
        width = (even.shape[1] + max(1, lines.shape[1])) ** 0.5
        joint = KernelRows(torch.cat([even / width, instruments.coordinates / 1.4], 1), instruments.codes)
        return [
            self.additive(even / _CURVE_WIDTH),
            torch.cat([x, lines], 1),
            curves,
            of_controls,
            self.additive(unexplained),
            self._centred(varying_slopes),
            self._kernel(joint, 48),
        ]

    def additive(self, columns: Tensor) -> Tensor:
        return torch.cat([self._kernel(KernelRows(column, column[:, :0]), 16) for column in columns.split(1, 1)], 1)

    def _kernel(self, rows: KernelRows, max_rank: int) -> Tensor:
        return self._centred(self._once(lambda: Landmarks.of(rows, tolerance=1e-3, max_rank=max_rank)).features(rows))

    def _centred(self, columns: Tensor) -> Tensor:
        return columns - self._once(lambda: columns.mean(0))

    def _standard(self, columns: Tensor) -> Tensor:
        deviations = self._centred(columns)
        return deviations * self._once(
            lambda: deviations.square().mean(0).rsqrt().masked_fill(constant_columns(columns), 0)
        )

    def _once(self, fit: Callable[[], T]) -> T:
        if self._used == len(self._fitted):
            self._fitted.append(fit())
        self._used += 1
        return self._fitted[self._used - 1]


def _unskewing(column: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The shifted logarithm that makes a standardised column most normal, if that gains much."""
    if abs(skewness := float(column.pow(3).mean())) < 1:
        return None
    edge = column.min() if skewness > 0 else column.max()
    widths = column.new_tensor([0.03, 0.1, 0.3, 1.0])
    scaled = (column - edge)[:, None] / widths
    costs = (scaled.asinh().std(0) * widths).log() + scaled.square().log1p().mean(0) / 2
    width = widths[costs.argmin()]
    return (lambda values: ((values - edge) / width).asinh()) if costs.min() < -0.1 else None


def _ridge(features: Tensor, targets: Tensor) -> Tensor:
    gram = features.T @ features
    gram.diagonal().add_(1.0)
    return torch.linalg.solve(gram, features.T @ targets)
