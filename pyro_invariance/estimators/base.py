"""What every estimator does with its fitted state."""

from __future__ import annotations

import numpy as np
from sklearn.base import BaseEstimator

from pyro_invariance.inputs.dataset import Dataset


class Estimator(BaseEstimator):
    def _forget(self) -> None:
        """Drop the last fit, so that nothing of it outlives a refit or a failure."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("__")]:
            delattr(self, name)

    def _remember_columns(self, data: Dataset) -> None:
        schema = data.predictors.schema
        self.n_features_in_, self.n_dropped_ = len(schema.names), data.dropped
        self.control_names_in_ = np.array(
            () if data.controls is None else data.controls.schema.given_names, dtype=object
        )
        if schema.named:
            self.feature_names_in_ = np.array(schema.names, dtype=object)
