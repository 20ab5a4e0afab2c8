"""Reading times, and counting the steps between them."""

from __future__ import annotations

import datetime as dt
import numbers
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from torch import Tensor

_DAY = 86_400.0
# Months, days on which the clocks change and rounded decimals differ by less than this share of a step.
_JITTER = 0.25
_FEW = 0.05  # a low quantile of the distances is the step, however many gaps there are


def read_times(time: Any, argument: str) -> tuple[np.ndarray, bool]:
    """Numbers with NaN for gaps, and whether they are seconds that came from dates or durations."""
    if (nw.dependencies.is_pandas_series(time) or nw.dependencies.is_pandas_index(time)) and time.dtype.kind == "M":
        time = time.to_numpy("datetime64[us]")  # instants in UTC, where a zone would make each an object
    values = np.asarray(time.detach().cpu() if isinstance(time, Tensor) else time)
    if values.ndim == 0 or values.size != len(values):
        raise ValueError(f"{argument} must be one column with an entry per row, such as frame['date'].")
    values = values.ravel()
    if values.dtype.kind in "mM":
        durations = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
        return durations / np.timedelta64(1, "s"), True
    if values.dtype.kind in "iuf":
        return values.astype(float), False
    cells = values.tolist()
    try:
        times = np.array([_as_number(cell) for cell in cells])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{argument} must hold numbers, dates or ISO 8601 text ({error}). Convert it, and pass it as time=."
        ) from error
    return times, not any(isinstance(cell, numbers.Real) and cell == cell for cell in cells)


def _as_number(cell: Any) -> float:
    if cell is None or type(cell).__name__ == "NAType" or cell != cell:
        return np.nan
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if hasattr(cell, "start_time"):  # a pandas period
        cell = cell.start_time
    if not isinstance(cell, str | dt.date):
        return float(cell)
    moment = dt.datetime.fromisoformat(str(cell).strip())
    return moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp()


@dataclass(frozen=True)
class Clock:
    """The spacing of a series."""

    step: float
    dated: bool
    origin: float
    days_off: tuple[int, ...] = ()
    """Days of the week, counted from ``origin``, that daily data never has: Monday then follows Friday."""

    @classmethod
    def infer(cls, times: np.ndarray, same_series: np.ndarray, dated: bool) -> Clock:
        """From sorted times: the step is the typical distance between the nearest neighbours.

        Gaps may outnumber the steps. A few distances that are shorter still are faults, and set no step.
        """
        distances, step = np.diff(times)[same_series], 1.0
        if len(distances):
            short = np.quantile(distances, _FEW, method="lower")
            step = float(np.quantile(distances[distances <= (1 + 2 * _JITTER) * short], 0.5, method="lower"))
        days_off: tuple[int, ...] = ()
        if dated and abs(step / _DAY - 1) < _JITTER and np.ptp(times) > 28 * _DAY:
            weekdays = np.rint((times - times[0]) / _DAY).astype(int) % 7
            days_off = tuple(np.flatnonzero(np.bincount(weekdays, minlength=7) == 0).tolist())
        return cls(step, dated, float(times[0]), days_off if len(days_off) <= 2 else ())

    def steps(self, times: np.ndarray) -> np.ndarray:
        """Between each sorted time and the next: 1 for neighbours, more across a gap, and 0 if too close."""
        if self.days_off:
            days = np.rint((times - self.origin) / _DAY)
            times = _DAY * (days - sum((days - day + 6) // 7 for day in self.days_off))
        ratios = np.diff(times) / self.step
        return np.where(ratios > 1 + _JITTER, np.rint(ratios).clip(min=2), ratios >= 1 - _JITTER)

    def __str__(self) -> str:
        if self.days_off:
            return "1 working day"
        return str(dt.timedelta(seconds=self.step)).removesuffix(", 0:00:00") if self.dated else f"{self.step:g}"
