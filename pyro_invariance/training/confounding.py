"""Features of the confounding: of the residual's mean given X, the instruments and the controls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.streams import Streams
from pyro_invariance.stats.first_stage import AdditiveCurves, Explaining, FirstStage, unskewing
from pyro_invariance.stats.projection import Standardiser
from pyro_invariance.training.explaining import RANK, ExplainingFeatures, jointly, kernel_features
from pyro_invariance.training.moved import Moved


def arguments_of(rows: Streams) -> list[Any]:
    return [rows.predictors.design(), rows.instruments.values, *([rows.controls.values] if rows.controls else [])]


class ConfoundingFeatures:
    """Groups of functions of the control variables V, which are what a first stage leaves of the moved predictors.

    They are fitted to rows that are held whole, and then apply to any rows. Their trend in the other columns (the
    unmoved predictors and the controls) is removed, which leaves those to least squares.
    """

    def __init__(self, rows: Streams, moved: Moved, with_x: bool) -> None:
        """``with_x`` is for a function that may lack a curve in the other columns, which would act as an instrument."""
        self.moved, self.with_x, self.controls = moved, with_x, rows.controls and rows.controls.sample.schema
        X, a, *w = arguments_of(rows)
        self.standard_moved, self.standard_others = Standardiser(moved(X)), Standardiser(self._others(X, *w))
        # Causes often multiply in a skewed predictor, which makes the confounding a line in its logarithm.
        raw, others = self.standard_moved(moved(X)), self.standard_others(self._others(X, *w))
        self.logarithms = {position: log for position, column in enumerate(raw.T) if (log := unskewing(column))}
        self.standard_x = Standardiser(self._with_logarithms(X))
        x = self.standard_x(self._with_logarithms(X))

        self.explaining = ExplainingFeatures(rows.instruments.sample, others)
        explaining = self.explaining(a, others)
        self.first_stages = [FirstStage(column, explaining) for column in x.T]

        v, effects = self._first_stages(x, explaining)
        self.standard_v, self.standard_effects = Standardiser(v), Standardiser(effects)
        self.curves_of_v = AdditiveCurves(self.standard_v(v))
        self.joint_kernel = kernel_features(jointly(torch.cat([x, self.standard_effects(effects)], 1)))
        groups = self._groups(x, explaining)
        pairs = zip(self._trend_bases(explaining, len(groups)), groups, strict=True)
        self.trends = [torch.linalg.pinv(basis.T @ basis, hermitian=True) @ (basis.T @ group) for basis, group in pairs]

    def __call__(self, X: Tensor, a: Tensor, *w: Tensor) -> list[Tensor]:
        x, others = self.standard_x(self._with_logarithms(X)), self.standard_others(self._others(X, *w))
        explaining = self.explaining(a, others)
        groups, bases = self._groups(x, explaining), self._trend_bases(explaining, len(self.trends))
        return [group - basis @ trend for group, basis, trend in zip(groups, bases, self.trends, strict=True)]

    def _trend_bases(self, explaining: Explaining, count: int) -> list[Tensor]:
        """For each group. The last could mimic a network's curves in the other columns, so it loses those too."""
        ones = torch.ones_like(explaining.of_instruments[-1][:, :1])
        lines = torch.cat([ones, *explaining.of_others[:1]], 1)
        return [lines] * (count - 1) + [lines if self.with_x else torch.cat([ones, *explaining.of_others], 1)]

    def _groups(self, x: Tensor, explaining: Explaining) -> list[Tensor]:
        """Lines in V; curves in the instruments; curves in each V; and slopes in V that vary with the instruments.

        Last, for where the first stage is wrong, any smooth function of x and the instruments' effect on it.
        """
        v, effects = self._first_stages(x, explaining)
        v, of_instruments = self.standard_v(v), explaining.of_instruments[-1]
        varying_slopes = (v[:, :, None] * of_instruments[:, None, : RANK // v.shape[1]]).flatten(1)
        joint = self.joint_kernel(jointly(torch.cat([x, self.standard_effects(effects)], 1)))
        lines = torch.cat([v, x], 1) if self.with_x else v
        return [lines, of_instruments, *self.curves_of_v(v), varying_slopes, joint]

    def _others(self, X: Tensor, w: Tensor | None = None) -> Tensor:
        unmoved = X[:, self.moved.unmoved]
        return (
            torch.cat([unmoved, self.controls.design(w, "controls")], 1) if self.controls and w is not None else unmoved
        )

    def _with_logarithms(self, X: Tensor) -> Tensor:
        raw = self.standard_moved(self.moved(X))
        return torch.column_stack([raw, *(log(raw[:, position]) for position, log in self.logarithms.items())])

    def _first_stages(self, x: Tensor, explaining: Explaining) -> tuple[Tensor, Tensor]:
        """V, and the instruments' effects."""
        pairs = list(zip(self.first_stages, x.T, strict=True))
        v = torch.stack([stage(column, explaining) for stage, column in pairs], 1)
        return v, torch.stack([stage.effect(explaining) for stage, _ in pairs], 1)
