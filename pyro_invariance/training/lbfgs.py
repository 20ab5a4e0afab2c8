"""L-BFGS with a long memory.

``torch.optim.LBFGS`` walks its history in Python, which at this memory costs several times our objective,
and its line search does not recover from NaN. Here the two loops are two triangular solves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Evaluate = Callable[[Tensor], tuple[float, Tensor]]


@dataclass(frozen=True)
class Iterate:
    point: Tensor
    value: float
    gradient: Tensor


class _Curvature:
    """The inverse Hessian that recent steps and their changes of gradient imply."""

    def __init__(self, point: Tensor, is_whitened: bool) -> None:
        self.is_whitened = is_whitened
        capacity = max(6, min(120, 4 * len(point), 2**23 // len(point)))
        self.steps, self.changes = point.new_empty(2, capacity, len(point))
        self.products = point.new_zeros(capacity, capacity)
        self.size = 0
        self.scale = 1.0

    def add(self, step: Tensor, change: Tensor) -> None:
        curvature, length = torch.stack([step @ change, change @ change]).tolist()
        if curvature <= 0:
            return
        if self.size == len(self.steps):
            drop = self.size // 3
            self.size -= drop
            self.steps[: self.size], self.changes[: self.size] = (
                self.steps[drop:].clone(),
                self.changes[drop:].clone(),
            )
            self.products[: self.size, : self.size] = self.products[drop:, drop:].clone()
        self.steps[self.size], self.changes[self.size] = step, change
        self.size += 1
        self.products[: self.size, self.size - 1] = self.steps[: self.size] @ change
        self.scale = curvature / length

    def descent(self, gradient: Tensor) -> Tensor:
        if not self.size:
            return -gradient if self.is_whitened else -gradient / gradient.norm().clamp(min=1.0)
        steps, changes = self.steps[: self.size], self.changes[: self.size]
        products = self.products[: self.size, : self.size]
        first = torch.linalg.solve_triangular(products, (steps @ gradient)[:, None], upper=True)[:, 0]
        direction = torch.addmv(gradient, changes.T, first, beta=-self.scale, alpha=self.scale)
        rest = torch.addmv(products.diagonal() * first, changes, direction)
        second = torch.linalg.solve_triangular(products.T, rest[:, None], upper=False)[:, 0]
        return torch.addmv(direction, steps.T, second, alpha=-1)


def descend(evaluate: Evaluate, current: Iterate, is_whitened: bool) -> Iterator[Iterate]:
    """Ever lower iterates, until not even the gradient's own direction leads down.

    Where the Hessian ``is_whitened``, that is near the identity, the first step is Newton's.
    """
    curvature = _Curvature(current.point, is_whitened)
    while True:
        following = _line_search(evaluate, current, curvature.descent(current.gradient))
        if following is not None:
            curvature.add(following.point - current.point, following.gradient - current.gradient)
            yield (current := following)
        elif curvature.size:
            curvature.size = 0
        else:
            return


def _line_search(evaluate: Evaluate, start: Iterate, direction: Tensor) -> Iterate | None:
    """A step that meets the weak Wolfe conditions, or else the best one found. NaN counts as too far."""
    slope = float(start.gradient @ direction)
    length, too_far, best = 1.0, False, None
    for _ in range(20):
        if not -length * slope > 1e-14 * abs(start.value):
            break  # the gain would be lost in rounding
        point = torch.add(start.point, direction, alpha=length)
        trial = Iterate(point, *evaluate(point))
        new_slope = float(trial.gradient @ direction)
        if math.isfinite(new_slope) and trial.value < min(start.value + 1e-4 * length * slope, (best or start).value):
            best = trial
            if too_far or new_slope >= 0.9 * slope:
                break
            length *= 4
        elif best:
            break
        else:
            too_far = True
            excess = trial.value - start.value - length * slope
            length *= min(0.5, max(0.05, -length * slope / (2 * excess))) if excess > 0 else 0.1
    return best
