"""Cross-fitting scikit-learn regressors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.dummy import DummyRegressor
from torch import Tensor

from pyro_invariance.estimators.subsets.conditional import (
    ResidualComparison,
    compare_environments,
    require_few_environments,
)
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.labels import Labels, cluster_codes
from pyro_invariance.inputs.seeding import seeded

FOLDS = 5
MIN_ROWS = 20


def require_regressor(regressor: Any) -> None:
    if not isinstance(regressor, BaseEstimator) or not hasattr(regressor, "predict") or is_classifier(regressor):
        raise ValueError(
            f"regressor must be a scikit-learn regressor such as RandomForestRegressor(), but got {regressor!r}."
        )


class CrossFitting:
    """The rows in a random order that does not depend on the one they came in. Folds take clusters in turn.

    ``present`` turns columns of the design into what the regressor is given.
    """

    def __init__(
        self,
        regressor: Any,
        design: Tensor,
        data: Dataset,
        environments: Labels,
        seed: int,
        present: Callable[[np.ndarray], Any] = np.asarray,
    ) -> None:
        response, clusters = data.response, cluster_codes(data)
        if len(response) < MIN_ROWS:
            raise ValueError(f"Too few rows: X has {len(response)}, but cross-validation needs at least {MIN_ROWS}.")
        require_few_environments(environments)
        X, y, codes = (part.cpu().numpy() for part in (design, response, environments.codes))
        order = np.random.default_rng(seed).permutation(np.lexsort((codes, y)))
        self.regressor, self.seed, self.present = regressor, seed, present
        self.X, self.y, self.device = X[order], y[order], design.device
        self.environments = Labels(environments.names, self.tensor(codes[order]))
        self.clusters, units = None, np.arange(len(y))
        if clusters is not None:
            # Numbered as they first occur, so that their labels do not decide the folds.
            _, first, own = np.unique(clusters.cpu().numpy()[order], return_index=True, return_inverse=True)
            units = first.argsort().argsort()[own]
            self.clusters = self.tensor(units)
        self.fold_of = units % FOLDS

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def fit(self, columns: Any, rows: Any = slice(None)) -> Any:
        """A copy of the regressor, fitted to these design columns. Without any, the mean."""
        X = self.X[rows][:, columns]
        model = clone(self.regressor if X.shape[1] else DummyRegressor())
        unseeded = [name for name, value in model.get_params().items() if "random_state" in name and value is None]
        model.set_params(**dict.fromkeys(unseeded, self.seed % 2**32))
        with seeded(self.seed):  # it may wrap a network
            return model.fit(self.present(X), self.y[rows])

    def folds(self, columns: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """The rows of each fold, and a fit that has not seen them."""
        for fold in range(FOLDS):
            inside = self.fold_of == fold
            yield inside.nonzero()[0], self.fit(columns, ~inside)

    def predict(self, model: Any, X: np.ndarray) -> np.ndarray:
        prediction = np.ravel(model.predict(self.present(X)))
        if not np.isfinite(prediction).all():
            raise ValueError("regressor predicts NaN or infinite values for some rows. Check that its fit converges.")
        return prediction

    def compare(self, columns: Any, fitted: np.ndarray) -> ResidualComparison:
        """Test the out-of-fold predictions from these columns."""
        design = self.tensor(self.X[:, columns])
        return compare_environments(design, self.tensor(fitted), self.tensor(self.y), self.environments, self.clusters)


class RegressorSets:
    """The test of sets by a regressor's out-of-fold residuals.

    For each tuple of columns it keeps their squares, and the least overlap of an environment.
    """

    def __init__(self, crossing: CrossFitting, spread: bool) -> None:
        self.crossing, self.spread = crossing, spread
        self.losses: dict[tuple[int, ...], Tensor] = {}
        self.overlaps: dict[tuple[int, ...], float] = {}

    def test(self, columns: Tensor) -> np.ndarray:
        return np.array([self._test(own) for own in columns.tolist()])

    def _test(self, columns: list[int]) -> float:
        crossing = self.crossing
        fitted = np.full(len(crossing.y), crossing.y.mean())
        for rows, model in crossing.folds(columns) if columns else ():
            fitted[rows] = crossing.predict(model, crossing.X[rows][:, columns])
        self.losses[tuple(columns)] = crossing.tensor((crossing.y - fitted) ** 2)
        comparison = crossing.compare(columns, fitted)
        self.overlaps[tuple(columns)] = comparison.overlap.min()
        return comparison.log_p_value(self.spread)
