"""The two predictions of a time-series fit: along observed series, and after an intervention on X."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.time_series.lags import Lags, Terms, merged
from pyro_invariance.estimators.time_series.rows import RESPONSE, LaggedRows, lagged
from pyro_invariance.estimators.time_series.trend import Trend
from pyro_invariance.inputs.clock import Clock
from pyro_invariance.inputs.containers import read_table
from pyro_invariance.inputs.dataset import Dataset, read_design, require_fitted_controls
from pyro_invariance.inputs.table import Schema, Table, listed
from pyro_invariance.inputs.timeline import Timeline, read_series
from pyro_invariance.stats.projection import RANK_TOLERANCE


@dataclass(frozen=True)
class Equation:
    """y(t) as a linear function of the controls and of lags of X and y."""

    terms: Terms
    coef: np.ndarray
    control_coef: np.ndarray
    intercepts: Mapping[Hashable, float]
    """By series, or one under the key None."""
    schemas: Mapping[str, Schema]
    clock: Clock | None
    trend: Trend
    """Its coefficients are the last of the controls'."""

    def predict(self, X: Any, y: Any, controls: Any, time: Any, series: Any, missing: str) -> Tensor:
        require_fitted_controls(controls, self.schemas)
        if y is None:
            raise ValueError("y is None, but its past is part of the equation. Pass the observed responses.")
        arguments, like = {"X": X, "y": y, "controls": controls}, {**self.schemas, "y": RESPONSE}
        tables, timeline, dropped = read_series(
            arguments, time, series, missing=missing, device=None, like=like, clock=self.clock
        )
        needed = merged(*self.terms.values())
        values, usable, depth = tables["y"].values, timeline.has_lags(needed), needed[-1]
        if self.trend.degrees:
            self._require_fitted_times(timeline)
        result = values.new_full((len(values) + dropped,), torch.nan)
        if usable.any():
            columns = [table.design() for table in lagged(tables, self.terms, timeline, usable)]
            columns += [] if controls is None else [tables["controls"].design()[depth:]]
            columns.append(values.new_tensor(self.trend.columns(timeline.times[depth:])))
            fitted = torch.cat(columns, 1) @ values.new_tensor(np.concatenate([self.coef, self.control_coef]))
            fitted += values.new_tensor(self._levels(timeline.series[depth:], usable, timeline.labels))
            result[timeline.rows[depth:][usable]] = fitted[usable]
        return result

    def _require_fitted_times(self, timeline: Timeline) -> None:
        """Bare rows are taken for the fitted ones if they are as many."""
        is_placed = timeline.is_placed or (self.trend.first, self.trend.last) == (0, timeline.times.max())
        is_dated, was_dated = (bool(clock and clock.dated) for clock in (timeline.clock, self.clock))
        if not is_placed or is_dated != was_dated:
            raise ValueError(
                "The series have a trend, so a prediction needs each row's time. Pass time= as in the fit; if that had "
                "none, its rows were 0, 1, 2 and so on."
            )

    def _levels(self, series: np.ndarray, usable: np.ndarray, labels: tuple[Hashable, ...]) -> Any:
        if None in self.intercepts:
            return self.intercepts[None]
        if unseen := [labels[code] for code in np.unique(series[usable]) if labels[code] not in self.intercepts]:
            raise ValueError(
                f"series: no intercept was fitted for {listed(unseen)}. Pass labels among "
                f"{listed(list(self.intercepts))}, or fit with series_intercepts=False."
            )
        return np.array([self.intercepts.get(label, np.nan) for label in labels])[series]


