"""A function to train, the rows to train it on, and the objective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.streams import Streams
from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.rows.lazy import Matrix, collect, n_rows, rowwise
from pyro_invariance.rows.shards import Shards

Loss = Callable[[Tensor, Tensor], Tensor]

_FEW_PARAMETERS = 16
_BIAS_SCALE = 3.0


class Parameters:
    """Tensors that are trained together, seen as one float64 vector."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self.sizes = [tensor.numel() for tensor in tensors]

    def __len__(self) -> int:
        return sum(self.sizes)

    def read(self) -> Tensor:
        return torch.cat([tensor.detach().flatten() for tensor in self.tensors]).double()

    def write(self, vector: Tensor) -> None:
        with torch.no_grad():
            for tensor, part in zip(self.tensors, vector.split(self.sizes), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gradient(self, value: Tensor, retain_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(value, self.tensors, retain_graph=retain_graph, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).double()


@dataclass(frozen=True)
class Problem:
    """``function(inputs)`` is the prediction of ``response``, in its units and up to an intercept."""

    function: nn.Module
    parameters: Parameters
    inputs: Matrix
    rows: Streams
    penalty: Penalty
    loss: Loss | None = None
    """None is the squared error."""
    free_intercept: bool = True
    offset: Tensor | None = None
    """How far the prediction's mean lies above the response's, in its standard deviations.

    A parameter under a loss of the user's. Under the squared error it is zero.
    """
    pilot: Problem | None = None
    """Where the rows are too many to hold: the same problem on a sample, which settles all that is only tuning."""

    @classmethod
    def of(
        cls,
        function: nn.Module,
        parameters: Parameters,
        prepare: Callable[[Tensor], Tensor],
        data: Dataset,
        sample: Dataset,
        penalty: Penalty,
        **rest: Any,
    ) -> Problem:
        """``prepare`` turns rows of the design into the function's inputs."""
        rows = Streams.of(data, sample)
        pilot = None if sample.n == data.n else cls.of(function, parameters, prepare, sample, sample, penalty, **rest)
        inputs = rowwise(prepare, rows.design())
        return cls(function, parameters, inputs, rows, penalty, pilot=pilot, **rest)

    def __len__(self) -> int:
        return n_rows(self.inputs)

    @property
    def response(self) -> Tensor:
        return self.rows.response

    @cached_property
    def shards(self) -> Shards:
        return self.rows.shards

    @cached_property
    def bound(self) -> BoundPenalty:
        return self.penalty.bind(self.rows.instruments, self.rows.controls)

    @cached_property
    def spread(self) -> float:
        return self.shards.std(self.response)

    def take(self, rows: Tensor) -> Problem:
        return replace(self, inputs=self.inputs[rows], rows=self.rows.take(rows))

    def residual_and_intercept(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        inputs, response = (self.inputs, self.response) if rows is None else (self.inputs[rows], self.response[rows])
        residual = response - collect(self.function, inputs, self.parameters.tensors)
        if not self.free_intercept:
            return residual, 0.0
        mean = self.shards.mean(residual)
        intercept = mean if self.offset is None else mean + self.spread * self.offset
        return residual - intercept, intercept

    def residual(self, rows: Tensor | None = None) -> Tensor:
        return self.residual_and_intercept(rows)[0]

    def residual_at(self, point: Tensor) -> Tensor:
        """Put these parameters in place, and give their residual without a gradient."""
        self.parameters.write(point)
        with torch.no_grad():
            return self.residual()

    def mean_loss(self, residual: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.loss is None:
            return self.shards.sum(residual @ residual) / self.shards.n_rows(residual)
        response = self.response if rows is None else self.response[rows]
        return self.shards.mean(self.loss(response - residual, response).mean().expand(len(residual)))

    @cached_property
    def loss_of_constant(self) -> float:
        """The unit in which users' weights measure the loss: the response's variance, by default."""
        with torch.no_grad():
            loss = float(self.mean_loss(self.response - self.shards.mean(self.response)))
        if not 0 < loss < float("inf"):
            raise ValueError(f"loss must be positive and finite, but is {loss} for a constant prediction.")
        return loss

    @cached_property
    def is_network(self) -> bool:
        """Whether the function has many parameters and is not linear in them, and so may memorise rows."""
        if len(self.parameters) <= _FEW_PARAMETERS:
            return False
        start = self.parameters.read()
        step = 0.3 * torch.randn(len(start), dtype=start.dtype, device="cpu").to(start.device)
        outputs = []
        with torch.no_grad():
            for point in (start + step, start - step, start):
                self.parameters.write(point)
                outputs.append(self.function((self.pilot or self).inputs[:256]))
        bend = (outputs[0] + outputs[1] - 2 * outputs[2]).norm()
        return not bend <= 1e-4 * sum(output.norm() for output in outputs)

    @cached_property
    def is_flexible(self) -> bool:
        """Whether the function has much more freedom than a linear one."""
        width = sum(len(stream.sample.schema.design_names) for stream in self.rows.regressors)
        return self.is_network or len(self.parameters) > width + 6

    @cached_property
    def prior_precisions(self) -> Tensor:
        """Relative to the weight decay. A network's biases must reach the edges of the data."""
        tensors = self.parameters.tensors
        layered = self.is_network and any(tensor.ndim > 1 for tensor in tensors)
        scales = [torch.full_like(t, _BIAS_SCALE if layered and t.ndim == 1 else 1.0).flatten() for t in tensors]
        return torch.cat(scales).double() ** -2

    @cached_property
    def step_sizes(self) -> Tensor:
        """For each parameter, a change that moves the prediction by about one standard deviation."""
        if self.is_network:
            return self.prior_precisions.rsqrt()
        if self.pilot:
            return self.shards.first(self.pilot.step_sizes)
        residual = self.residual() / self.spread
        # A random combination of the rows has the Jacobian's column norms as its expected size.
        noise = torch.randn(8, len(self), dtype=residual.dtype, device="cpu").to(residual.device)
        gradients = torch.stack([self.parameters.gradient(residual @ row, retain_graph=True) for row in noise])
        sensitivity = (gradients.square().mean(0) / len(self)).sqrt()
        sizes = sensitivity.reciprocal().where(sensitivity > 0, 1.0)
        # Beside a free intercept, a bias does nothing, and its sensitivity is only rounding error.
        return sizes.where(sensitivity > 1e-5, 1.0) if self.free_intercept else sizes


@dataclass(frozen=True)
class Objective:
    """``loss / reference + weight * penalty + ridge * |parameters|^2``."""

    problem: Problem
    reference: float
    weight: float
    ridge: float
    stiffness: float
    """How many times more curved the objective is than the loss alone."""
    surrogate: Callable[[Tensor], Tensor] | None = None
    """A function of all residuals that takes the place of ``loss / reference``."""

    def without_ridge(self, rows: Tensor | None = None) -> Tensor:
        residual = self.problem.residual(rows)
        value = self.surrogate(residual) if self.surrogate else self.problem.mean_loss(residual, rows) / self.reference
        if not self.weight:
            return value
        bound = self.problem.bound if rows is None else self.problem.bound.for_minibatches()
        return value + self.weight * bound.value(residual, rows)

    def value(self, rows: Tensor | None = None) -> Tensor:
        if not self.ridge:
            return self.without_ridge(rows)
        point = torch.cat([tensor.flatten() for tensor in self.problem.parameters.tensors])
        return self.without_ridge(rows) + self.ridge * (point.square() * self.problem.prior_precisions).sum()

    def value_and_gradient(self, point: Tensor) -> tuple[float, Tensor]:
        self.problem.parameters.write(point)
        value = self.without_ridge()
        pull = point * self.problem.prior_precisions
        gradient = self.problem.shards.gradient(self.problem.parameters.gradient(value)).add_(
            pull, alpha=2 * self.ridge
        )
        return float(value.detach() + self.ridge * (point @ pull)), gradient
