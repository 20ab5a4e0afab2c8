"""Minimising one objective: on all rows at once, or with the optimiser that the user asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.settings import as_default
from pyro_invariance.training.constants import MOST_EPOCHS, NEGLIGIBLE_GAIN, ROUND_STEPS, TUNED_ROUNDS
from pyro_invariance.training.lbfgs import Iterate, descend
from pyro_invariance.training.linearisation import Linearisation, by_evidence
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.problem import Problem

Report = Callable[[Tensor], None]
"""Called after each epoch with the best parameters so far."""


class Solution(NamedTuple):
    point: Tensor
    converged: bool
    objective: Objective


def negligible_gain(objective: Objective) -> float:
    """A fall in the objective that no test could notice, or that is lost in a network's rounding.

    With next to no noise, a test would notice gains that are far too small to matter. Ten times more will do.
    """
    problem = objective.problem
    unnoticed, too_small = NEGLIGIBLE_GAIN / len(problem), 2e-7 * problem.loss_of_constant / objective.reference
    return max(unnoticed, min(too_small, 10 * unnoticed) * problem.is_network, 1e-5)


@dataclass(frozen=True)
class FullBatch:
    """L-BFGS on all rows, which needs no learning rate.

    Where the function has tangents, it runs in coordinates in which the damped Gauss-Newton curvature is the identity,
    and renews these every few steps. The first step of each round is then that of Levenberg and Marquardt.
    """

    epochs: int | None
    is_exact = True

    def minimise(self, objective: Objective, start: Tensor, report: Report, tune: bool = False) -> Solution:
        """With ``tune``, the evidence sets the objective's variances between rounds."""
        problem, point, remaining = objective.problem, start, self.epochs or MOST_EPOCHS
        # A network's valleys are too flat to follow to their end. Other fits are solved to rounding.
        tolerance = negligible_gain(objective) / 30 if problem.is_network else 1e-11
        if problem.tangents is None:
            point, values, _ = _descend(objective, point, None, remaining, tolerance, report)
            return Solution(point, len(values) <= remaining, objective)
        if not (objective.weight or problem.is_network or problem.is_linear):
            # From afar, an undamped step can leap onto a plateau, as where a positive parameter underflows.
            point = _descend(objective, point, None, min(remaining, 4 * ROUND_STEPS), tolerance, report)[0]
        if problem.pilot and not problem.is_network:
            # Steps on the held rows cost next to nothing, so they go the long way.
            near = problem.shards.first(self.minimise(objective.on_held_rows(), point, lambda _: None).point)
            point = near if objective.is_far_better(near, point) else point
        damping = 0.01 if problem.is_network else 0.0
        is_fitted = objective.allowance or any(getattr(module, "starts_fitted", False) for module in problem.modules)
        first_tuned = 0 if is_fitted or not tune else TUNED_ROUNDS.start
        for number in count():
            is_tuned = tune and first_tuned <= number < TUNED_ROUNDS.stop
            objective, linear = Linearisation.of(objective, point, revive=is_tuned)
            objective = by_evidence(objective, linear) if is_tuned else objective
            whitening = problem.shards.first(_Whitening.of(objective, linear, damping))
            steps = min(remaining, ROUND_STEPS if problem.is_network else remaining)
            point, values, predicted = _descend(objective, point, whitening, steps, tolerance, report)
            remaining -= max(1, len(values) - 1)
            is_settled = values[0] - values[-1] < negligible_gain(objective) and number >= first_tuned
            # The tangents of a linear function never change, so another round would only repeat a pass over the rows.
            is_settled |= bool(problem.pilot) and problem.is_linear and remaining > 0 and not tune
            if is_settled or remaining <= 0:
                break
            achieved = values[0] - values[:2][-1]
            damping *= 1 / 4 if achieved > predicted / 2 else 4 if achieved < predicted / 10 else 1
        return Solution(point, is_settled, objective)


@dataclass(frozen=True)
class _Whitening:
    """A linear map of coordinates under which an objective's Hessian is about the identity."""

    active: Tensor
    root: Tensor
    scales: Tensor
    """For the parameters that are not active, whose curvature is the prior's."""

    @classmethod
    def of(cls, objective: Objective, linear: Linearisation, damping: float) -> _Whitening:
        curvature = linear.curvature(objective)
        # Parameters may repeat each other, or do nothing, as a bias does beside a free intercept.
        sizes = linear.gram.diagonal() / len(linear.residual)
        rounding = 1e-10 * sizes * objective.problem.loss_of_constant / objective.reference
        curvature.diagonal().add_(rounding.where(sizes > 1e-20, 1.0) + damping)
        scales = (2 * (objective.shares.prior * objective.prior.precisions + damping)).rsqrt()
        return cls(linear.active, torch.linalg.cholesky(2 * curvature), scales)

    def __call__(self, vector: Tensor, transpose: bool) -> Tensor:
        root = self.root if transpose else self.root.T
        solved = torch.linalg.solve_triangular(root, vector[self.active, None], upper=not transpose)[:, 0]
        return (vector * self.scales).index_copy_(0, self.active, solved)


