"""What the nonlinear estimators share: their guarantees end where the training data does."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.inputs.containers import index_of, require_one_index
from pyro_invariance.inputs.dataset import Dataset, answer_like
from pyro_invariance.inputs.settings import require_known
from pyro_invariance.inputs.table import Table
from pyro_invariance.stats.support import Support

_CURVE_POINTS = 201
_MARGIN = 0.15


class CurveEstimator(RegressorMixin, Estimator):
    def outside_support(self, X: Any = None, *, instruments: Any = None) -> Any:
        """For each new row of X, of the instruments, or of both: whether it lies outside the training data.

        Beyond the support of X, a prediction rests on how the function class extrapolates, which no data can check.
        Beyond that of the instruments, an invariant model that is not the causal one can be arbitrarily bad.
        A row is outside if a value is beyond its column's range or a new category, or if its numeric columns fall in
        a gap between the patches that cover the training rows.
        """
        check_is_fitted(self)
        require_one_index({"X": index_of(X), "instruments": index_of(instruments)})
        given = zip(self.supports_, (X, instruments), strict=True)
        masks = [support.excludes(data) for support, data in given if data is not None]
        if not masks:
            raise ValueError("Pass new rows of X, of the instruments, or of both.")
        if len(masks[0]) != len(masks[-1]):
            raise ValueError(f"X has {len(masks[0])} rows but instruments has {len(masks[-1])}. Ask about each alone.")
        return answer_like(torch.from_numpy(masks[0] | masks[-1]), X, instruments)

    def _remember_columns(self, data: Dataset) -> None:
        super()._remember_columns(data)
        self.supports_ = Support(data.predictors, data.shards), Support(data.instruments, data.shards)

    def _line_through_centre(self, predictor: str | None) -> tuple[str, np.ndarray, tuple[float, float], Table]:
        """A predictor's name, values a little past its range, that range, and rows that are otherwise typical."""
        support = self.supports_[0]
        schema = support.schema
        numeric = [name for name, levels in zip(schema.names, schema.levels, strict=True) if levels is None]
        if not numeric:
            raise ValueError("X has no numeric column along which to draw a curve.")
        name = numeric[0] if predictor is None else predictor
        require_known("predictor", [name], numeric, "numeric column")
        column = schema.names.index(name)
        low, high = float(support.low[column]), float(support.high[column])
        grid = np.linspace(low - _MARGIN * (high - low), high + _MARGIN * (high - low), _CURVE_POINTS)
        rows = torch.from_numpy(support.medians).repeat(_CURVE_POINTS, 1)
        rows[:, column] = torch.from_numpy(grid)
        return name, grid, (low, high), Table("X", rows, schema)
