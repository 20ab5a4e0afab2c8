"""Whether new rows lie where the training rows did."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pyro_invariance.inputs.dataset import read_rows
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.rows.shards import Shards

_MOST_CELLS = 100_000
_LEAST_ROWS = 500
_LONELY = 0.995


@dataclass(frozen=True)
class Support:
    """The range of each column of one argument, and enough of its rows to see the gaps."""

    argument: str
    schema: Schema
    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, table: Table, shards: Shards) -> Support:
        rows = shards.sample(table.cells, max(_LEAST_ROWS, _MOST_CELLS // table.cells.shape[1]))
        return cls(table.argument, table.schema, *(part.cpu().numpy() for part in (*shards.bounds(table.cells), rows)))

    def excludes(self, data: Any) -> np.ndarray:
        """Rows with a value beyond its range or a new category, or far lonelier than training rows ever are."""
        values = self._read(data)
        outside = np.logical_or.reduce((values < self.low) | (values > self.high), axis=1)
        # Labels have no order, and a rare one may be missing from the rows that were kept.
        scale = self.rows.std(0)
        used = (scale > 0) & [levels is None for levels in self.schema.levels]
        if used.any():
            tree = KDTree(self.rows[:, used] / scale[used])
            probes = tree.data[:: max(1, len(self.rows) // 2000)]
            radius = max(1e-6, 2 * np.quantile(tree.query(probes, k=2)[0][:, 1], _LONELY))
            distances, _ = tree.query(values[:, used] / scale[used], distance_upper_bound=radius)
            outside |= np.isinf(distances)
        return outside

    def _read(self, data: Any) -> np.ndarray:
        """New categories are numbered after the fitted ones, and so fall outside the range."""
        if any(self.schema.levels):
            given = read_rows({self.argument: data}, min_rows=1)[0][self.argument]
            new = dict.fromkeys(label for levels in given.schema.levels for label in levels or ())
            levels = tuple(old and tuple(dict.fromkeys([*old, *new])) for old in self.schema.levels)
            return given.conform(replace(self.schema, levels=levels)).values.detach().cpu().numpy()
        tables, _ = read_rows({self.argument: data}, like={self.argument: self.schema}, min_rows=1)
        return tables[self.argument].values.detach().cpu().numpy()
