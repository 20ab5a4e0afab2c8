"""Sums over the rows of a lagged equation. The lags are views of the series, assembled a chunk at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.time_series.lags import Lags, Terms, lag_name
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.inputs.timeline import Timeline
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.robust import MAX_ROBUST_MOMENTS
from pyro_invariance.stats.linear.rows import Rows
from pyro_invariance.stats.newey_west import AUTOCORRELATION_ROWS, autocorrelations, default_hac_lags, long_run_scatter

RESPONSE = Schema(("y",), (None,))

_SPARE_ROWS = 10


def lagged(tables: dict[str, Table], terms: Terms, timeline: Timeline, usable: np.ndarray) -> list[Table]:
    """The terms for the last rows, of which ``usable`` flags those that have them all."""
    views, depth = [], len(timeline.rows) - len(usable)
    is_unbroken = not (usable & ~timeline.has_past(depth)).any()
    for argument, lags in terms.items():
        table = tables[argument]
        for lag in lags:
            schema = replace(table.schema, names=tuple(lag_name(name, lag) for name in table.schema.names))
            rows = slice(depth - lag, len(table) - lag) if is_unbroken else timeline.behind(lag)[depth:]
            views.append(Table(argument, table.values[rows], schema))
    return views


class LaggedRows(Rows):
    """``[1, controls, conditioning set, instruments, regressors, y]`` in order of time.

    A row that lacks part of its past has weight zero. With ``own_levels``, each series is centred on its own means.
    """

    hac_lags = 0
    """How many steps apart :meth:`scatter` lets rows be dependent."""

    def __init__(self, data: Dataset, timeline: Timeline, lags: Lags, own_levels: bool) -> None:
        self.lags, depth = lags, lags.depth
        self.timeline, self.usable = timeline, timeline.has_lags(lags.needed)
        self._require_rows(timeline, _SPARE_ROWS)
        self.ticks = timeline.ticks[depth:]
        device = data.response.device
        self.sources = {
            "X": data.predictors,
            "y": Table("y", data.response[:, None], RESPONSE),
            "instruments": data.instruments,
        }
        extras = {}
        if not self.usable.all():
            weights = torch.tensor(self.usable[:, None], dtype=torch.float64, device=device)
            extras["sample_weight"] = Table("sample_weight", weights, Schema(("usable",), (None,)))
        super().__init__(replace(data, response=data.response[depth:], extras=extras), intercept=True)
        moments, regressors = (part.stop - part.start for part in (self.layout.instruments, self.layout.predictors))
        if moments * (regressors + 1) > MAX_ROBUST_MOMENTS:
            raise ValueError(
                f"{moments} lagged instruments times ({regressors} regressors + 1) is past the limit of "
                f'{MAX_ROBUST_MOMENTS:,}. Lower order or instrument_lags, or use method="conditional".'
            )
        self._levels: Tensor | None = None
        self._labels: dict[int, Hashable] = {}
        if own_levels and len(timeline.labels) > 1:
            self._centre_series(timeline.series[depth:], timeline.labels)
        self._require_rows(timeline, self.layout.width + len(self._labels) + _SPARE_ROWS)

    def _require_rows(self, timeline: Timeline, needed: int) -> None:
        if (usable := int(self.usable.sum())) < needed:
            step = f" of {timeline.clock}" if timeline.clock else ""
            raise ValueError(
                f"Too few rows: {usable} of {len(timeline.rows)} have their lags, up to {self.lags.depth} steps{step} "
                f"before, but at least {needed} are needed. Add rows, fill the gaps, or use fewer lags."
            )

    def lost_to_gaps(self) -> str:
        """A sentence and a space, if gaps or short series cost over half of the rows."""
        if 2 * (usable := int(self.usable.sum())) > len(self.timeline.rows):
            return ""
        return (
            f"Gaps may be the cause: only {usable:,} of the {len(self.timeline.rows):,} rows have the earlier rows "
            "that the lags need. Fill the gaps, or use fewer lags. "
        )

    def _blocks(self, data: Dataset) -> list[list[Table]]:
        lags, depth = self.lags, self.lags.depth
        controls = [] if data.controls is None else [replace(data.controls, cells=data.controls.values[depth:])]
        given, *rest = (
            lagged(self.sources, terms, self.timeline, self.usable)
            for terms in (lags.conditioning, lags.instruments, lags.regressors)
        )
        return [controls + given, *rest]

    def _centre_series(self, series: np.ndarray, labels: tuple[Hashable, ...]) -> None:
        self._codes = torch.tensor(series, device=self.device)
        present, first, sizes = np.unique(series[self.usable], return_index=True, return_counts=True)
        self._labels = {code: labels[code] for code in present.tolist()}
        # Starting from a row of each series leaves exact zeros in a column that is constant within series.
        start = self.origin.new_zeros(len(labels), self.layout.width)
        start[present, 1:] = self._assemble(torch.tensor(np.flatnonzero(self.usable)[first], device=self.device))[:, 1:]
        self._levels, sums = start, torch.zeros_like(start)
        for rows, chunk in self.chunks():
            sums.index_add_(0, self._codes[rows], chunk)
        self._levels[present, 1:] += sums[present, 1:] / sums.new_tensor(sizes)[:, None]

    def intercepts(self, common: float, residual: np.ndarray) -> dict[Hashable, float]:
        """Of each series, given that of the centred rows and the residual's weights; or one under the key None."""
        if self._levels is None:
            return {None: float(common)}
        own = common + self._levels.cpu().numpy() @ residual
        return {label: float(own[code]) for code, label in self._labels.items()}

    def _assemble(self, rows: slice | Tensor) -> Tensor:
        chunk = super()._assemble(rows)
        return chunk if self._levels is None else chunk.sub_(self._levels[self._codes[rows]])

    @cached_property
    def factor(self) -> np.ndarray:
        return self.triangle()

    def _slots(self, reach: int, stop: int | None = None) -> np.ndarray:
        """The rows' times, counted from zero, with gaps shortened to just over ``reach``."""
        ticks = self.ticks[:stop]
        return np.diff(ticks, prepend=ticks[0]).clip(max=reach + 1).cumsum()

    def scatter(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The long-run scatter (k, m, k, m) of the centred ``(row @ left) x (row @ right)``."""
        first, second = (torch.tensor(side.T, device=self.device) for side in (left, right))
        mean = first.new_tensor((self.factor @ left).T @ (self.factor @ right) / self.n).reshape(-1, 1)
        slots = self._slots(self.hac_lags)
        times = torch.as_tensor(slots, device=self.device)

        def stretches() -> Iterator[Tensor]:
            done = 0
            for rows, chunk in self.chunks():
                terms = ((first @ chunk.T)[:, None] * (second @ chunk.T)).flatten(0, 1)
                terms.addmm_(mean, chunk.T[:1], alpha=-1)  # the intercept's column is zero in unusable rows
                if (span := int(slots[rows][-1]) - done + 1) > len(chunk):
                    terms = terms.new_zeros(len(mean), span).index_copy_(1, times[rows] - done, terms)
                done += span
                yield terms

        return long_run_scatter(stretches(), self.hac_lags).cpu().numpy().reshape((len(first), len(second)) * 2)

    def default_hac_lags(self, factors: Factorisation) -> int:
        """Judged by the first usable rows."""

        def correlations(reach: int) -> np.ndarray:
            among = np.flatnonzero(self.usable)[:AUTOCORRELATION_ROWS]
            start, stop = int(among[0]), int(among[-1]) + 1
            rows = slice(start, stop) if stop - start == len(among) else torch.tensor(among, device=self.device)
            values = self._assemble(rows) @ self.origin.new_tensor(factors.strongest_instruments_and_residual())
            return autocorrelations(values.T.cpu().numpy(), self._slots(reach, stop)[among], reach)

        return default_hac_lags(factors.n, factors.k, correlations)
