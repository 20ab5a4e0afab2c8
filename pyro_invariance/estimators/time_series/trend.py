"""A trend in time. One that the instruments share with y would pass for an effect."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from scipy.special import ndtri

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.inputs.timeline import Timeline

MOST_DEGREE = 3
_LEVEL = 0.001  # strict, since persistent series often seem to trend
_MOST_ROWS = 2**12


@dataclass(frozen=True)
class Trend:
    """Polynomials of these degrees between the first and the last time, and straight lines beyond."""

    degrees: tuple[int, ...]
    first: float
    last: float

    @classmethod
    def of(cls, data: Dataset, timeline: Timeline, degree: int | None) -> Trend:
        """Up to the degree given, or the highest that any series clearly has. What the controls hold is left out."""
        trend = cls(tuple(range(1, 1 + (MOST_DEGREE if degree is None else degree))), *_ends(timeline.times))
        if not trend.degrees or trend.first == trend.last:
            return replace(trend, degrees=())
        some = slice(None, None, -(-data.n // _MOST_ROWS))
        X, instruments, *controls = (table.schema.design(table.cells[some].double(), "") for table in data.tables)
        values = torch.column_stack([X, instruments, data.response[some]]).cpu().numpy()
        columns = _within(np.column_stack([trend.columns(timeline.times[some]), values]), timeline.series[some])
        lengths = np.linalg.norm(columns, axis=0)
        if controls:
            given = _within(controls[0].cpu().numpy(), timeline.series[some])
            given /= np.linalg.norm(given, axis=0).clip(min=1e-300)
            columns -= given @ np.linalg.lstsq(given, columns)[0]
        powers, values = np.split(columns, [len(trend.degrees)], 1)
        is_new = np.linalg.norm(powers, axis=0) > 1e-3 * lengths[: len(trend.degrees)]
        degrees, basis = np.array(trend.degrees)[is_new], np.linalg.qr(powers[:, is_new])[0]
        if degree is None and len(degrees):
            degrees = degrees[degrees <= degrees[_is_clear(basis, values)].max(initial=0)]
        return replace(trend, degrees=tuple(degrees.tolist()))

    def columns(self, times: np.ndarray) -> np.ndarray:
        places = 2 * (times - self.first) / ((self.last - self.first) or 1) - 1
        inside, degrees = places.clip(-1, 1), np.array(self.degrees, dtype=int)
        end_slopes = degrees * (degrees + 1) / 2 * np.sign(places)[:, None] ** (degrees + 1)
        return legvander(inside, max(self.degrees, default=0))[:, degrees] + (places - inside)[:, None] * end_slopes

    def among_controls(self, data: Dataset, timeline: Timeline) -> Dataset:
        """They come last."""
        if not self.degrees:
            return data
        cells, names = data.response.new_tensor(self.columns(timeline.times)), tuple(f"trend {d}" for d in self.degrees)
        schema = Schema(names, (None,) * len(names))
        if own := data.controls:
            cells = torch.cat([own.values, cells], 1)
            schema = Schema(own.schema.names + names, own.schema.levels + schema.levels)
        return replace(data, controls=Table("controls", cells, schema))


def _ends(times: np.ndarray) -> tuple[float, float]:
    return float(times.min()), float(times.max())


def _within(columns: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Less the mean of each series, whose rows lie together."""
    _, starts, sizes = np.unique(series, return_index=True, return_counts=True)
    return columns - np.repeat(np.add.reduceat(columns, starts) / sizes[:, None], sizes, axis=0)


def _is_clear(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column of the basis, whether some series follows it further than a persistent one would by chance."""
    n, scores = len(values), basis.T @ values
    rest = values - basis @ scores
    squares = np.square(rest).sum(0).clip(min=1e-300)
    memory = (rest[1:] * rest[:-1]).sum(0) / squares
    memory += (1 + 3 * (1 + basis.shape[1]) * memory.clip(min=0)) / n  # its estimate is too low by about this much
    memory = memory.clip(0, 1 - 1 / n)
    errors = np.sqrt(squares / n * (1 + memory) / (1 - memory))
    return (abs(scores) > -ndtri(_LEVEL / 2 / scores.size) * errors).any(1)
