"""How well estimators predict in environments that they have not seen."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from pyro_invariance.inputs.dataset import Dataset, read_fit_rows, require_no_identifier, response_column
from pyro_invariance.inputs.labels import Labels, read_labels
from pyro_invariance.inputs.table import Table, listed
from pyro_invariance.report.figures import given_or_new
from pyro_invariance.report.summary import Cells, Report, Summary, as_frame, summarise
from pyro_invariance.stats.environments import Environments, as_anchors, is_labelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Report):
    """Mean squared errors in held-out environments. It prints as a table.

    Attributes
    ----------
    names, environments : of the estimators, and the environments' labels or the ranges' numbers
    errors : shape (estimators, environments)
    mean, worst : dicts by name, in which each environment counts equally
    folds : the groups of environments that were held out together
    weights : by name, where the estimators are averaged
    notes : the warnings and failures of the fits
    """

    names: tuple[str, ...]
    environments: tuple[Any, ...]
    errors: np.ndarray
    folds: tuple[tuple[Any, ...], ...]
    weights: Mapping[str, float] | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, residuals: Mapping[str, np.ndarray], held: Environments, table: Table, **rest: Any) -> Comparison:
        present = np.flatnonzero(held.sizes).tolist()
        labels = (
            Labels.of(table).names if is_labelled(table) else [f"range {code + 1}" for code in range(held.fold.size)]
        )
        folds = [
            tuple(labels[code] for code in np.flatnonzero(held.fold == fold)) for fold in range(held.fold.max() + 1)
        ]
        errors = held.errors(np.column_stack(list(residuals.values()))).squares.T
        return cls(tuple(residuals), tuple(labels[code] for code in present), errors, tuple(folds), **rest)

    @property
    def mean(self) -> dict[str, float]:
        return dict(zip(self.names, self.errors.mean(1).tolist(), strict=True))

    @property
    def worst(self) -> dict[str, float]:
        return dict(zip(self.names, self.errors.max(1).tolist(), strict=True))

    def table(self) -> Cells:
        columns = {"mean error": self.mean, "worst error": self.worst} | (
            {"weight": self.weights} if self.weights else {}
        )
        rows: list[Any] = [(name, *(column[name] for column in columns.values())) for name in self.names]
        return [("estimator", *columns), *sorted(rows, key=lambda row: np.nan_to_num(row[1], nan=np.inf))]

    def to_frame(self) -> Any:
        """The table in pandas, best first."""
        return as_frame(self.table())

    def summary(self) -> Summary:
        facts = {"environments": len(self.environments), "folds": len(self.folds)}
        return summarise("Mean squared error in held-out environments", facts, [self.table()], self.notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each environment's error, with the mean and the worst marked."""
        names = [row[0] for row in self.table()[1:]]
        errors, lines = self.errors[[self.names.index(name) for name in names]], np.arange(len(names))
        ax = given_or_new(ax, (6.4, 1.6 + 0.25 * len(names)))
        ax.plot(errors.ravel(), lines.repeat(errors.shape[1]), "|", color="0.7", label="one environment")
        ax.plot(errors.mean(1), lines, "o", label="mean")
        ax.plot(errors.max(1), lines, "x", color="tab:red", label="worst")
        ax.set_yticks(lines, names, parse_math=False)
        ax.set(xscale="log", xlabel="held-out mean squared error", ylim=(len(names) - 0.5, -0.5))
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        return ax


def read_shifted_rows(X: Any, y: Any, environments: Any, missing: str, read_response: Any = response_column) -> Dataset:
    """With the environments, or the continuous anchors, as the instruments."""
    required = {"X": X, "y": y, "environments": read_labels(environments, "environments")}
    tables, dropped = read_fit_rows(required, {}, missing, "cpu")
    require_no_identifier(tables["X"])
    if not tables["environments"].groups().any():
        raise ValueError("environments is constant, so none can be held out. Pass rows from at least two.")
    response, classes = read_response(tables["y"]), tables["y"].schema.levels[0]
    return Dataset(tables["X"], response, tables["environments"], None, dropped, classes=classes)


def compare(estimators: Mapping[str, Any], X: Any, y: Any, environments: Any) -> Comparison:
    """Hold out whole environments, and measure each estimator beside least squares, boosting and a constant.

    Similar environments are held out together, in up to four folds, so that every fit has to extrapolate.

    Parameters
    ----------
    estimators : {name: estimator}
        Any scikit-learn regressors. Each is cloned, and gets the training rows' environments if its ``fit`` takes
        ``environments`` or ``instruments``. One that fails in a fold gets NaN there, and a note.
    environments : shape (n,) or (n, k)
        A label for each row; or measurements, which are cut into eight ranges.

    Examples
    --------
    >>> from pyro_invariance import AnchorRegression
    >>> site, (h, e) = np.arange(4000) % 8, np.random.default_rng(0).normal(size=(2, 4000))
    >>> x = site / 4 + h
    >>> result = compare({"anchor": AnchorRegression(5.0)}, x, x + h + e, site)
    >>> result.worst["anchor"] < result.worst["constant"], len(result.folds)
    (True, 4)
    """
    from sklearn.dummy import DummyRegressor  # slow to import, and needed only here
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import LinearRegression

    if not isinstance(estimators, Mapping):
        raise ValueError(f'estimators must be a dict such as {{"anchor": AnchorRegression()}}, but got {estimators!r}.')
    data = read_shifted_rows(X, y, environments, "raise")
    held, design, response = (
        Environments.of(data.instruments, data.predictors),
        data.design().numpy(),
        data.response.numpy(),
    )
    references = {
        "least squares": LinearRegression(),
        "boosting": HistGradientBoostingRegressor(random_state=0),
        "constant": DummyRegressor(),
    }
    if taken := [name for name in estimators if name in references]:
        raise ValueError(f"estimators: the names {listed(taken)} are those of the references. Choose others.")
    standard = (design - design.mean(0)) / (design.std(0) + 1e-300)
    residuals, notes = {}, []
    for name, estimator in {**estimators, **references}.items():
        residuals[str(name)] = residual = np.full(len(response), np.nan)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for fold in held.folds():
                rows, others = np.flatnonzero(fold), np.flatnonzero(~fold.numpy())
                given, context = standard if name in references else X, _context(estimator, data.instruments, others)
                try:
                    fitted = clone(estimator).fit(_take(given, others), response[others], **context)
                    residual[rows] = response[rows] - np.ravel(np.asarray(fitted.predict(_take(given, rows))))
                except ValueError as error:
                    notes.append(f"{name} failed in a fold: {error}")
        notes += {one.category: f"{name} warned: {one.message}" for one in caught}.values()
    return Comparison.of(residuals, held, data.instruments, notes=tuple(dict.fromkeys(notes)))


def _take(X: Any, rows: np.ndarray) -> Any:
    if isinstance(X, Mapping):
        return {name: _take(column, rows) for name, column in X.items()}
    return _safe_indexing(X, rows)


def _context(estimator: Any, environments: Table, rows: np.ndarray) -> dict[str, Any]:
    """The argument by which an estimator, or the last step of a pipeline, learns where the rows came from."""
    if steps := getattr(estimator, "steps", None):
        prefix = "" if get_config()["enable_metadata_routing"] else f"{steps[-1][0]}__"
        return {prefix + name: value for name, value in _context(steps[-1][1], environments, rows).items()}
    taken = inspect.signature(estimator.fit).parameters
    name = next((name for name in ("instruments", "environments") if name in taken), None)
    return {name: as_anchors(environments).take(torch.from_numpy(rows))} if name else {}
