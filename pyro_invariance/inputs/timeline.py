"""Putting the rows of one or more series in order, so that a lag never pairs the wrong times."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.clock import Clock, read_times
from pyro_invariance.inputs.containers import common_index, read_table, require_equal_lengths
from pyro_invariance.inputs.dataset import read_rows
from pyro_invariance.inputs.settings import Device
from pyro_invariance.inputs.table import Schema, Table

_FAR = 2**24  # the steps between two series: further than any lag


@dataclass(frozen=True)
class Timeline:
    """Where rows lie in time. They are listed by series, and then from the oldest."""

    rows: np.ndarray
    """Their numbers as given. Those without a time or a series are left out."""
    ticks: np.ndarray
    """Increasing integers, which differ by l exactly where one row is l steps after another."""
    series: np.ndarray
    """Positions in ``labels``."""
    labels: tuple[Hashable, ...]
    clock: Clock | None
    times: np.ndarray
    """As given, or those of an index that counts the rows, or else each row's place in its series."""
    is_placed: bool
    """Whether the times say where the series starts."""

    @classmethod
    def read(cls, tables: Mapping[str, Table], time: Any, series: Any, clock: Clock | None = None) -> Timeline:
        """Without ``time``, a pandas index gives the times, or else the order of the rows does."""
        tables, dated, argument = dict(tables), False, "time"
        index = common_index(list(tables.values()), list(tables))
        from_index = time is None and index is not None and not _counts_rows(index)
        if from_index:
            time, series = _split_index(index, series)
            argument = "The pandas index"
        if time is not None:
            times, dated = read_times(time, argument)
            own_index = time.index if nw.dependencies.is_pandas_series(time) else None
            tables["time"] = Table("time", torch.from_numpy(times)[:, None], Schema(("time",), (None,)), own_index)
        if series is not None:
            tables["series"] = read_table(series, "series")
        require_equal_lengths(list(tables.values()), list(tables))
        common_index(list(tables.values()), list(tables))

        codes, labels = _read_labels(tables.get("series"), len(next(iter(tables.values()))))
        if time is None:
            rows = np.flatnonzero(codes >= 0)
            rows = rows[np.argsort(codes[rows], kind="stable")]
            # A row of unknown series may be a step of any.
            steps, clock = 1 + np.diff(np.cumsum(codes < 0)[rows]), None
        else:
            rows = np.flatnonzero((codes >= 0) & np.isfinite(times))
            if not len(rows):
                raise ValueError(f"{argument} has only missing values. Pass the time of each row.")
            rows = rows[np.lexsort((times[rows], codes[rows]))]
            same_series = np.diff(codes[rows]) == 0
            _refuse(same_series & (np.diff(times[rows]) == 0), rows, f"{argument} has duplicate times", _DUPLICATES)
            if from_index and not dated and time.name is None:
                _refuse(same_series & (np.diff(rows) < 0), rows, f"{argument} is out of order", _SHUFFLED)
            if clock is None or clock.dated != dated or (from_index and not dated):
                clock = Clock.infer(times[rows], same_series, dated)
            steps = clock.steps(times[rows]).clip(0, _FAR).astype(int)
            _refuse(same_series & (steps == 0), rows, f"{argument} has times under a step ({clock}) apart", _UNEVEN)
        codes = codes[rows]
        steps[np.diff(codes) != 0] = _FAR
        ticks, is_counted = np.cumsum(np.append(0, steps))[: len(rows)], index is not None and len(labels) == 1
        if time is not None:
            return cls(rows, ticks, codes, labels, clock, times[rows], is_placed=True)
        start = index[0] if is_counted else 0
        return cls(rows, ticks, codes, labels, clock, start + ticks - ticks[np.searchsorted(codes, codes)], is_counted)

    def behind(self, lag: int) -> np.ndarray:
        """For each row, the position of the one so many steps before it, or -1 if that is missing."""
        found = np.searchsorted(self.ticks, self.ticks - lag)
        return np.where(self.ticks[found] == self.ticks - lag, found, -1)

    def has_lags(self, lags: Collection[int]) -> np.ndarray:
        """For the rows from number ``max(lags)`` on: whether the rows at these lags are there."""
        depth = max(lags)
        if len({0, *lags}) > depth:
            return self.has_past(depth)
        return np.all([self.behind(lag)[depth:] >= 0 for lag in lags], axis=0)

    def has_past(self, depth: int) -> np.ndarray:
        """For the rows from number ``depth`` on: whether the ``depth`` steps before are all there."""
        return self.ticks[depth:] - self.ticks[: max(len(self.ticks) - depth, 0)] == depth


