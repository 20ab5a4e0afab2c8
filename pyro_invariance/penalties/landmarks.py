"""Low-rank features of a kernel, by pivoted Cholesky factorisation on representative rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.kernels import KernelRows, Placement
from pyro_invariance.rows.chunks import chunk_rows, uninitialised
from pyro_invariance.rows.lazy import Matrix, rowwise
from pyro_invariance.stats.projection import centred

_MOST_HELD_ROWS = 1024  # their kernel matrix takes 8 MB


class Landmarks:
    """Rows of a pool whose kernel spans it: added until no row loses over ``tolerance``, or to ``max_rank``."""

    def __init__(self, pool: KernelRows, tolerance: float, max_rank: int) -> None:
        pivots, triangle = _pivoted_cholesky(pool.cpu(), tolerance, max_rank)
        self.rank = len(pivots)
        self.rows = pool[pivots.to(pool.codes.device)]
        self.triangle = triangle.to(pool.codes.device)

    @classmethod
    def of(cls, rows: KernelRows, *, tolerance: float, max_rank: int) -> Landmarks:
        return cls(rows[rows.representatives(max(512, 4 * max_rank))], tolerance, max_rank)

    def feature_chunks(self, rows: KernelRows, step: int) -> Iterator[Tensor]:
        for start in range(0, len(rows), step):
            gram = self.rows.gram(rows[start : start + step]).T
            yield torch.linalg.solve_triangular(self.triangle, gram, upper=True, left=False)

    def features(self, rows: KernelRows) -> Tensor:
        """F, shape (n, rank), with ``F F'`` never above the kernel matrix. Row i loses ``1 - |F_i|^2``."""
        features = uninitialised(self.rank, len(rows), like=self.triangle).T  # long columns suit every later product
        step = chunk_rows(self.rank, features.device)
        for target, chunk in zip(features.split(step), self.feature_chunks(rows, step), strict=True):
            target.copy_(chunk)
        return features


def centred_features(rows: KernelRows, *, tolerance: float, max_rank: int) -> Tensor:
    features = Landmarks.of(rows, tolerance=tolerance, max_rank=max_rank).features(rows)
    return features.sub_(features.mean(0))


def stream_features(stream: Stream, *, tolerance: float, max_rank: int, **placement: Any) -> Matrix:
    """Centred features of all rows, with landmarks from the sample."""
    place = Placement.of(stream.sample, **placement)
    few = place(stream.sample.values)
    landmarks = Landmarks.of(few, tolerance=tolerance, max_rank=max_rank)
    if isinstance(stream.values, Tensor):
        features = landmarks.features(few)
        return features.sub_(features.mean(0))
    return centred(rowwise(lambda rows: landmarks.features(place(rows)), stream.values))


def _pivoted_cholesky(rows: KernelRows, tolerance: float, max_rank: int) -> tuple[Tensor, Tensor]:
    """The pivots and the upper Cholesky factor of their kernel matrix. Each step needs the last on the host."""
    # Preferring crowded places keeps isolated outliers from using up the rank.
    crowding = rows[:: max(1, len(rows) // 32)].gram(rows).mean(0).numpy() + 0.02
    # Among equally good pivots take the most central, whatever the rounding.
    crowding *= np.linspace(1, 1 - 1e-6, len(rows))
    lost, factor = np.ones(len(rows)), np.empty((min(max_rank, len(rows)), len(rows)))
    pivots: list[int] = []
    whole = None
    for rank in range(len(factor)):
        pivot = int((lost * (lost > tolerance) * crowding).argmax())
        if (remainder := lost[pivot]) <= tolerance:
            break
        # By now, single rows of a small kernel matrix have cost about as much as all of it would.
        if rank == len(rows) ** 2 // 10_000 and len(rows) <= _MOST_HELD_ROWS:
            whole = rows.gram(rows).numpy()
        kernel = rows[pivot : pivot + 1].gram(rows).numpy()[0] if whole is None else whole[pivot]
        factor[rank] = (kernel - factor[:rank, pivot] @ factor[:rank]) * remainder**-0.5
        lost -= factor[rank] ** 2
        pivots.append(pivot)
    return torch.tensor(pivots, device="cpu"), torch.from_numpy(np.triu(factor[: len(pivots), pivots]))
