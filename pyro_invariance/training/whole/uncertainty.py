"""The error of estimation in whatever is asked of a learnt model, and whether the data determine it at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_invariance.stats.groups import group_sums
from pyro_invariance.training.whole.likelihood import SAMPLE_ROWS, Likelihood, first_batches

_FEWEST_EFFECTIVE_ROWS = 4.0
"""Along a direction about which the data say less than so many complete rows would, the likelihood is flat."""
_ROUNDING = 1e-5
"""The share of the information that quadrature and single precision can feign."""
_MOST_DIRECTIONS = 32
"""More are replaced by so many random combinations."""
_MOST_DIFFERENCED = 100
"""Up to so many parameters get a Hessian, which makes the intervals robust to a wrong distribution."""
_STEP = 0.1
"""For a difference quotient: in units that change one complete row's log likelihood by about one."""
_LEAST_CURVATURE = 0.15
"""Over what the model implies. Less is taken for noise in the differences."""
_OPEN = 5.0
"""An answer is open if equally good fits change it by so many standard errors."""


class Steps(NamedTuple):
    """Small changes of the parameters, as rows. Times their ``gains``, they are a root of a covariance."""

    changes: Tensor
    gains: Tensor

    @classmethod
    def of(cls, root: Tensor, metric: Tensor, dense: Tensor, size: int) -> Steps:
        """``root`` has a column for each direction of the ``dense`` parameters."""
        if root.shape[1] > _MOST_DIRECTIONS:
            mixing = torch.randn(
                root.shape[1], _MOST_DIRECTIONS, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            root = root @ torch.linalg.qr(mixing.to(root)).Q * (root.shape[1] / _MOST_DIRECTIONS) ** 0.5
        gains = (root * (metric @ root)).sum(0).sqrt().clamp(min=1e-12) / _STEP
        return cls(root.new_zeros(root.shape[1], size).index_copy(1, dense, (root / gains).T), gains)

    def variance(self, answer: Callable[[Tensor], Tensor], point: Tensor) -> Any:
        """The delta method."""
        return sum(
            (gain * (answer(point + change) - answer(point - change)) / 2).square()
            for change, gain in zip(self.changes, self.gains, strict=True)
        )


@dataclass(frozen=True)
class Uncertainty:
    point: Tensor
    determined: Steps | None
    """None if there is no estimate of the error."""
    flat: Steps | None = None
    """Along these the likelihood hardly changes."""
    rivals: tuple[Tensor, ...] = ()
    """Other optima that are as good."""
    rival_error_ratio: float = 1.0
    """How much larger a rival's standard error is, where it was fitted to a sample."""

    @classmethod
    def of(
        cls, likelihood: Likelihood, optima: list[Tensor], clusters: Tensor | None, held: Tensor | None
    ) -> Uncertainty:
        """``held`` is a root of the covariance of any parameters that were fitted beforehand."""
        information, n, point = likelihood.information, len(likelihood), optima[0]
        if not information.covers_all_but_layers:
            return cls(point, None)
        likelihood.parameters.write(point)
        dense, batches = information.dense, likelihood.batches(None if clusters is not None else 2 * SAMPLE_ROWS)
        sample, prior = (
            first_batches(batches, 2 * SAMPLE_ROWS),
            (likelihood.precisions + _bounding(likelihood))[dense].diag(),
        )
        observed, complete = n * information.gram(sample) + prior, information.gram(likelihood.completed(sample))
        sizes = complete.diagonal().where(complete.diagonal() > 0, 1.0)
        is_free = (
            torch.ones_like(point).bool() if likelihood.parameters.is_free is None else likelihood.parameters.is_free
        )
        free = is_free[dense].nonzero()[:, 0]

        # Directions that are worth so many complete rows each.
        unit = torch.linalg.cholesky((complete + prior / n + 1e-9 * sizes.diag())[free][:, free])
        unit = torch.linalg.solve_triangular(unit.T, torch.eye(len(free), device=unit.device).double(), upper=True)
        unit = unit.new_zeros(len(dense), len(free)).index_copy(0, free, unit)
        worth, axes = torch.linalg.eigh(unit.T @ observed @ unit)
        is_flat, axes = worth < max(_FEWEST_EFFECTIVE_ROWS, _ROUNDING * n), unit @ axes
        flat, root = (axes / (1 + worth.clamp(min=0)).sqrt())[:, is_flat], (axes / worth.sqrt())[:, ~is_flat]
        following = None if held is None else held[dense] - root @ (root.T @ observed @ held[dense])
        root = root @ _sandwich(likelihood, point, root, batches, clusters)
        root = root if following is None else torch.cat([root, following], 1)
        steps = Steps.of(root, complete + prior, dense, len(point))
        # Where parameters repeat each other, a step must stay short in each of them too.
        flat_steps = Steps.of(flat, complete + prior + sizes.diag() / 10, dense, len(point))
        return cls(point, steps, flat_steps, tuple(optima[1:]), max(1.0, n / SAMPLE_ROWS) ** 0.5)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Uncertainty:
        """For other coordinates of the parameters."""
        point = convert(self.point)

        def moved(steps: Steps | None) -> Steps | None:
            if steps is None or not len(steps.gains):
                return steps
            return Steps(torch.stack([convert(self.point + change) - point for change in steps.changes]), steps.gains)

        rivals = tuple(map(convert, self.rivals))
        return replace(self, point=point, determined=moved(self.determined), flat=moved(self.flat), rivals=rivals)

    @property
    def may_be_open(self) -> bool:
        return bool(self.rivals) or (self.flat is not None and len(self.flat.gains) > 0)

    def variance(self, answer: Callable[[Tensor], Tensor], simulation_variance: Tensor) -> Tensor:
        """Of a function of the parameters. It is infinite where equally good fits disagree."""
        if self.determined is None or self.flat is None:
            return simulation_variance * math.nan
        centre = answer(self.point)
        variance = self.determined.variance(answer, self.point) + simulation_variance
        floor = variance + (1e-5 * centre).square() + 1e-24
        along_flat = self.flat.variance(answer, self.point)
        is_open = along_flat > _OPEN**2 * floor
        for rival in self.rivals:
            is_open |= (answer(rival) - centre).square() > _OPEN**2 * (floor * self.rival_error_ratio**2 + along_flat)
        return (variance + along_flat).masked_fill(is_open, math.inf)


def _bounding(likelihood: Likelihood) -> Tensor:
    """A weak precision for constrained parameters. One that tends to infinity would else have steps without bound."""
    return likelihood.is_constrained.double() / 4


def _sandwich(
    likelihood: Likelihood, point: Tensor, root: Tensor, batches: list[Any], clusters: Tensor | None
) -> Tensor:
    """What corrects ``root`` for dependent rows and for a wrong distribution. Under the model it is the identity."""
    information, size = likelihood.information, root.shape[1]
    correction = torch.eye(size, device=root.device).double()
    if clusters is not None:
        scores = torch.cat([(root.T @ information.scores(batch)).T for batch in batches])
        sums = group_sums(scores, clusters, count := int(clusters.max()) + 1)
        prior = (root.T * (likelihood.precisions + _bounding(likelihood))[information.dense]) @ root
        sizes, axes = torch.linalg.eigh(sums.T @ sums * count / max(count - 1, 1) + prior)
        correction = axes * sizes.clamp(min=0).sqrt()
    if likelihood.is_network or not 0 < size <= _MOST_DIFFERENCED:
        return correction
    count = sum(map(len, first_batches(batches, 2 * SAMPLE_ROWS)))
    share, columns = count / len(likelihood), []

    def gradient(at: Tensor) -> Tensor:
        likelihood.parameters.write(at)
        return root.T @ likelihood.value_and_gradient(at, likelihood.batches(count))[1][information.dense] / share

    centre = gradient(point)
    for direction in root.T:
        step = 0.1 / share**0.5
        columns.append((gradient(point.index_add(0, information.dense, step * direction)) - centre) / step)
    likelihood.parameters.write(point)
    hessian = torch.stack(columns).nan_to_num(0.0, 0.0, 0.0)
    hessian += (root.T * _bounding(likelihood)[information.dense]) @ root
    sizes, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
    return axes / sizes.clamp(min=_LEAST_CURVATURE) @ axes.T @ correction
