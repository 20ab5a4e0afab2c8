"""Rows that come in batches, and may be too many to hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MOST_CELLS = 2**26
_FEWEST_ROWS = 1024

Batch = list[Tensor]
"""X, y, the instruments, and any controls."""


def batches_of(loader: Any) -> Iterator[Batch]:
    """A loader must give the same rows in every pass, so a generator will not do."""
    if isinstance(loader, Iterator | Tensor) or not isinstance(loader, Iterable) or hasattr(loader, "shape"):
        raise ValueError(
            "y and instruments are missing. Pass them, or pass a DataLoader as X: anything that can be iterated "
            "more than once, in batches of (x, y, instruments) or (x, y, instruments, controls)."
        )
    for batch in loader:
        if not (
            isinstance(batch, tuple | list) and len(batch) in (3, 4) and all(isinstance(part, Tensor) for part in batch)
        ):
            raise ValueError(
                "Each batch of the loader must be the tensors (x, y, instruments), or those and the controls, with "
                "labels coded as numbers. For anything else, pass X, y and instruments apart."
            )
        if len({part.shape[:1] for part in batch}) > 1:
            raise ValueError(f"A batch has the shapes {[tuple(part.shape) for part in batch]}. Their rows must agree.")
        yield [part.detach() for part in batch]


def block_rows(batch: Batch, most: int) -> int:
    """How many rows like these are held at once."""
    return min(most, max(_FEWEST_ROWS, _MOST_CELLS // sum(part[0].numel() for part in batch)))


def blocks_of(loader: Any, most: int) -> Iterator[Batch]:
    """Batches joined into blocks of the size that is held at once. The last may be smaller."""
    pending: list[Batch] = []
    count = 0
    for batch in batches_of(loader):
        pending.append(batch)
        count += len(batch[0])
        while count >= (size := block_rows(batch, most)):
            joined = _joined(pending)
            yield [part[:size] for part in joined]
            pending, count = [[part[size:] for part in joined]], count - size
    if count:
        yield _joined(pending)


def sample_of(loader: Any, most: int, seed: int) -> tuple[Batch, int]:
    """A uniform sample of one pass, in the loader's order; and the number of all rows."""
    generator, kept, count = torch.Generator().manual_seed(seed), None, 0
    for block in blocks_of(loader, most):
        count += len(block[0])
        block = [*block, torch.rand(len(block[0]), generator=generator, dtype=torch.float64, device="cpu")]
        kept = block if kept is None else _joined([kept, block])
        if len(kept[0]) > (size := block_rows(block[:-1], most)):
            chosen = kept[-1].topk(size, sorted=False).indices.sort().values
            kept = [part[chosen.to(part.device)] for part in kept]
    if kept is None:
        raise ValueError("The loader gave no rows. Check its dataset.")
    return kept[:-1], count


def _joined(batches: list[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else [torch.cat(parts) for parts in zip(*batches, strict=True)]
