"""Simulating a learnt model at other values of its parameters, to answer a question with an interval."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import derive_seed
from pyro_invariance.rows.private import Private
from pyro_invariance.scm.interventions import Simulation
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.observations import Values, resampled
from pyro_invariance.scm.parameters import holding
from pyro_invariance.training.problem import Parameters
from pyro_invariance.training.whole.uncertainty import Uncertainty

DRAWS = 2**14  # the error of simulation is then under 1% of a standard deviation
_REPEATS = 16
"""The estimate is the mean of so many simulations, whose spread is its Monte Carlo error."""


class World:
    """One simulation under an intervention."""

    def __init__(self, scm: SCM, roots: Values, n: int, seed: int) -> None:
        given = {name: (value, *scm.interventions.get(name, ())) for name, value in roots.items()}
        self.scm, self.simulation = scm, Simulation(scm.program, scm.interventions | given, n, seed)
        self.values = self.simulation.run()

    def expected(self, name: str) -> Tensor:
        """A site's mean given its parents, which is less noisy than its value."""
        site, n = self.scm.program.sites[name], self.simulation.n
        if name not in self.simulation.interventions and site.dtype.is_floating_point and not site.deterministic:
            with suppress(NotImplementedError):
                mean = site.from_model(self.simulation.messages[name]["fn"].mean.expand(site.model_shape(n)), n)
                if mean.isfinite().all():
                    return mean.detach().double()
        return self.values[name].double()


@dataclass(frozen=True)
class Questions:
    scm: SCM
    parameters: Parameters
    uncertainty: Uncertainty
    roots: Private[Values]
    seed: int

    def roots_for(self, n: int, seed: int) -> Values:
        if self.roots.rows is None:
            raise ValueError(
                "This needs the training rows of the root sites, which a pickle leaves out. "
                "Use scm.do(...).sample(n, roots=data)."
            )
        return resampled(self.roots.rows, n, seed) if self.roots.rows else {}

    def at(self, point: Tensor, worlds: Sequence[SCM], roots: Values, n: int, seed: int, of: Callable[..., Any]) -> Any:
        with holding(self.parameters.tensors, self.parameters.split(point)), torch.no_grad():
            return of(*(World(world, roots, n, seed) for world in worlds))

    def ask(
        self,
        statistic: Callable[..., Tensor],
        interventions: Sequence[Mapping[str, Any]],
        n: int = DRAWS,
        smooth: Callable[..., Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The estimate and the variance of a statistic of one :class:`World` for each intervention.

        ``smooth`` stands in for a statistic whose own derivative would be too noisy.
        """
        worlds, point = [self.scm.do(one) for one in interventions], self.uncertainty.point
        seeds = [derive_seed(self.seed, repeat) for repeat in range(_REPEATS)]
        answers = torch.stack([self.at(point, worlds, self.roots_for(n, seed), n, seed, statistic) for seed in seeds])
        roots = self.roots_for(n, self.seed)
        variance = self.uncertainty.variance(
            lambda other: self.at(other, worlds, roots, n, self.seed, smooth or statistic), answers.var(0) / _REPEATS
        )
        return answers.mean(0), variance
