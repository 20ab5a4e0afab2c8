"""The joint density of a model's observed and hidden sites, row by row."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyro_invariance.scm.equations import Equations
from pyro_invariance.scm.graph import Graph, ancestors
from pyro_invariance.scm.handlers import Clamp
from pyro_invariance.scm.noise import bare
from pyro_invariance.scm.observations import Values, count_rows
from pyro_invariance.scm.parameters import jittered
from pyro_invariance.scm.pyro_internals import is_deterministic

MOST_COMBINATIONS = 256
"""Of the values of discrete hidden sites, over which each row's density is summed."""
MOST_DIMENSIONS = 32
"""Of the continuous hidden sites, over which it is integrated."""


class ModelRun(NamedTuple):
    """One pass through the model."""

    laws: dict[str, Any]
    values: Values
    """What each site's children saw."""
    computed: Values
    """What the equation of each deterministic site gave."""


class Joint:
    """A model in which the sites named in ``present`` are known, and the others are not.

    Attributes
    ----------
    observed : the known sites, but for deterministic ones that merely follow from others
    roots : the observed sites that have no parents
    noise_of : for an observed deterministic site, the hidden noise that is solved for to give it a density
    implicit : the observed deterministic sites that have no such noise
    continuous, discrete : the other hidden sites
    """

    def __init__(self, equations: Equations, graph: Graph, present: Collection[str]) -> None:
        self.equations, self.program, self.sites = equations, equations.program, equations.program.sites
        equations.require_separate_rows()
        with torch.enable_grad():
            self.probe = self.run({}, equations.n, seed=0)
        self.exact = set(self.probe.computed)
        for name, site in self.sites.items():
            if site.row_axis is None and name not in self.exact:
                raise ValueError(
                    f"Site {name!r} is drawn once for all rows, like a prior. Make it a pyro.param, or move it "
                    "inside the row plate."
                )
        hidden = [name for name in self.sites if name not in present and name not in self.exact]
        self.observed: list[str] = []
        self.parents: dict[str, set[str]] = {}
        """With the sites that merely follow from others replaced by their own parents."""
        for name in self.sites:
            is_kept = {*hidden, *self.observed}
            self.parents[name] = set().union(*({p} if p in is_kept else self.parents.get(p, ()) for p in graph[name]))
            if name in present and (name not in self.exact or self.parents[name] & set(hidden)):
                self.observed.append(name)
        self.roots = [name for name in self.observed if not self.parents[name]]
        with jittered([tensor for tensor in self.program.tensors() if tensor.requires_grad]), torch.no_grad():
            found = {name: self._own_noise(name, hidden) for name in self.observed if name in self.exact}
        self.noise_of = {name: noise for name, noise in found.items() if noise}
        self.implicit = [name for name, noise in found.items() if not noise]
        # A hidden site with no observed descendant integrates to one.
        needed = ancestors({name: tuple(parents) for name, parents in self.parents.items()}, *self.observed)
        self.idle = [name for name in hidden if name not in needed]
        unknown = [name for name in hidden if name in needed and name not in self.noise_of.values()]
        self.discrete = [name for name in unknown if self.probe.laws[name].support.is_discrete]
        self.continuous = [name for name in unknown if name not in self.discrete]
        self.scored = [*unknown, *(name for name in self.observed if name not in self.roots or self._is_learnt(name))]
        """The sites whose densities are multiplied. A root with no parameters is only a placeholder."""

    def _is_learnt(self, name: str) -> bool:
        with torch.enable_grad():
            return self.log_prob(self.probe, name).requires_grad

    def run(self, values: Mapping[str, Any], n: int, seed: int | None = None) -> ModelRun:
        """Hold the sites at these values, or at functions of their laws. With a seed, draw the others."""
        found = ModelRun({}, {}, {})

        def choose(msg: Any) -> Tensor | None:
            site, law = self.sites[msg["name"]], msg["fn"]
            found.laws[site.name], given = law, values.get(site.name)
            if site.deterministic or isinstance(bare(law), dist.Delta):
                value = exact_value(msg)
                found.computed[site.name] = site.from_model(value.expand(site.model_shape(n)), n)
                if given is None:
                    found.values[site.name] = found.computed[site.name]
                    return None if site.deterministic else value
            if given is None:
                value = law.rsample() if law.has_rsample else law.sample()
            else:
                value = given(law) if callable(given) else site.to_model(given)
            found.values[site.name] = site.from_model(value, n)
            return value

        self.program.run(n, Clamp(choose), seed=seed, validate=False)
        return found

    def _own_noise(self, name: str, hidden: list[str]) -> str | None:
        """A hidden parent that no other site has, and of which this one is a linear function, entry by entry."""
        kept = [*hidden, *(other for other in self.sites if other in self.observed and other != name)]
        rows = {other: self.probe.values[other].detach() for other in (*kept, name)}
        for noise in reversed(hidden):
            is_own = noise in self.parents[name] and not any(noise in self.parents[other] for other in kept)
            if not is_own or self.probe.laws[noise].support.is_discrete or rows[noise].shape != rows[name].shape:
                continue
            trials = (torch.zeros_like(rows[noise]), torch.ones_like(rows[noise]), rows[noise])
            at_0, at_1, actual = (self.run(rows | {noise: u}, self.equations.n).computed[name] for u in trials)
            slope, rounding = at_1 - at_0, 64 * torch.finfo(actual.dtype).eps * actual.abs().max()
            if (slope != 0).all() and ((at_0 + slope * rows[noise] - actual).abs() <= rounding).all():
                return noise
        return None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of one row of each continuous hidden site, once it is mapped to the whole real line."""
        shapes = {name: self.unconstrained(self.probe, name).shape[1:] for name in self.continuous}
        if (count := sum(map(math.prod, shapes.values()))) > MOST_DIMENSIONS:
            raise ValueError(
                f"The hidden sites {self.continuous} have {count} numbers in each row; the limit is "
                f"{MOST_DIMENSIONS}. Leave a site's own noise to its distribution, and use fewer confounders."
            )
        return shapes

    @property
    def dimension(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def unconstrained(self, run: ModelRun, name: str) -> Tensor:
        site = self.sites[name]
        free = biject_to(run.laws[name].support).inv(site.to_model(run.values[name]))
        return free.detach().movedim(site.row_axis or 0, 0)

    @cached_property
    def combinations(self) -> Values:
        """All values that the discrete hidden sites can take together, as rows."""
        entries: list[Tensor] = []
        owners: list[str] = []
        for name in self.discrete:
            law, example = bare(self.probe.laws[name]), self.probe.values[name]
            if law.has_enumerate_support:
                support = law.enumerate_support(expand=False)
            else:  # a count, whose far tail is left out
                support = torch.arange(int((law.mean + 6 * law.stddev).max()) + 8, device=example.device)
            support = support.reshape(len(support), -1).to(example)
            count = example[0].numel() // support.shape[1]
            entries, owners = entries + [support] * count, owners + [name] * count
        if (size := math.prod(map(len, entries))) > MOST_COMBINATIONS:
            raise ValueError(
                f"The discrete hidden sites {self.discrete} take {size:,} combinations of values; the limit is "
                f"{MOST_COMBINATIONS}. Merge them into fewer classes, or make them continuous."
            )
        numbers = torch.unravel_index(torch.arange(size, device=self.program.device), [*map(len, entries), 1])
        chosen = [(owner, entry[number]) for owner, entry, number in zip(owners, entries, numbers, strict=False)]
        return {
            name: torch.cat([part for owner, part in chosen if owner == name], 1).reshape(site.user_shape(size))
            for name, site in self.sites.items()
            if name in self.discrete
        }

    def evaluate(self, rows: Values, points: Tensor, only: str | None = None) -> tuple[Tensor, ModelRun]:
        """The log density of each row, or ``only`` of one site given its parents; and the run that gave it.

        ``rows`` has the observed and the discrete hidden sites. ``points`` has the continuous hidden ones side by side,
        unconstrained.
        """
        n, terms = count_rows(rows), []

        def constrained(name: str, free: Tensor) -> Any:
            def value(law: Any) -> Tensor:
                inside = free.reshape(n, *self.shapes[name]).movedim(0, self.sites[name].row_axis or 0)
                inside = inside.to(self.sites[name].dtype)
                if is_unbounded(law):
                    return inside
                transform = biject_to(law.support)
                result = transform(inside)
                terms.append(self._by_row(name, transform.log_abs_det_jacobian(inside, result)))
                return result

            return value

        parts = points.split([math.prod(shape) for shape in self.shapes.values()], 1) if self.shapes else ()
        values: dict[str, Any] = rows | {
            name: constrained(name, free) for name, free in zip(self.shapes, parts, strict=True)
        }
        values |= {
            name: self.probe.values[name][:1].detach().expand(self.sites[name].user_shape(n)) for name in self.idle
        }
        run = self.run(values | {noise: torch.zeros_like(rows[name]) for name, noise in self.noise_of.items()}, n)
        if self.noise_of:
            ones = {noise: torch.ones_like(rows[name]) for name, noise in self.noise_of.items()}
            stepped = self.run({name: run.values[name] for name in values} | ones, n)
        for name in self.scored if only is None else [only]:
            if name in self.noise_of:
                slope, noise = stepped.computed[name] - run.computed[name], self.noise_of[name]
                run.values[noise] = (rows[name] - run.computed[name]) / slope
                terms += [self.log_prob(run, noise), -slope.abs().log().reshape(n, -1).sum(1)]
            elif name in self.implicit:
                terms.append((run.computed[name] == rows[name]).reshape(n, -1).all(1).log())
            else:
                terms.append(self.log_prob(run, name))
        return sum(terms, points.new_zeros(n)), run

    def log_prob(self, run: ModelRun, name: str) -> Tensor:
        law, value = run.laws[name], self.sites[name].to_model(run.values[name])
        log_prob = _log_density(law, value)
        if name in self.noise_of.values() and not is_unbounded(law):
            log_prob = log_prob.where(law.support.check(value), -math.inf)
        return self._by_row(name, log_prob)

    def _by_row(self, name: str, terms: Tensor) -> Tensor:
        return terms if terms.ndim == 1 else terms.movedim(self.sites[name].row_axis or 0, 0).flatten(1).sum(1)

    def require_support(self, rows: Values) -> None:
        """Refuse values that a site's distribution cannot give, whatever its hidden parents."""
        with torch.no_grad():
            run = self.run(rows, count_rows(rows), seed=0)
        for name in self.scored:
            if name in rows and name not in self.exact and not self.has_moving_support(name):
                site, law = self.sites[name], run.laws[name]
                if len(wrong := self._by_row(name, ~law.support.check(site.to_model(rows[name]))).nonzero()):
                    row = int(wrong[0])
                    raise ValueError(
                        f"Site {name!r} is {rows[name][row].tolist()} in row {row}, which its "
                        f"{type(bare(law)).__name__} distribution cannot give. Recode the column, or choose a "
                        "distribution that covers it."
                    )

    def has_moving_support(self, name: str) -> bool:
        """Whether the edges of a continuous site's range differ between rows, or are learnt."""
        support = bare(self.probe.laws[name]).support
        bounds = [edge for edge in vars(support).values() if isinstance(edge, Tensor)]
        return not support.is_discrete and any(edge.requires_grad or edge.max() > edge.min() for edge in bounds)


def _log_density(law: Any, value: Tensor) -> Tensor:
    """PyTorch takes ten times as long for the logarithm of a normal scale that is expanded over the rows."""
    normal = law.base_dist if isinstance(law, torch.distributions.Independent) else law
    if type(normal) is not dist.Normal:
        return law.log_prob(value)
    terms = (
        -((value - normal.loc) / normal.scale).square() / 2 - (normal.scale * math.sqrt(2 * math.pi)).contiguous().log()
    )
    return terms.sum(tuple(range(-law.event_dim, 0))) if law.event_dim else terms


def exact_value(msg: Any) -> Tensor:
    """Of a deterministic site, or one drawn from a point mass."""
    return msg["value"] if is_deterministic(msg) else bare(msg["fn"]).v


def is_unbounded(law: Any) -> bool:
    return bare(law).support in (constraints.real, constraints.real_vector)
