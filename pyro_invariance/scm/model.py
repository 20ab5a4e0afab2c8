"""A Pyro model, read as a structural causal model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from pyro.params.param_store import ParamStoreDict
from torch import Tensor
from torch.distributions import Distribution

from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, as_names, require_count, require_known
from pyro_invariance.scm.counterfactual import counterfactual
from pyro_invariance.scm.equations import Equations
from pyro_invariance.scm.graph import Graph, read_graph
from pyro_invariance.scm.handlers import SiteHandler, copy_parameters
from pyro_invariance.scm.interventions import Mechanism, Simulation, as_numbers, is_shift
from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.observations import read_observations, resampled
from pyro_invariance.scm.plain import plain_program
from pyro_invariance.scm.program import Program, resolve_device
from pyro_invariance.scm.pyro_internals import enclosing_interventions, without_chirho_dos
from pyro_invariance.scm.risk import Risk, mean_loss, predict_rows


class SCM:
    """A structural causal model: each site of a Pyro model is one equation.

    Parameters
    ----------
    model : callable
        A function or ``PyroModule``, possibly wrapped in Pyro's or ChiRho's ``do``. It either takes no argument and
        describes one row, or takes the number of rows and has its own plate. Observations (``obs=``,
        ``poutine.condition``) are ignored: every site is drawn from its equation.
    hidden : names
        The sites that are not observed.
    graph : {site: parents}, optional
        Replaces the traced parents of these sites.
    params : ParamStoreDict, optional
        Values for the model's ``pyro.param`` statements, such as ``pyro.get_param_store()`` after SVI. By
        default they start from their initial values. The SCM never writes to Pyro's global store.
    device : optional
        Where the model runs; by default on PyTorch's default device.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     h = pyro.sample("H", dist.Normal(0.0, 1.0))
    ...     x = pyro.sample("X", dist.Normal(h, 1.0))
    ...     pyro.sample("Y", dist.Normal(2 * x + h, 1.0))
    >>> scm = SCM(model, hidden=["H"])
    >>> scm.graph
    {'H': (), 'X': ('H',), 'Y': ('H', 'X')}
    >>> round(float(scm.do({"X": 3.0}).sample(10_000, seed=0)["Y"].mean()), 1)
    6.0
    """

    def __init__(
        self,
        model: Callable[..., Any],
        hidden: str | Iterable[str] = (),
        *,
        graph: Graph | None = None,
        params: ParamStoreDict | None = None,
        device: Device = None,
    ) -> None:
        given = ParamStoreDict() if params is None else params
        model, actions = without_chirho_dos(model)
        self.program = Program(
            model, device, copy_parameters(given.get_state(), list(given.keys()), resolve_device(device))
        )
        self.equations = Equations(self.program)
        self.hidden = tuple(as_names(hidden))
        self.interventions: dict[str, tuple[Any, ...]] = {}
        self.intervened = frozenset([*self.program.own_targets, *self.program.chirho_actions])
        """The sites that were intervened on, by any route."""
        require_known("hidden", self.hidden, self.sites)
        self.given_graph = read_graph({**_declared_graph(model), **(graph or {})}, self.sites)
        for name in self.program.own_targets:
            self.equations.require_reachable(name)
        if self.program.one_row:
            self.equations.require_separate_rows()
            self.equations.require_noise_per_row()
        for interventions in actions:
            vars(self).update(vars(self.do(interventions)))

    @property
    def model(self) -> Callable[..., Any]:
        return self.program.model

    @property
    def sites(self) -> tuple[str, ...]:
        """All variables, in the order in which the model draws them."""
        return tuple(self.program.sites)

    @property
    def observed(self) -> tuple[str, ...]:
        return tuple(name for name in self.sites if name not in self.hidden)

    @property
    def graph(self) -> dict[str, tuple[str, ...]]:
        """The parents of each site, under the interventions made.

        It is read off the running model, so it is a hint and no proof: it has an edge wherever a value
        enters a computation, even as ``0 * a``. Correct it with ``SCM(graph=...)``.
        """
        return self.intervened_graph(self.equations.parents)

    def intervened_graph(self, traced: Graph) -> dict[str, tuple[str, ...]]:
        """A traced graph of the bare model, after the corrections given and the interventions made."""
        graph = {name: tuple(parents) for name, parents in traced.items()}
        graph |= self.given_graph | dict.fromkeys(self.program.own_targets, ())
        graph |= {name: () for name, action in self.program.chirho_actions.items() if not callable(action)}
        for name, steps in self.interventions.items():
            for step in steps:
                if not is_shift(step):
                    graph[name] = _new_parents(step)
        return graph

    def sample(
        self, n: int, seed: int | None = None, *, include_hidden: bool = False, roots: Any = None
    ) -> dict[str, Tensor]:
        """Draw n independent rows, as ``{site: tensor of shape (n, *event)}``.

        An intervened site holds the value that its children saw. With the same seed, every site has the
        same noise under every intervention. Without one, the seed is drawn from PyTorch's generator, which
        ``pyro.set_rng_seed`` seeds. A ``poutine.do`` around this call acts as :meth:`do` does.
        With a table for ``roots``, the observed sites that have no parents are drawn from its rows.
        """
        n, world = require_count("n", n), reduce(SCM.do, _imposed_from_outside(self), self)
        seed, interventions = resolve_seed(seed), world.interventions
        if roots is not None:
            interventions = world._with_roots(roots, n, seed)
        values = Simulation(world.program, interventions, n, seed).run()
        return {
            name: value.expand(n, *value.shape).clone() if self.program.sites[name].row_axis is None else value
            for name, value in values.items()
            if include_hidden or name not in self.hidden
        }

    def _with_roots(self, table: Any, n: int, seed: int) -> dict[str, tuple[Any, ...]]:
        """The interventions, each after one that gives a root its values from the table."""
        parents, sites = self.equations.parents, self.program.sites
        names = [name for name in self.observed if not parents[name] and sites[name].row_axis is not None]
        if not (names := [name for name in names if name not in self.program.own_targets]):
            return self.interventions
        rows = resampled(read_observations(self.program, table, names).values, n, seed)
        return self.interventions | {name: (rows[name], *self.interventions.get(name, ())) for name in names}

    def counterfactual(
        self, rows: Any, interventions: Mapping[str, Any], num_samples: int = 500, seed: int | None = 0
    ) -> dict[str, Tensor]:
        """What these rows would have been under the interventions: ``{site: tensor (num_samples, rows, *event)}``.

        The hidden sites are drawn given each row. Every other site keeps its quantile within its distribution, so a
        discrete site changes as little as it can. No data can check that convention.

        Parameters
        ----------
        rows : dict or table
            With a column for each observed site.
        interventions : dict
            As in :meth:`do`. A tensor may hold one value for each row.
        """
        require_bare(self, "counterfactual")
        joint, world = self.joint(rows), self.do(interventions)
        values = read_observations(self.program, rows, joint.observed).values
        count = require_count("num_samples", num_samples)
        return counterfactual(joint, values, world.interventions, count, resolve_seed(seed))

    def joint(self, data: Any) -> Joint:
        """The density of this model, for a table that may or may not hold its deterministic sites."""
        columns = column_names(data, "data")
        present = [name for name in self.observed if name in columns or not self.program.sites[name].deterministic]
        return Joint(self.equations, self.graph, present)

    def as_pyro(self) -> Callable[..., Any]:
        """A plain Pyro program, with what was learnt and intervened. It takes the number of rows, or nothing for one.

        A trace of it holds the value that an intervened site's children saw. A site that a function shifts has its
        natural value under the name ``"X_natural"``. The parameters are hidden from the caller's handlers.
        """
        return plain_program(self.program, self.interventions)

    def do(self, interventions: Mapping[str, Any]) -> SCM:
        """A new SCM in which the named sites are set from outside. It shares this one's parameters.

        Each value is one of:

        - a number or tensor, which is broadcast to ``(n, *event)``: a hard intervention;
        - a distribution, drawn independently for each row;
        - a function of the site's natural value, such as the shift ``lambda a: a + 3``;
        - a :class:`Mechanism`, a new equation.

        On a site that is already intervened on, the later intervention wins, and a function gets the
        earlier one's value. If the model defines ``intervene(interventions)``, as one that solves a cyclic
        system must, the result wraps the model which that returns.
        """
        if not isinstance(interventions, Mapping):
            raise ValueError(f"do takes a dict from site names to interventions, but got {interventions!r}.")
        require_known("do", interventions, self.sites)
        intervened = copy.copy(self)
        intervened.intervened = self.intervened | set(interventions)
        if interventions and hasattr(self.model, "intervene"):
            model = self.model.intervene(dict(interventions))
            intervened.program = Program(model, self.program.device, self.program.store)
            intervened.equations = Equations(intervened.program)
            cut = {name: _new_parents(step) for name, step in interventions.items() if not is_shift(step)}
            intervened.given_graph = self.given_graph | cut
            return intervened
        intervened.interventions = dict(self.interventions)
        for name, step in interventions.items():
            self.equations.require_reachable(name)
            if isinstance(step, Mechanism):
                self._require_earlier(name, step.parents)
            elif not (is_shift(step) or isinstance(step, Distribution)):
                step = as_numbers(name, step, self.program.device).clone()
            intervened.interventions[name] = (*self.interventions.get(name, ()), step)
        return intervened

    def _require_earlier(self, name: str, parents: Sequence[str]) -> None:
        require_known("Mechanism parents", parents, self.sites)
        for parent in parents:
            if self.sites.index(parent) >= self.sites.index(name):
                raise ValueError(
                    f"The Mechanism of {name!r} cannot read {parent!r}, which is not drawn before it. "
                    "Reorder the model, or pass a plain function to change the natural value."
                )

    def risk(
        self,
        predict: Any,
        response: str,
        predictors: str | Sequence[str],
        interventions: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        *,
        controls: str | Sequence[str] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        n: int = 100_000,
        seed: int | None = 0,
    ) -> Risk:
        """The expected loss of a predictor under each intervention, by simulation with shared noise.

        Parameters
        ----------
        predict
            A fitted estimator, a :class:`Fit`, a module, or a function of an (n, d) tensor whose columns
            are the ``predictors``. Controls are appended as further columns, or passed as the second
            argument where there is one.
        interventions : list of dicts
            Each is passed to :meth:`do`; ``{}`` is the model as it stands, which is the default.
        loss : function of (prediction, response), optional
            Returns a loss per row, or their mean. The default is the squared error.
        """
        predictors, controls = as_names(predictors), as_names(controls)
        for argument, names in {
            "response": [response],
            "predictors": predictors,
            "controls": controls,
        }.items():
            require_known(argument, names, self.observed, "observed site")
        if response in predictors + controls:
            raise ValueError(f"The response {response!r} is among the predictors or controls. Remove it.")
        if interventions is None or isinstance(interventions, Mapping):
            interventions = [interventions or {}]
        interventions = list(interventions)
        if not interventions:
            raise ValueError("interventions is empty. Pass [{}] for the risk without intervention.")
        n, seed, scores = require_count("n", n, least=2), resolve_seed(seed), []
        for world in [self.do(intervention) for intervention in interventions]:
            data = world.sample(n, seed)
            with torch.no_grad():
                prediction = predict_rows(
                    predict,
                    {name: data[name] for name in predictors},
                    {name: data[name] for name in controls},
                )
                scores.append(mean_loss(loss, prediction, data[response]))
        values, std_errors = np.array(scores).T
        return Risk(values, std_errors, interventions)

    def __repr__(self) -> str:
        return f"SCM(sites={list(self.sites)}, hidden={list(self.hidden)}, do={sorted(self.intervened)})"


def require_scm(scm: Any) -> None:
    if not isinstance(scm, SCM):
        raise ValueError(f"scm must be an SCM, but got {scm!r}. Wrap the model: SCM(model, hidden=[...]).")
    if imposed := [name for interventions in _imposed_from_outside(scm) for name in interventions]:
        raise ValueError(f"A do handler around this call sets {imposed[0]!r}. Pass scm.do({{...}}) in its place.")


def require_bare(scm: SCM, caller: str) -> None:
    """Rows are taken to come from the equations as they are written."""
    require_scm(scm)
    if scm.intervened:
        raise ValueError(
            f"Site {min(scm.intervened)!r} is intervened on. Use {caller} with the SCM from before that do."
        )
    if hasattr(scm.model, "intervene"):
        raise ValueError(f"{caller} needs one equation for each site, but this model solves its equations jointly.")


def _imposed_from_outside(scm: SCM) -> list[dict[str, Any]]:
    """What the ``do`` handlers around the caller set. Other names may be sites of an enclosing program."""
    dos = enclosing_interventions(SiteHandler)
    return [{name: value for name, value in do.items() if name in scm.program.sites} for do in dos]


def _declared_graph(model: Any) -> Graph:
    """Tracing a joint solution shows only its reduced form, so such a model may state its graph."""
    return getattr(model, "graph", {}) if hasattr(model, "intervene") else {}


def _new_parents(intervention: Any) -> tuple[str, ...]:
    return intervention.parents if isinstance(intervention, Mechanism) else ()
