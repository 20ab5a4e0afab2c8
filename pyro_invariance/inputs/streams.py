"""The rows of a fit, held whole if they are few and read in chunks if not."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Table
from pyro_invariance.rows.lazy import LazyRows, Matrix, rowwise, shards_of, side_by_side
from pyro_invariance.rows.shards import Shards

MOST_HELD_ROWS = 2**15
"""Up to this many rows, a fit holds its matrices whole."""
SAMPLE_ROWS = 2**14
"""Beyond it, scales, landmarks and starting points come from this many."""


@dataclass(frozen=True)
class Stream:
    """One argument's rows, and the sample of them that sets scales and landmarks. A small one is its own sample."""

    sample: Table
    values: Matrix
    derived: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    """Features of these rows, by their settings, which penalties share."""

    @classmethod
    def whole(cls, table: Table) -> Stream:
        return cls(table, table.values)

    def columns(self, positions: list[int]) -> Stream:
        if len(positions) == len(self.sample.schema.names):
            return self
        chosen = self.sample.cells.new_tensor(positions, dtype=torch.long)
        return Stream(self.sample.columns(positions), rowwise(lambda rows: rows.index_select(1, chosen), self.values))

    def design(self) -> Matrix:
        return rowwise(partial(self.sample.schema.design, argument=self.sample.argument), self.values)


@dataclass(frozen=True)
class Streams:
    """The rows that a fit works on: lazily, unless the sample has them all."""

    predictors: Stream
    response: Tensor
    instruments: Stream
    controls: Stream | None
    clusters: Stream | None

    @classmethod
    def of(cls, data: Dataset, sample: Dataset) -> Streams:
        width = sum(len(table.schema.design_names) for table in data.tables)
        step = max(64, min(SAMPLE_ROWS, 2**22 // width)) * (1 if data.response.is_cpu else 32)

        def stream(few: Table | None, whole: Table | None) -> Any:
            if few is None or whole is None:
                return None
            if sample.n == data.n:
                return Stream.whole(few)
            return Stream(few, LazyRows(Tensor.double, [whole.cells], data.shards, step))

        return cls(
            stream(sample.predictors, data.predictors),
            (sample if sample.n == data.n else data).response,
            stream(sample.instruments, data.instruments),
            stream(sample.controls, data.controls),
            stream(sample.extras.get("clusters"), data.extras.get("clusters")),
        )

    @property
    def shards(self) -> Shards:
        return shards_of(self.predictors.values)

    @property
    def regressors(self) -> list[Stream]:
        return [stream for stream in (self.predictors, self.controls) if stream is not None]

    def design(self) -> Matrix:
        """As :meth:`Dataset.design`."""
        return side_by_side(*(stream.design() for stream in self.regressors))

    def take(self, rows: Tensor) -> Streams:
        """Of rows that are held whole."""
        parts = self.predictors, self.instruments, self.controls, self.clusters
        X, a, w, clusters = (one and Stream.whole(one.sample.take(rows)) for one in parts)
        return Streams(X, self.response[rows], a, w, clusters)  # type: ignore[arg-type]


def working_sample(data: Dataset) -> Dataset:
    """All rows if they are few."""
    return data.sample(MOST_HELD_ROWS if data.n <= MOST_HELD_ROWS else SAMPLE_ROWS)
