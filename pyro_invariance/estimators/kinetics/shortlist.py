"""The best models seen so far, and the enumeration of a whole class."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor


def fingerprints(models: Tensor) -> Tensor:
    """One integer per row of sorted term numbers."""
    keys = models.new_zeros(len(models))
    for terms in models.T:
        keys = keys * 0x2545F4914F6CDD1D + terms  # overflow is intended
    return keys


def first_occurrences(models: Tensor) -> Tensor:
    """The positions, in order, of the rows that repeat no earlier row."""
    keys, order = fingerprints(models).sort(stable=True)
    return order[keys.diff(prepend=keys[:1] - 1) != 0].sort().values


class Shortlist:
    """Keeps the ``size`` models of lowest score, in memory that does not grow with the number seen."""

    def __init__(self, size: int) -> None:
        self.size, self.seen = size, 0
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._bar = math.inf

    def add(self, models: Tensor, scores: Tensor) -> None:
        kept = (scores < self._bar).nonzero()[:, 0]
        self._parts.append((models[kept], scores[kept]))
        self.seen += len(models)
        if len(self._parts) > 32:
            self.best()

    def best(self) -> Tensor:
        """The models, best first."""
        models, scores = (torch.cat(parts) for parts in zip(*self._parts, strict=True))
        order = scores.argsort(stable=True)
        kept = order[first_occurrences(models[order])[: self.size]]
        self._parts = [(models[kept], scores[kept])]
        if len(kept) == self.size:
            self._bar = float(scores[kept[-1]])
        return models[kept]


def all_subsets(n: int, k: int, chunk: int, device: torch.device) -> Iterator[Tensor]:
    """The k-subsets of range(n) as increasing rows, a chunk at a time, by the combinatorial number system."""
    total = math.comb(n, k)
    binomials = [torch.tensor([min(math.comb(m, j), total) for m in range(n)], device=device) for j in range(k, 1, -1)]
    for start in range(0, total, chunk):
        rest, members = torch.arange(start, min(start + chunk, total), device=device), []
        for table in binomials:
            members.append(torch.searchsorted(table, rest, right=True) - 1)
            rest = rest - table[members[-1]]
        yield torch.stack([rest, *reversed(members)]).T
