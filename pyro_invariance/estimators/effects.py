"""The nonlinear estimators that give effects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.curves import CurveEstimator
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.training.effects.queries import EffectQueries, typical_controls


class EffectEstimator(EffectQueries, CurveEstimator):
    def _remember_columns(self, data: Dataset) -> None:
        super()._remember_columns(data)
        self._schemas, self._typical_ = data.schemas, typical_controls(data)

    def _settings(self) -> tuple[Mapping[str, Schema], Table | None]:
        check_is_fitted(self)
        return self._schemas, self._typical_

    def _typical_controls(self, count: int) -> Table | None:
        return self._typical_ and replace(self._typical_, cells=self._typical_.cells.expand(count, -1))
