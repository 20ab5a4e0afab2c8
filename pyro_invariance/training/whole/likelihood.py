"""The likelihood of a table under a model, and its curvature."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions.constraints import real

from pyro_invariance.inputs.seeding import derive_seed, random_signs
from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.observations import Values, count_rows, take
from pyro_invariance.scm.quadrature import Quadrature
from pyro_invariance.training.constants import MOST_PARAMETERS
from pyro_invariance.training.problem import Parameters
from pyro_invariance.training.tangents import Tangents

SAMPLE_ROWS = 4096
"""So many rows give the curvature, and decide between starts."""
_NODES_AT_ONCE = 2**15
_MOST_PASSES = 256
_SIGN_DRAWS = 8


@dataclass(frozen=True)
class Completed:
    """Rows with one value filled in for each hidden site."""

    joint: Joint
    rows: Values
    points: Tensor
    only: str | None = None

    @classmethod
    @torch.no_grad()
    def from_priors(cls, joint: Joint, rows: Values, seed: int, only: str | None = None) -> Completed:
        n = count_rows(rows)
        run = joint.run(rows, n, seed)
        points = [joint.unconstrained(run, name).reshape(n, -1) for name in joint.continuous]
        blank = torch.zeros(n, 0, device=joint.program.device)
        rows = rows | {name: run.values[name] for name in joint.discrete}
        return cls(joint, rows, torch.cat([blank, *points], 1), only)

    def __len__(self) -> int:
        return len(self.points)

    def log_likelihood(self) -> Tensor:
        return self.joint.evaluate(self.rows, self.points, self.only)[0]


def _log_likelihood(batch: Any) -> Tensor:
    return batch.log_likelihood()


class Information:
    """Sums of the rows' squared scores: in full for the ``dense`` parameters, and on the diagonal for the others."""

    def __init__(self, joint: Joint, parameters: Parameters, rows: Values) -> None:
        """The smallest tensors are dense, as many as are affordable."""
        self.parameters, modules = parameters, joint.program.modules
        in_layers = {id(tensor) for one in modules if isinstance(one, nn.Linear) for tensor in one.parameters()}
        chosen, size, passes = set(), 0, 0
        for tensor in sorted(parameters.tensors, key=Tensor.numel):
            more = 0 if id(tensor) in in_layers else tensor.numel()
            if size + tensor.numel() <= MOST_PARAMETERS and passes + more <= _MOST_PASSES:
                chosen.add(id(tensor))
                size, passes = size + tensor.numel(), passes + more
        tensors = [tensor for tensor in parameters.tensors if id(tensor) in chosen]
        few = Completed.from_priors(joint, take(rows, slice(64)), 0)
        self.tangents = Tangents.of(_log_likelihood, tensors, modules, few, _MOST_PASSES) if tensors else None
        chosen = chosen if self.tangents else set()
        self.dense = parameters.flags(chosen).nonzero()[:, 0]
        self.covers_all_but_layers = bool(chosen) and all(id(one) in chosen | in_layers for one in parameters.tensors)

    def scores(self, batch: Any) -> Tensor:
        """Shape (dense parameters, rows)."""
        if self.tangents is None:
            return self.parameters.read().new_zeros(0, len(batch))
        return self.tangents(batch).nan_to_num(0.0, 0.0, 0.0)

    def gram(self, batches: list[Any]) -> Tensor:
        """For one row on average."""
        parts = [scores @ scores.T for scores in map(self.scores, batches)]
        return torch.stack(parts).sum(0) / sum(map(len, batches))

    def diagonal(self, batch: Any) -> Tensor:
        """Of all parameters, roughly, from sums of the rows' scores with random signs."""
        values, squares = batch.log_likelihood(), []
        for signs in islice(random_signs(values, 0), _SIGN_DRAWS):
            parts = torch.autograd.grad(
                values, self.parameters.tensors, signs, retain_graph=True, materialize_grads=True
            )
            squares.append(torch.cat([part.flatten() for part in parts]).double().square())
        return torch.stack(squares).mean(0).nan_to_num(0.0) / len(batch)


@dataclass(frozen=True)
class Likelihood:
    """Minus the log likelihood of the rows, plus a normal prior with these ``precisions``."""

    joint: Joint
    rows: Values
    """In random order, so that the first ones are a sample."""
    parameters: Parameters
    precisions: Tensor
    seed: int
    batch_size: int | None = None
    fineness: int = 1
    """Of the quadrature."""
    rough_information: Tensor | None = None
    """That of one row where the search began. Unlike the present one, it does not vanish where a link saturates."""
    hidden_from_priors: bool = False
    """In place of integrating them out. That has no saddle points, and gives a start in any units."""
    only: str | None = None
    """With ``hidden_from_priors``: the one site whose equation counts."""

    def __len__(self) -> int:
        return count_rows(self.rows)

    def first(self, count: int) -> Likelihood:
        return replace(self, rows=take(self.rows, slice(count)))

    @cached_property
    def information(self) -> Information:
        return Information(self.joint, self.parameters, self.rows)

    @cached_property
    def is_constrained(self) -> Tensor:
        """Such parameters are trained as logarithms or the like, in which a step of one is large whatever the units."""
        store = self.joint.program.store
        chosen = {id(value) for name, value in store["params"].items() if store["constraints"][name] is not real}
        return self.parameters.flags(chosen)

    @cached_property
    def is_network(self) -> bool:
        return bool(self.precisions.any())

    def batches(self, count: int | None = None) -> list[Any]:
        """The first ``count`` rows, with nodes for the parameters that are in place."""
        size = 1 if self.hidden_from_priors else Quadrature.size_for(self.joint) * self.fineness
        at_once = _NODES_AT_ONCE * (1 if self.is_network else 4) * (1 if self.precisions.is_cpu else 32)
        step, stop = self.batch_size or max(16, at_once // size), min(count or len(self), len(self))
        kind = (
            partial(Completed.from_priors, only=self.only)
            if self.hidden_from_priors
            else partial(Quadrature.of, fineness=self.fineness)
        )
        return [
            kind(self.joint, take(self.rows, slice(start, min(stop, start + step))), derive_seed(self.seed, start))
            for start in range(0, stop, step)
        ]

    def completed(self, batches: list[Any]) -> list[Completed]:
        """With the hidden sites drawn given each row."""
        if self.hidden_from_priors:
            return batches
        return [Completed(self.joint, *batch.draws(1, self.seed)) for batch in batches]

    def value(self, batches: list[Any]) -> float:
        point = self.parameters.read()
        with torch.no_grad():
            total = sum(batch.log_likelihood().double().sum() for batch in batches)
        return float((point.square() @ self.precisions / 2 - total).nan_to_num(torch.inf, torch.inf, torch.inf))

    def value_and_gradient(self, point: Tensor, batches: list[Any]) -> tuple[float, Tensor]:
        self.parameters.write(point)
        gradient = self.precisions * point
        value = gradient @ point / 2
        for batch in batches:
            total = batch.log_likelihood().double().sum()
            value, gradient = value - total.detach(), gradient - self.parameters.gradient(total)
        return float(value), gradient


def first_batches(batches: list[Any], count: int = SAMPLE_ROWS) -> list[Any]:
    return batches[: max(1, -(-count // len(batches[0])))]
