"""Minimising one objective: by full-batch L-BFGS, or with the optimiser that the user asks for."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.settings import as_default
from pyro_invariance.training.lbfgs import Iterate, descend
from pyro_invariance.training.problem import Objective, Problem

Report = Callable[[Tensor], None]
"""Called after each epoch with the best parameters so far."""

_MAX_EPOCHS = 2000


def negligible_gain(objective: Objective) -> float:
    """A fall in the objective that no test could notice: a fraction of one chi-square unit."""
    return objective.stiffness * max(0.1 / len(objective.problem), 1e-5)


@dataclass(frozen=True)
class FullBatch:
    """L-BFGS on all rows, which needs no learning rate."""

    epochs: int | None

    def is_precise(self, objective: Objective) -> bool:
        return not objective.problem.is_network

    def minimise(self, objective: Objective, start: Tensor, report: Report) -> tuple[Tensor, bool]:
        """The best parameters found, and whether they converged."""
        sizes = objective.problem.step_sizes
        if not objective.problem.is_network:  # where the data says little, the ridge sets the curvature
            sizes = (sizes**-2 + objective.ridge / objective.stiffness).rsqrt()

        def evaluate(point: Tensor) -> tuple[float, Tensor]:
            value, gradient = objective.value_and_gradient(point * sizes)
            return value, gradient * sizes

        current = Iterate(start / sizes, *evaluate(start / sizes))
        if not (math.isfinite(current.value) and current.gradient.isfinite().all()):
            raise ValueError(
                "The objective or its gradient is NaN or infinite where training starts. Check that the "
                "model, the loss and the penalty are defined and differentiable on every row."
            )
        window, tolerance = (3, 1e-11) if self.is_precise(objective) else (10, negligible_gain(objective))
        recent = deque([current.value], maxlen=window + 1)
        limit, epoch = self.epochs or _MAX_EPOCHS, 0
        for epoch, current in enumerate(islice(descend(evaluate, current), limit), 1):  # noqa: B020, B007
            report(current.point * sizes)
            recent.append(current.value)
            if len(recent) > window and recent[0] - current.value < tolerance:
                return current.point * sizes, True
        return current.point * sizes, epoch < limit


@dataclass(frozen=True)
class Stepwise:
    """A PyTorch optimiser. Its learning rate is halved whenever the objective on all rows stalls or is NaN."""

    optimizer: Callable[..., torch.optim.Optimizer] | None
    lr: float | None
    epochs: int | None
    batch_size: int | None

    def is_precise(self, objective: Objective) -> bool:
        return False

    def minimise(self, objective: Objective, start: Tensor, report: Report) -> tuple[Tensor, bool]:
        parameters = objective.problem.parameters
        parameters.write(start)
        rate = self.lr or (0.01 if self.optimizer is None else None)
        optimizer = self._build(parameters.tensors, rate)
        best, least = start, _checked_value(objective)
        patience = max(3, 40 // len(self._batches(objective)))
        milestone, stalled, halvings, improved = least, 0, 0, False
        for _ in range(self.epochs or _MAX_EPOCHS):
            batches = self._batches(objective)
            with _dropout_on(objective.problem, len(batches) > 1), as_default(start.device):
                for rows in batches:
                    optimizer.step(partial(_backward, objective, rows))  # type: ignore[arg-type]
            value = _checked_value(objective)
            if value < least:
                best, least, improved = parameters.read(), value, True
            report(best)
            milestone, stalled = (
                (value, 0) if value < milestone - negligible_gain(objective) / 10 else (milestone, stalled + 1)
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
        settled = improved or value <= least + 100 * negligible_gain(objective)
        return best, settled and halvings >= (1 if self.epochs else 5)

    def _build(self, tensors: list[Tensor], rate: float | None) -> torch.optim.Optimizer:
        options: dict[str, Any] = {} if rate is None else {"lr": rate}
        return (self.optimizer or torch.optim.Adam)(tensors, **options)

    def _batches(self, objective: Objective) -> list[Tensor | None]:
        n, device = len(objective.problem), objective.problem.response.device
        count = n // (self.batch_size or n)
        return [None] if count <= 1 else list(torch.randperm(n, device="cpu").to(device).tensor_split(count))


def _backward(objective: Objective, rows: Tensor | None) -> Tensor:
    # Dividing by the stiffness lets one learning rate serve every weight.
    value = objective.value(rows) / objective.stiffness
    tensors, shards = objective.problem.parameters.tensors, objective.problem.shards
    for tensor, gradient in zip(tensors, torch.autograd.grad(value, tensors, materialize_grads=True), strict=True):
        tensor.grad = shards.gradient(gradient.contiguous())
    return value.detach()


def _checked_value(objective: Objective) -> float:
    with torch.no_grad():
        return float(objective.value().nan_to_num(math.inf, math.inf, math.inf))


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


Solver = FullBatch | Stepwise