_DUPLICATES = "Keep one row per time, pass series= for several series, or give local times their time zone."
_SHUFFLED = "Pass time=, or call .sort_index() if it counts time and .reset_index() if the rows are in order."
_UNEVEN = "Resample the data to even steps, or pass a count of steps as time=."


def _refuse(faults: np.ndarray, rows: np.ndarray, problem: str, remedy: str) -> None:
    if faults.any():
        first = faults.argmax()
        raise ValueError(f"{problem}, as in rows {rows[first]} and {rows[first + 1]}. {remedy}")


def _counts_rows(index: Any) -> bool:
    return index.dtype.kind == "i" and bool((np.diff(index) == 1).all())


def _split_index(index: Any, series: Any) -> tuple[Any, Any]:
    """The times and the series. In an index of several levels, the one of dates is the time."""
    if index.nlevels == 1:
        return index, series
    dated = [level for level, dtype in enumerate(index.dtypes) if dtype.kind in "mM" or "period" in str(dtype)]
    if len(dated) != 1:
        raise ValueError("The pandas index has several levels, and no single one of dates. Pass time= and series=.")
    labels = index.droplevel(dated[0]).to_flat_index().to_series(index=index).astype("category")
    return index.get_level_values(dated[0]), labels if series is None else series


def _read_labels(table: Table | None, n: int) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """The number of each row's series, or -1 for a gap; and the labels."""
    if table is None:
        return np.zeros(n, int), (None,)
    if len(table.schema.names) > 1:
        raise ValueError(f"series has {len(table.schema.names)} columns. Pass one label per row.")
    values, (levels,) = table.values.detach().cpu().numpy()[:, 0], table.schema.levels
    known = np.isfinite(values)
    present = np.unique(values[known])
    labels = tuple(value if levels is None else levels[int(value)] for value in present.tolist())
    return np.where(known, np.searchsorted(present, values), -1), labels


def read_series(
    arguments: Mapping[str, Any],
    time: Any,
    series: Any,
    *,
    missing: str,
    device: Device,
    like: Mapping[str, Schema] | None = None,
    clock: Clock | None = None,
) -> tuple[dict[str, Table], Timeline, int]:
    """The complete rows in order of time, their timeline, and the number dropped. A dropped row leaves a gap."""
    given = {name: data for name, data in arguments.items() if data is not None}
    tables = {name: read_table(data, name, (like or {}).get(name)) for name, data in given.items()}
    timeline = Timeline.read(tables, time, series, clock)
    # Each row's place in the timeline goes through the checks as one more column.
    places = np.full(len(next(iter(tables.values()))), np.nan)
    places[timeline.rows] = np.arange(len(timeline.rows))
    name = "time" if series is None else "series" if time is None else "time or series"
    tables[name] = Table(name, torch.from_numpy(places)[:, None], Schema((name,), (None,)))
    tables, dropped = read_rows(tables, missing=missing, device=device, min_rows=1)
    kept: Tensor = tables.pop(name).values[:, 0]
    if (kept.diff() < 0).any():
        kept, order = kept.sort()
        tables = {name: replace(table, cells=table.values[order]) for name, table in tables.items()}
    if dropped:
        if like:  # a fitted category keeps its column, even if no row has it
            tables = {name: table.conform(like[name]) for name, table in tables.items()}
        place = kept.long().cpu().numpy()
        by_row = {name: getattr(timeline, name)[place] for name in ("rows", "ticks", "series", "times")}
        timeline = replace(timeline, **by_row)
    return tables, timeline, dropped
