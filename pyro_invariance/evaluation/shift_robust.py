"""The front doors for a table with environments."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from pyro_invariance.evaluation.averaging import AveragingEstimator
from pyro_invariance.evaluation.candidates import Recipe, Training, candidates_for
from pyro_invariance.evaluation.classifiers import ByIndicators, Calibrated
from pyro_invariance.evaluation.comparison import read_shifted_rows
from pyro_invariance.inputs.dataset import Dataset, answer_like
from pyro_invariance.inputs.labels import answer_labels, class_numbers, label_array, read_label_column
from pyro_invariance.stats.environments import Environments

MAX_CLASSES = 20
_MOST_CALIBRATED = 200
"""Coefficients. A larger classifier is not calibrated by environment, which would take too long."""


class ShiftRobustRegressor(RegressorMixin, AveragingEstimator):
    """Predict in new environments, by an average of models that did well in held-out ones.

    The candidates are linear, smooth and boosted, each at several strengths of invariance: from fitting within
    environments, through the ordinary fit, to anchor regression, DRIG, control functions and a stable subset of the
    predictors. It assumes only that new environments differ from the known ones as these differ from each other.

    Parameters
    ----------
    missing : "raise" or "drop"
    random_state : int or None
        Seeds the trees and the random features.

    Attributes
    ----------
    weights_ : dict
        Of the candidates in the average, by name.
    comparison_ : Comparison
        Every candidate's held-out error. That of the average is optimistic, since its weights were chosen there.
    price_ : Price
        The training loss, beside that of the best ordinary candidate and of a constant.
    status_ : "validated"

    Examples
    --------
    >>> site, (h, e) = np.arange(2000) % 8, np.random.default_rng(0).normal(size=(2, 2000))
    >>> x = site + h
    >>> model = ShiftRobustRegressor().fit(x, x + h + e, site)
    >>> model.status_, bool(abs(model.predict([4.0])[0] - 4) < 0.5)
    ('validated', True)
    """

    _title = "Shift-robust regression"

    def _read(self, X: Any, y: Any, environments: Any) -> tuple[Dataset, np.ndarray]:
        data = read_shifted_rows(X, y, environments, self.missing)
        self._centre, self._spread = float(data.response.mean()), float(data.response.std(correction=0))
        return data, (data.response.numpy() - self._centre) / self._spread

    def _candidates(self, rows: Training, folds: list[np.ndarray], seed: int) -> list[Recipe]:
        return candidates_for(rows, folds, seed)

    def predict(self, X: Any) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        standard = self._predicted(X)[:, 0]
        return answer_like(self._centre + self._spread * standard, X)


class ShiftRobustClassifier(ClassifierMixin, AveragingEstimator):
    """:class:`ShiftRobustRegressor` for labels. Its errors are Brier scores: squared errors of the probabilities.

    One more candidate is the linear classifier that is calibrated in every environment. It is taken alone if it passes
    that test where the ordinary classifier fails, and its worst environment is no worse than the average's.

    Attributes
    ----------
    classes_ : the labels, in the order of the columns of :meth:`predict_proba`
    weights_, comparison_, price_, status_
        As in :class:`ShiftRobustRegressor`.

    Examples
    --------
    >>> site, (u, e) = np.arange(1200) % 4, np.random.default_rng(0).normal(size=(2, 1200))
    >>> model = ShiftRobustClassifier().fit(site + u, np.where(site + u + e > 2, "high", "low"), site)
    >>> model.predict([0.0, 4.0]).tolist()
    ['low', 'high']
    """

    _title = "Shift-robust classification"

    def _read(self, X: Any, y: Any, environments: Any) -> tuple[Dataset, np.ndarray]:
        data = read_shifted_rows(X, read_label_column(y, "y"), environments, self.missing, class_numbers)
        if (count := len(data.classes or ())) > MAX_CLASSES:
            raise ValueError(f"y has {count} classes; the limit is {MAX_CLASSES}. Merge some, or use Trainer.")
        self._classes = label_array(data.classes or ())
        return data, data.response.numpy()

    @property
    def classes_(self) -> np.ndarray:
        return self._classes

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes_))[y.astype(int)]

    def _candidates(self, rows: Training, folds: list[np.ndarray], seed: int) -> list[Recipe]:
        count, first = len(self.classes_), next(iter(rows.by_class.values()))
        regressions = [one for one in candidates_for(first, folds, seed) if not one.dropped]
        found: list[Recipe] = [ByIndicators(one.features, one, count) for one in regressions]
        varies = len(folds) > 2 and all(np.ptp(rows.y[~fold]) for fold in folds)
        if varies and rows.X.shape[1] * (count - 1) <= _MOST_CALIBRATED:
            found.append(Calibrated(found[0].features, count, seed))
        return found

    def _weights(
        self, candidates: list[Recipe], residuals: np.ndarray, held: Environments, rows: Training
    ) -> tuple[np.ndarray, str]:
        weights, reason = super()._weights(candidates, residuals, held, rows)
        if not isinstance(last := candidates[-1], Calibrated):
            return weights, reason
        # Calibration needs the very environment that a fold leaves out. So the fit to all is judged, with the optimism
        # of its coefficients added back.
        model, is_needed = last.tested(rows)
        optimism = 1 + 2 * rows.X.shape[1] / len(rows.y)
        both = np.stack([residuals @ weights, self._targets(rows.y) - model(rows.X)], -1)
        of_average, own = held.errors(np.linalg.norm(both, axis=1)).squares.max(0)
        if is_needed and own * optimism <= of_average:
            reason = "The ordinary classifier's calibration changes with the environment, and this one's does not."
            return np.eye(len(candidates))[-1], reason
        return weights, reason

    def predict_proba(self, X: Any) -> Any:
        """Probabilities of shape (n, classes): a tensor for tensors, else a NumPy array. Named columns go by name."""
        return answer_like(self._predicted(X), X)

    def predict(self, X: Any) -> Any:
        """The likeliest label of each row."""
        chosen = self._predicted(X).argmax(1)
        return answer_labels(self.classes_, chosen, X)
