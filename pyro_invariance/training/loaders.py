"""A loader with too many rows to hold, as a sample and then one block after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.loader import Batch, blocks_of, sample_of
from pyro_invariance.inputs.streams import MOST_HELD_ROWS
from pyro_invariance.inputs.table import Levels, listed
from pyro_invariance.rows.shards import Shards
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.setup import Setup

_UNLIKE_THE_SAMPLE = 0.25
"""In standard deviations. By chance a block's mean is off by about a hundredth."""


@dataclass(frozen=True)
class Loader:
    batches: Any
    reader: Callable[..., Dataset]
    """Of X, y, the instruments and the controls."""
    shards: Shards
    sample: Batch
    n: int
    """The rows of all processes."""

    @classmethod
    def read(
        cls, batches: Any, reader: Callable[..., Dataset], shards: Shards, seed: int
    ) -> tuple[Dataset, Loader | None]:
        """The sample, and the loader unless the sample is all of it."""
        sample, count = sample_of(batches, MOST_HELD_ROWS // len(shards.gather(None)), seed)
        loader = cls(batches, reader, shards, sample, sum(shards.gather(count)))
        data = loader._dataset(sample)
        return data, loader if loader.n > data.n + data.dropped else None

    def _dataset(self, batch: Batch) -> Dataset:
        return self.reader(*batch[:3], batch[3] if len(batch) > 3 else None)

    def problems(self, setup: Setup, loss: Loss) -> Iterator[Problem]:
        size = len(self.sample[0])
        for block in chain(blocks_of(self.batches, size), [[]]):
            # All processes stop together. The last few rows are too few for a block.
            if not all(self.shards.gather(bool(block) and 4 * len(block[0]) >= size)):
                return
            _require_like_sample(block, self.sample)
            yield setup.problem_of(_with_classes(self._dataset(block), setup.sample.classes), loss)


def _require_like_sample(block: Batch, sample: Batch) -> None:
    """Each block must show the whole of the instruments' variation."""
    for name, rows, everywhere in zip(("y", "the instruments"), block[1:3], sample[1:3], strict=True):
        rows, everywhere = (part.reshape(len(part), -1).double() for part in (rows, everywhere))
        rows, everywhere = (part[part.isfinite().all(1)] for part in (rows, everywhere))
        if ((rows.mean(0) - everywhere.mean(0)).abs() > _UNLIKE_THE_SAMPLE * everywhere.std(0)).any():
            raise ValueError(
                f"The loader's rows are sorted: a stretch of {len(rows):,} differs from the rest in {name}. "
                "Pass DataLoader(..., shuffle=True), or interleave the sources."
            )


def _with_classes(data: Dataset, classes: Levels | None) -> Dataset:
    """With the response numbered as these classes, of which the rows may have only some."""
    if classes is None or data.classes is None:
        return data
    if unseen := [label for label in data.classes if label not in classes]:
        raise ValueError(
            f"The classes {listed(unseen)} are too rare to occur in the loader's sample. Merge or drop them."
        )
    numbers = data.response.new_tensor([classes.index(label) for label in data.classes])
    return replace(data, response=numbers[data.response.long()], classes=classes)
