"""Many tiny least-squares problems at once, as elementwise operations on the entries of their Gram matrices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Gram = dict[tuple[int, int], Tensor]
"""The entries (i, j), i <= j, for k regressors and the response, which has the number k. (k, k) is not needed."""


def entries(k: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(k) for j in range(i, k + 1)]


def solve(gram: Gram, k: int, signs: Sequence[Tensor] | None) -> list[Tensor]:
    """The k coefficients. Under signs, the best solution that obeys them among those on each subset of regressors."""
    if signs is None:
        return list(_solve_on(gram, range(k), k).values())
    gain = zero = torch.zeros_like(gram[0, 0])
    best = [zero] * k
    for size in range(1, k + 1):
        for support in itertools.combinations(range(k), size):
            found = _solve_on(gram, support, k)
            explained = sum((value * gram[i, k] for i, value in found.items()), zero)
            better = explained > gain
            for i, value in found.items():
                better &= value * signs[i] >= 0
            gain = torch.where(better, explained, gain)
            best = [torch.where(better, found.get(i, zero), old) for i, old in enumerate(best)]
    return best


def _solve_on(gram: Gram, support: Sequence[int], response: int) -> dict[int, Tensor]:
    """Gaussian elimination. A regressor that earlier ones explain to within 1e-7 of its norm gets zero."""
    left = dict(gram)
    ratios: Gram = {}
    for position, i in enumerate(support):
        inverse = left[i, i].reciprocal().masked_fill_(left[i, i] <= 1e-14 * gram[i, i], 0.0)
        later = [*support[position + 1 :], response]
        ratios |= {(i, j): left[i, j] * inverse for j in later}
        for j, m in itertools.combinations_with_replacement(later, 2):
            if j != response:
                left[j, m] = torch.addcmul(left[j, m], ratios[i, j], left[i, m], value=-1)
    found = {i: ratios[i, response] for i in support}
    for j, i in itertools.combinations(reversed(support), 2):
        found[i] = torch.addcmul(found[i], ratios[i, j], found[j], value=-1)
    return found


def squared_residual(gram: Gram, coefficients: Sequence[Tensor], response_square: Tensor) -> Tensor:
    """``|y - X b|^2`` from the Gram matrix of any rows."""
    k, total = len(coefficients), response_square
    for i, value in enumerate(coefficients):
        half = torch.addcmul(gram[i, k], gram[i, i], value, value=-0.5)
        for j in range(i + 1, k):
            half.addcmul_(gram[i, j], coefficients[j], value=-1)
        total = torch.addcmul(total, half, value, value=-2)
    return total.clamp_min(0)
