"""The structural function of one site, lifted out of its model so that it can be trained."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import listed
from pyro_invariance.scm.graph import ancestors
from pyro_invariance.scm.handlers import Clamp
from pyro_invariance.scm.interventions import Simulation
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.noise import bare
from pyro_invariance.scm.parameters import Substitution, jittered, leaves_of
from pyro_invariance.scm.program import StopRun
from pyro_invariance.scm.trainable import Uses, differ, gradient_of, trainable_entries

_ROWS_FOR_HIDDEN_MEAN = 2**15


class StructuralFunction(nn.Module):
    """The mean of a response site as a function of an (n, d) tensor of its observed parents.

    Hidden parents must enter additively, and contribute their mean. ``available`` names the sites that
    the data has; those in ``controls`` come last among the columns.
    """

    def __init__(self, scm: SCM, response: str, available: Collection[str], controls: Sequence[str]) -> None:
        super().__init__()
        self.program, self.response = scm.program, response
        sites, graph = scm.program.sites, scm.equations.parents
        if response in scm.interventions or response in scm.program.own_targets:
            raise ValueError(f"The response {response!r} is intervened on. Fit the SCM from before that do.")
        if sites[response].row_axis is None or math.prod(sites[response].event_shape) != 1:
            raise ValueError(f"The response {response!r} must be one number per row. Choose a scalar site.")
        self.recorded = scm.equations.recorded
        earlier = scm.sites[: scm.sites.index(response)]
        # A deterministic site that the data determines, such as the network's output, must follow the weights.
        known = {name for name in earlier if name in available and name not in scm.hidden}
        self.recomputed: set[str] = set()
        for name in earlier:
            implied = set(graph[name]) <= known | self.recomputed and not set(graph[name]) & set(scm.hidden)
            if sites[name].deterministic and (name not in known or (implied and self._is_learnt(name, earlier))):
                self.recomputed.add(name)
        self.rest = {name: self._resting_value(name) for name in earlier if name not in self.recomputed}
        self.leaves = leaves_of(self._mean(self._recorded_rows(), len(self.recorded[response])))
        if not self.leaves:
            raise ValueError(
                f"The mean of {response!r} has no learnable parameters. Use a pyro.param or an nn.Module in its "
                "equation, and leave out of the data any deterministic site that holds their output."
            )
        with jittered(self.leaves), torch.no_grad():
            parents = self._parents()
            hidden = [name for name in parents if name not in known]
            self._require_confounders(scm, hidden, known)
            self._require_additive(hidden)
        with jittered(self.leaves):
            self._choose_trained(scm, hidden)
        self.predictors = [name for name in parents if name in known and name not in controls]
        self.controls = [name for name in controls if name in parents]
        self.offset = self._hidden_mean(hidden)
        self.originals: list[Tensor] = []
        self.fitted = nn.ParameterList()

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # a plate would fix the number of rows
            return torch.vmap(lambda row: self._of_rows(row[None])[0])(inputs)
        return self._of_rows(inputs)

    def _of_rows(self, inputs: Tensor) -> Tensor:
        sites, n = [self.program.sites[name] for name in self.predictors + self.controls], inputs.shape[0]
        blocks = inputs.to(self.program.device).split([math.prod(site.event_shape) for site in sites], 1)
        values = {
            site.name: block.reshape(site.user_shape(n)).to(site.dtype)
            for site, block in zip(sites, blocks, strict=True)
        }
        with Substitution(self.originals, list(self.fitted)) if self.originals else nullcontext():
            mean = self._mean(values, n)
        return (mean.to(inputs) if inputs.is_floating_point() else mean) + self.offset

    def require_shapes(self, data: Dataset) -> None:
        for table, names in ((data.predictors, self.predictors), (data.controls, self.controls)):
            width = sum(math.prod(self.program.sites[name].event_shape) for name in names)
            if table is not None and table.schema.levels != (None,) * width:
                raise ValueError(
                    f"data must hold {listed(names)} as the model draws them, in {width} numeric columns, but "
                    f"has {listed(table.schema.design_names)}. Code labels as numbers, and match the shapes."
                )

    def frozen(self) -> StructuralFunction:
        """A copy that owns the present values of all the model's tensors, whatever later happens to those."""
        frozen = copy.copy(self)
        nn.Module.__init__(frozen)
        tensors = {id(tensor): tensor for tensor in (*self.trained, *self.leaves, *self.program.tensors())}
        frozen.originals, frozen.recorded, frozen.leaves, frozen.trained = list(tensors.values()), {}, [], []
        frozen.fitted = nn.ParameterList(
            nn.Parameter(tensor.detach().clone(), requires_grad=position < len(self.trained))
            for position, tensor in enumerate(frozen.originals)
        )
        return frozen

    def __deepcopy__(self, memo: dict[int, Any]) -> StructuralFunction:
        """The model's code refers to the original tensors, so a copy must keep knowing them."""
        memo |= {id(kept): kept for kept in (self.program, *self.originals)}
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _mean(self, values: Mapping[str, Tensor], n: int, of: str | None = None) -> Tensor:
        """Run the model as far as the response, with the sites not in ``values`` at rest."""
        found = []

        def choose(msg: Any) -> Tensor | None:
            site = self.program.sites[msg["name"]]
            if site.name == (of or self.response):
                mean = msg["value"] if site.deterministic else _centre(msg["fn"], site.name)
                found.append(site.from_model(mean.expand(site.model_shape(n)), n))
                raise StopRun
            if site.name in self.recomputed:
                return None
            value = values[site.name] if site.name in values else self.rest[site.name].expand(site.user_shape(n))
            return site.to_model(value)

        self.program.run(n, Clamp(choose), validate=False)
        return found[0] if of else found[0].reshape(n)

    def _is_learnt(self, name: str, earlier: Sequence[str]) -> bool:
        values = {other: self.recorded[other] for other in earlier}
        return self._mean(values, len(self.recorded[self.response]), of=name).requires_grad

    def _recorded_rows(self) -> dict[str, Tensor]:
        return {name: self.recorded[name] for name in self.rest}

    def _resting_value(self, name: str) -> Tensor:
        """A valid value of the site, near its centre: zero if that is in the range seen."""
        value = self.recorded[name]
        if self.program.sites[name].row_axis is None:
            return value
        straddles = bool((value.amin(0) <= 0).all() & (value.amax(0) >= 0).all())
        return torch.zeros_like(value[0]) if straddles else value[0]

    def _varied(self, name: str) -> Tensor:
        value = self.recorded[name]
        if self.program.sites[name].row_axis is None:
            return value * 1.5 if value.is_floating_point() else value
        if (value == value[0]).all():  # a rare value that these few rows lack
            return (value[0] == 0).to(value.dtype).expand_as(value)
        return value.roll(1, 0)

    def _parents(self) -> list[str]:
        """The sites that move the mean. The graph would add those that only move the spread."""
        rows, n = self._recorded_rows(), len(self.recorded[self.response])
        baseline = self._mean(rows, n).nan_to_num()

        def moves(name: str) -> bool:
            # A network fed large raw values is saturated, and only reacts to small ones.
            trials = self._varied(name), torch.zeros_like(rows[name])
            means = (self._mean({**rows, name: value}, n).nan_to_num() for value in trials)
            return any(not torch.equal(mean, baseline) for mean in means)

        return list(filter(moves, rows))

    def _require_confounders(self, scm: SCM, hidden: Sequence[str], known: Collection[str]) -> None:
        for name in hidden:
            if self.program.sites[name].row_axis is None:
                raise ValueError(
                    f"The mean of {self.response!r} depends on {name!r}, which is drawn once for all rows, like "
                    "a prior. Make it a pyro.param, or infer it by SVI with invariance_factor."
                )
            if name not in scm.hidden:
                raise ValueError(
                    f"data lacks {name!r}, a parent of {self.response!r}. Add it, or declare it with hidden=."
                )
            if causes := sorted(ancestors(scm.graph, name) & set(known)):
                raise ValueError(
                    f"The hidden parent {name!r} of {self.response!r} is caused by {listed(causes)}, so the "
                    "equation of the response alone does not give the effect. Write that path into it."
                )

    def _require_additive(self, hidden: Sequence[str]) -> None:
        """What the hidden parents add must not depend on the observed ones."""
        rows, n = self._recorded_rows(), len(self.recorded[self.response])
        other_hidden = {name: self._varied(name) for name in hidden}
        other_observed = {
            name: self._varied(name).flip(0) for name in rows if name not in hidden and rows[name].shape[:1] == (n,)
        }
        changes = [{}, other_hidden, other_observed, other_hidden | other_observed]
        means = torch.stack([self._mean(rows | change, n) for change in changes]).nan_to_num()
        interaction = (means[0] - means[1] - means[2] + means[3]).abs().max()
        if interaction > 64 * torch.finfo(means.dtype).eps * means.abs().max():
            raise ValueError(
                f"The hidden parents {listed(hidden)} of {self.response!r} do not enter its mean additively, so "
                "no residual is free of the observed parents. Write the mean as f(observed) + g(hidden)."
            )

    def _choose_trained(self, scm: SCM, hidden: Sequence[str]) -> None:
        """Set ``trained``, and ``is_free`` if only some of those tensors' entries may change."""
        rows, n = self._recorded_rows(), len(self.recorded[self.response])
        observed = [name for name in rows if name not in hidden and rows[name].shape[:1] == (n,)]
        means = [self._mean(rows | {name: self._varied(name) for name in some}, n) for some in ((), observed, hidden)]
        plain, *varied = (gradient_of(mean, self.leaves) for mean in means)
        by_observed, by_hidden = (differ(plain, gradient) for gradient in varied)
        uses, sizes = Uses.of(scm.equations, self.response, scm.hidden, self.leaves), [p.numel() for p in self.leaves]
        is_free = trainable_entries(uses, by_observed, by_hidden, sizes, self.response)
        if not is_free.any():
            raise ValueError(
                f"The mean of {self.response!r} has no learnable parameters of its own: all belong to its hidden "
                "parents, its noise or another equation. Give the effect of its observed parents some."
            )
        kept = [(leaf, flags) for leaf, flags in zip(self.leaves, is_free.split(sizes), strict=True) if flags.any()]
        self.trained, flags = [leaf for leaf, _ in kept], torch.cat([flags for _, flags in kept])
        self.is_free, self.n_kept = None if flags.all() else flags, int((~is_free).sum())

    def _hidden_mean(self, hidden: Sequence[str]) -> float:
        """What the hidden parents add on average, beyond what they add at rest."""
        if not hidden:
            return 0.0
        n = _ROWS_FOR_HIDDEN_MEAN
        drawn = Simulation(self.program, {}, n, seed=0).run()
        with torch.no_grad():
            added = (self._mean({name: drawn[name] for name in hidden}, n) - self._mean({}, n)).double()
        # A mean within simulation error of zero is zero in nearly every model.
        return float(added.mean()) if added.mean().abs() > 4 * added.std() / n**0.5 else 0.0


def _centre(distribution: Any, name: str) -> Tensor:
    """The mean, or the centre of a symmetric law whose tails are too heavy to have one."""
    base = bare(distribution)
    if isinstance(base, torch.distributions.StudentT | torch.distributions.Cauchy):
        return base.loc
    try:
        return distribution.mean
    except NotImplementedError as error:
        raise ValueError(
            f"The distribution of {name!r} has no known mean. Write the site as pyro.deterministic of the "
            "structural function plus a hidden noise site."
        ) from error