def _descend(
    objective: Objective, start: Tensor, whitening: _Whitening | None, steps: int, tolerance: float, report: Report
) -> tuple[Tensor, list[float], float]:
    """L-BFGS until a few steps gain under the tolerance: the last point, all values, and a Newton step's promise."""
    change, window = (whitening, 2) if whitening else (lambda vector, transpose: vector, 10)

    def evaluate(offset: Tensor) -> tuple[float, Tensor]:
        value, gradient = objective.value_and_gradient(start + change(offset, False))
        return value, change(gradient, True)

    first = Iterate(torch.zeros_like(start), *evaluate(torch.zeros_like(start)))
    if not (math.isfinite(first.value) and first.gradient.isfinite().all()):
        raise ValueError(
            "The objective or its gradient is NaN or infinite where training starts. Check that the "
            "model, the loss and the penalty are defined and differentiable on every row."
        )
    point, values = start, [first.value]
    # In whitened coordinates the gradient tells what is left to gain, before a line search is lost in rounding.
    rounding = _least_promise(objective.problem) if whitening else 0.0
    promise = float(first.gradient @ first.gradient) / 2
    for current in descend(evaluate, first, is_whitened=whitening is not None) if promise > rounding else ():
        report(point := start + change(current.point, False))
        values.append(current.value)
        if float(current.gradient @ current.gradient) / 2 < rounding:
            break
        if len(values) > steps or (len(values) > window and values[-1 - window] - current.value < tolerance):
            break
    return point, values, promise


def _least_promise(problem: Problem) -> float:
    """The gain for which a step is not worth taking: rounding, or on many rows a tenth of a standard error at most."""
    rounding = max(1e-14, torch.finfo(problem.parameters.tensors[0].dtype).eps / 100)
    return max(rounding, min(1e-9, 0.01 / len(problem))) if problem.pilot else rounding


@dataclass(frozen=True)
class Stepwise:
    """A PyTorch optimiser. Its learning rate is halved whenever the objective on all rows stalls or is NaN."""

    optimizer: Callable[..., torch.optim.Optimizer] | None
    lr: float | None
    epochs: int | None
    batch_size: int | None
    is_exact = False

    def minimise(self, objective: Objective, start: Tensor, report: Report, tune: bool = False) -> Solution:
        parameters = objective.problem.parameters
        rate = self.lr or (0.01 if self.optimizer is None else None)
        optimizer = self._build(parameters.tensors, rate)
        best, least = start, objective.value_at(start)
        patience = max(3, 40 // len(self._batches(objective)))
        milestone, stalled, halvings, improved = least, 0, 0, False
        for _ in range(self.epochs or MOST_EPOCHS):
            batches = self._batches(objective)
            with _dropout_on(objective.problem, len(batches) > 1), as_default(start.device):
                for rows in batches:
                    optimizer.step(partial(_backward, objective, rows))  # type: ignore[arg-type]
            value = objective.value_at(parameters.read())
            if value < least:
                best, least, improved = parameters.read(), value, True
            report(best)
            milestone, stalled = (
                (value, 0) if value < milestone - negligible_gain(objective) / 300 else (milestone, stalled + 1)
            )
            if stalled >= patience or value == math.inf:
                rates = [group["lr"] for group in optimizer.param_groups]
                if value == math.inf:
                    parameters.write(best)
                    optimizer = self._build(parameters.tensors, rate)  # its running averages hold NaN too
                for group, lr in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = lr / (10 if value == math.inf else 2)
                stalled, halvings = 0, halvings + (value < math.inf)
            if halvings >= 5 and self.epochs is None:
                break
        optimizer.zero_grad()
        # Stalling far above the start means that the steps were too long, not that the start was best.
        settled = improved or value <= least + 3 * negligible_gain(objective)
        return Solution(best, settled and halvings >= (1 if self.epochs else 5), objective)

    def _build(self, tensors: list[Tensor], rate: float | None) -> torch.optim.Optimizer:
        options: dict[str, Any] = {} if rate is None else {"lr": rate}
        return (self.optimizer or torch.optim.Adam)(tensors, **options)

    def _batches(self, objective: Objective) -> list[Tensor | None]:
        """Of this process's rows. All processes have equally many."""
        n, response = len(objective.problem), objective.problem.response
        count = n // (self.batch_size or n)
        return (
            [None]
            if count <= 1
            else list(torch.randperm(len(response), device="cpu").to(response.device).tensor_split(count))
        )


def _backward(objective: Objective, rows: Tensor | None) -> Tensor:
    value = objective.value(rows)
    parameters = objective.problem.parameters
    parameters.set_gradient(objective.problem.shards.gradient(parameters.gradient(value)))
    return value.detach()


@contextmanager
def _dropout_on(problem: Problem, minibatches: bool) -> Iterator[None]:
    """Batch norm stays frozen, so that the function tested is the function trained.

    A pass over chunks runs the function again for its gradient, which must see the same function.
    """
    for module in problem.function.modules():
        module.training = (minibatches or not problem.pilot) and not isinstance(module, nn.modules.batchnorm._BatchNorm)
    try:
        yield
    finally:
        problem.function.eval()


class Solver(Protocol):
    @property
    def epochs(self) -> int | None: ...

    @property
    def is_exact(self) -> bool:
        """Whether it finds a minimum to rounding, where the function allows that."""

    def minimise(self, objective: Objective, start: Tensor, report: Report, tune: bool = False) -> Solution: ...