@dataclass(frozen=True)
class Forecast:
    """y(t) under do(X := x): the causal effect of x, plus the regression of the rest on the history.

    The history stands in for the confounders. The natural value of X is left out, since the intervention cuts its
    link to them.
    """

    lags: Lags
    slopes: np.ndarray
    """Of x, then of the controls."""
    history_coef: np.ndarray
    intercept: float
    schemas: Mapping[str, Schema]
    clock: Clock | None

    @classmethod
    def fit(cls, data: Dataset, timeline: Timeline, lags: Lags, effect: np.ndarray) -> Forecast:
        rows = LaggedRows(data, timeline, lags, own_levels=False)
        layout, triangle = rows.layout, rows.factor
        residual = np.concatenate([np.zeros(layout.controls.stop), -effect, [1.0]])
        given = triangle[:, layout.controls]
        lengths = np.linalg.norm(given, axis=0).clip(min=1e-300)
        coef = np.linalg.lstsq(given / lengths, triangle @ residual, rcond=RANK_TOLERANCE)[0] / lengths
        intercept = coef[0] + layout.origin @ residual - layout.origin[layout.controls] @ coef
        controls, history = np.split(coef[1:], [len(data.design_names) - len(effect)])
        return cls(lags, np.concatenate([effect, controls]), history, float(intercept), data.schemas, timeline.clock)

    def predict(self, x: Any, X_history: Any, y_history: Any, controls: Any, time: Any) -> Tensor:
        x, single = _as_rows(x, self.schemas["X"])
        if controls is not None and "controls" in self.schemas:
            table = _as_rows(controls, self.schemas["controls"])[0]
            controls = replace(table, argument="controls")
            if len(table) == 1:
                controls = replace(controls, cells=table.values.expand(len(x), -1))
        design = read_design(x, controls, self.schemas)
        history = self._read_history(X_history, y_history, time).to(design.device)
        result = design @ design.new_tensor(self.slopes) + history @ design.new_tensor(self.history_coef)
        return (result[0] if single else result) + self.intercept

    def _read_history(self, X_history: Any, y_history: Any, time: Any) -> Tensor:
        """The history's terms for the step after its last row."""
        X, y = read_table(X_history, "X_history", self.schemas["X"]), read_table(y_history, "y_history", RESPONSE)
        depth, (effect_lag,) = self.lags.depth, self.lags.regressors["X"]
        stops_early = len(X) == len(y) - effect_lag and (
            X.index is None or y.index is None or X.index.equals(y.index[: len(X)])
        )
        if stops_early:
            X = replace(X, cells=torch.nn.functional.pad(X.values, (0, 0, 0, effect_lag), value=torch.nan), index=None)
        timeline = Timeline.read({"X_history": X, "y_history": y}, time, None, self.clock)
        if len(timeline.rows) < len(y) or len(timeline.labels) > 1 or not timeline.has_past(depth - 1)[-1:].any():
            raise ValueError(
                f"The history must be one series that ends with {depth} consecutive steps. Pass more rows, each with "
                "its time, or fill the gap."
            )
        terms = []
        for argument, table in (("X", X), ("y", y)):
            rows = timeline.rows[-np.array(self.lags.conditioning[argument])]
            recent = replace(table, cells=table.values[rows])
            if not recent.values.isfinite().all():
                raise ValueError(
                    f"{table.argument} has missing or infinite values in its last {depth} rows. Fill them."
                )
            terms.append(recent.design().flatten().to(y.values.device))
        return torch.cat(terms)


def _as_rows(values: Any, schema: Schema) -> tuple[Table, bool]:
    """One row or several as a table, and whether it was one row without a dimension for the rows."""
    if nw.dependencies.is_pandas_series(values) and set(schema.given_names or [None]) <= set(values.index):
        values = values.to_dict()  # a row of a frame
    if isinstance(values, Mapping):
        single = all(np.ndim(value) == 0 for value in values.values())
        values = {name: _one_row(value) for name, value in values.items()} if single else values
    elif single := np.shape(values) in ((), (len(schema.names),)):
        values = _one_row(values)
    return replace(read_table(values, "x", schema), index=None), single


def _one_row(values: Any) -> Any:
    return (values if isinstance(values, Tensor) else np.asarray(values, dtype=object)).reshape(1, -1)
