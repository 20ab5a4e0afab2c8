"""The front door for a table with environments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.evaluation.candidates import Training, candidates_for, held_out_predictions
from pyro_invariance.evaluation.comparison import Comparison, read_shifted_rows
from pyro_invariance.evaluation.stacking import choose_weights
from pyro_invariance.inputs.dataset import answer_like, read_design
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.table import listed
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.stats.boosting import in_fixed_order
from pyro_invariance.stats.environments import Environments, as_anchors, is_labelled
from pyro_invariance.stats.first_stage import Standardiser
from pyro_invariance.stats.price import Price

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 1000
_VALIDATED_ROWS = 20_000
_PREDICTED_ROWS = 2**14
AVERAGE = "the average"


class ShiftRobustRegressor(RegressorMixin, Estimator):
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

    def __init__(self, *, missing: str = "raise", random_state: int | None = 0) -> None:
        self.missing = missing
        self.random_state = random_state

    def fit(self, X: Any, y: Any, environments: Any) -> Self:
        """Fit to X (n, d) and y (n,). ``environments`` has a label for each row, or measurements such as the time."""
        self._forget()
        data, seed = (
            read_shifted_rows(X, y, environments, self.missing),
            resolve_seed(self.random_state, "random_state"),
        )
        if len(data.design_names) > MAX_COLUMNS:
            raise ValueError(
                f"X has {len(data.design_names):,} columns once labels are dummies; the limit is {MAX_COLUMNS:,}. "
                "Merge categories or drop columns."
            )
        design, held = data.design(), Environments.of(data.instruments, data.predictors)
        self._standardise, self._centre = Standardiser(design), float(data.response.mean())
        self._spread = float(data.response.std(correction=0))
        anchors = None if is_labelled(data.instruments) else as_anchors(data.instruments).design()
        rows = Training(
            self._standardise(design).numpy(),
            (data.response.numpy() - self._centre) / self._spread,
            held.codes.numpy(),
            None if anchors is None else Standardiser(anchors)(anchors).numpy(),
        )
        sample = rows
        if data.n > _VALIDATED_ROWS:
            kept = in_fixed_order(rows.X, rows.y)[np.linspace(0, data.n - 1, _VALIDATED_ROWS).astype(int)]
            sample, held = rows.take(kept), held.take(torch.from_numpy(kept))
        folds = [fold.numpy() for fold in held.folds()]
        if min(len(sample.y) - fold.sum() for fold in folds) < 10:
            raise ValueError("Too few rows: holding out some environments leaves fewer than 10. Add rows.")
        candidates = candidates_for(sample, folds, seed)
        residuals = np.empty((len(sample.y), len(candidates)))
        for fold in folds:
            residuals[fold] = sample.y[fold, None] - held_out_predictions(candidates, sample, fold)
        default, *kinds = np.array([(one.is_default, one.is_ordinary, bool(one.dropped)) for one in candidates]).T
        weights, self._reason = choose_weights(residuals, held, default / default.sum(), *kinds)

        names = [candidate.name for candidate in candidates]
        chosen = sorted(np.flatnonzero(weights), key=lambda position: -weights[position])
        self._models = [(float(weights[position]), candidates[position].fit(rows)) for position in chosen]
        self.weights_ = {names[position]: float(weights[position]) for position in chosen}
        self._dropped = [data.design_names[j] for j in {j for position in chosen for j in candidates[position].dropped}]
        constant = sample.y - sum(fold * sample.y[~fold].mean() for fold in folds)
        columns = dict(zip(names, residuals.T, strict=True)) | {AVERAGE: residuals @ weights, "constant": constant}
        shares = dict.fromkeys(columns, 0.0) | self.weights_ | {AVERAGE: 1.0}
        in_units = {name: self._spread * column for name, column in columns.items()}
        self.comparison_ = Comparison.of(in_units, held, data.instruments, weights=shares)
        best = min(np.flatnonzero(kinds[0]), key=lambda position: self.comparison_.errors[position].mean())
        ordinary = self._models[chosen.index(best)][1] if best in chosen else candidates[best].fit(sample)
        self.price_ = self._price(sample, ordinary(sample.X))
        self.status_, self.n_rows_, self._schemas = "validated", data.n, data.schemas
        self._remember_columns(data)
        self.price_.warn(stacklevel=2)
        return self

    def _price(self, rows: Training, ordinary: np.ndarray) -> Price:
        residuals = self._spread * (rows.y[:, None] - np.column_stack([self._average(rows.X), ordinary]))
        exposures = np.square(rows.basis.T @ residuals).sum(0) / len(residuals)
        loss, ordinary_loss = np.square(residuals).mean(0).tolist()
        return Price.of((loss, ordinary_loss, self._spread**2 * float(rows.y.var())), *exposures)

    def _average(self, X: np.ndarray) -> np.ndarray:
        features = {kind: kind(X) for kind in {model.features for _, model in self._models}}
        return np.sum([weight * model(X, features[model.features]) for weight, model in self._models], 0)

    def predict(self, X: Any) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        check_is_fitted(self)
        chunks = self._standardise(read_design(X, None, self._schemas).detach().cpu()).split(_PREDICTED_ROWS)
        standard = np.concatenate([self._average(rows.numpy()) for rows in chunks])
        return answer_like(torch.from_numpy(self._centre + self._spread * standard), X)

    def summary(self) -> Summary:
        """The candidates in the average and the references, with their held-out errors, and the reason."""
        check_is_fitted(self)
        facts = {
            "status": self.status_,
            "predictors": listed(self._schemas["X"].names),
            "rows": describe_rows(self.n_rows_, self.n_dropped_),
            "environments": f"{len(self.comparison_.environments)}, held out in {len(self.comparison_.folds)} folds",
            **self.price_.facts(),
        }
        shown = {*self.weights_, AVERAGE, "constant", self.comparison_.names[0]}
        header, *rows = self.comparison_.table()
        notes = [self._reason, *[f"The stable predictors are all but {listed(self._dropped)}."] * bool(self._dropped)]
        notes += ["A gamma of 1 is the ordinary fit. Less fits within environments, and more insists on invariance."]
        table = [header, *(row for row in rows if row[0] in shown)]
        return summarise("Shift-robust regression", facts, [table], notes + self.price_.notes())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every candidate's errors in the held-out environments."""
        check_is_fitted(self)
        return self.comparison_.plot(ax)
