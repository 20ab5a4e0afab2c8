"""What every estimator does with its fitted state."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.storage.host import on_host


class Estimator(BaseEstimator):
    def __init_subclass__(cls, **options: Any) -> None:
        """Let scikit-learn route what says where the rows came from to ``fit``, without being asked to."""
        taken = inspect.signature(cls.fit).parameters if hasattr(cls, "fit") else {}
        requests = {name: True for name in ("instruments", "controls", "environments") if name in taken}
        setattr(cls, f"_{cls.__name__}__metadata_request__fit", requests)
        super().__init_subclass__(**options)

    def __getstate__(self) -> dict[str, Any]:
        return on_host(super().__getstate__())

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
