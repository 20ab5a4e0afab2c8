"""What the shift-robust estimators share: candidates are judged in held-out environments, and averaged."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.evaluation.candidates import Recipe, Training, held_out_predictions
from pyro_invariance.evaluation.comparison import Comparison
from pyro_invariance.evaluation.stacking import choose_weights
from pyro_invariance.inputs.dataset import Dataset, read_design
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.table import listed
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.stats.boosting import in_fixed_order
from pyro_invariance.stats.environments import Environments, as_anchors, is_labelled
from pyro_invariance.stats.price import Price
from pyro_invariance.stats.projection import Standardiser

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 1000
_VALIDATED_ROWS = 20_000
_PREDICTED_ROWS = 2**14
AVERAGE = "the average"


class AveragingEstimator(Estimator):
    """Predictions and their targets have a column for the response, or for each class."""

    _title: str
    _spread = 1.0
    """The unit of the targets."""

    def __init__(self, *, missing: str = "raise", random_state: int | None = 0) -> None:
        self.missing = missing
        self.random_state = random_state

    def _read(self, X: Any, y: Any, environments: Any) -> tuple[Dataset, np.ndarray]:
        """The data, and y as the candidates take it."""
        raise NotImplementedError

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return y[:, None]

    def _candidates(self, rows: Training, folds: list[np.ndarray], seed: int) -> list[Recipe]:
        raise NotImplementedError

    def _weights(
        self, candidates: list[Recipe], residuals: np.ndarray, held: Environments, rows: Training
    ) -> tuple[np.ndarray, str]:
        """And the reason for them. ``residuals`` has shape (rows, targets, candidates)."""
        default, *kinds = np.array([(one.is_default, one.is_ordinary, bool(one.dropped)) for one in candidates]).T
        by_target = held.take(torch.arange(len(residuals), device="cpu").repeat_interleave(residuals.shape[1]))
        return choose_weights(np.concatenate(residuals), by_target, default / default.sum(), *kinds)

    def fit(self, X: Any, y: Any, environments: Any) -> Self:
        """Fit to X (n, d) and y (n,). ``environments`` has a label for each row, or measurements such as the time."""
        self._forget()
        (data, y), seed = self._read(X, y, environments), resolve_seed(self.random_state, "random_state")
        if len(data.design_names) > MAX_COLUMNS:
            raise ValueError(
                f"X has {len(data.design_names):,} columns once labels are dummies; the limit is {MAX_COLUMNS:,}. "
                "Merge categories or drop columns."
            )
        design, held = data.design(), Environments.of(data.instruments, data.predictors)
        anchors = None if is_labelled(data.instruments) else as_anchors(data.instruments).design()
        self._standardise = Standardiser(design)
        standard_anchors = None if anchors is None else Standardiser(anchors)(anchors).numpy()
        rows = sample = Training(self._standardise(design).numpy(), y, held.codes.numpy(), standard_anchors)
        if data.n > _VALIDATED_ROWS:
            kept = in_fixed_order(rows.X, rows.y)[np.linspace(0, data.n - 1, _VALIDATED_ROWS).astype(int)]
            sample, held = rows.take(kept), held.take(torch.from_numpy(kept))
        folds = [fold.numpy() for fold in held.folds()]
        if min(len(sample.y) - fold.sum() for fold in folds) < 10:
            raise ValueError("Too few rows: holding out some environments leaves fewer than 10. Add rows.")

        candidates, targets = self._candidates(sample, folds, seed), self._targets(sample.y)
        residuals, of_constant = np.empty((*targets.shape, len(candidates))), np.empty(targets.shape)
        for fold in folds:
            predictions = held_out_predictions(candidates, sample, fold)
            residuals[fold] = targets[fold, :, None] - predictions.reshape(-1, *residuals.shape[1:])
            of_constant[fold] = targets[fold] - targets[~fold].mean(0)
        weights, self._reason = self._weights(candidates, residuals, held, sample)

        names = [candidate.name for candidate in candidates]
        chosen = sorted(np.flatnonzero(weights).tolist(), key=lambda position: -weights[position])
        self._models = [(float(weights[position]), candidates[position].fit(rows)) for position in chosen]
        self.weights_ = {names[position]: float(weights[position]) for position in chosen}
        self._dropped = [data.design_names[j] for j in {j for position in chosen for j in candidates[position].dropped}]
        columns = dict(zip(names, np.moveaxis(residuals, 2, 0), strict=True))
        columns |= {AVERAGE: residuals @ weights, "constant": of_constant}
        errors = {name: self._spread * np.linalg.norm(column, axis=1) for name, column in columns.items()}
        shares = dict.fromkeys(columns, 0.0) | self.weights_ | {AVERAGE: 1.0}
        self.comparison_ = Comparison.of(errors, held, data.instruments, weights=shares)

        ordinary = [position for position, candidate in enumerate(candidates) if candidate.is_ordinary]
        best = min(ordinary, key=lambda position: self.comparison_.errors[position].mean())
        reference = self._models[chosen.index(best)][1] if best in chosen else candidates[best].fit(sample)
        self.price_ = self._price(sample, reference(sample.X).reshape(targets.shape))
        self.status_, self.n_rows_, self._schemas = "validated", data.n, data.schemas
        self._remember_columns(data)
        self.price_.warn(stacklevel=2)
        return self

    def _price(self, rows: Training, ordinary: np.ndarray) -> Price:
        targets = self._targets(rows.y)
        both = [self._spread * (targets - prediction) for prediction in (self._average(rows.X), ordinary)]
        loss, ordinary_loss = (float(np.square(one).sum()) / len(one) for one in both)
        exposures = (float(np.square(rows.basis.T @ one).sum()) / len(one) for one in both)
        return Price.of((loss, ordinary_loss, self._spread**2 * float(targets.var(0).sum())), *exposures)

    def _average(self, X: np.ndarray) -> np.ndarray:
        features = {kind: kind(X) for kind in {model.features for _, model in self._models}}
        total = np.sum([weight * model(X, features[model.features]) for weight, model in self._models], 0)
        return total.reshape(len(X), -1)

    def _predicted(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        chunks = self._standardise(read_design(X, None, self._schemas).detach().cpu()).split(_PREDICTED_ROWS)
        return torch.from_numpy(np.concatenate([self._average(rows.numpy()) for rows in chunks]))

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
        return summarise(self._title, facts, [table], notes + self.price_.notes())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every candidate's errors in the held-out environments."""
        check_is_fitted(self)
        return self.comparison_.plot(ax)
