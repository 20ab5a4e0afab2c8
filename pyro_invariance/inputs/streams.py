"""The rows of a fit, held whole if they are few and read in chunks if not."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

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

    @classmethod
    def whole(cls, table: Table) -> Stream:
        return cls(table, table.values)

    def design(self) -> Matrix:
        return rowwise(partial(self.sample.schema.design, argument=self.sample.argument), self.values)


@dataclass(frozen=True)
class Streams:
    """The rows that a fit works on: lazily, unless the sample has them all."""

    predictors: Stream
    response: Tensor
    instruments: Stream
    controls: Stream | None

    @classmethod
    def of(cls, data: Dataset, sample: Dataset) -> Streams:
        if sample.n == data.n:
            response, (X, a, *w) = sample.response, map(Stream.whole, sample.tables)
        else:
            width = sum(len(table.schema.design_names) for table in data.tables)
            step = max(64, min(2**13, 2**22 // width)) * (1 if data.response.is_cpu else 32)
            lazy = (LazyRows(Tensor.double, [table.cells], data.shards, step) for table in data.tables)
            response, (X, a, *w) = data.response, map(Stream, sample.tables, lazy)
        return cls(X, response, a, w[0] if w else None)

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
        X, a, w = (
            one and Stream.whole(one.sample.take(rows)) for one in (self.predictors, self.instruments, self.controls)
        )
        return Streams(X, self.response[rows], a, w)  # type: ignore[arg-type]


def working_sample(data: Dataset) -> Dataset:
    """All rows if they are few."""
    return data.sample(MOST_HELD_ROWS if data.n <= MOST_HELD_ROWS else SAMPLE_ROWS)
