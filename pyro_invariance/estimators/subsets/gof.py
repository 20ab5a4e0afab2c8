"""Causal goodness of fit: may this regression be read causally?"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from pyro_invariance.estimators.subsets.candidates import Covariates, Groups
from pyro_invariance.estimators.subsets.conditional import LEAST_OVERLAP
from pyro_invariance.estimators.subsets.figures import plot_importance
from pyro_invariance.estimators.subsets.regressors import FOLDS, CrossFitting, require_regressor
from pyro_invariance.inputs.labels import read_environments
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, require_number
from pyro_invariance.inputs.table import Schema, listed
from pyro_invariance.report.summary import Cells, Report, Summary, describe_rows, summarise
from pyro_invariance.stats.outcomes import LowPowerWarning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_OVERLAP = 0.98
_MOST_MISSED = 0.5
_IMPORTANCE_ROWS, _IMPORTANCE_DRAWS = 1000, 6


@dataclass(frozen=True, repr=False)
class CausalGOF(Report):
    """The result of :func:`causal_gof`."""

    p_value: float
    """Of the hypothesis that y given X is the same in all environments."""
    cv_error: float
    """The mean squared error out of fold."""
    importance: dict[str, float]
    """For each variable or group: the variance of the fit when it alone is set at random, over that of y."""
    p_values: dict[str, float]
    """The parts of the test: equal "mean", "slopes" and, unless y is 0/1, a count or often zero, "spread"."""
    overlap: dict[Hashable, float]
    """For each environment: 0 if X gives it away, 1 if X says nothing about it."""
    missed: float
    """The share of the residuals' variance that a smooth function of X still explains."""
    alpha: float
    n: int
    n_dropped: int

    @property
    def low_power(self) -> str | None:
        """Why the test could hardly reject on these environments, if that is so."""
        if apart := [name for name, overlap in self.overlap.items() if overlap < LEAST_OVERLAP]:
            return (
                "The environments overlap too little for the test to have power: X gives away which rows are from "
                f"{listed(apart)}, so a change there passes for an effect of X. Use environments that overlap."
            )
        if min(self.overlap.values()) > _MOST_OVERLAP:
            return (
                "The environments differ too little for the test to have power: X has about the same distribution in "
                "all, so a relation that is not causal would pass too. Use environments that shift X."
            )
        return None

    def summary(self) -> Summary:
        """The verdict, the importances and the overlap, as text and (in a notebook) as tables."""
        facts = {
            "p-value of invariance": self.p_value,
            **{f"  of equal {name}": value for name, value in self.p_values.items()},
            "cross-validated error": self.cv_error,
            "rows": describe_rows(self.n, self.n_dropped),
        }
        if self.p_value <= self.alpha:
            notes = [
                "The relation differs between the environments, so it must not be read causally. A cause may be "
                "missing, a predictor may be an effect of y, or the environments may act on y directly."
            ]
        else:
            notes = [self.low_power or "Invariance is not rejected. The relation may be causal, but this is no proof."]
        if self.missed > _MOST_MISSED:
            notes.append(
                f"The regressor fits poorly: X still explains {self.missed:.0%} of its residuals' variance. The test "
                "allows for that, but the importances describe the fit. Try a more flexible regressor."
            )
        tables: list[Cells] = [
            [("variable", "importance"), *sorted(self.importance.items(), key=lambda item: -item[1])],
            [("environment", "overlap"), *self.overlap.items()],
        ]
        return summarise("Causal goodness of fit", facts, tables, notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The importances, under the verdict on whether they may be read causally."""
        verdict = "rejected" if self.p_value <= self.alpha else "not rejected" + ", low power" * bool(self.low_power)
        return plot_importance(self.importance, f"invariance {verdict} (p = {self.p_value:.2g})", ax)


def causal_gof(
    regressor: Any,
    X: Any,
    y: Any,
    environments: Any,
    *,
    clusters: Any = None,
    groups: Groups | None = None,
    alpha: float = 0.05,
    missing: str = "raise",
    device: Device = None,
    random_state: int | None = 0,
) -> CausalGOF:
    """Test whether the regression of y on X is the same in all environments, as a causal one would be.

    Copies of the regressor give five-fold residuals r. With ``z = 1{environment} - P(environment | X)``, three score
    tests ask whether r is uncorrelated with z, with z times X and the fit, and whether ``|r|`` is uncorrelated with z.
    Bonferroni's rule combines them. Rows or clusters must be independent, and environments must not act on y
    directly. Rejection rules a causal reading out; acceptance does not prove it, and warns with
    :class:`LowPowerWarning` if the environments overlap or differ too little. After Heinze-Deml, Peters and
    Meinshausen, "Invariant causal prediction for nonlinear models" (2018).

    Parameters
    ----------
    regressor : scikit-learn regressor
        It gets an array, with dummies for labels. If it holds a ``ColumnTransformer``, it gets X's own kind of table.
    X, y, environments : shapes (n, d), (n,) and (n,)
    clusters : shape (n,), optional
        Rows with the same label may depend on each other. They share a fold.
    groups : {name: columns}, optional
        Columns whose importance is taken jointly.
    alpha : float
        The level at which the summary gives its verdict.
    missing, device, random_state
        As in :class:`HSICX`. The regressor itself runs where scikit-learn runs it.

    Examples
    --------
    >>> import pyro_invariance as inv
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> data = inv.SCM(inv.zoo.nonlinear_environments).sample(900, seed=0)
    >>> for names in (["X1", "X2"], ["X1", "X2", "X3"]):  # X3 is an effect of Y
    ...     result = causal_gof(KNeighborsRegressor(), {name: data[name] for name in names}, data["Y"], data["E"])
    ...     print(result.p_value > 0.05)
    True
    False
    """
    require_regressor(regressor)
    alpha, seed = require_number("alpha", alpha, below=1), resolve_seed(random_state, "random_state")
    data, labels = read_environments(X, ("y", y), environments, missing, device, clusters=clusters)
    covariates = Covariates.of(data.predictors.schema, groups)
    present = _presenter(regressor, X, data.predictors.schema)
    crossing = CrossFitting(regressor, data.design(), data, labels, seed, present)
    everything, rng = slice(None), np.random.default_rng([seed, 1])
    fitted, variances = np.empty(len(crossing.y)), []
    for rows, model in crossing.folds(everything):
        fitted[rows] = crossing.predict(model, crossing.X[rows])
        variances.append(_variances(crossing, model, rows[: _IMPORTANCE_ROWS // FOLDS], covariates, rng))
    comparison = crossing.compare(everything, fitted)
    result = CausalGOF(
        p_value=math.exp(comparison.log_p_value()),
        cv_error=float(np.mean((crossing.y - fitted) ** 2)),
        importance=dict(zip(covariates.names, (np.mean(variances, axis=0) / crossing.y.var()).tolist(), strict=True)),
        p_values={name: math.exp(value) for name, value in comparison.log_p_values.items()},
        overlap=dict(zip(labels.names, comparison.overlap.tolist(), strict=True)),
        missed=comparison.missed,
        alpha=alpha,
        n=len(fitted),
        n_dropped=data.dropped,
    )
    if result.p_value > alpha and result.low_power:
        warnings.warn(result.low_power, LowPowerWarning, stacklevel=2)
    return result


def _variances(
    crossing: CrossFitting, model: Any, rows: np.ndarray, covariates: Covariates, rng: np.random.Generator
) -> list[float]:
    """The mean variance of these rows' predictions, as each covariate in turn takes the values of random rows."""
    own = np.repeat(crossing.X[rows], _IMPORTANCE_DRAWS, axis=0)
    drawn = crossing.X[np.resize(rng.permutation(len(crossing.y)), (len(own),))]
    mixed = (np.where(covariates.owners == position, drawn, own) for position in range(len(covariates.names)))
    return [crossing.predict(model, X).reshape(len(rows), -1).var(1, ddof=1).mean() for X in mixed]


def _presenter(regressor: Any, X: Any, schema: Schema) -> Callable[[np.ndarray], Any]:
    """A regressor that picks its own columns gets the table back, with its labels."""
    from sklearn.compose import ColumnTransformer  # slow to import

    frame = nw.from_native(X, eager_only=True, pass_through=True)
    parts = regressor.get_params().values()
    if not isinstance(frame, nw.DataFrame) or not any(isinstance(part, ColumnTransformer) for part in parts):
        return np.asarray
    owners = Covariates.of(schema, None).owners

    def table(design: np.ndarray) -> Any:
        columns = {}
        for owner, (name, levels) in enumerate(zip(schema.names, schema.levels, strict=True)):
            block = design[:, owners == owner]
            if levels is None:
                columns[name] = block[:, 0]
            else:
                columns[name] = np.array(levels)[block.astype(int) @ np.arange(1, len(levels))]
        return nw.from_dict(columns, backend=frame.implementation).to_native()

    return table
