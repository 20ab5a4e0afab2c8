"""Reaction networks under mass action."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import Normal
from scipy.integrate import odeint

from pyro_invariance.inputs.seeding import derive_seed, resolve_seed
from pyro_invariance.inputs.settings import require_count, require_known, require_number
from pyro_invariance.scm.model import SCM

NOISE_FLOOR = 1e-7


class ReactionNetwork:
    """A network under mass action, as a Pyro program for n runs.

    The sites ``<species>_0`` are the initial values and ``k1, k2, ...`` the rates; change them with ``do``.
    The site ``<species>`` is the measured curve, of shape (n, times): the solution of the rate equations plus
    normal noise whose standard deviation is ``noise`` times the curve's range. Measurements cause nothing.

    Parameters
    ----------
    initial : {species: value}
    reactions : {"A + B -> C + C": rate}
    times : increasing numbers, starting at the time of the initial values
    hidden : the species that are not measured

    Examples
    --------
    >>> decay = ReactionNetwork({"A": 1.0, "B": 0.0}, {"A -> B": 0.5}, times=[0, 1, 2], noise=0.0)
    >>> decay.scm().do({"A_0": 2.0, "k1": np.log(2)}).sample(1, seed=0)["A"].numpy().round(3)
    array([[2. , 1. , 0.5]])
    >>> decay.law("B")
    {('A',): 0.5}
    """

    def __init__(
        self,
        initial: Mapping[str, float],
        reactions: Mapping[str, float],
        times: ArrayLike,
        noise: float = 0.02,
        hidden: Sequence[str] = (),
    ) -> None:
        self.initial, self.reactions, self.hidden = dict(initial), dict(reactions), tuple(hidden)
        self.times, self.noise = np.asarray(times, dtype=float), require_number("noise", noise, zero=True)
        self.species = list(initial)
        self.rates = {f"k{number}": rate for number, rate in enumerate(reactions.values(), 1)}
        self._used, made = np.array([self._parse(reaction) for reaction in reactions]).swapaxes(0, 1)
        self._change = made - self._used

    def _parse(self, reaction: str) -> list[list[int]]:
        """How often each species stands on either side."""
        sides = [side.replace("+", " ").split() for side in reaction.split("->")]
        if len(sides) != 2:
            raise ValueError(f"A reaction must look like 'A + B -> C', but got {reaction!r}.")
        require_known("reactions", sides[0] + sides[1], self.species, "species")
        return [[side.count(name) for name in self.species] for side in sides]

    def __call__(self, n: int) -> None:
        defaults = {f"{name}_0": value for name, value in self.initial.items()} | self.rates
        with pyro.plate("runs", n):
            sites = [
                pyro.deterministic(name, torch.full((n,), value, dtype=torch.float64), event_dim=0)
                for name, value in defaults.items()
            ]
            settings = torch.stack(torch.broadcast_tensors(*sites), 1)
            # Repetitions share their settings, so each distinct row is solved once.
            distinct, row = settings.detach().unique(dim=0, return_inverse=True)
            solved = settings.new_tensor(np.array([self._solve(setting) for setting in distinct.cpu().numpy()]))
            for name, curve in zip(self.species, solved[row].unbind(2), strict=True):
                spread = curve.amax(1, keepdim=True) - curve.amin(1, keepdim=True)
                pyro.sample(name, Normal(curve, self.noise * spread + NOISE_FLOOR).to_event(1))

    def _solve(self, setting: np.ndarray) -> np.ndarray:
        start, rates = np.split(setting, [len(self.species)])
        return odeint(lambda x, _: (rates * (x**self._used).prod(1)) @ self._change, start, self.times, mxstep=10_000)

    def scm(self) -> SCM:
        """The network as an SCM, with its hidden species hidden."""
        return SCM(self, self.hidden)

    def rates_of(self, species: str) -> list[str]:
        """The sites of the reactions that change a species."""
        require_known("target", [species], self.species, "species")
        return [name for name, n in zip(self.rates, self._change[:, self.species.index(species)], strict=True) if n]

    def law(self, species: str) -> dict[tuple[str, ...], float]:
        """The terms of a species' rate equation, with their coefficients."""
        law: dict[tuple[str, ...], float] = {}
        for site in self.rates_of(species):
            reaction = list(self.rates).index(site)
            term = tuple(sorted(np.repeat(self.species, self._used[reaction]).tolist()))
            change = int(self._change[reaction, self.species.index(species)])
            law[term] = law.get(term, 0.0) + change * self.rates[site]
        return law

    def table(
        self, experiments: Mapping[Hashable, Mapping[str, Any]], repetitions: int = 3, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Run ``{label: interventions}``, each passed to :meth:`SCM.do`, and give the columns of a long table."""
        scm, seed, repetitions = self.scm(), resolve_seed(seed), require_count("repetitions", repetitions)
        draws = [scm.do(do).sample(repetitions, derive_seed(seed, n)) for n, do in enumerate(experiments.values())]
        measured = [name for name in self.species if name not in self.hidden]
        curves = {name: np.stack([draw[name].cpu().numpy() for draw in draws]) for name in measured}
        return long_table(list(experiments), self.times, curves)


def long_table(
    labels: Sequence[Hashable], times: np.ndarray, curves: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Columns with one row per measurement, from curves of shape (experiments, repetitions, times)."""
    experiment, repetition, time = np.indices(next(iter(curves.values())).shape).reshape(3, -1)
    keys = {"experiment": np.array(labels)[experiment], "repetition": repetition + 1, "time": times[time]}
    return keys | {name: values.ravel() for name, values in curves.items()}
