"""Testing the candidate sets, and what follows from the table of their p-values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.rows.chunks import chunk_rows

SetTest = Callable[[Tensor], np.ndarray]
"""From the design columns of b equally wide sets, shape (b, k), to the logarithms of their p-values."""

MAX_DEFINING_COVARIATES = 24


def batches(columns: np.ndarray, device: torch.device) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Sets that are equally wide go together: their positions, and the numbers of the columns that each flags."""
    widths = columns.sum(1)
    for width in np.unique(widths).tolist():
        positions = (widths == width).nonzero()[0]
        step = 4 * chunk_rows((width + 2) * (columns.shape[1] + 2), device)
        for part in np.split(positions, range(step, len(positions), step)):
            yield part, torch.as_tensor(columns[part].nonzero()[1].reshape(len(part), width), device=device)


@dataclass(frozen=True)
class TestedSets:
    """Sets of covariates as the rows of a boolean matrix, the smallest first, and the verdict on each."""

    members: np.ndarray
    log_p_values: np.ndarray
    alpha: float

    @property
    def p_values(self) -> np.ndarray:
        return np.exp(self.log_p_values)

    @property
    def accepted(self) -> np.ndarray:
        return (self.log_p_values > math.log(self.alpha)).nonzero()[0]

    def top(self, count: int) -> np.ndarray:
        """The positions of the largest p-values, the largest first."""
        return (-self.log_p_values).argsort(kind="stable")[:count]

    def covariate_p_values(self) -> np.ndarray:
        """Of "this is no cause": the largest p-value among the sets without it, or NaN if every set has it."""
        if not len(self.accepted):
            return np.ones(self.members.shape[1])
        p_values = self.p_values
        return np.array([np.nan if inside.all() else p_values[~inside].max() for inside in self.members.T])

    def defining_sets(self) -> np.ndarray:
        """The minimal sets that share a covariate with every accepted set, the smallest first."""
        rest, minimal = self.members[self.accepted], []
        while len(rest):
            minimal.append(rest[0].copy())
            rest = rest[~rest[:, rest[0]].all(1)]
        if not minimal or not minimal[0].any():
            return self.members[:0]
        involved = np.any(minimal, axis=0)
        if (count := int(involved.sum())) > MAX_DEFINING_COVARIATES:
            raise ValueError(
                f"The smallest accepted sets involve {count} covariates, past the limit of "
                f"{MAX_DEFINING_COVARIATES} for defining sets. Group covariates, or pass fewer candidates."
            )
        # One axis per covariate. A set meets all accepted ones unless its complement contains one of them.
        contains = np.zeros((2,) * count, dtype=bool)
        contains[tuple(np.array(minimal)[:, involved].T.astype(int))] = True
        for axis in range(count):
            contains = np.logical_or.accumulate(contains, axis)
        meets = ~np.flip(contains)
        least = meets.copy()
        for axis in range(count):
            np.moveaxis(least, axis, 0)[1] &= ~np.moveaxis(meets, axis, 0)[0]
        found = np.zeros((least.sum(), len(involved)), dtype=bool)
        found[:, involved] = np.argwhere(least)[::-1]
        return found[found.sum(1).argsort(kind="stable")]


def search(members: np.ndarray, owners: np.ndarray, test: SetTest, alpha: float, device: torch.device) -> TestedSets:
    """Test each set. ``owners`` gives the covariate of each column that the test knows."""
    log_p_values = np.empty(len(members))
    for positions, columns in batches(members[:, owners], device):
        log_p_values[positions] = test(columns)
    return TestedSets(members, log_p_values, alpha)


def near_best(sizes: np.ndarray, losses: Callable[[int], Tensor], errors: float = 1) -> Iterator[int]:
    """The sets that lose at most so many standard errors to the best on the same rows, by size and then by loss.

    ``losses`` gives a set's out-of-sample loss on each row. It is called twice, so that no table of them is kept.
    """
    if len(sizes) == 1:
        yield 0
        return
    means = np.array([float(losses(position).mean()) for position in range(len(sizes))])
    best = losses(int(means.argmin()))
    for position in np.lexsort((means, sizes)).tolist():
        excess = losses(position) - best
        if excess.mean() <= errors * excess.std() / math.sqrt(len(excess)):
            yield position
