"""Whether new rows lie where the training rows did."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyro_invariance.inputs.dataset import read_rows
from pyro_invariance.inputs.table import Table
from pyro_invariance.rows.shards import Shards

_MOST_CELLS, _LEAST_ROWS = 100_000, 500
_MOST_PATCHES, _LEAST_MEMBERS = 32, 20
_MEMBERS_PER_AXIS = 10  # fewer rows cannot show a direction's spread
_MOST_AXES = 32
_MARGIN = 1.5  # new rows of the same kind reach a little beyond the outermost old one


class Patch(NamedTuple):
    """An ellipsoid around many rows: wider than the furthest of them, and flat where they are."""

    centre: np.ndarray
    axes: np.ndarray
    lengths: np.ndarray
    """Along each axis, and last in all other directions."""

    @classmethod
    def of(cls, rows: np.ndarray) -> Patch:
        centre = rows.mean(0)
        _, sizes, axes = np.linalg.svd(rows - centre, full_matrices=False)
        count = min(_MOST_AXES, len(rows) // _MEMBERS_PER_AXIS, len(sizes))
        rest = np.sqrt(np.sum(sizes[count:] ** 2) / max(1, rows.shape[1] - count))
        patch = cls(centre, axes[:count].T.copy(), np.append(sizes[:count], rest) / len(rows) ** 0.5 + 1e-6)
        return patch._replace(lengths=patch.lengths * max(1, _MARGIN * patch.distances(rows).max()))

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """One is the edge."""
        along = (rows - self.centre) @ self.axes
        across = rows - self.centre - along @ self.axes.T
        return np.linalg.norm(np.hstack([along / self.lengths[:-1], across / self.lengths[-1]]), axis=1)


def _best_cut(rows: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Two-means along the principal axis, which cuts at a gap if there is one: the gain, and the two parts."""
    least = max(_LEAST_MEMBERS, _MEMBERS_PER_AXIS * rows.shape[1])
    if len(rows) < 2 * least:
        return 0.0, []
    centred = rows - rows.mean(0)
    places = centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
    order, sizes = places.argsort(), np.arange(least, len(rows) - least + 1)
    gains = places[order].cumsum()[sizes - 1] ** 2 * len(rows) / (sizes * (len(rows) - sizes))
    return gains.max(), np.split(rows[order], [sizes[gains.argmax()]])


def _cover(rows: np.ndarray) -> list[Patch]:
    parts = [(rows, *_best_cut(rows))]
    while len(parts) < _MOST_PATCHES and max(gain for _, gain, _ in parts) > 1e-9:
        *_, halves = parts.pop(int(np.argmax([gain for _, gain, _ in parts])))
        parts += [(half, *_best_cut(half)) for half in halves]
    return [Patch.of(part) for part, _, _ in parts]


class Support:
    """The range of each column of one argument, and a few patches that cover its rows.

    The patches would slow a quick fit, so they are made when first needed. A pickle has them in place of the rows.
    """

    def __init__(self, table: Table, shards: Shards) -> None:
        self.argument, self.schema = table.argument, table.schema
        rows = shards.sample(table.cells, max(_LEAST_ROWS, _MOST_CELLS // table.cells.shape[1]))
        self.low, self.high, self._rows = (part.cpu().numpy() for part in (*shards.bounds(table.cells), rows))

    def __getstate__(self) -> dict[str, Any]:
        summaries = {"medians": self.medians, "_scales": self._scales, "_patches": self._patches}
        return vars(self) | summaries | {"_rows": None}

    @cached_property
    def medians(self) -> np.ndarray:
        """Each a value that occurs."""
        return np.quantile(self._rows, 0.5, axis=0, method="lower")

    @cached_property
    def _scales(self) -> np.ndarray:
        """Zero for labels, which have no order."""
        return self._rows.std(0) * [levels is None for levels in self.schema.levels]

    def _standard(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.low)[:, self._scales > 0] / self._scales[self._scales > 0]

    @cached_property
    def _patches(self) -> list[Patch]:
        return _cover(self._standard(self._rows)) if self._scales.any() else []

    def excludes(self, data: Any) -> np.ndarray:
        """Rows with a value beyond its range or a new category, or in none of the patches."""
        values = self._read(data)
        outside = np.logical_or.reduce((values < self.low) | (values > self.high), axis=1)
        standard = self._standard(values)
        in_gap = [patch.distances(standard) > 1 for patch in self._patches]
        return outside | np.all(in_gap, axis=0) if in_gap else outside

    def _read(self, data: Any) -> np.ndarray:
        """New categories are numbered after the fitted ones, and so fall outside the range."""
        if any(self.schema.levels):
            given = read_rows({self.argument: data}, min_rows=1)[0][self.argument]
            new = dict.fromkeys(label for levels in given.schema.levels for label in levels or ())
            levels = tuple(old and tuple(dict.fromkeys([*old, *new])) for old in self.schema.levels)
            return given.conform(replace(self.schema, levels=levels)).values.detach().cpu().numpy()
        tables, _ = read_rows({self.argument: data}, like={self.argument: self.schema}, min_rows=1)
        return tables[self.argument].values.detach().cpu().numpy()
