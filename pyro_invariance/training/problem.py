"""A function to train, and the rows to train it on."""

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
from pyro_invariance.penalties.columns import BoundColumns
from pyro_invariance.penalties.hsic import HSICPenalty
from pyro_invariance.penalties.kernel_moment import KernelMomentPenalty
from pyro_invariance.rows.lazy import collect, n_rows, rowwise
from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.training.constants import FEW_PARAMETERS
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.tangents import Tangents

INDEPENDENCE, CONDITIONAL_MEAN = HSICPenalty(), KernelMomentPenalty()


class Parameters:
    """Tensors that are trained together, seen as one float64 vector. With ``is_free``, only those entries change."""

    def __init__(self, tensors: Sequence[Tensor], is_free: Tensor | None = None) -> None:
        self.tensors, self.is_free = list(tensors), is_free
        self.sizes = [tensor.numel() for tensor in tensors]
        self.initial = None if is_free is None else self.read()

    def __len__(self) -> int:
        return sum(self.sizes)

    def read(self) -> Tensor:
        return torch.cat([tensor.detach().flatten() for tensor in self.tensors]).double()

    def write(self, vector: Tensor) -> None:
        if self.is_free is not None and self.initial is not None:
            vector = vector.where(self.is_free, self.initial)
        with torch.no_grad():
            for tensor, part in zip(self.tensors, vector.split(self.sizes), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gradient(self, value: Tensor) -> Tensor:
        parts = torch.autograd.grad(value, self.tensors, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double()
        return gradient if self.is_free is None else gradient * self.is_free

    def set_gradient(self, gradient: Tensor) -> None:
        """For a PyTorch optimiser."""
        for tensor, part in zip(self.tensors, self.split(gradient), strict=True):
            tensor.grad = part

    def split(self, vector: Tensor) -> list[Tensor]:
        """In the tensors' shapes and types."""
        pairs = zip(self.tensors, vector.split(self.sizes), strict=True)
        return [part.view(tensor.shape).to(tensor.dtype) for tensor, part in pairs]

    def flags(self, ids: set[int]) -> Tensor:
        """For each entry, whether its tensor has one of these ids."""
        return torch.cat([torch.full_like(one, id(one) in ids, dtype=torch.bool).flatten() for one in self.tensors])

    def wholly_free(self) -> list[Tensor]:
        flags = (
            [True] * len(self.sizes)
            if self.is_free is None
            else [part.all() for part in self.is_free.split(self.sizes)]
        )
        return [tensor for tensor, flag in zip(self.tensors, flags, strict=True) if flag]


@dataclass(frozen=True)
class Problem:
    """``function(inputs)`` predicts the response, in its units and, with ``free_intercept``, up to a constant."""

    function: nn.Module
    parameters: Parameters
    modules: Sequence[nn.Module]
    """All that the function calls."""
    loss: Loss
    free_intercept: bool
    inputs: Any
    """A tensor if the rows are held whole, else lazy rows."""
    rows: Streams
    pilot: Problem | None
    """Where the rows are too many to hold: the same problem on a sample, which settles all that is only tuning."""

    @classmethod
    def of(cls, data: Dataset, sample: Dataset, prepare: Callable[[Tensor], Tensor], **rest: Any) -> Problem:
        """``prepare`` turns rows of the design into the function's inputs."""
        rows = Streams.of(data, sample)
        pilot = None if sample.n == data.n else cls.of(sample, sample, prepare, **rest)
        return cls(inputs=rowwise(prepare, rows.design()), rows=rows, pilot=pilot, **rest)

    def __len__(self) -> int:
        return n_rows(self.inputs)

    @property
    def held(self) -> Problem:
        """The rows that are held whole: all of them, or the sample."""
        return self.pilot or self

    @property
    def response(self) -> Tensor:
        return self.rows.response

    @cached_property
    def shards(self) -> Shards:
        return self.rows.shards

    @cached_property
    def spread(self) -> float:
        """The unit of the residual."""
        return self.shards.std(self.response) if self.loss.is_plain and self.loss.is_additive else 1.0

    def bind(self, penalty: Penalty) -> Any:
        return bind_once(penalty, self.rows)

    def bind_residual(self, penalty: Penalty) -> BoundPenalty:
        """The penalty of this loss's residual, however many columns that has."""
        return self.bind(penalty) if self.loss.is_plain else BoundColumns(self.bind(penalty))

    def take(self, rows: Tensor) -> Problem:
        return replace(self, inputs=self.inputs[rows], rows=self.rows.take(rows))

    def predict(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor, Shards]:
        """The prediction and the response, and how they are spread. Every process gets the whole of a minibatch."""
        if rows is None:
            prediction = collect(self.function, self.inputs, self.parameters.tensors)
            response, shards = self.response, self.shards
        else:
            prediction, response = map(self.shards.joined, (self.function(self.inputs[rows]), self.response[rows]))
            shards = ALONE
        if self.free_intercept:
            prediction = prediction + shards.sum(response.sum(0) - prediction.sum(0)) / shards.n_rows(response)
        return prediction, response, shards

    def intercept(self) -> Tensor:
        with torch.no_grad():
            return self.shards.mean(self.response - collect(self.function, self.inputs))

    def mean_loss(self, prediction: Tensor, response: Tensor, shards: Shards) -> Tensor:
        return shards.sum(self.loss(prediction, response) * len(response)) / shards.n_rows(response)

    def at(self, point: Tensor) -> tuple[float, Tensor]:
        """Put these parameters in place, and give their loss and residual."""
        self.parameters.write(point)
        with torch.no_grad():
            predicted = self.predict()
            return float(self.mean_loss(*predicted)), self.loss.residual(*predicted)

    @cached_property
    def loss_of_constant(self) -> float:
        """The unit in which users' weights measure the loss: the response's variance, by default."""
        with torch.no_grad():
            constant = self.loss.constant(self.response, self.shards)
            loss = float(
                self.mean_loss(constant.expand(len(self.response), *constant.shape), self.response, self.shards)
            )
        if not 0 < loss < float("inf"):
            raise ValueError(f"loss must be positive and finite, but is {loss} for a constant prediction.")
        return loss

    @cached_property
    def tangents(self) -> Tangents | None:
        if self.loss.outputs > 1:
            return None
        return Tangents.of(self.function, self.parameters.tensors, self.modules, self.held.inputs[:64])

    @cached_property
    def is_network(self) -> bool:
        """Whether the function has many parameters and is not linear in them, and so may memorise rows."""
        return len(self.parameters) > FEW_PARAMETERS and not self.is_linear

    @cached_property
    def is_linear(self) -> bool:
        """In its parameters."""
        start = self.parameters.read()
        step = torch.arange(len(start), dtype=start.dtype, device=start.device).cos() / 2
        outputs = []
        with torch.no_grad():
            for point in (start + step, start - step, start):
                self.parameters.write(point)
                outputs.append(self.function(self.held.inputs[:256]))
        bend = (outputs[0] + outputs[1] - 2 * outputs[2]).norm()
        return bool(bend <= 1e-4 * sum(output.norm() for output in outputs))

    @cached_property
    def is_flexible(self) -> bool:
        """Whether the function has much more freedom than a linear one."""
        width = sum(len(stream.sample.schema.design_names) for stream in self.rows.regressors)
        return self.is_network or len(self.parameters) > self.loss.outputs * (width + FEW_PARAMETERS / 2)


def bind_once(penalty: Penalty, rows: Streams) -> BoundPenalty:
    if penalty not in rows.instruments.derived:
        clusters = {"clusters": rows.clusters} if rows.clusters else {}
        rows.instruments.derived[penalty] = penalty.bind(rows.instruments, rows.controls, **clusters)
    return rows.instruments.derived[penalty]
